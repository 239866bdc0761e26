"""EnvPool's internals."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from envpool.python.protocol import EnvPool

# `envpool.make` sets these on the finished pool, so its config does not have them.
_RENDER_OPTIONS = "_render_"


def rebuilt(pool: EnvPool, **changes: object) -> EnvPool:
    """A new pool like `pool`, with these entries of its config changed."""
    spec = pool.spec
    new = type(pool)(type(spec)(spec.gen_config(**{**pool.config, **changes})))
    vars(new).update({k: v for k, v in vars(pool).items() if k.startswith(_RENDER_OPTIONS)})
    return new


def reset_without_waiting(pool: EnvPool, envs: np.ndarray) -> None:
    """`pool.async_reset()` for some envs, given as an int32 array."""
    pool._reset(envs)


def records_for_pictures_in_vain(pool: EnvPool) -> bool:
    """Whether `step` copies each env's state in Python, for a `render` that is turned off."""
    modules = {getattr(method, "__module__", None) for method in (pool.reset, pool.step)}
    return pool.render_mode is None and modules == {"envpool.jumanji.jumanji_render"}


def receive(pool: EnvPool, *, reset: bool = False) -> Any:
    """`pool.recv`, without that record."""
    from envpool.python.envpool import EnvPoolMixin

    return EnvPoolMixin.recv(pool, reset=reset)
