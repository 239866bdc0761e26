"""Refuses an observation whose key a policy or a loss uses for something else."""

from collections.abc import Iterable

from torchspecs.algorithms.steps import N_STEP_KEY
from torchspecs.errors import SpecError
from torchspecs.policy.actor import Actor


def refuse_taken_names(actors: Iterable[Actor], *, off_policy: bool) -> None:
    """Raise if the stored steps would hold something else in an observation's place."""
    for actor in actors:
        taken = [*actor.record_keys, N_STEP_KEY] if off_policy else actor.record_keys
        for key in actor.spec.observation_spec.keys(True, True):
            if key in taken:
                raise SpecError(
                    f"the env has an observation named {key!r}, a key that learning keeps for"
                    " itself. Rename it, for instance with gymnasium.wrappers.TransformObservation."
                )
