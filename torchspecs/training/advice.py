"""Warns of set-ups that train without an error, and give a worse policy than they seem to."""

from collections.abc import Mapping
from typing import Any

from torchrl.envs import EnvBase

from torchspecs._compat.python import warn_caller
from torchspecs.envs.registry import simulation_of
from torchspecs.networks.normalization import state_specs
from torchspecs.torchrl.envs.foreign import TorchRLEnv
from torchspecs.torchrl.spec import tensor_spec_of
from torchspecs.training.options import Options, unread_by


def warn_of_an_unread_state(env: EnvBase, options: Options) -> None:
    """Warn if the critic or the mixer would read a global state that TorchRL's wrapper omits."""
    simulator = simulation_of(env).simulator
    wanted = options.central_critic is True or options.algorithm == "qmix"
    offered = hasattr(simulator, "possible_agents") and hasattr(simulator, "state_space")
    is_wrapper = isinstance(simulation_of(env), TorchRLEnv)
    if wanted and offered and is_wrapper and not state_specs(tensor_spec_of(env)):
        warn_caller(
            "The env's state() is not read, since TorchRL's wrapper was made without return_state."
            " So the agents' observations stand in for it. To have it read, pass the PettingZoo env"
            " itself, or give the wrapper return_state=True."
        )


def warn_of_unread_options(algorithm: str, given: Mapping[str, Any]) -> None:
    """Warn of options that only other algorithms read."""
    if unread := sorted(name for name in unread_by(algorithm) if given.get(name) is not None):
        warn_caller(f"{algorithm} does not read {', '.join(unread)}, which other algorithms do.")
