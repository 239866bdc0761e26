"""Plays a policy for a number of episodes, in an env that is ready for it."""

import math
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from torchspecs._compat.python import warn_caller
from torchspecs.diagnostics.columns import RENAMED
from torchspecs.envs.base import Layer, Layered
from torchspecs.envs.collect import collect, done_envs
from torchspecs.envs.registry import simulation_of
from torchspecs.envs.seating import seating_of
from torchspecs.evaluation.constraint_figures import illegal_actions
from torchspecs.evaluation.restarting import TicketedEpisodes, Tickets
from torchspecs.evaluation.scores import (
    Evaluation as Evaluation,
    mean,
    means_by_key,
    means_by_mission,
    standard_error,
)
from torchspecs.evaluation.step_limits import declared_step_limit
from torchspecs.evaluation.tally import Endings, Episode, GroupEpisodes
from torchspecs.games.opponents.base import Opponent, RandomOpponent
from torchspecs.games.opponents.seats import Seats, seated
from torchspecs.games.outcomes import record, results_by_seat, returns_by_game, seem_a_team
from torchspecs.missions.env import numbering_of, taking_turns
from torchspecs.observations.wrapper import before_selection
from torchspecs.policy.base import mask_source
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import groups_of
from torchspecs.spec.tensordicts import as_tensordict
from torchspecs.tasks.task import StepFigures
from torchspecs.torchrl.envs.engine import env_of
from torchspecs.torchrl.policies.base import Policy, act_of

# An env with no time limit may loop forever under a greedy policy.
MAX_EPISODE_STEPS = 10_000
# A declared limit beyond this stands for "none".
_LONGEST_DECLARED_LIMIT = 1_000_000
_MIN_EPISODES_TO_STOP_EARLY = 16
_MOVES, _LEAST_REPEATS = "_moves", 5
# Episodes are counted batch by batch. Batches grow, so that few steps are played beyond the need.
_STEPS_PER_SPARE_STEP, _FRAMES_PER_BATCH = 8, 2048


class _Watcher(Layer):
    """Counts each env's episodes, and shows `on_step` each step before any reset."""

    def __init__(self, env: EnvBase, on_step: Callable[[TensorDictBase], None] | None) -> None:
        self.episodes = torch.zeros(env.batch_size, dtype=torch.int64, device=env.device)
        self._on_step = on_step

    def before_step(self, actions: Batch) -> Batch:
        self._actions = actions
        return actions

    def after_step(self, state: Batch, which: Tensor | None) -> Batch:
        done = done_envs(state) if "done" in state else None
        if done is not None:
            self.episodes = self.episodes + done
        if self._on_step:
            self._on_step(as_tensordict(self._actions).update({"next": as_tensordict(state)}))
        return state


def evaluate(
    env: EnvBase,
    policy: Policy,
    episodes: int,
    *,
    figures: StepFigures | None = None,
    stop_below: float | None = None,
    enough: Callable[[int, int], bool] | None = None,
    on_step: Callable[[TensorDictBase], None] | None = None,
    greedy: bool = True,
    opponent: Opponent | None = None,
    finds_repeats: bool = True,
) -> Evaluation:
    """Play `episodes` episodes, in rounds of one per env.

    It stops after an earlier round if the mean is clearly under `stop_below`, or if
    `enough(frames, episodes)` is true. In a game, the `opponent` is by default a random one.
    """
    watcher = _Watcher(env, on_step)
    stepped = Layered(env_of(env, shows_endings=on_step is not None), watcher)
    size, endings = env.batch_size.numel(), Endings()
    quota = (episodes - torch.arange(size, device=env.device) + size - 1) // size
    simulation, source, numbering = simulation_of(env), mask_source(env, policy), numbering_of(env)
    groups = groups_of(env).values()
    tickets = Tickets(groups, episodes) if simulation.never_ends else None
    track = partial(TicketedEpisodes, tickets) if tickets else GroupEpisodes
    trackers = [track(group, quota, endings, has_missions=bool(numbering)) for group in groups]
    if opponent is None and seating_of(env).is_contest:
        opponent = RandomOpponent(env)
    if opponent is not None:
        policy = seated(policy, Seats(opponent), lambda: watcher.episodes)
    may_repeat = greedy and opponent is not None and opponent.is_policy
    finished: list[Episode] = []
    steps = illegal = round_start = rounds = 0
    complete, longest = True, 1 if on_step else max(_FRAMES_PER_BATCH // size, 1)
    limit = MAX_EPISODE_STEPS
    exploration = ExplorationType.DETERMINISTIC if greedy else ExplorationType.RANDOM
    with torch.no_grad(), taking_turns(env), ExitStack() as stack:
        state = stepped.reset()
        stack.enter_context(simulation.reading_infos(endings.put))
        stack.enter_context(set_exploration_type(exploration))
        while any(tracker.needs_more(as_tensordict(state)) for tracker in trackers):
            if steps - round_start == MAX_EPISODE_STEPS:  # Asking may build another env.
                declared = min(declared_step_limit(env), _LONGEST_DECLARED_LIMIT)
                limit = max(limit, declared + 1)  # An env that resets itself takes a step for that.
            left = round_start + limit - steps
            if not left:
                finished += _cut_at_the_limit(trackers, rounds, limit)
                break
            count = min(max(steps // _STEPS_PER_SPARE_STEP, 1), longest, left)
            collected, state = collect(stepped, act_of(policy), count, state)
            batch = as_tensordict(collected)  # TRANSITION
            steps += count
            games = _games_before(batch, watcher.episodes)
            by_step = figures(before_selection(env, batch)) if figures else {}
            if tickets:
                tickets.deal(batch)
            for tracker in trackers:
                illegal += illegal_actions(tracker.group, batch)
                own = {_MOVES: batch.get(tracker.group.active_key)} if may_repeat else {}
                finished += tracker.add(batch, by_step | own, games)
            if (fewest := _rounds_played(trackers, quota)) > rounds:
                rounds, round_start = fewest, steps
                below = stop_below is not None and _is_clearly_below(finished, stop_below)
                if below or (enough and enough(steps * size, rounds * size)):
                    complete = not any(
                        tracker.needs_more(as_tensordict(state)) for tracker in trackers
                    )
                    break
    if not complete:  # The envs that are ahead have had short episodes.
        finished = [each for each in finished if each.number < rounds]
        quota = quota.clamp(max=rounds)
    played = max(int(tracker.by_env().minimum(quota).sum()) for tracker in trackers)
    result = Evaluation(math.nan, played, steps * size, illegal, _complete=complete)
    result.mask_source = source
    result._games = returns_by_game(finished)
    if opponent is not None:
        _add_outcomes(result, opponent, finished)
    scored = [each for each in finished if each.scored]
    _score(result, env, scored, has_games=bool(watcher.episodes.any()))
    if may_repeat and finds_repeats and _is_one_game_repeated(scored):
        _drop_errors(result)
    if numbering is not None:
        returns = ((each.mission, each.totals["return"]) for each in scored)
        result.by_mission = means_by_mission(numbering, returns)
    return result


def _rounds_played(trackers: list[GroupEpisodes], quota: Tensor) -> int:
    """The fewest episodes that an env has played, among those that have more to play."""
    played = torch.stack([tracker.by_env() for tracker in trackers])
    return int(torch.where(played < quota, played, quota.max()).min())


def _cut_at_the_limit(trackers: list[GroupEpisodes], rounds: int, limit: int) -> list[Episode]:
    # The text has no count, so that a run's many evaluations show it once.
    warn_caller(
        f"An episode did not end within {limit:,} steps, so the evaluation stopped and its mean"
        ' return is NaN, which meets no target. The figure "return_so_far" has what was earned.'
        " Give the env a step limit, as with Gymnasium's TimeLimit(env, steps) or TorchRL's"
        f" StepCounter(steps). Up to {_LONGEST_DECLARED_LIMIT:,} are played in full."
    )
    # The other envs are in episodes that began later.
    return [each for tracker in trackers for each in tracker.cut(tracker.by_env() <= rounds)]


def _score(result: Evaluation, env: EnvBase, finished: list[Episode], *, has_games: bool) -> None:
    """Fill in what follows from the episodes."""
    returns = [each.totals["return"] for each in finished]
    # In an env that never ends, as in Unity, only the agents have episodes.
    samples = [(each.env, each.game if has_games else each.number) for each in finished]
    result.mean_return, result.standard_error = mean(returns), standard_error(returns, samples)
    by_group = means_by_key((each.group, each.totals["return"]) for each in finished)
    names = (name or "agent" for name in groups_of(env))
    result.by_group = {name: by_group[name] for name in names if name in by_group}
    own = means_by_key(pair for each in finished for pair in each.totals.items())
    own = {name: value for name, value in own.items() if name not in ("return", _MOVES)}
    if result.outcomes:
        own["win_rate"] = result.outcomes["win_rate"]
    if any(each.cut for each in finished):
        own["return_so_far"] = mean([each.sums["return"] for each in finished])
    told = means_by_key(pair for each in finished for pair in each.info.items())
    result.figures = own | {RENAMED + n if n in own else n: value for n, value in told.items()}
    pairs = list(zip(samples, finished, strict=True))
    result._returns = means_by_key((sample, each.sums["return"]) for sample, each in pairs)
    result.cut_episodes = len({sample for sample, each in pairs if each.cut})
    faulty = {sample for sample, each in pairs if not math.isfinite(each.sums["return"])}
    result.nonfinite_episodes = len(faulty)
    if faulty:
        warn_caller(
            "The env gave a reward that is NaN or infinite during an evaluation, so the mean return"
            " is not a finite number. Check the reward for a division by zero or an overflow."
        )


def _games_before(batch: TensorDictBase, episodes: Tensor) -> Tensor:
    """How many episodes each env had finished before each step of the newest batch."""
    total = episodes.reshape(-1, 1)
    if (done := batch.get(("next", "done"), None)) is None:
        return total.expand(batch.shape)
    done = done.reshape(*batch.shape, -1).any(-1)
    return total.to(done.device) - done.flip(1).cumsum(1).flip(1)


def _is_clearly_below(finished: list[Episode], target: float) -> bool:
    returns = [episode.sums["return"] for episode in finished if episode.scored]
    if len(returns) < _MIN_EPISODES_TO_STOP_EARLY:
        return False
    # Use quantiles, so that outliers do not widen the margin.
    low, *_, high = statistics.quantiles(returns, n=6)
    return mean(returns) + (high - low) / math.sqrt(len(returns)) < target


def _add_outcomes(result: Evaluation, opponent: Opponent, finished: list[Episode]) -> None:
    is_team = opponent.games.is_cooperative if opponent.games else None
    if is_team is None:
        is_team = seem_a_team(result._games, against_random=isinstance(opponent, RandomOpponent))
    if is_team is None:
        warn_caller(
            "All players got the same return in every game, which may be a team's result or a draw,"
            ' so wins and losses are left out. Add "cooperative": True to the env\'s `metadata` for'
            ' a team, or "cooperative": False for rivals.'
        )
        return
    results = results_by_seat(finished, is_team=is_team)
    names = opponent.group_map
    for name, group in opponent.groups.items():
        for place in range(group.agent_shape[0]):
            if some := results.get((name, place)):
                seat = names[name][place] if name in names else f"{name}_{place}"
                result.by_seat[str(seat)] = record(some)
    result.outcomes = record([one for some in results.values() for one in some])


def _is_one_game_repeated(scored: list[Episode]) -> bool:
    """Two greedy policies play the same game over and over, unless chance has a part in it."""
    seats = {(each.group, each.agent) for each in scored}
    games = {(each.group, each.agent, each.sums[_MOVES], each.sums["return"]) for each in scored}
    return len(games) == len(seats) and len(scored) >= _LEAST_REPEATS * len(seats)


def _drop_errors(result: Evaluation) -> None:
    result.standard_error = math.nan
    for shares in (result.outcomes, *result.by_seat.values()):
        shares.update({name: math.nan for name in shares if name.endswith("_error")})
    warn_caller(
        "Both players are greedy, and each seat's games all had the same length and result. They"
        " are probably one game repeated, so the standard errors are NaN. For varied games, let"
        " both sample: greedy=False, or --sample."
    )
