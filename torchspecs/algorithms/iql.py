"""Independent Q-learning."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torchspecs.algorithms.dqn import DQN


class IQL(DQN):
    """DQN, with the defaults for a group: there, one frame holds a step of every agent."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **DQN.defaults,
        "num_envs": 32,
        "minibatch": 128,
        "epochs": 4,
        "epsilon": (1.0, 0.05, 0.3),
    }
