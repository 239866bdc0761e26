"""The TorchRL env over an adapter: its specs, and its batches as tensordicts."""

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from torchspecs._pickling import PickledWhole
from torchspecs.envs.adapter import Adapter
from torchspecs.masks.discovery.request import MaskRequest
from torchspecs.spec.batch import Batch
from torchspecs.spec.tensordicts import as_batch, as_tensordict
from torchspecs.torchrl.internals.core import steps_as

_FLAGS = ("done", "terminated", "truncated")
_FROM_ADAPTER = {"group_map", "render", "scenario", "simulator", "simulators", "turn_based"}


class AdapterEnv(PickledWhole, EnvBase):
    """Makes one tensordict per step, however many envs the adapter holds."""

    def __init__(self, adapter: Adapter, **options: object) -> None:
        super().__init__(device=adapter.device, batch_size=adapter.batch_size, **options)
        self.adapter = adapter
        groups = adapter.groups
        reward = Composite(reward=Unbounded(torch.Size([1]), dtype=torch.float32))
        flags = Composite({n: Categorical(2, torch.Size([1]), dtype=torch.bool) for n in _FLAGS})
        self.find_masks(None)
        self.full_action_spec = self._spec({n: group.actions.spec() for n, group in groups.items()})
        self.full_reward_spec = self._spec(dict.fromkeys(groups, reward))
        finishing = ["", *(name for name, group in groups.items() if group.has_flags)]
        self.full_done_spec = self._spec(dict.fromkeys(finishing, flags))
        self.is_closed = False

    def find_masks(self, request: MaskRequest | None) -> None:
        """Have the adapter search for its masks, and give those their specs."""
        self.adapter.find_masks(request)
        root = {} if self.adapter.root_spec is None else {"": self.adapter.root_spec}
        groups = {name: group.spec for name, group in self.adapter.groups.items()}
        self.observation_spec = self._spec(root | groups)

    def is_plain(self) -> bool:
        """Whether this env gives just what its adapter gives."""
        return self.is_on_own_device() and steps_as(self, AdapterEnv)

    def is_on_own_device(self) -> bool:
        """Whether the adapter's tensors are where this env's belong."""
        return self.device == torch.device(self.adapter.device)

    def _spec(self, per_agent: dict[str, Composite]) -> Composite:
        spec = per_agent.pop("", Composite()).clone()
        for name, one in per_agent.items():
            spec[name] = one.clone().expand(self.adapter.groups[name].size)
        return spec.expand(self.batch_size).to(self.device)

    def __getattr__(self, name: str) -> object:
        value = getattr(self.adapter, name) if name in _FROM_ADAPTER else None
        return super().__getattr__(name) if value is None else value

    def _set_seed(self, seed: int | None) -> None:
        self.adapter.seed(seed)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: object) -> TensorDictBase:
        which = None if tensordict is None else tensordict.get("_reset", None)
        return self._tensordict(self.adapter.reset(which, **kwargs))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = as_batch(tensordict)
        which = actions.get("_step")
        if which is not None and all(flag in actions for flag in _FLAGS):
            # An env that is left out may have been ended by a transform, and stays so.
            root = self.adapter.root
            root.finish(root.rows, actions["terminated"].tolist(), actions["truncated"].tolist())
        return self._tensordict(self.adapter.step(actions, which))

    def _tensordict(self, state: Batch) -> TensorDictBase:
        td = as_tensordict(with_own_flags(state))
        return td if self.is_on_own_device() else td.clear_device_().to(self.device)

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Close the simulators."""
        self.is_closed = True
        self.adapter.close()

    def __del__(self) -> None:
        if not getattr(vars(self).get("adapter"), "borrowed", True):
            super().__del__()


def with_own_flags(state: Batch) -> Batch:
    """TorchRL's users may change done flags in place, so they get none that steps share."""
    if state["terminated"] is state["truncated"]:
        shape = state["done"].shape
        for flag in _FLAGS:
            # NumPy's memory is the cheaper to get, and flags that steps share are on the CPU.
            state[flag] = torch.from_numpy(np.zeros(shape, bool))
    return state
