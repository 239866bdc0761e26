"""Unity ML-Agents envs."""
