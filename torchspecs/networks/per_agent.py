"""A copy of a network for each agent of a group, with weights of its own."""

import math
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from torchspecs.errors import SetupError
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec


def _copies(group: Group, build: Callable[[], nn.Module]) -> Any:
    if len(group.agent_shape) != 1:
        raise SetupError(
            f"share_params=False needs one agent axis, and {group} has {list(group.agent_shape)}."
            " Leave the option out."
        )
    return nn.ModuleList(build() for _ in range(math.prod(group.agent_shape)))


def _require_every_agent(found: int, copies: nn.ModuleList) -> None:
    if int(found) != len(copies):
        raise SetupError(
            f"this policy has separate weights for each of {len(copies)} agents, and got"
            f" {int(found)}. Give it the whole group; to export it, pass --agent-axis"
            " (agent_axis=True)."
        )


class PerAgentNetwork(nn.Module):
    """For networks that take one tensor per key of `in_keys`."""

    def __init__(self, spec: Spec, group: Group, build: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.copies = _copies(group, build)
        self.in_keys = self.copies[0].in_keys
        self._dims = spec.observation(self.in_keys[0], group).ndim

    def forward(
        self, *observations: Tensor, mask: Tensor | None = None, _raw: Any = None
    ) -> Tensor:
        """`mask` and `_raw` are for a `ShapedNet`."""
        axis = observations[0].ndim - self._dims - 1
        _require_every_agent(observations[0].shape[axis], self.copies)
        outputs = []
        for agent, net in enumerate(self.copies):
            seen: dict[str, Any] = {} if mask is None else {"mask": mask.select(axis, agent)}
            seen |= {} if _raw is None else {"_raw": [value.select(axis, agent) for value in _raw]}
            outputs.append(net(*(value.select(axis, agent) for value in observations), **seen))
        return torch.stack(outputs, axis)


class PerAgentModule(TensorDictModuleBase):
    """For tensordict modules that take a group of any size."""

    def __init__(self, group: Group, build: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.copies, self._prefix = _copies(group, build), group.prefix
        self.in_keys, self.out_keys = self.copies[0].in_keys, self.copies[0].out_keys

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        agents, axis = tensordict.get(self._prefix), tensordict.ndim
        if agents.ndim == axis:  # Some envs leave the agent axis out of the group's batch size.
            agents = agents.copy().auto_batch_size_(axis + 1)
        _require_every_agent(agents.shape[axis], self.copies)
        results = [
            net(tensordict.exclude("next").copy().set(self._prefix, one))
            for net, one in zip(self.copies, agents.split(1, axis), strict=True)
        ]
        for key in self.out_keys:
            tensordict.set(key, torch.cat([result.get(key) for result in results], axis))
        return tensordict
