"""Takes new mission weights from a callback to the training envs, wherever those run."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase
from torchrl.envs import Compose, EnvBase

from torchspecs.errors import SetupError, UnknownNameError
from torchspecs.missions.env import numbering_of
from torchspecs.missions.weights import checked_weights
from torchspecs.torchrl.envs.wrapped import WrappedEnv

SetWeights = Callable[[Mapping[str, float] | None], None]


@dataclass
class Curriculum:
    """The weights that a callback set last; None while the missions have their own."""

    weights: dict[str, float] | None = None

    def restore(self, weights: object, specs: Mapping[str, Any]) -> None:
        """Take a checkpoint's weights, unless the env has lost a mission that they name."""
        if weights is not None and specs["missions"]:
            with suppress(UnknownNameError):
                self.weights = checked_weights(weights, specs["missions"])


def set_weights(env: EnvBase, weights: Any) -> dict[str, float]:
    """Give `env` these weights, and return them as plain data."""
    if (numbering := numbering_of(env)) is None:
        raise SetupError(
            "this run has no missions to weigh. Give them to `train` as `missions`, or wrap the env"
            " in ts.with_missions."
        )
    env.set_mission_weights(checked := checked_weights(weights, numbering.names))
    return checked


def send_mission_weights(file: Path, weights: Mapping[str, float]) -> None:
    """For each `WeightsFromFile`. Workers never run while this does."""
    file.write_text(json.dumps(weights))


class WeightsFromFile(WrappedEnv):
    """A worker's env, which looks for new weights before each reset.

    TorchRL 0.11 cannot call a method of a worker's env.
    """

    def __init__(self, env: EnvBase, file: Path) -> None:
        super().__init__(env, Compose(), auto_unwrap=False)
        self._file, self._seen = file, ""

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        if self._file.exists() and (text := self._file.read_text()) != self._seen:
            self.set_mission_weights(json.loads(text))
            self._seen = text
        return super()._reset(tensordict, **kwargs)
