"""All that leans on TorchRL's internals, or differs between its versions 0.11 and 0.15."""

import inspect
import sys
from typing import Any

from tensordict import TensorDictBase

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


def collector_options() -> dict[str, Any]:
    """Keeps a collector from adding transforms to the env, which 0.15 otherwise warns about."""
    from torchrl.collectors import Collector

    name = "auto_register_policy_transforms"
    return {name: False} if name in inspect.signature(Collector.__init__).parameters else {}
