"""An evaluation with what a game adds: an opponent, a search, and the exploitability."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from torchspecs.envs.registry import simulation_of
from torchspecs.envs.seating import seating_of
from torchspecs.errors import SetupError
from torchspecs.evaluation.play import Evaluation, evaluate
from torchspecs.evaluation.tally import SCORED
from torchspecs.games.opponents.base import RandomOpponent
from torchspecs.games.opponents.choice import Rival
from torchspecs.games.opponents.searching import GuidedSearch
from torchspecs.games.outcomes import is_zero_sum
from torchspecs.games.search.exploitability import Decisions, small_tree
from torchspecs.policy.base import PolicyBase, actors_by_group, hooked_groups
from torchspecs.policy.inference.agents import chances
from torchspecs.policy.inference.rows import Given
from torchspecs.policy.q_policy import MaskedQPolicy
from torchspecs.simulators.openspiel.games import player_name
from torchspecs.spec.groups import groups_of
from torchspecs.spec.tensordicts import as_batch
from torchspecs.tasks.task import StepFigures
from torchspecs.torchrl.envs.wrapped import each_transform
from torchspecs.torchrl.masking.action_spec import RULE, mask_info
from torchspecs.torchrl.masking.transform import MaskTransform
from torchspecs.torchrl.policies.base import Policy
from torchspecs.training.rewards import refuse_false_returns

_TRIAL_EPISODES = 32
_TRIAL_FRAMES = 500


@dataclass(frozen=True)
class Contest:
    """How `policy` is to be evaluated. A `player` is that policy, or a function around it."""

    policy: Any
    rival: Rival | None = None
    simulations: int | None = None
    greedy: bool = True

    def player(self, env: EnvBase, player: Policy) -> Policy:
        """Who moves in the policy's seat."""
        if self.simulations is None:
            return player
        return _with_search(env, self.policy, self.simulations)

    def options(self, env: EnvBase) -> dict[str, Any]:
        """The keywords for `evaluate`."""
        return {"greedy": self.greedy, "opponent": self.rival and self.rival.in_env(env)}

    def evaluate(
        self, env: EnvBase, player: Policy, episodes: int, figures: StepFigures | None
    ) -> Evaluation:
        """Play all the episodes."""
        refuse_false_returns(env)
        options = {"figures": figures, **self.options(env)}
        result = evaluate(env, self.player(env, player), episodes, **options)
        if hides_a_contest(env, player, result):
            options["opponent"] = RandomOpponent(env)
            result = evaluate(env, self.player(env, player), episodes, **options)
        result.figures |= exploitability(env, self.policy, greedy=self.greedy)
        return result


def hides_a_contest(env: EnvBase, player: Policy, result: Evaluation) -> bool:
    """Whether one network has played every side of a zero-sum game, where any policy scores 0.

    Agents who act at once are often a team, so only the returns can tell. Copies of one policy
    may always draw, so a few more games are played with varied moves.
    """
    first, *others = groups_of(env).values()
    if others or not first.agent_shape or result.outcomes or not is_zero_sum(result._games):
        return False
    seating = seating_of(env)
    if seating.games is None or seating.is_contest or seating.games.is_cooperative:
        return False
    trial = evaluate(env, _varied(env, player), _TRIAL_EPISODES, greedy=False, enough=_is_enough)
    return is_zero_sum(trial._games) and any(map(any, trial._games))


def _varied(env: EnvBase, player: Policy) -> Policy:
    """Random moves under the mask that `player` leaves, unless only it knows which are legal."""
    if not isinstance(player, PolicyBase) or hooked_groups(player):
        return player
    return lambda td: env.rand_action(player(td))


def _is_enough(frames: int, episodes: int) -> bool:
    return frames >= _TRIAL_FRAMES


def _with_search(env: EnvBase, policy: Any, simulations: int) -> Policy:
    """The policy as the guide of a search. It moves in the seats that are marked `SCORED`."""
    if seating_of(env).games is None:
        raise SetupError(
            "`simulations` is for a game of two players, and this env is none. Leave it out."
        )
    search = GuidedSearch(env, policy, simulations)

    def act(td: TensorDictBase) -> TensorDictBase:
        state = as_batch(td)
        for group in search.groups.values():
            state[group.active_key] = state[group.active_key] & state[group.key(SCORED)]
        return td.update(dict(search.act(state)))

    return act


def exploitability(env: EnvBase, policy: Any, *, greedy: bool) -> dict[str, float]:
    """The figures of a small OpenSpiel game with hidden information; for any other, none."""
    games = simulation_of(env).games()
    if not (games and games.spiel and isinstance(policy, PolicyBase)):
        return {}
    actors = actors_by_group(policy)
    # These would have to be played along each history.
    has_past = any(actor.memory_keys for actor in actors.values())
    is_plain = all(isinstance(one, MaskTransform) for one in each_transform(env))
    if has_past or not is_plain or RULE in mask_info(env).sources.get("player", ()):
        return {}
    if (tree := small_tree(games.spiel)) is None:
        return {}

    def best(player: int, own: Decisions) -> np.ndarray:
        moves = policy.act(own.observations, own.masks, agent=player_name(player))
        return moves[:, None] == np.arange(own.masks.shape[1])

    def sampled(player: int, own: Decisions) -> np.ndarray:
        if isinstance(policy, MaskedQPolicy):
            uniform = own.masks / own.masks.sum(1, keepdims=True)
            return policy.epsilon * uniform + (1 - policy.epsilon) * best(player, own)
        given = Given(own.observations, own.masks, "allowed", None, None, None, None)
        return chances(actors, given, player_name(player))

    mixed = tree.exploitability(sampled)
    if not greedy:
        return {"exploitability": mixed}
    return {"exploitability": tree.exploitability(best), "sampled_exploitability": mixed}
