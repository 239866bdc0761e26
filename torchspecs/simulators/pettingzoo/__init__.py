"""PettingZoo envs."""
