"""Past copies of the learner."""

import copy
from typing import Any
from weakref import WeakKeyDictionary

import torch

from torchspecs.errors import SetupError
from torchspecs.policy.base import PolicyBase, actors_of
from torchspecs.torchrl.losses.off_policy import materialise

Weights = dict[str, Any]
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
        self._policy, self.players = policy, [_frozen(policy) for _ in range(2)]
        self.copies = _copies[policy] = []
        self._batches, self._gap = 0, 1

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

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs."""
        return {"copies": self.copies, "batches": self._batches, "gap": self._gap}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`."""
        self.copies[:], self._batches, self._gap = state["copies"], state["batches"], state["gap"]


def keep_copies(policy: PolicyBase, stored: dict[str, Any] | None) -> None:
    """Note the pool of the run that a policy was loaded from."""
    if stored:
        _copies[policy] = stored["copies"]


def past_copies(policy: Any) -> list[PolicyBase]:
    """The pool of a policy's run."""
    if not (isinstance(policy, PolicyBase) and _copies.get(policy)):
        raise SetupError(
            'this policy has no pool. It needs a run that was trained with opponent="pool", and the'
            " policy as ts.train or ts.load gave it, not a copy. Or name another opponent."
        )
    players = [_frozen(policy) for _ in _copies[policy]]
    for player, weights in zip(players, _copies[policy], strict=True):
        player.load_state_dict(weights)
    return players


def _frozen(policy: PolicyBase) -> PolicyBase:
    """A copy without the critics."""
    critics = {id(actor.critic): None for actor in actors_of(policy)}
    return copy.deepcopy(policy, critics)
