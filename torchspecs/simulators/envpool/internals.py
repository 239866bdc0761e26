"""EnvPool's internals."""

from typing import Any

# `envpool.make` sets these on the finished pool, so its config does not have them.
_RENDER_OPTIONS = "_render_"


def rebuilt(pool: Any, **changes: Any) -> Any:
    """A new pool like `pool`, with these entries of its config changed."""
    spec = pool.spec
    new = type(pool)(type(spec)(spec.gen_config(**{**pool.config, **changes})))
    vars(new).update({k: v for k, v in vars(pool).items() if k.startswith(_RENDER_OPTIONS)})
    return new


def reset_without_waiting(pool: Any, envs: Any) -> None:
    """`pool.async_reset()` for some envs, given as an int32 array."""
    pool._reset(envs)


def records_for_pictures_in_vain(pool: Any) -> bool:
    """Whether `step` copies each env's state in Python, for a `render` that is turned off."""
    modules = {getattr(method, "__module__", None) for method in (pool.reset, pool.step)}
    return pool.render_mode is None and modules == {"envpool.jumanji.jumanji_render"}


def receive(pool: Any, *, reset: bool = False) -> Any:
    """`pool.recv`, without that record."""
    from envpool.python.envpool import EnvPoolMixin

    return EnvPoolMixin.recv(pool, reset=reset)
