"""Plays the greedy policy for a number of episodes."""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from torchspecs.actions.groups import Group, groups_of
from torchspecs.actions.limits import where_rows
from torchspecs.envs.registry import simulation_of
from torchspecs.envs.wrapped import layers
from torchspecs.losses.advantage import agent_flags
from torchspecs.policies.base import mask_source
from torchspecs.tasks.task import StepFigures
from torchspecs.training.episodes import EpisodeSums, mask_figures
from torchspecs.training.rollouts import Policy, Rollouts, rollouts_of
from torchspecs.training.scores import Evaluation as Evaluation, mean, means_by_key, standard_error

# An env with no time limit may loop forever under a greedy policy.
MAX_EPISODE_STEPS = 10_000
_MIN_EPISODES_TO_STOP_EARLY = 16
# Episodes are counted batch by batch. Batches grow, so that few steps are played beyond the need.
_STEPS_PER_SPARE_STEP, _FRAMES_PER_BATCH = 8, 2048
_SCORED = "plays_the_policy"


class _Episode(NamedTuple):
    """One agent's episode. `number` counts the agent's earlier ones, and `game` its env's."""

    group: str
    env: int
    game: int
    number: int
    cut: bool
    mission: tuple[int, ...]
    sums: dict[str, float]


class _GroupEpisodes:
    """Tracks one group's episodes. Every agent of every env plays the same number of them.

    Taking the first episodes to end would favour short ones.
    """

    def __init__(self, group: Group, quota: Tensor, *, has_missions: bool) -> None:
        self.group, self.sums = group, EpisodeSums(group)
        self._mission_keys = [group.key("mission"), group.key("scenario")] if has_missions else []
        self.quota = quota.reshape(quota.shape + (1,) * len(group.agent_shape))
        self.played = quota.new_zeros(len(quota), *group.agent_shape)

    def add(
        self, batch: TensorDictBase, figures: dict[str, Tensor], games: Tensor, *, cut: bool
    ) -> list[_Episode]:
        """The episodes that end in an `[envs, time]` batch, and count.

        `games` is the number of episodes that each env had finished before each step.
        """
        ended, sums = self.sums.add(batch, figures, cut=cut)
        if not ended.any():
            return []
        numbers = self.played + ended.cumsum(0) - 1
        self.played = numbers[-1] + 1
        counted = ended & (numbers < self.quota)
        if (scored := batch.get(self.group.key(_SCORED), None)) is not None:
            counted &= scored.transpose(0, 1)
        entries = (batch.get(key, None) for key in self._mission_keys)
        missions = [entry.transpose(0, 1) for entry in entries if entry is not None]
        chosen = [entry[counted].tolist() for entry in missions]
        totals = {name: total[counted].tolist() for name, total in sums.items()}
        times, envs = counted.nonzero(as_tuple=True)[:2]
        done = agent_flags(self.group, batch.get("next"), "done").transpose(0, 1)
        columns = envs, games[envs, times], numbers[counted], ~done[counted]
        return [
            _Episode(
                self.group.name or "agent",
                *(env, game, number, unfinished),
                tuple(c[i] for c in chosen),
                {n: t[i] for n, t in totals.items()},
            )
            for i, (env, game, number, unfinished) in enumerate(
                zip(*(column.tolist() for column in columns), strict=True)
            )
        ]

    def by_env(self) -> Tensor:
        """The episodes that each env has finished."""
        return self.played.reshape(len(self.played), -1).amax(-1)

    def needs_more(self, td: TensorDictBase) -> bool:
        """Whether an agent that is playing, or about to, has not finished its quota."""
        active = td.get(self.group.active_key, None)
        if active is None:
            return bool((self.played < self.quota).any())
        playing = active.reshape(self.played.shape) | self.sums.started
        if not playing.any():  # Between two episodes, as in Unity.
            return bool((self.by_env() < self.quota.flatten()).any())
        return bool(((self.played < self.quota) & playing).any())


@torch.no_grad()
def evaluate(
    env: EnvBase,
    policy: Policy,
    episodes: int,
    *,
    figures: StepFigures | None = None,
    stop_below: float | None = None,
    enough: Callable[[int, int], bool] | None = None,
    on_step: Callable[[TensorDictBase], None] | None = None,
) -> Evaluation:
    """Play `episodes` greedy episodes, in rounds of one per env.

    It stops after an earlier round if the mean is clearly under `stop_below`, or if
    `enough(frames, episodes)` is true.
    """
    rollouts, size, groups = rollouts_of(env, on_step), env.batch_size.numel(), groups_of(env)
    rollouts.reset()
    quota = (episodes - torch.arange(size, device=env.device) + size - 1) // size
    # The classes are asked: the workers of a ParallelEnv die of an unknown attribute.
    has_missions = any(hasattr(type(layer), "mission_name") for layer in layers(env))
    trackers = [
        _GroupEpisodes(group, quota, has_missions=has_missions) for group in groups.values()
    ]
    against_random, source = simulation_of(env).turn_based, mask_source(env, policy)
    if against_random:
        policy = _with_random_opponents(env, policy, rollouts)
    finished: list[_Episode] = []
    steps = illegal = round_start = rounds = 0
    complete, longest = True, 1 if on_step else max(_FRAMES_PER_BATCH // size, 1)
    while any(tracker.needs_more(rollouts.state) for tracker in trackers):
        left = round_start + MAX_EPISODE_STEPS - steps
        count = min(max(steps // _STEPS_PER_SPARE_STEP, 1), longest, left)
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            batch = rollouts.collect(policy, count)
        steps += count
        games, by_step = _games_before(batch, rollouts), figures(batch) if figures else {}
        for tracker in trackers:
            illegal += mask_figures(tracker.group, batch)[0]
            finished += tracker.add(batch, by_step, games, cut=count == left)
        fewest = min(int(tracker.by_env().min()) for tracker in trackers)
        if count == left:
            break
        if fewest > rounds:
            rounds, round_start = fewest, steps
            below = stop_below is not None and _is_clearly_below(finished, stop_below)
            if below or (enough and enough(steps * size, rounds * size)):
                complete = not any(tracker.needs_more(rollouts.state) for tracker in trackers)
                break
    if not complete:  # The envs that are ahead have had short episodes.
        finished = [each for each in finished if each.number < rounds]
        quota = quota.clamp(max=rounds)
    returns = [each.sums["return"] for each in finished]
    means = means_by_key(pair for each in finished for pair in each.sums.items())
    means.pop("return", None)
    if against_random:
        means["win_rate"] = mean([float(value > 0) for value in returns])
    # In an env that never ends, as in Unity, only the agents have episodes.
    has_games = bool(rollouts.episodes.any())
    samples = [(each.env, each.game if has_games else each.number) for each in finished]
    by_group = means_by_key((each.group, each.sums["return"]) for each in finished)
    return Evaluation(
        mean_return=mean(returns),
        episodes=max(int(tracker.by_env().minimum(quota).sum()) for tracker in trackers),
        frames=steps * size,
        illegal_actions=illegal,
        figures=means,
        by_mission=_by_mission(env, finished) if has_missions else {},
        complete=complete,
        standard_error=standard_error(returns, samples),
        mask_source=source,
        by_group={n: by_group[n] for n in (name or "agent" for name in groups) if n in by_group},
        cut_episodes=len({s for s, each in zip(samples, finished, strict=True) if each.cut}),
        nonfinite_episodes=len(
            {s for s, value in zip(samples, returns, strict=True) if not math.isfinite(value)}
        ),
    )


def _games_before(batch: TensorDictBase, rollouts: Rollouts) -> Tensor:
    """How many episodes each env had finished before each step of the newest batch."""
    total = torch.tensor(rollouts.episodes, device=batch.device).unsqueeze(-1)
    if (done := batch.get(("next", "done"), None)) is None:
        return total.expand(batch.shape)
    done = done.reshape(*batch.shape, -1).any(-1)
    return total.to(done.device) - done.flip(1).cumsum(1).flip(1)


def _by_mission(env: EnvBase, finished: list[_Episode]) -> dict[str, float]:
    returns = means_by_key((each.mission, each.sums["return"]) for each in finished)
    return {env.mission_name(*key): returns[key] for key in sorted(returns)}


def _is_clearly_below(finished: list[_Episode], target: float) -> bool:
    returns = [episode.sums["return"] for episode in finished]
    if len(returns) < _MIN_EPISODES_TO_STOP_EARLY:
        return False
    # Use quantiles, so that outliers do not widen the margin.
    low, *_, high = statistics.quantiles(returns, n=6)
    return mean(returns) + (high - low) / math.sqrt(len(returns)) < target


def _with_random_opponents(env: EnvBase, policy: Policy, rollouts: Rollouts) -> Policy:
    """Keep the policy's action for one player per game, in rotation; the others act randomly."""
    groups = groups_of(env).values()
    players = [math.prod(group.agent_shape) for group in groups]

    def act(td: TensorDictBase) -> TensorDictBase:
        random_td = env.rand_action(td.copy())
        td = policy(td)
        seats = (np.arange(td.numel()) + rollouts.episodes) % sum(players)
        scored = torch.eye(sum(players), dtype=torch.bool, device=env.device)[seats]
        for group, own in zip(groups, scored.split(players, dim=-1), strict=True):
            td.set(group.key(_SCORED), own := own.reshape(group.leading_shape(td)))
            for key in [*group.action_keys, group.mask_key]:
                if (value := td.get(key, None)) is not None:
                    td.set(key, where_rows(own, value, random_td.get(key)))
        return td

    return act
