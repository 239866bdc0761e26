"""The algorithms, by the name that a run folder records."""

from typing import Any

from torchspecs.algorithms.base import Algorithm
from torchspecs.algorithms.dqn import DQN
from torchspecs.algorithms.ppo import PPO
from torchspecs.algorithms.qmix import QMIX
from torchspecs.algorithms.sac import SAC
from torchspecs.algorithms.vdn import VDN

ALGORITHMS: dict[str, type[Algorithm[Any]]] = {
    "ppo": PPO,
    "dqn": DQN,
    "iql": DQN,  # Under this name it gets the default options for a group.
    "vdn": VDN,
    "qmix": QMIX,
    "sac": SAC,
}
