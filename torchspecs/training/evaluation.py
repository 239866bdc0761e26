"""Plays the greedy policy for a number of episodes."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from torchspecs.actions.groups import Group, groups_of
from torchspecs.actions.limits import where_rows
from torchspecs.envs.registry import simulation_of
from torchspecs.losses.advantage import agent_rewards
from torchspecs.tasks.task import StepFigures
from torchspecs.training.episodes import EpisodeSums, mask_figures

# An env with no time limit may loop forever under a greedy policy.
MAX_EPISODE_STEPS = 10_000
_MIN_EPISODES_TO_STOP_EARLY = 16


@dataclass
class Evaluation:
    """Means over agents and episodes. In a turn-based game, of the policy against random play."""

    mean_return: float
    episodes: int
    frames: int
    illegal_actions: int
    figures: dict[str, float] = field(default_factory=dict)
    return_by_mission: dict[str, float] = field(default_factory=dict)
    complete: bool = True
    standard_error: float = 0.0


class _Finished:
    """The episodes that count, of all groups: each figure's sums, and the returns by mission."""

    def __init__(self) -> None:
        self.sums: dict[str, list[float]] = defaultdict(list)
        self.by_mission: dict[tuple[int, ...], list[float]] = defaultdict(list)


class _GroupEpisodes:
    """Tracks one group's episodes. Every agent of every env plays the same number of them.

    Taking the first episodes to end would favour short ones.
    """

    def __init__(self, group: Group, td: TensorDictBase, quota: Tensor, into: _Finished) -> None:
        self.group, self.sums, self._finished = group, EpisodeSums(group), into
        self.quota = quota.reshape(quota.shape + (1,) * len(group.agent_shape))
        self.played = torch.zeros(group.leading_shape(td), dtype=torch.int64, device=quota.device)
        self.scored = torch.ones_like(self.played, dtype=torch.bool)

    def add(self, td: TensorDictBase, figures: dict[str, Tensor], *, timed_out: bool) -> None:
        acts, done = self.sums.moves(td)
        reward = agent_rewards(self.group, td.get("next")).double()
        ended, sums = self.sums.add(acts, done | timed_out, {**figures, "return": reward})
        if not ended.any():
            return
        counted = ended & self.scored & (self.played < self.quota)
        self.played += ended
        if (mission := td.get(self.group.key("mission"), None)) is not None:
            scenario = td.get(self.group.key("scenario"), torch.zeros_like(mission))
            columns = (column[counted].tolist() for column in (mission, scenario, sums["return"]))
            for *numbers, value in zip(*columns, strict=True):
                self._finished.by_mission[tuple(numbers)].append(value)
        for name, total in sums.items():
            self._finished.sums[name] += total[counted].tolist()

    def by_env(self) -> Tensor:
        """The episodes that each env has finished."""
        return self.played.reshape(self.quota.numel(), -1).amax(-1)

    def needs_more(self, td: TensorDictBase) -> bool:
        """Whether an agent that is playing, or about to, has not finished its quota."""
        playing = torch.as_tensor(td.get(self.group.active_key, True) | self.sums.started)
        if not playing.any():  # Between two episodes, as in Unity.
            return bool((self.by_env() < self.quota.flatten()).any())
        return bool(((self.played < self.quota) & playing).any())


@torch.no_grad()
def evaluate(
    env: EnvBase,
    policy: Callable[[TensorDictBase], Any],
    episodes: int,
    *,
    figures: StepFigures | None = None,
    stop_below: float | None = None,
    on_step: Callable[[TensorDictBase], None] | None = None,
) -> Evaluation:
    """Play `episodes` greedy episodes; fewer if the mean is clearly under `stop_below`."""
    td, size, finished = env.reset(), env.batch_size.numel(), _Finished()
    order = torch.arange(size, device=env.device).reshape(env.batch_size)
    quota = (episodes - order + size - 1) // size
    trackers = [_GroupEpisodes(group, td, quota, finished) for group in groups_of(env).values()]
    against_random = simulation_of(env).turn_based
    steps = illegal = round_start = rounds = 0
    complete = True
    while any(tracker.needs_more(td) for tracker in trackers):
        random_td = env.rand_action(td.copy()) if against_random else None
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            td = policy(td)
        if random_td is not None:
            _use_random_opponents(trackers, td, random_td, order)
        if on_step is None:
            step, td = env.step_and_maybe_reset(td)
        else:  # Before the reset, so that it can see how an episode ends.
            on_step(step := env.step(td))
            td = env.maybe_reset(env.step_mdp(step))
        steps += 1
        timed_out = steps - round_start >= MAX_EPISODE_STEPS
        for tracker in trackers:
            illegal += mask_figures(tracker.group, step)[0]
            tracker.add(step, figures(step) if figures else {}, timed_out=timed_out)
        if timed_out:
            break
        if (fewest := min(int(tracker.by_env().min()) for tracker in trackers)) > rounds:
            rounds, round_start = fewest, steps
            if stop_below is not None and _is_clearly_below(finished.sums["return"], stop_below):
                complete = not any(tracker.needs_more(td) for tracker in trackers)
                break
    records = {name: values for name, values in finished.sums.items() if values}
    returns = records.pop("return", [math.nan])
    if against_random:
        records["win_rate"] = [float(value > 0) for value in returns]
    played = [tracker.by_env().minimum(quota.flatten()) for tracker in trackers]
    missions = sorted(finished.by_mission.items()) if hasattr(env, "mission_name") else []
    return Evaluation(
        mean_return=statistics.fmean(returns),
        episodes=max(int(counts.sum()) for counts in played),
        frames=steps * size,
        illegal_actions=illegal,
        figures={name: statistics.fmean(values) for name, values in records.items()},
        return_by_mission={env.mission_name(*key): statistics.fmean(v) for key, v in missions},
        complete=complete,
        standard_error=float(np.std(returns)) / math.sqrt(len(returns)),
    )


def _is_clearly_below(returns: list[float], target: float) -> bool:
    if len(returns) < _MIN_EPISODES_TO_STOP_EARLY:
        return False
    # Use quantiles, so that outliers do not widen the margin.
    low, *_, high = statistics.quantiles(returns, n=6)
    return statistics.fmean(returns) + (high - low) / math.sqrt(len(returns)) < target


def _use_random_opponents(
    trackers: list[_GroupEpisodes], td: TensorDictBase, random_td: TensorDictBase, order: Tensor
) -> None:
    """Keep the policy's action for one player per game, in rotation; the others act randomly."""
    players = [math.prod(tracker.group.agent_shape) for tracker in trackers]
    games = torch.stack([tracker.by_env() for tracker in trackers]).amax(0).reshape(order.shape)
    scored = torch.nn.functional.one_hot((order + games) % sum(players), sum(players)).bool()
    for tracker, own in zip(trackers, scored.split(players, dim=-1), strict=True):
        tracker.scored = own.reshape(tracker.played.shape)
        for key in [*tracker.group.action_keys, tracker.group.mask_key]:
            if (value := td.get(key, None)) is not None:
                td.set(key, where_rows(tracker.scored, value, random_td.get(key)))
