"""Checks what a simulator's `step` returns, and says how to mend it."""

import traceback

import numpy as np

from torchspecs.errors import SetupError

FIVE_VALUES = "(observation, reward, terminated, truncated, info)"
SUM_REWARDS = (
    "If it has one per agent, train one policy for the team with"
    " gymnasium.wrappers.TransformReward(env, sum), or give the env PettingZoo's parallel"
    " interface, which pays each agent its own."
)
# Gymnasium's layers that do nothing but unpack a step's result, or add up its reward.
_UNPACKING = {
    "gymnasium.utils.passive_env_checker",
    "gymnasium.wrappers.common",
    "gymnasium.vector.sync_vector_env",
}


def one_number(reward: object, whose: str = "the env", advice: str = SUM_REWARDS) -> float:
    """A reward as a float. An array, a tensor or a list of one number counts as that number."""
    try:
        return float(reward)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        pass
    values = np.array(reward, object).ravel()
    try:
        (value,) = values
        return float(value)
    except (TypeError, ValueError):
        fix = advice if len(values) > 1 else "Return a float from step()."
        raise SetupError(
            f"the reward of {whose} is {reward!r:.80}; expected one number. {fix}"
        ) from None


def wrong_result(env: object, result: object, expected: str = FIVE_VALUES) -> SetupError:
    """The error for a `step` that does not return five values."""
    if not isinstance(result, tuple | list):
        found = f"{result!r:.60}"
        fix = "Is a `return` missing, in it or in a wrapper?"
    else:
        found = f"{len(result)} values"
        fix = "If its third is `done`, return `observation, reward, done, False, info`."
    return SetupError(f"the step() of {_name(env)} returns {found}; expected {expected}. {fix}")


def blame_result(env: object, error: Exception) -> None:
    """Raise if `error` is that of a layer of Gymnasium's that could not unpack a step's result."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if frame.f_globals.get("__name__") in _UNPACKING:
        raise SetupError(
            f"Gymnasium cannot read what the step() of {_name(env)} returns: {error}. Expected"
            f" {FIVE_VALUES}, with one number as the reward. {SUM_REWARDS}"
        ) from error


def _name(env: object) -> str:
    return type(getattr(env, "unwrapped", env)).__name__
