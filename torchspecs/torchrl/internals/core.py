"""What depends on TorchRL's internals, or differs among its versions 0.11 to 0.15."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.data import Categorical, Composite
from torchrl.envs import EnvBase
from torchrl.objectives import LossModule

_CPU = torch.device("cpu")
_STEPPING = ("_step", "_reset", "step", "reset", "step_and_maybe_reset", "maybe_reset")
# The functions that draw from an action spec, and what each calls the tensordict it fills.
_DRAWING_FUNCTIONS = {"rand_action": "tensordict", "__call__": "td"}


def tensordict_being_filled() -> TensorDictBase | None:
    """Return the tensordict for which TorchRL is drawing a random action, if it is.

    `EnvBase.rand_action` and `RandomPolicy` call `spec.rand()` without the tensordict. Above a
    `ParallelEnv` that spec is a copy with no tie to the workers, so the caller's frame is the one
    place that holds the current masks. Call this from `rand` itself.
    """
    frame = sys._getframe(2)
    if not frame.f_globals.get("__name__", "").startswith("torchrl."):
        return None
    found = frame.f_locals.get(_DRAWING_FUNCTIONS.get(frame.f_code.co_name, ""))
    return found if isinstance(found, TensorDictBase) else None


def unchecked_tensordict(
    entries: dict[str, Any], batch_size: torch.Size, device: torch.device = _CPU
) -> TensorDictBase:
    """A tensordict of entries that are known to fit. Checking them takes ten times as long."""
    return TensorDict._new_unsafe(entries, batch_size, device, nested=False)


def is_patched(env: EnvBase) -> bool:
    """Whether this very env has had a stepping method replaced or compiled."""
    own = vars(env)
    return not own.keys().isdisjoint(_STEPPING) or bool(own.get("_compiled_step_and_maybe_reset"))


def steps_as(env: EnvBase, kind: type) -> bool:
    """Whether `env` steps and resets by `kind`'s methods."""
    inherited = (getattr(type(env), name) is getattr(kind, name) for name in _STEPPING)
    return all(inherited) and not is_patched(env)


def set_value_estimator(loss: LossModule, estimator: nn.Module) -> None:
    """Give a loss an estimator that is not one of TorchRL's own."""
    loss._value_estimator = estimator


def run_without_vmap(loss: LossModule) -> None:
    """Make a SAC loss that is already built loop over its Q-networks."""
    loss.deactivate_vmap = True
    loss._make_vmap()


def _keeping_extra(name: str) -> Callable[..., Any]:
    def method(self: "ExtendedComposite", *args: Any, **kwargs: Any) -> Any:
        result = getattr(Composite, name)(self, *args, **kwargs)
        return self if result is self else self.of(result, self.extra)

    return method


class ExtendedComposite(Composite):
    """A spec with one more field, `extra`, which it keeps in the copies that TorchRL makes."""

    extra: Any = None

    @classmethod
    def of(cls, spec: Composite, extra: Any) -> Self:
        """`spec`'s entries, with this `extra`."""
        extended = cls(dict(spec.items()), shape=spec.shape, device=spec.device)
        extended.extra = extra
        return extended

    clone = _keeping_extra("clone")
    expand = _keeping_extra("expand")
    squeeze = _keeping_extra("squeeze")
    to = _keeping_extra("to")
    unsqueeze = _keeping_extra("unsqueeze")


@lru_cache(maxsize=1024)
def fits_a_spec(name: str) -> bool:
    """Whether a spec can hold this key. Which ones clash depends on TorchRL's version."""
    try:
        Composite({name: Categorical(2)}).expand(2).clone().to("cpu")
    except (AttributeError, TypeError):
        return False
    return bool(name)
