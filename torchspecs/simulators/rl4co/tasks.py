"""`rl4co/<name>`: the problems of rl4co's registry that are solved one choice at a time."""

import inspect
from functools import partial
from typing import Any

import torch

from torchspecs._extras import require
from torchspecs.errors import SetupError, TorchSpecsError, unknown_name
from torchspecs.simulators.rl4co.adapter import Rl4co
from torchspecs.simulators.rl4co.internals import own_random_state
from torchspecs.tasks.task import Task

# The only reward is at the end, so it is not discounted.
_PPO_DEFAULTS = {"frames": 500_000, "num_envs": 128, "steps": 32, "minibatch": 512, "gamma": 1.0}
_TSP_DEFAULTS = {
    **_PPO_DEFAULTS,
    "frames": 1_700_000,
    "steps": 20,
    "minibatch": 256,
    "epochs": 2,
    "lmbda": 0.8,
    "entropy": 0.0,
}
_GENERATOR_DEFAULTS = {"mtvrp": {"variant_preset": "all"}}


def task(name: str) -> Task:
    """The task for one of `task_names.names()`."""
    kind = require("rl4co.envs", "rl4co").ENV_REGISTRY[name]
    defaults = _TSP_DEFAULTS if name == "tsp" else _PPO_DEFAULTS
    return Task(partial(_build, name, kind), tuned={"ppo": defaults}, render_kwargs={})


def _parameters(kind: type) -> set[str]:
    """The arguments that the constructor of a class, or of one of its bases, names."""
    constructors = (vars(base).get("__init__") for base in kind.__mro__)
    specs = [inspect.getfullargspec(one) for one in constructors if inspect.isfunction(one)]
    return {name for spec in specs for name in spec.args[1:] + spec.kwonlyargs}


def _build(name: str, kind: type, num_envs: int | None, **kwargs: Any) -> Rl4co:
    """Arguments that the env does not name go to its generator."""
    own = _parameters(kind) | {"generator", "generator_params"}
    options = {key: value for key, value in kwargs.items() if key in own}
    sizes = {key: value for key, value in kwargs.items() if key not in own}
    if options.get("generator") is not None and (sizes or options.get("generator_params")):
        raise SetupError(
            f"rl4co/{name} got a generator, and would ignore"
            f" {next(iter(sizes), 'generator_params')}. Give that to the generator itself."
        )
    checks = options.pop("check_solution", False)  # The mask has seen to that, and it is slow.
    try:
        given = {
            **_GENERATOR_DEFAULTS.get(name, {}),
            **options.pop("generator_params", {}),
            **sizes,
        }
        # It reseeds every GPU too, so one that has yet to start gets the seed that it had.
        options |= {"seed": torch.initial_seed()} | ({"generator_params": given} if given else {})
        with own_random_state(0):
            simulator = kind(**options)
        simulator.check_solution = checks
        known = own | _parameters(type(simulator.generator))
        if unknown := sizes.keys() - known:  # Generators take any argument in silence.
            raise SetupError(
                f"{unknown_name(f'argument of rl4co/{name}', min(unknown), sorted(known))} Give a"
                " distribution's own arguments in generator_params."
            )
        return Rl4co(simulator, num_envs)
    except TorchSpecsError:
        raise
    except (AssertionError, LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise SetupError(
            f"rl4co could not build {name!r} from {kwargs!r:.200}: {error}. Correct these"
            f" arguments; see rl4co's {kind.__name__} and its generator."
        ) from error
