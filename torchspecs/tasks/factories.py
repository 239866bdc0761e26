"""Builds envs from a user's factory."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from operator import methodcaller

import torch
from torchrl.data import NonTensor
from torchrl.envs import EnvBase, SerialEnv

from torchspecs.envs.registry import batch_adapter, to_torchrl
from torchspecs.errors import SetupError
from torchspecs.missions.env import mission_names
from torchspecs.missions.numbering import MissionNames, numbers_by_name
from torchspecs.missions.renumbering import renumbered
from torchspecs.torchrl.internals.envs import Workers, constructor_of

# Returns anything that `with_mask` takes.
Factory = Callable[..., object]


def build_with(factory: Factory | str, num_envs: int | None, /, **kwargs: object) -> object:
    """One env, or a batch of `num_envs` by the fastest way that suits what the factory returns.

    A batch that the factory builds by itself is taken as it is, whatever its size.
    """
    create = resolve_factory(factory)
    count = _signature(create)[0].parameters.get("num_envs")
    if count is not None and (num_envs is not None or count.default is count.empty):
        kwargs["num_envs"] = num_envs or 1
    check_call(create, kwargs)
    first = create(**kwargs)
    if num_envs is None or count is not None:
        return first
    adapter = batch_adapter(first)
    if adapter:
        return adapter([first, *(create(**kwargs) for _ in range(num_envs - 1))])
    adapted = to_torchrl(first)
    if adapted.batch_size:
        return adapted
    if create(**kwargs) is first:
        raise SetupError(
            "the factory returned the same env twice. Make it build a new one each time."
        )
    names = mission_names(adapted)  # A factory may list them in another order each time.
    adapted.close(raise_if_closed=False)
    return SerialEnv(num_envs, partial(_worker, create, kwargs, names))


def _worker(create: Factory, kwargs: Mapping[str, object], names: MissionNames) -> EnvBase:
    """One env of a serial batch, with its missions numbered as in `names` if they are the same."""
    env = to_torchrl(create(**kwargs))
    # To reset some workers, a batch stacks their tensordicts, which must have its own device.
    env = on_own_device(env)
    has_the_same = numbers_by_name(mission_names(env)).keys() == numbers_by_name(names).keys()
    return renumbered(env, names) if has_the_same else env


def on_device(env: EnvBase, device: str) -> EnvBase:
    """`env` with its tensors on `device`."""
    has_text = any(isinstance(spec, NonTensor) for spec in env.observation_spec.values(True, True))
    if has_text and isinstance(env, SerialEnv) and env.device != torch.device(device):
        # As in `_worker`. Without text, the batch moves all its workers' tensors at once.
        env = Workers(env).rebuilt(methodcaller("to", device))
    return env.to(device)


def on_own_device(env: EnvBase) -> EnvBase:
    """`env` where it is. One that names no device is on the CPU."""
    return env.to(env.device or "cpu")


def resolve_factory(factory: Factory | str) -> Factory:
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


def check_call(create: Factory, kwargs: Mapping[str, object]) -> None:
    """Raise if the factory cannot be called with these arguments."""
    try:
        signature, others = _signature(create)
        signature.bind(**{name: value for name, value in kwargs.items() if name not in others})
    except TypeError as error:
        raise SetupError(
            f"the task does not take this argument list, {list(kwargs)}: {error}. Its arguments are"
            " `make`'s keywords, or --env-arg NAME=VALUE. Pictures need a `render_mode` parameter."
        ) from error


def open_parameters(create: Factory) -> set[str]:
    """The names of the factory's parameters, less those that a `partial` has bound."""
    return _signature(create)[0].parameters.keys() - getattr(create, "keywords", {}).keys()


def _signature(create: Factory) -> tuple[inspect.Signature, set[str]]:
    """The factory's signature, and the keywords that an env class takes beside it."""
    constructor, extra = constructor_of(create)
    try:
        signature = inspect.signature(constructor)
    except ValueError as error:  # A partial whose own arguments do not fit.
        raise SetupError(
            f"the factory {create!r:.80} cannot be called: {error.__cause__ or error}. Correct the"
            " arguments that it holds."
        ) from error
    return signature, extra - signature.parameters.keys()
