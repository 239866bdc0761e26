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
