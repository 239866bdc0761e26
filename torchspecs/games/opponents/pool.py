"""Past copies of the learner."""

import copy
from typing import Any
from weakref import WeakKeyDictionary

import torch

from torchspecs.algorithms.targets import materialise
from torchspecs.errors import SetupError
from torchspecs.torchrl.policies.base import PolicyBase, actors_of

Weights = dict[str, torch.Tensor]
MOST_COPIES = 16

# Kept apart from the policy, so that a saved or copied one is no larger for it.
_copies: WeakKeyDictionary[PolicyBase, list[Weights]] = WeakKeyDictionary()


class Pool:
    """Holds copies that are evenly spread over the run, from the untrained policy on.

    Attributes:
        players: The two that play a batch: the newest weights, and one of the copies.
    """

    def __init__(self, policy: PolicyBase) -> None:
        for actor in actors_of(policy):
            materialise(actor, actor.net, None)
        self._policy = policy
        self.players = [_without_critics(policy) for _ in range(2)]
        self.copies: list[Weights] = []
        _copies[policy] = self.copies
        self._batches = 0
        self._gap = 1  # The batches from one copy to the next.

    def draw(self) -> list[Weights]:
        """Before each batch: keep a copy if one is due, and return the weights for `players`."""
        newest = copy.deepcopy(self._policy.state_dict())
        if self._batches % self._gap == 0:
            self.copies.append(newest)
        if len(self.copies) > MOST_COPIES:
            del self.copies[1::2]
            self._gap *= 2
        self._batches += 1
        return [newest, self.copies[int(torch.randint(len(self.copies), (), device="cpu"))]]

    def load_players(self, weights: list[Weights]) -> None:
        """Take the result of `draw`, which a worker gets from the learner's pool."""
        for player, own in zip(self.players, weights, strict=True):
            player.load_state_dict(own)

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs."""
        return {"copies": self.copies, "batches": self._batches, "gap": self._gap}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`."""
        self.copies[:] = state["copies"]
        self._batches = state["batches"]
        self._gap = state["gap"]


def keep_copies(policy: PolicyBase, stored: dict[str, Any] | None) -> None:
    """Note the pool of the run that a policy was loaded from."""
    if stored:
        _copies[policy] = stored["copies"]


def past_copies(policy: object) -> list[PolicyBase]:
    """The pool of a policy's run."""
    if not (isinstance(policy, PolicyBase) and _copies.get(policy)):
        raise SetupError(
            'this policy has no pool. It needs a run that was trained with opponent="pool", and the'
            " policy as ts.train or ts.load gave it, not a copy. Or name another opponent."
        )
    players = [_without_critics(policy) for _ in _copies[policy]]
    for player, weights in zip(players, _copies[policy], strict=True):
        player.load_state_dict(weights)
    return players


def _without_critics(policy: PolicyBase) -> PolicyBase:
    """A copy. `deepcopy` takes each critic for one that it has copied already, as None."""
    critics = {id(actor.critic): None for actor in actors_of(policy)}
    return copy.deepcopy(policy, critics)
