"""From the argument `opponent` to the one who plays."""

from dataclasses import dataclass

from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase

from torchspecs._arguments import unfitting_signature
from torchspecs.envs.seating import seating_of
from torchspecs.errors import RunError, SetupError
from torchspecs.evaluation.policy_env import check_policy_fits
from torchspecs.games.opponents.base import FunctionOpponent, MoveFunction, Opponent, RandomOpponent
from torchspecs.games.opponents.names import PLAIN, SEARCHES, is_name, is_text, spelled
from torchspecs.games.opponents.policies import PolicyOpponent
from torchspecs.games.opponents.pool import Pool, past_copies
from torchspecs.games.opponents.searching import Mcts, Minimax
from torchspecs.storage.folder import RunFolder
from torchspecs.storage.loading import load
from torchspecs.torchrl.policies.base import PolicyBase


@dataclass(frozen=True)
class OpponentConfig:
    """An opponent that is not yet tied to an env, and can be sent to a worker.

    Attributes:
        name: What messages call it.
        player: "random" or a search, a function, policies, or the pool of a run in training.
    """

    name: str
    player: str | MoveFunction | list[TensorDictModuleBase] | Pool

    @property
    def pool(self) -> Pool | None:
        return self.player if isinstance(self.player, Pool) else None

    def build(self, env: EnvBase) -> Opponent:
        """The opponent for this env."""
        if isinstance(self.player, Pool):
            return PolicyOpponent(env, self.name, self.player.players)
        if isinstance(self.player, list):
            return PolicyOpponent(env, self.name, self.player)
        if not isinstance(self.player, str):
            return FunctionOpponent(env, self.name, self.player)
        kind, _, size = self.player.partition(":")
        if kind == "minimax":
            return Minimax(env, self.name, int(size))
        if kind == "mcts":
            return Mcts(env, self.name, int(size))
        return RandomOpponent(env)


RANDOM = OpponentConfig("'random'", "random")


def resolve_opponent(opponent: object, policy: object, env: EnvBase) -> OpponentConfig | None:
    """The argument of `evaluate`, for a game against `policy` in envs like `env`."""
    if opponent is None:
        return None
    require_game(env, "an opponent")
    if is_text(opponent):
        return _named(spelled(opponent), policy, env)
    if isinstance(opponent, TensorDictModuleBase):
        return _other_policy(f"(a {type(opponent).__name__})", opponent, env)
    if not callable(opponent) or isinstance(opponent, type):
        fix = " Of a result, pass its `policy`." if hasattr(opponent, "policy") else ""
        raise SetupError(
            f"opponent is {opponent!r:.60}; expected one of {[*PLAIN, *SEARCHES]}, a run"
            " folder, a policy, or a function from an observation and a mask to an"
            f" action.{fix}"
        )
    name = repr(getattr(opponent, "__name__", type(opponent).__name__))
    signature = unfitting_signature(opponent, 2)
    if signature is not None:
        raise SetupError(
            f"the opponent {name} is called with two arguments, as `policy.act` is, and returns an"
            f" action: def opponent(observation, mask). This one takes {signature}."
        )
    return OpponentConfig(name, opponent)


def resolve_training_opponent(
    opponent: object, policy: PolicyBase, env: EnvBase
) -> OpponentConfig | None:
    """The argument of `train`. With None as the result, the learner plays every seat."""
    name = opponent if isinstance(opponent, str) else None
    if name == "self":
        return None
    if name == "pool":
        require_game(env, "an opponent")
        return OpponentConfig("'pool'", Pool(policy))
    return resolve_opponent(opponent, policy, env)


def _named(text: str, policy: object, env: EnvBase) -> OpponentConfig:
    name = repr(text)
    if text == "self":
        if not isinstance(policy, TensorDictModuleBase):
            raise SetupError('opponent="self" needs a policy that is a module. Name another.')
        return OpponentConfig(name, [policy])
    if text == "pool":
        return OpponentConfig(name, list(past_copies(policy)))
    if is_name(text):
        return OpponentConfig(name, text)
    try:
        return _other_policy(name, load(text), env)
    except RunError as error:
        raise RunError(f"cannot load the opponent: {error}") from error


def _other_policy(name: str, policy: TensorDictModuleBase, env: EnvBase) -> OpponentConfig:
    if isinstance(policy, PolicyBase):
        try:
            check_policy_fits(policy, env, has_own_memory=True)
        except SetupError as error:
            raise SetupError(f"the opponent {name} cannot play here: {error}") from error
    return OpponentConfig(name, [policy])


def require_game(env: EnvBase, what: str) -> None:
    """Raise unless the env has seats to hand out."""
    if seating_of(env).games is None:
        raise SetupError(
            f"{what} needs a game of two or more players, from PettingZoo, OpenSpiel or EnvPool,"
            " and this env is none. To make your game one, write it as a PettingZoo env."
        )


def refuse_own_folder(opponent: str | None, folder: RunFolder) -> None:
    """Raise if a run would write over the opponent that a resume has to load again."""
    if not opponent or is_name(opponent):
        return
    if RunFolder(opponent).path.resolve() == folder.path.resolve():
        raise SetupError(
            f"the opponent is in {folder.path}, which this run would replace. Train into another"
            ' folder, with `init` to start from the same weights, or use opponent="pool".'
        )
