"""The algorithms, by the name that a run folder records."""

from typing import Any

from torchspecs.training.algorithms.base import Algorithm
from torchspecs.training.algorithms.dqn import DQN
from torchspecs.training.algorithms.iql import IQL
from torchspecs.training.algorithms.ppo import PPO
from torchspecs.training.algorithms.qmix import QMIX
from torchspecs.training.algorithms.sac import SAC
from torchspecs.training.algorithms.vdn import VDN

ALGORITHMS: dict[str, type[Algorithm[Any]]] = {
    "ppo": PPO,
    "dqn": DQN,
    "iql": IQL,
    "vdn": VDN,
    "qmix": QMIX,
    "sac": SAC,
}
