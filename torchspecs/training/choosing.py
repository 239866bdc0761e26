"""TRANSITION: import these from `training.config`."""

from torchspecs.training.config import OF_THE_LAYERS, changes_of_the_problem, refuse_change

__all__ = ["OF_THE_LAYERS", "changes_of_the_problem", "refuse_change"]
