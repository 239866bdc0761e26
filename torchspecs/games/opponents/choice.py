"""From the argument `opponent` to the one who plays."""

from dataclasses import dataclass
from typing import Any

from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase

from torchspecs.envs.seating import seating_of
from torchspecs.errors import RunError, SetupError
from torchspecs.evaluation.policy_env import check_policy_fits
from torchspecs.games.opponents.base import (
    FunctionOpponent,
    Opponent,
    RandomOpponent,
    require_two_arguments,
)
from torchspecs.games.opponents.names import PLAIN, SEARCHES, is_name, is_text, spelled
from torchspecs.games.opponents.policies import PolicyOpponent
from torchspecs.games.opponents.pool import past_copies
from torchspecs.games.opponents.searching import Mcts, Minimax
from torchspecs.policy.base import PolicyBase
from torchspecs.storage.loading import load

_SEARCHERS = {"minimax": Minimax, "mcts": Mcts}


@dataclass(frozen=True)
class Rival:
    """An opponent that is not yet tied to an env, and can be sent to a worker.

    Attributes:
        player: A name, a function or a list of policies.
    """

    name: str
    player: Any

    @classmethod
    def of(cls, opponent: Any, policy: Any, env: EnvBase) -> "Rival":
        """`policy` is the one that it will play against, in envs like `env`."""
        require_game(env, "an opponent")
        if is_text(opponent):
            return cls._named(spelled(opponent), policy, env)
        if isinstance(opponent, TensorDictModuleBase):
            return cls(f"(a {type(opponent).__name__})", [opponent])._checked(env)
        if not callable(opponent) or isinstance(opponent, type):
            fix = " Of a result, pass its `policy`." if hasattr(opponent, "policy") else ""
            raise SetupError(
                f"opponent is {opponent!r:.60}; expected one of {[*PLAIN, *SEARCHES]}, a run"
                " folder, a policy, or a function from an observation and a mask to an"
                f" action.{fix}"
            )
        name = repr(getattr(opponent, "__name__", type(opponent).__name__))
        require_two_arguments(opponent, name)
        return cls(name, opponent)

    @classmethod
    def _named(cls, text: str, policy: Any, env: EnvBase) -> "Rival":
        if text == "self" and not isinstance(policy, TensorDictModuleBase):
            raise SetupError('opponent="self" needs a policy that is a module. Name another.')
        if text in ("self", "pool"):
            return cls(repr(text), past_copies(policy) if text == "pool" else [policy])
        if is_name(text):
            return cls(repr(text), text)
        try:
            return cls(repr(text), [load(text)])._checked(env)
        except RunError as error:
            raise RunError(f"cannot load the opponent: {error}") from error

    def _checked(self, env: EnvBase) -> "Rival":
        try:
            if isinstance(self.player[0], PolicyBase):
                check_policy_fits(self.player[0], env, has_own_memory=True)
        except SetupError as error:
            raise SetupError(f"the opponent {self.name} cannot play here: {error}") from error
        return self

    def in_env(self, env: EnvBase) -> Opponent:
        """The opponent for this env."""
        if isinstance(self.player, list):
            return PolicyOpponent(env, self.name, self.player)
        if not isinstance(self.player, str):
            return FunctionOpponent(env, self.name, self.player)
        kind, _, number = self.player.partition(":")
        if kind in _SEARCHERS:
            return _SEARCHERS[kind](env, self.name, int(number))
        return RandomOpponent(env)


def require_game(env: EnvBase, what: str) -> None:
    """Raise unless the env has seats to hand out."""
    if seating_of(env).games is None:
        raise SetupError(
            f"{what} needs a game of two or more players, from PettingZoo, OpenSpiel or EnvPool,"
            " and this env is none. To make your game one, write it as a PettingZoo env."
        )
