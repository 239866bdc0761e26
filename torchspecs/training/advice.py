"""Warns of set-ups that train without an error, and give a worse policy than they seem to."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torchrl.envs import EnvBase

from torchspecs._compat.python import warn_caller
from torchspecs.envs.registry import simulation_of
from torchspecs.networks.normalization import state_specs
from torchspecs.training.algorithms.registry import ALGORITHMS
from torchspecs.training.options import Options


def warn_of_an_unread_state(env: EnvBase, options: Options) -> None:
    """Warn if the critic or the mixer would read a global state that the adapter leaves out."""
    simulator = simulation_of(env).simulator
    wanted = options.central_critic is True or options.algorithm == "qmix"
    offered = hasattr(simulator, "possible_agents") and hasattr(simulator, "state_space")
    if wanted and offered and not state_specs(env):
        warn_caller(
            "The env's state() is not read: it gives no numbers or more than 16,384, or TorchRL's"
            " wrapper lacks return_state. So the agents' observations stand in for it. To have it"
            " read, pass torchrl.envs.PettingZooWrapper(env, return_state=True,"
            " categorical_actions=True)."
        )


def warn_of_batch_norm(modules: Iterable[Any]) -> None:
    """Warn of a BatchNorm layer that has no statistics, which it would never get."""
    for module in modules:
        for name, part in module.named_modules() if isinstance(module, nn.Module) else ():
            is_batch_norm = any("BatchNorm" in kind.__name__ for kind in type(part).__mro__)
            if is_batch_norm and not getattr(part, "num_batches_tracked", None):
                warn_caller(
                    f"The {type(part).__name__} layer {name!r} has no statistics, and gets none:"
                    " `train` runs your modules in eval mode, so that an action does not depend on"
                    " the rest of the batch. Use nn.LayerNorm, or normalize=True for the inputs."
                )
                return


def warn_of_unread_options(algorithm: str, given: Mapping[str, Any]) -> None:
    """Warn of options that only other algorithms read."""
    of_others = {name for kind in ALGORITHMS.values() for name in kind.own_options}
    of_others -= set(ALGORITHMS[algorithm].own_options)
    if unread := sorted(name for name in of_others if given.get(name) is not None):
        warn_caller(f"{algorithm} does not read {', '.join(unread)}, which other algorithms do.")
