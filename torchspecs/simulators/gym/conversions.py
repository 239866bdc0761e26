"""The lines that bring an env of another interface to Gymnasium's."""

import inspect
from collections.abc import Collection
from typing import Any

import gymnasium

from torchspecs.errors import SetupError
from torchspecs.masks.discovery.places import wrappers_of
from torchspecs.simulators.vmas.internals import is_scenario_class

_RESET_WRAPPER = """
    class NewReset(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            return {}

    env = NewReset(env.unwrapped)
"""
_SHIMMY = """
    import shimmy

    env = shimmy.GymV{}CompatibilityV0(env=env{})
"""


def how_to_convert(env: Any, class_names: Collection[str]) -> str:
    """What to do with an env that no adapter takes, as the end of a message."""
    if isinstance(env, str):
        return " For a task id, use ts.make."
    if is_scenario_class(env):
        return " It is a VMAS scenario: pass it to ts.register, and build the env with ts.make."
    if isinstance(env, type) or inspect.isfunction(env):
        return " Call it to make the env, or pass it to ts.register."
    if "gym.core.Env" in class_names:
        parameters = inspect.signature(env.unwrapped.reset).parameters
        new = "seed" in parameters and "return_info" not in parameters
        # Gym 0.26's own wrappers call an older env in the new way.
        version = 26 if new else 21
        inner = ".unwrapped" if not new and _wrapped_by_new_gym(env) else ""
        return (
            " It is written for the old `gym` package. Convert it with Shimmy (pip install"
            f" shimmy):\n{_SHIMMY.format(version, inner)}"
        )
    if "stable_baselines3" in class_names:
        return (
            " Pass a Gymnasium vector env: gymnasium.vector.AsyncVectorEnv(env_fns). If the VecEnv"
            " or a wrapper of it has action_masks(), move that method to each env."
        )
    return ""


def _wrapped_by_new_gym(env: object) -> bool:
    return any(type(layer).__name__ == "PassiveEnvChecker" for layer in wrappers_of(env))


def first_reset(env: Any) -> tuple[Any, Any]:
    """Reset a Gymnasium env, or say how to mend a `reset` that is in the old style."""
    try:
        result = env.reset(seed=None, options=None)
    except (TypeError, ValueError, AssertionError):
        # Gymnasium's wrappers trip over such an env in their own ways.
        if not isinstance(env.unwrapped, gymnasium.Env):
            raise
        _refuse_old_reset(env.unwrapped)
        raise
    if not is_reset_result(result):
        _refuse_old_reset(env.unwrapped)
        raise SetupError(
            f"a wrapper in {env} returns only the observation from reset(). Return `observation,"
            " info`, as Gymnasium requires."
        )
    return result


def _refuse_old_reset(core: Any) -> None:
    parameters = inspect.signature(core.reset).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    taken = {name: None for name in ("seed", "options") if takes_any or name in parameters}
    has_info = is_reset_result(core.reset(**taken))
    faults = [] if has_info else ["returns no info"]
    if len(taken) < 2:
        faults.append("does not take `seed` and `options`")
    if faults:
        call = f"self.env.reset({', '.join(f'{name}={name}' for name in taken)})"
        raise SetupError(
            f"the reset() of {type(core).__name__} {' and '.join(faults)}, unlike Gymnasium's. Wrap"
            f" it:\n{_RESET_WRAPPER.format(call if has_info else call + ', {}')}"
        ) from None


def is_reset_result(result: object) -> bool:
    """Whether this is an observation and an info."""
    return isinstance(result, tuple | list) and len(result) == 2 and _is_info(result[1])


def _is_info(value: object) -> bool:
    return value is None or hasattr(value, "keys")
