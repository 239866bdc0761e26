"""Independent Q-learning."""

from torchspecs.algorithms.dqn import DQN


class IQL(DQN):
    """DQN, under the name that gets the default options for a group."""
