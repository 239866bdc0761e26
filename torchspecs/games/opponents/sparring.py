"""The opponent of a run: in its training envs, in its workers and in its evaluations."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torchrl.envs import EnvBase

from torchspecs.errors import SetupError
from torchspecs.games.opponents.base import Opponent, RandomOpponent
from torchspecs.games.opponents.choice import Rival, require_game
from torchspecs.games.opponents.names import is_name
from torchspecs.games.opponents.pool import Pool, Weights
from torchspecs.games.opponents.seats import against
from torchspecs.policy.base import PolicyBase
from torchspecs.storage.folder import RunFolder


@dataclass(frozen=True)
class Sparring:
    """With no `rival`, the learner plays every seat."""

    rival: Rival | None = None
    pool: Pool | None = None

    @classmethod
    def of(cls, name: str | None, own: Any, policy: PolicyBase, env: EnvBase) -> "Sparring":
        """From the run's option, or from the function or policy that was given in its place."""
        if own is None and name in (None, "self"):
            return cls()
        if own is not None or name != "pool":
            return cls(Rival.of(name if own is None else own, policy, env))
        require_game(env, "an opponent")
        pool = Pool(policy)
        return cls(Rival("'pool'", pool.players), pool)

    def judge(self, env: EnvBase) -> Opponent | None:
        """Whom evaluations are against. A pool grows with the learner, and so shows no progress."""
        if self.pool:
            return RandomOpponent(env)
        return self.rival.in_env(env) if self.rival else None


def refuse_own_folder(name: str | None, folder: RunFolder) -> None:
    """Raise if a run would write over the opponent that a resume has to load again."""
    if name and not is_name(name) and RunFolder(name).path.resolve() == folder.path.resolve():
        raise SetupError(
            f"the opponent is in {folder.path}, which this run would replace. Train into another"
            ' folder, with `init` to start from the same weights, or use opponent="pool".'
        )


class Corner:
    """One process's side of the opponent.

    Args:
        inbox: Where a worker finds the pool's weights for each batch, as `<batch number>.pt`.
    """

    def __init__(self, rival: Rival | None, first_seat: int = 0, inbox: Path | None = None) -> None:
        self._rival, self._first_seat, self._inbox, self._batches = rival, first_seat, inbox, 0

    def around(self, env: EnvBase) -> EnvBase:
        """The env in which the learner has one seat."""
        if self._rival is None:
            return env
        look = self._look_for_weights if self._inbox else None
        return against(env, self._rival.in_env(env), self._first_seat, look)

    def load(self, weights: list[Weights]) -> None:
        """Give the pool's players their weights."""
        assert self._rival is not None
        for player, own in zip(self._rival.player, weights, strict=True):
            player.load_state_dict(own)

    def _look_for_weights(self) -> None:
        assert self._inbox is not None
        if (file := self._inbox / f"{self._batches}.pt").exists():
            self.load(torch.load(file, weights_only=True))
            self._batches += 1


class Outbox:
    """Writes what the `Corner` of each worker reads. Workers never run while it does."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._batches = folder, 0

    def send(self, weights: list[Weights]) -> None:
        """For the next batch."""
        (self._folder / f"{self._batches - 1}.pt").unlink(missing_ok=True)
        torch.save(weights, self._folder / f"{self._batches}.pt")
        self._batches += 1
