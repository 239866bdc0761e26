"""The env class that holds our transforms."""

from collections.abc import Iterator
from typing import Any, TypeVar

from tensordict import TensorDictBase
from torchrl.envs import Compose, EnvBase, Transform, TransformedEnv

from torchspecs._arguments import checked_seed
from torchspecs._pickling import PickledWhole
from torchspecs.envs.registry import simulation_of

Kind = TypeVar("Kind", bound=Transform)


class WrappedEnv(PickledWhole, TransformedEnv):
    """A `TransformedEnv` that pickles with its lambdas, and always draws from its own spec."""

    # An override here, even an inherited one, makes an outer TransformedEnv skip its own spec.
    rand_action = EnvBase.rand_action

    last_seed: int | None = None

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        # For layers that are added later and draw at random.
        self.last_seed = seed = None if seed is None else checked_seed(seed)
        if seed is not None and not isinstance(self.base_env, WrappedEnv):
            seed = simulation_of(self).usable_seed(seed)
        return super().set_seed(seed, static_seed=static_seed)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        if kwargs.get("seed") is not None:
            kwargs["seed"] = checked_seed(kwargs["seed"])
        return super()._reset(tensordict, **kwargs)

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


def transforms_in(env: EnvBase, kind: type[Kind]) -> list[Kind]:
    """The transforms of this kind, in `env` and in the envs inside it."""
    outer = (layer for layer in layers(env) if isinstance(layer, TransformedEnv))
    return [part for layer in outer for part in layer.transform.modules() if isinstance(part, kind)]
