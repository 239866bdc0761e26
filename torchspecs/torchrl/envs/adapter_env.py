"""The TorchRL env over an adapter: its specs, and its arrays as tensordicts."""

from typing import Any

import torch
from tensordict import TensorDictBase, unravel_key
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from torchspecs._pickling import PickledWhole
from torchspecs.envs.adapter import Adapter, ByGroup
from torchspecs.envs.arrays import ArrayEnv, ArrayLayout
from torchspecs.envs.codecs import Arrays, as_array
from torchspecs.errors import IllegalActionError
from torchspecs.masks.discovery.request import MaskRequest
from torchspecs.spec.batch import as_path
from torchspecs.torchrl.internals.core import steps_as

_FLAGS = ("done", "terminated", "truncated")
_FROM_ADAPTER = {"group_map", "render", "scenario", "simulator", "simulators", "turn_based"}


class AdapterEnv(PickledWhole, EnvBase):
    """Makes one tensordict per step, however many envs the adapter holds."""

    def __init__(self, adapter: Adapter, **options: Any) -> None:
        batch_size = (adapter.num_envs,) if adapter.batched else ()
        super().__init__(device=adapter.device, batch_size=batch_size, **options)
        self.adapter = adapter
        groups = adapter.groups
        reward = Composite(reward=Unbounded(torch.Size([1]), dtype=torch.float32))
        flags = Composite({n: Categorical(2, torch.Size([1]), dtype=torch.bool) for n in _FLAGS})
        self._find_masks(None)
        self.full_action_spec = self._spec({n: group.actions.spec() for n, group in groups.items()})
        self.full_reward_spec = self._spec(dict.fromkeys(groups, reward))
        finishing = ["", *(name for name, group in groups.items() if group.has_flags)]
        self.full_done_spec = self._spec(dict.fromkeys(finishing, flags))
        # Each action's group, its key there, its whole key and its number of values.
        self._action_entries = [
            (name, key, unravel_key((name, key)) if name else key, len(group.rows) * part.size)
            for name, group in groups.items()
            for key, part in zip(group.actions.keys, group.actions.parts, strict=True)
        ]
        self._layout = ArrayLayout(
            self.batch_size, {name: g.size for name, g in groups.items() if name}
        )
        self.is_closed = False

    def _find_masks(self, request: MaskRequest | None) -> None:
        """Have the adapter search for its masks, and give those their specs."""
        self.adapter.find_masks(request)
        root = {} if self.adapter.root_spec is None else {"": self.adapter.root_spec}
        groups = {name: group.spec for name, group in self.adapter.groups.items()}
        self.observation_spec = self._spec(root | groups)

    def _on_arrays(self) -> ArrayEnv | None:
        """This env on arrays; None off the CPU, or if a subclass steps in its own way."""
        usable = self.device.type == "cpu" and steps_as(self, AdapterEnv)
        return _AdapterArrays(self.adapter, self._layout, self._action_entries) if usable else None

    def _spec(self, per_agent: dict[str, Composite]) -> Composite:
        spec = per_agent.pop("", Composite()).clone()
        for name, one in per_agent.items():
            spec[name] = one.clone().expand(self.adapter.groups[name].size)
        return spec.expand(self.batch_size).to(self.device)

    def __getattr__(self, name: str) -> Any:
        if name in _FROM_ADAPTER and (value := getattr(self.adapter, name)) is not None:
            return value
        return super().__getattr__(name)

    def _set_seed(self, seed: int | None) -> None:
        self.adapter.seed(seed)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        envs, seed, options = _marked(tensordict, "_reset"), *map(kwargs.get, ("seed", "options"))
        return self._tensordict(self.adapter.reset(envs, seed=seed, options=options))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        envs, root = _marked(tensordict, "_step"), self.adapter.root
        if envs is not None and all(flag in tensordict.keys() for flag in _FLAGS):
            # An env that is left out may have been ended by a transform, and stays so.
            root.finish(root.rows, *(tensordict.get(flag).tolist() for flag in _FLAGS[1:]))
        return self._tensordict(self.adapter.step(self._actions(tensordict), envs))

    def _actions(self, tensordict: TensorDictBase) -> ByGroup:
        actions: dict[str, Any] = {name: {} for name in self.adapter.groups}
        for name, key, whole, size in self._action_entries:
            actions[name][key] = value = tensordict.get(whole, None)
            if value is None or value.numel() != size:
                found = "missing" if value is None else f"of shape {list(value.shape)}"
                raise IllegalActionError(
                    f"the action {whole!r} is {found}; expected shape"
                    f" {list(self.full_action_spec[whole].shape)}. Write it with ts.MaskedPolicy or"
                    " env.rand_action()."
                )
        return actions

    def _tensordict(self, state: ByGroup) -> TensorDictBase:
        td = self._layout.tensordict(_by_root_key(state))
        on_cpu = (device := self.device).type == "cpu" and self.adapter.device in ("cpu", device)
        return td if on_cpu else td.clear_device_().to(device)

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Close the simulators."""
        self.is_closed = True
        self.adapter.close()

    def __del__(self) -> None:
        if not getattr(vars(self).get("adapter"), "borrowed", True):
            super().__del__()


class _AdapterArrays(ArrayEnv):
    def __init__(self, adapter: Adapter, layout: ArrayLayout, action_entries: list[Any]) -> None:
        self._adapter, self.layout, self._action_entries = adapter, layout, action_entries

    def _arrays(self, state: ByGroup) -> Arrays:
        arrays = _by_root_key(state)
        if isinstance(arrays["done"], torch.Tensor):
            return {key: as_array(value) for key, value in arrays.items()}
        return arrays

    def reset(self, envs: list[int] | None, **kwargs: Any) -> Arrays:
        return self._arrays(self._adapter.reset(envs, **kwargs))

    def step(self, actions: Arrays) -> Arrays:
        by_group: dict[str, Any] = {}
        for name, key, whole, _ in self._action_entries:
            by_group.setdefault(name, {})[key] = actions[whole]
        return self._arrays(self._adapter.step(by_group))


def _by_root_key(state: ByGroup) -> Arrays:
    if len(state) == 1:
        return state[""]
    return {
        (name, *as_path(key)) if name else key: array
        for name, arrays in state.items()
        for key, array in arrays.items()
    }


def _marked(tensordict: TensorDictBase | None, key: str) -> list[int] | None:
    """The envs that "_reset" or "_step" marks, if it is there."""
    marks = None if tensordict is None else tensordict.get(key, None)
    return None if marks is None else marks.reshape(-1).nonzero().flatten().tolist()
