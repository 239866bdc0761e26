"""The algorithms, by the name that a run folder records."""

from typing import Any

from torchspecs.training.algorithms.base import Algorithm
from torchspecs.training.algorithms.ppo import PPO

ALGORITHMS: dict[str, type[Algorithm[Any]]] = {"ppo": PPO}
