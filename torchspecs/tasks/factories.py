"""Builds envs from a user's factory."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import gymnasium
from torchrl.envs import EnvBase, SerialEnv

from torchspecs.envs.gym.base import refuse_shared_simulators
from torchspecs.envs.gym.plain import GymBatch
from torchspecs.envs.pettingzoo.adapter import PettingZooBatch
from torchspecs.envs.registry import to_torchrl
from torchspecs.errors import SetupError


def build_with(factory: Callable[..., Any] | str, num_envs: int | None, /, **kwargs: Any) -> Any:
    """One env, or a batch of `num_envs` by the fastest way that suits what the factory returns."""
    create = resolve_factory(factory)
    takes_count = "num_envs" in inspect.signature(create).parameters
    check_call(create, {**kwargs, **({"num_envs": num_envs} if takes_count else {})})
    if num_envs is None:
        needs_count = takes_count and _is_required(create, "num_envs")
        return create(num_envs=1, **kwargs) if needs_count else create(**kwargs)
    if takes_count:
        return create(num_envs=num_envs, **kwargs)
    first = create(**kwargs)
    if isinstance(first, gymnasium.Env):
        return GymBatch([first, *(create(**kwargs) for _ in range(num_envs - 1))])
    adapted = to_torchrl(first)
    if isinstance(adapted, PettingZooBatch) and adapted is not first:
        games = [first, *(create(**kwargs) for _ in range(num_envs - 1))]
        refuse_shared_simulators(games)
        return PettingZooBatch(games)
    if adapted.batch_size == (num_envs,):
        return adapted
    if create(**kwargs) is first:
        raise SetupError(
            "the factory returned the same env twice. Make it build a new one each time."
        )
    adapted.close(raise_if_closed=False)
    if adapted.batch_size:
        raise SetupError(
            f"the factory made a batch of {list(adapted.batch_size)} envs, not {num_envs}. Give it"
            " a `num_envs` parameter."
        )
    return SerialEnv(num_envs, lambda: to_torchrl(create(**kwargs)))


def resolve_factory(factory: Callable[..., Any] | str) -> Callable[..., Any]:
    """The callable itself, or the one that "module:function" names."""
    if not isinstance(factory, str):
        return factory
    try:
        found = pkgutil.resolve_name(factory)
    except (ImportError, AttributeError, ValueError) as error:
        raise SetupError(
            f'cannot load {factory!r}: {error}. Expected "module:function", with the module on'
            " Python's path."
        ) from error
    if not callable(found) or isinstance(found, EnvBase):
        raise SetupError(
            f"{factory!r} is a {type(found).__name__}; name a function that builds an env."
        )
    return found


def check_call(create: Callable[..., Any], kwargs: dict[str, Any]) -> None:
    """Raise if the factory cannot be called with these arguments."""
    try:
        inspect.signature(create).bind(**kwargs)
    except TypeError as error:
        raise SetupError(
            f"the task does not take this argument list, {list(kwargs)}: {error}. Its arguments are"
            " `make`'s keywords, or --env-arg NAME=VALUE. Pictures need a `render_mode` parameter."
        ) from error


def _is_required(create: Callable[..., Any], name: str) -> bool:
    return inspect.signature(create).parameters[name].default is inspect.Parameter.empty
