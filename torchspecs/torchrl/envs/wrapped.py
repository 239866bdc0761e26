"""The env class that holds our transforms."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import TypeVar

import torch
from tensordict import TensorDictBase
from torchrl.envs import Compose, EnvBase, SerialEnv, Transform, TransformedEnv

from torchspecs._arguments import checked_seed
from torchspecs._pickling import PickledWhole
from torchspecs.envs.base import Layer
from torchspecs.envs.registry import simulation_of
from torchspecs.kernels.branch_arrays import any_set
from torchspecs.spec.tensordicts import as_batch, as_tensordict
from torchspecs.torchrl.envs.adapter_env import AdapterEnv, with_own_flags
from torchspecs.torchrl.envs.transform import LayerTransform
from torchspecs.torchrl.internals.core import is_patched
from torchspecs.torchrl.internals.envs import Workers

_CPU = torch.device("cpu")
Kind = TypeVar("Kind", bound=Transform)
LayerKind = TypeVar("LayerKind", bound=Layer)


class WrappedEnv(PickledWhole, TransformedEnv):
    """A `TransformedEnv` that pickles with its lambdas, and always draws from its own spec."""

    # An override here, even an inherited one, makes an outer TransformedEnv skip its own spec.
    rand_action = EnvBase.rand_action

    # For `with_missions`, which comes later.
    last_seed: int | None = None
    task_apply: Callable[..., object] | None = None

    @property
    def mask_source(self) -> str | None:
        """Where the mask comes from, such as `info["valid_actions"]`; None if nothing masks."""
        sources = (transform.mask_source for transform in transforms_in(self, LayerTransform))
        return next(filter(None, sources), None)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        base = innermost(self)
        if isinstance(base, SerialEnv):
            Workers(base).rejoin_buffers()

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        self.last_seed = seed = None if seed is None else checked_seed(seed)
        for transform in self._layer_transforms():
            transform.layer.seed(seed)
        if seed is not None and not isinstance(self.base_env, WrappedEnv):
            seed = simulation_of(self).usable_seed(seed)
        return super().set_seed(seed, static_seed=static_seed)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: object) -> TensorDictBase:
        if kwargs.get("seed") is not None:
            kwargs["seed"] = checked_seed(kwargs["seed"])
        with ExitStack() as stack:
            for transform in reversed(self._layer_transforms()):
                which = transform.envs_to_reset(tensordict)
                stack.enter_context(transform.layer.resetting(which, kwargs))
            return super()._reset(tensordict, **kwargs)

    def _layer_transforms(self) -> list[LayerTransform]:
        return [one for one in _flattened(self.transform) if isinstance(one, LayerTransform)]

    def own_layers(self) -> list[Layer] | None:
        """This env's layers, innermost first; None if it has a transform of another kind."""
        transforms = _flattened(self.transform)
        layers = [one.layer for one in transforms if isinstance(one, LayerTransform)]
        return layers if len(layers) == len(transforms) else None

    def _stepped_directly(self, td: TensorDictBase) -> bool:
        """Step, in the usual case. TorchRL's own way takes longer than a cheap simulator does."""
        base = self.base_env
        if type(base) is not AdapterEnv or td.batch_size != base.batch_size:
            return False
        keys = td.keys()
        layers = self.own_layers()
        if layers is None or "_step" in keys or "next" in keys or not base.is_on_own_device():
            return False
        actions = as_batch(td)
        for layer in reversed(layers):
            actions = layer.before_step(actions)
        state = with_own_flags(base.adapter.step(actions))
        for layer in layers:
            state = layer.after_step(state, None)
        td.set("next", as_tensordict(state))
        return True

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict if self._stepped_directly(tensordict) else super().step(tensordict)

    def step_and_maybe_reset(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        on_cpu = tensordict.device == _CPU == self.base_env.device
        if not (on_cpu and not is_patched(self) and self._stepped_directly(tensordict)):
            return super().step_and_maybe_reset(tensordict)
        following = self.step_mdp(tensordict)
        any_done = any_set(following.get("done"))
        return tensordict, self.maybe_reset(following) if any_done else following

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        # rollout(break_when_all_done=True) leaves this in groups, and then trips over it.
        for key in self.reset_keys:
            if isinstance(key, tuple):
                tensordict.pop((*key[:-1], "_neg_step"), None)
        return super()._step(tensordict)


def wrap(env: EnvBase, transform: Transform) -> WrappedEnv:
    """A new env with `transform` outermost; `env` itself keeps its own transforms."""
    return WrappedEnv(env, Compose(transform), auto_unwrap=False)


def layers(env: EnvBase) -> Iterator[EnvBase]:
    """`env` and each env inside it, outermost first."""
    yield env
    if isinstance(env, TransformedEnv):
        yield from layers(env.base_env)


def innermost(env: EnvBase) -> EnvBase:
    """The env below all transforms."""
    return innermost(env.base_env) if isinstance(env, TransformedEnv) else env


def restacked(outermost_first: Sequence[EnvBase], env: EnvBase) -> EnvBase:
    """Copies of these layers, over `env`."""
    for layer in reversed(outermost_first):
        kind = WrappedEnv if isinstance(layer, WrappedEnv) else TransformedEnv
        env = kind(env, layer.transform.clone(), auto_unwrap=False)
    return env


def transforms_in(env: EnvBase, kind: type[Kind]) -> list[Kind]:
    """The transforms of this kind, in `env` and in the envs inside it."""
    outer = (layer for layer in layers(env) if isinstance(layer, TransformedEnv))
    return [part for layer in outer for part in layer.transform.modules() if isinstance(part, kind)]


def layers_in(env: EnvBase, kind: type[LayerKind]) -> list[LayerKind]:
    """Our layers of this kind, in `env` and in the envs inside it, outermost first."""
    ours = (one for one in each_transform(env) if isinstance(one, LayerTransform))
    return [transform.layer for transform in ours if isinstance(transform.layer, kind)]


def each_transform(env: EnvBase) -> list[Transform]:
    """The transforms of `env` and of the envs inside it, outermost first."""
    outer = (layer for layer in layers(env) if isinstance(layer, TransformedEnv))
    return [part for layer in outer for part in _flattened(layer.transform)[::-1]]


def _flattened(transform: Transform) -> list[Transform]:
    if not isinstance(transform, Compose):
        return [transform]
    return [part for inner in transform.transforms for part in _flattened(inner)]
