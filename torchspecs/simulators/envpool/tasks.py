"""`envpool/<id>`: every env that EnvPool has registered."""

import secrets
from functools import partial

from torchspecs._extras import require
from torchspecs.errors import MissingExtraError, SetupError, unknown_name
from torchspecs.simulators.envpool.adapter import Pool
from torchspecs.tasks.task import Task

_PPO_DEFAULTS = {"frames": 500_000, "num_envs": 64, "steps": 32, "minibatch": 512, "lr": 2e-3}
# `envpool.make` takes these beside the entries of an env's config.
_OF_MAKE = ["from_pixels", "render_mode", "render_env_id"]
_OF_MAKE += ["render_width", "render_height", "render_camera_id"]


def task(name: str) -> Task:
    """The task for one of `task_names.names()`."""
    return Task(partial(_build, name), tuned={"ppo": _PPO_DEFAULTS})


def _build(name: str, num_envs: int | None, **kwargs: object) -> Pool:
    envpool = require("envpool", "envpool")
    try:
        known = [*envpool.make_spec(name).config._fields, *_OF_MAKE]
        unknown = kwargs.keys() - known
        # With EnvPool's default seed, all unseeded envs would play the same episodes.
        options = {"num_envs": num_envs or 1, "seed": secrets.randbits(30), **kwargs}
        pool = None if unknown else envpool.make_gymnasium(name, **options)
    except ImportError as error:
        raise MissingExtraError(f"envpool/{name} needs another package: {error}") from error
    except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        fix = "Check that its asset packages have what this env needs."
        if kwargs:
            fix = f"Correct {kwargs!r:.200}; envpool.make_spec({name!r}).config has the defaults."
        raise SetupError(f"EnvPool could not build {name!r}: {error!s:.300}. {fix}") from error
    if unknown:
        raise SetupError(unknown_name(f"argument of envpool/{name}", min(unknown), sorted(known)))
    return Pool(pool, batched=num_envs is not None)
