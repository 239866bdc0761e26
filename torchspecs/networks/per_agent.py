"""A copy of a network for each agent of a group, with weights of its own."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from torchspecs.errors import SetupError
from torchspecs.networks.recurrent import Memory, RecurrentNetwork
from torchspecs.spec.batch import Key
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec


class PerAgentNetwork(nn.Module):
    """For networks that take one tensor per key of `in_keys`."""

    def __init__(self, spec: Spec, group: Group, build: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.copies = _copies(group, build)
        self.in_keys = cast(list[Key], self.copies[0].in_keys)
        self._dims = spec.observation(self.in_keys[0], group).ndim

    def forward(
        self,
        *observations: Tensor,
        mask: Tensor | None = None,
        _raw: Sequence[Tensor] | None = None,
    ) -> Tensor:
        """`mask` and `_raw` are for a `ShapedNet`."""
        axis = observations[0].ndim - self._dims - 1
        _require_every_agent(observations[0].shape[axis], self.copies)
        outputs = []
        for agent, net in enumerate(self.copies):
            extras: dict[str, Tensor | list[Tensor]] = {}
            if mask is not None:
                extras["mask"] = mask.select(axis, agent)
            if _raw is not None:
                extras["_raw"] = _of_agent(_raw, axis, agent)
            outputs.append(net(*_of_agent(observations, axis, agent), **extras))
        return torch.stack(outputs, axis)


class PerAgentModule(nn.Module):
    """For a `RecurrentNetwork`, and called like one."""

    def __init__(self, group: Group, build: Callable[[], RecurrentNetwork]) -> None:
        super().__init__()
        self.copies = _copies(group, build)
        first = self.copies[0]
        self.in_keys = first.in_keys
        self.state_keys = first.state_keys
        self.size = first.size

    def forward(
        self,
        observations: Sequence[Tensor],
        memory: Memory,
        active: Tensor | None = None,
        starts: Tensor | None = None,
        time_axis: int = 0,
    ) -> tuple[Tensor, Memory]:
        axis = memory[0].ndim - 3
        _require_every_agent(memory[0].shape[axis], self.copies)
        outputs = []
        memories = []
        for agent, net in enumerate(self.copies):
            flags = [
                None if flag is None else flag.select(axis, agent) for flag in (active, starts)
            ]
            inputs = _of_agent(observations, axis, agent)
            output, after = net(inputs, _of_agent(memory, axis, agent), *flags, time_axis)
            outputs.append(output)
            memories.append(after)
        parts = [torch.stack(part, axis) for part in zip(*memories, strict=True)]
        return torch.stack(outputs, axis), parts


def _copies(group: Group, build: Callable[[], nn.Module]) -> nn.ModuleList:
    if len(group.agent_shape) != 1:
        raise SetupError(
            f"share_params=False needs one agent axis, and {group} has {list(group.agent_shape)}."
            " Leave the option out."
        )
    return nn.ModuleList(build() for _ in range(group.agent_shape[0]))


def _of_agent(values: Sequence[Tensor], axis: int, agent: int) -> list[Tensor]:
    return [value.select(axis, agent) for value in values]


def _require_every_agent(found: int, copies: nn.ModuleList) -> None:
    if int(found) != len(copies):
        raise SetupError(
            f"this policy has separate weights for each of {len(copies)} agents, and got"
            f" {int(found)}. Give it the whole group; to export it, pass --agent-axis"
            " (agent_axis=True)."
        )
