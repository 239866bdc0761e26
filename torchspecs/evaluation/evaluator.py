"""Plays a policy for a number of episodes, in an env that is ready for it."""

import copy
import math
import statistics
from collections.abc import Callable, Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from torchspecs._compat.python import warn_caller
from torchspecs._devices import HOST, device_of
from torchspecs.envs.base import Env, Layer, Layered
from torchspecs.envs.collect import Act, collect
from torchspecs.envs.registry import simulation_of
from torchspecs.envs.seating import seating_of
from torchspecs.envs.transfer import acting_on
from torchspecs.errors import SetupError
from torchspecs.evaluation import results
from torchspecs.evaluation.constraint_figures import illegal_actions
from torchspecs.evaluation.episodes import Episode
from torchspecs.evaluation.figures import KnownFigures
from torchspecs.evaluation.scores import Evaluation, mean, means_by_mission
from torchspecs.evaluation.step_limits import declared_step_limit
from torchspecs.evaluation.tracker import EpisodeTracker, is_tracked
from torchspecs.games.opponents.base import Opponent, RandomOpponent
from torchspecs.games.opponents.config import OpponentConfig
from torchspecs.games.opponents.searching import GuidedSearch
from torchspecs.games.outcomes import is_zero_sum, returns_by_game
from torchspecs.games.search.policy_exploitability import exploitability_figures
from torchspecs.games.seats import Seats
from torchspecs.missions.env import numbering_of, taking_turns
from torchspecs.missions.numbering import MissionNames
from torchspecs.missions.renumbering import with_trained_numbers
from torchspecs.observations.wrapper import before_selection
from torchspecs.spec.batch import Batch, Key
from torchspecs.spec.groups import groups_of
from torchspecs.spec.tensordicts import as_tensordict
from torchspecs.tasks.task import StepFigures
from torchspecs.torchrl.envs.engine import env_of
from torchspecs.torchrl.policies.base import Policy, PolicyBase, act_of, hooked_groups, mask_source
from torchspecs.training.generators import seed_generators
from torchspecs.training.rewards import refuse_false_returns

# An env with no time limit may loop forever under a greedy policy.
MAX_EPISODE_STEPS = 10_000
# A declared limit beyond this stands for "none".
_LONGEST_DECLARED_LIMIT = 1_000_000
_MIN_EPISODES_TO_STOP_EARLY = 16
# Episodes are counted batch by batch. Batches grow, so that few steps are played beyond the need.
_STEPS_PER_SPARE_STEP = 8
_FRAMES_PER_BATCH = 2048
# The most that is spent on finding out whether agents who act at once are rivals.
_TRIAL_EPISODES = 32
_TRIAL_FRAMES = 500

# Whether to stop after a round, from the frames that were played and the episodes that count.
Enough = Callable[[int, int], bool]


class Evaluator:
    """A policy, an env, and how the one is to play in the other.

    Args:
        opponent: In a game, by default a random one.
        simulations: The policy guides a tree search of this size before each move.
        greedy: False samples the actions, those of an opposing policy too.
        trained_names: The policy's missions, if the env may number its own otherwise.
        figures: The task's figures for each step, which are summed over an episode.
    """

    def __init__(
        self,
        env: EnvBase,
        policy: Policy,
        *,
        opponent: OpponentConfig | None = None,
        simulations: int | None = None,
        greedy: bool = True,
        trained_names: MissionNames | None = None,
        figures: StepFigures | None = None,
    ) -> None:
        self.env = env
        self.policy = policy
        self.greedy = greedy
        self._device = device_of(policy, env.device or HOST)
        self._figures = figures
        self._known_figures = KnownFigures()
        self._groups = list(groups_of(env).values())
        if isinstance(policy, PolicyBase):
            self._player: Policy = with_trained_numbers(policy, env, trained_names or {})
        else:
            self._player = _with_checked_result(policy)

        seating = seating_of(env)
        self._opponent: Opponent | None = None
        if opponent is not None:
            self._opponent = opponent.build(env)
        elif seating.is_contest:
            self._opponent = RandomOpponent(env)
        self._may_be_rivals = (
            self._opponent is None
            and len(self._groups) == 1
            and seating.games is not None
            and not seating.games.is_cooperative
        )

        if simulations is not None and seating.games is None:
            raise SetupError(
                "`simulations` is for a game of two players, and this env is none. Leave it out."
            )
        self._search = None if simulations is None else GuidedSearch(env, policy, simulations)

    def exploration(self) -> set_exploration_type:
        """The context to play in."""
        kind = ExplorationType.DETERMINISTIC if self.greedy else ExplorationType.RANDOM
        return set_exploration_type(kind)

    def act(self) -> Act:
        """Who moves in the policy's seats. Call this within `exploration`."""
        search = self._search
        if search is None:
            return acting_on(self._device, act_of(self._player), self.env.device)
        return lambda state: state.like({**state, **search.act(state)})

    def evaluate(self, episodes: int, seed: int | None = None) -> Evaluation:
        """`play` all the episodes, with every check and figure that a user is to get."""
        refuse_false_returns(self.env)
        result = self.play(episodes, seed, finds_repeats=True)
        result.figures |= exploitability_figures(self.env, self.policy, greedy=self.greedy)
        return result

    def play(
        self,
        episodes: int,
        seed: int | None = None,
        *,
        stop_below: float | None = None,
        enough: Enough | None = None,
        finds_repeats: bool = False,
    ) -> Evaluation:
        """Play in rounds of one episode per env.

        Args:
            episodes: The most to count.
            seed: For the env and the global generators. With None they go on as they are.
            stop_below: Stop after a round if the mean return is clearly under this.
            enough: Stop after a round if this says so.
            finds_repeats: Give no standard errors for one game that is played over and over.
        """

        def is_enough(frames: int, counted: int, finished: Sequence[Episode]) -> bool:
            if stop_below is not None and _is_clearly_below(finished, stop_below):
                return True
            return enough is not None and enough(frames, counted)

        def played() -> Evaluation:
            if seed is not None:
                self.env.set_seed(seed)
                seed_generators(seed)
            return self._play(episodes, is_enough, finds_repeats=finds_repeats)

        result = played()
        if self._may_be_rivals:
            self._may_be_rivals = False
            if self._are_rivals(result):
                self._opponent = RandomOpponent(self.env)
                result = played()
        return result

    def watch(self, watcher: Layer) -> None:
        """Play one episode of the first env. `watcher` sees both sides' moves, and how it ends."""
        self._play(1, lambda *_: False, watcher=watcher)

    def _are_rivals(self, result: Evaluation) -> bool:
        """Whether one network has played every side of a zero-sum game, where any policy scores 0.

        Agents who act at once are often a team, so only the returns can tell. Copies of one policy
        may always draw, so a few more games are played with varied moves.
        """
        if not is_zero_sum(result.game_returns):
            return False
        trial = copy.copy(self)
        trial.greedy = False
        trial._figures = None
        # Only a hook, or a policy that is not ours, knows which moves are legal for it.
        if isinstance(self.policy, PolicyBase) and not hooked_groups(self.policy):
            trial._device = self.env.device or HOST
            trial._player = self._act_at_random
        games = trial.play(_TRIAL_EPISODES, enough=lambda frames, _: frames >= _TRIAL_FRAMES)
        return is_zero_sum(games.game_returns) and any(map(any, games.game_returns))

    def _act_at_random(self, td: TensorDictBase) -> TensorDictBase:
        """Random actions, beside all else that the policy writes."""
        acted = self._player(td.to(self._device))
        return self.env.rand_action(acted.to(td.device))

    def _play(
        self,
        episodes: int,
        is_enough: Callable[[int, int, Sequence[Episode]], bool],
        *,
        watcher: Layer | None = None,
        finds_repeats: bool = False,
    ) -> Evaluation:
        env = self.env
        # First, since it starts the workers of a SerialEnv, which the questions below then reach.
        layered = self._layered(watcher)
        num_envs = env.batch_size.numel()
        simulation = simulation_of(env)
        numbering = numbering_of(env)
        opposes_a_policy = self._opponent is not None and self._opponent.is_policy
        finds_repeats = finds_repeats and self.greedy and opposes_a_policy
        tracker = EpisodeTracker(
            self._groups,
            num_envs,
            episodes,
            never_ends=simulation.never_ends,
            has_missions=numbering is not None,
            counts_moves=finds_repeats,
        )
        result = Evaluation(math.nan, episodes=0, frames=0, illegal_actions=0)
        longest_batch = 1 if watcher else max(_FRAMES_PER_BATCH // num_envs, 1)
        limit = MAX_EPISODE_STEPS
        steps = 0
        rounds = 0
        round_start = 0

        with torch.no_grad(), taking_turns(env):
            state = layered.reset()
            with simulation.reading_infos(tracker.report), self.exploration():
                act = self.act()
                while tracker.needs_more(state):
                    if steps - round_start == MAX_EPISODE_STEPS:  # Asking may build another env.
                        limit = _step_limit(env)
                    left = round_start + limit - steps
                    if left == 0:
                        _warn_of_an_endless_episode(limit)
                        tracker.cut(rounds)
                        break
                    count = min(max(steps // _STEPS_PER_SPARE_STEP, 1), longest_batch, left)
                    batch, state = collect(layered, act, count, state, keep=self._is_read)
                    steps += count
                    figures = self._step_figures(batch)
                    batch = batch.to(HOST)
                    tracker.add(batch, figures)
                    for group in self._groups:
                        result.illegal_actions += illegal_actions(group, batch)

                    played = tracker.rounds()
                    if played > rounds:
                        rounds = played
                        round_start = steps
                        if is_enough(steps * num_envs, rounds * num_envs, tracker.finished):
                            result.is_complete = not tracker.needs_more(state)
                            break

        if not result.is_complete:
            tracker.keep_only(rounds)
        result.episodes = tracker.episodes()
        result.frames = steps * num_envs
        result.mask_source = mask_source(env, self.policy)
        own = self._add_scores(result, tracker)
        if finds_repeats:
            results.drop_errors_if_repeated(result, own)
        if numbering is not None:
            returns = [(each.mission, each.totals["return"]) for each in own]
            result.by_mission = means_by_mission(numbering, returns)
        return result

    def _add_scores(self, result: Evaluation, tracker: EpisodeTracker) -> list[Episode]:
        """Fill in what follows from the episodes, and return the policy's own."""
        result.game_returns = returns_by_game(tracker.finished)
        if self._opponent is not None:
            results.add_outcomes(result, tracker.finished, self._opponent)
        own = [each for each in tracker.finished if each.is_policys]
        results.add_returns(result, own, self._groups, has_games=bool(tracker.games.any()))
        results.add_figures(result, own, self._known_figures)
        return own

    def _layered(self, watcher: Layer | None) -> Env:
        env = env_of(self.env, shows_endings=watcher is not None)
        if watcher is not None:
            env = Layered(env, watcher)
        return env if self._opponent is None else Layered(env, Seats(self._opponent))

    def _is_read(self, key: Key) -> bool:
        """Whether a batch needs this entry. A task's figures may read any."""
        if self._figures is not None or is_tracked(key):
            return True
        return any(key in group.action_keys or key in group.limit_keys for group in self._groups)

    def _step_figures(self, batch: Batch) -> dict[str, Tensor]:
        if self._figures is None:
            return {}
        figures = self._figures(before_selection(self.env, as_tensordict(batch)))
        return {name: value.cpu() for name, value in figures.items()}


def _with_checked_result(policy: Policy) -> Policy:
    """Another's policy, which may return nothing, or a new tensordict with the actions alone."""

    def checked(td: TensorDictBase) -> TensorDictBase | None:
        result = policy(td)
        if not isinstance(result, TensorDictBase | None):
            raise SetupError(
                f"the policy returned a {type(result).__name__}; expected the tensordict, with the"
                ' actions written into it, as in `lambda td: td.set("action", action)`.'
            )
        return result

    return checked


def _step_limit(env: EnvBase) -> int:
    declared = min(declared_step_limit(env), _LONGEST_DECLARED_LIMIT)
    # An env that resets itself takes a step for that.
    return max(MAX_EPISODE_STEPS, declared + 1)


def _warn_of_an_endless_episode(limit: int) -> None:
    # The text has no count, so that a run's many evaluations show it once.
    warn_caller(
        f"An episode did not end within {limit:,} steps, so the evaluation stopped and its mean"
        ' return is NaN, which meets no target. The figure "return_so_far" has what was earned.'
        " Give the env a step limit, as with Gymnasium's TimeLimit(env, steps) or TorchRL's"
        f" StepCounter(steps). Up to {_LONGEST_DECLARED_LIMIT:,} are played in full."
    )


def _is_clearly_below(episodes: Sequence[Episode], target: float) -> bool:
    returns = [episode.sums["return"] for episode in episodes if episode.is_policys]
    if len(returns) < _MIN_EPISODES_TO_STOP_EARLY:
        return False
    # Use quantiles, so that outliers do not widen the margin.
    low, *_, high = statistics.quantiles(returns, n=6)
    return mean(returns) + (high - low) / math.sqrt(len(returns)) < target
