"""The mission weights that a callback sets during a run."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torchrl.envs import EnvBase

from torchspecs.errors import SetupError, UnknownNameError
from torchspecs.missions.env import numbering_of
from torchspecs.missions.weights import checked_weights

# By the name of a mission.
MissionWeights = Mapping[str, float]


@dataclass
class Curriculum:
    """The weights that a callback set last; None while the missions have their own."""

    weights: dict[str, float] | None = None

    def restore(self, weights: object, specs: Mapping[str, Any]) -> None:
        """Take a checkpoint's weights, unless the env has lost a mission that they name."""
        if weights is not None and specs["missions"]:
            with suppress(UnknownNameError):
                self.weights = checked_weights(weights, specs["missions"])


def set_mission_weights(env: EnvBase, weights: MissionWeights | None) -> dict[str, float]:
    """Give `env` these weights, and return them as plain data."""
    numbering = numbering_of(env)
    if numbering is None:
        raise SetupError(
            "this run has no missions to weigh. Give them to `train` as `missions`, or wrap the env"
            " in ts.with_missions."
        )
    checked = checked_weights(weights, numbering.names)
    env.set_mission_weights(checked)
    return checked
