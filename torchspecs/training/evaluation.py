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
from torchspecs.envs.wrapped import layers
from torchspecs.losses.advantage import agent_rewards
from torchspecs.tasks.task import StepFigures
from torchspecs.training.episodes import EpisodeSums, mask_figures

# An env with no time limit may loop for ever under a greedy policy.
MAX_EPISODE_STEPS = 10_000
_FEWEST_TO_GIVE_UP = 16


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


def is_turn_based(env: EnvBase) -> bool:
    """Whether the env is a game in which agents move in turn."""
    return any(vars(layer).get("turn_based") for layer in layers(env))


class _Scorecard:
    """One group's finished episodes. Every agent of every env plays the same number of them.

    Taking the first episodes to end would favour short ones.
    """

    def __init__(self, group: Group, td: TensorDictBase, quota: Tensor) -> None:
        self.group, self.sums = group, EpisodeSums(group)
        self.quota = quota.reshape(quota.shape + (1,) * len(group.agent_shape))
        self.played = torch.zeros(group.leading_shape(td), dtype=torch.int64, device=quota.device)
        self.ours = torch.ones_like(self.played, dtype=torch.bool)
        self.records: dict[str, list[float]] = defaultdict(list)
        self.missions: list[tuple[int, int]] = []
        self.mission_returns: list[float] = []

    def add(self, td: TensorDictBase, figures: dict[str, Tensor], *, cut: bool) -> None:
        acts, done = self.sums.moves(td)
        paid = agent_rewards(self.group, td.get("next")).double()
        ended, sums = self.sums.add(acts, done | cut, {**figures, "return": paid})
        if not ended.any():
            return
        counted = ended & self.ours & (self.played < self.quota)
        self.played += ended
        if (mission := td.get(self.group.key("mission"), None)) is not None:
            scenario = td.get(self.group.key("scenario"), torch.zeros_like(mission))
            self.missions += zip(mission[counted].tolist(), scenario[counted].tolist(), strict=True)
            self.mission_returns += sums["return"][counted].tolist()
        for name, total in sums.items():
            self.records[name] += total[counted].tolist()

    def by_env(self) -> Tensor:
        """The episodes that each env has finished."""
        return self.played.reshape(self.quota.numel(), -1).amax(-1)

    def is_short(self, td: TensorDictBase) -> bool:
        """Whether an agent that is playing, or about to, still owes an episode."""
        playing = torch.as_tensor(td.get(self.group.active_key, True) | self.sums.begun)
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
    give_up_below: float | None = None,
    on_step: Callable[[TensorDictBase], None] | None = None,
) -> Evaluation:
    """Play `episodes` greedy episodes; fewer if the mean is clearly under `give_up_below`."""
    td, size = env.reset(), env.batch_size.numel()
    order = torch.arange(size, device=env.device).reshape(env.batch_size)
    quota = (episodes - order + size - 1) // size
    cards = [_Scorecard(group, td, quota) for group in groups_of(env).values()]
    against_random = is_turn_based(env)
    steps = illegal = round_ends_at = rounds = 0
    complete = True
    while any(card.is_short(td) for card in cards):
        chance = env.rand_action(td.copy()) if against_random else None
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            td = policy(td)
        if chance is not None:
            _seat_random_opponents(cards, td, chance, order)
        if on_step is None:
            step, td = env.step_and_maybe_reset(td)
        else:  # Before the reset, so that it can see how an episode ends.
            on_step(step := env.step(td))
            td = env.maybe_reset(env.step_mdp(step))
        steps += 1
        cut = steps - round_ends_at >= MAX_EPISODE_STEPS
        for card in cards:
            illegal += mask_figures(card.group, step)[0]
            card.add(step, figures(step) if figures else {}, cut=cut)
        if cut:
            break
        if (least := min(int(card.by_env().min()) for card in cards)) > rounds:
            rounds, round_ends_at = least, steps
            if give_up_below is not None and _is_hopeless(cards, give_up_below):
                complete = not any(card.is_short(td) for card in cards)
                break
    records = _pooled(cards)
    returns = records.pop("return", [math.nan])
    if against_random:
        records["win_rate"] = [float(value > 0) for value in returns]
    played = [card.by_env().minimum(quota.flatten()) for card in cards]
    return Evaluation(
        mean_return=statistics.fmean(returns),
        episodes=max(int(counts.sum()) for counts in played),
        frames=steps * size,
        illegal_actions=illegal,
        figures={name: statistics.fmean(values) for name, values in records.items()},
        return_by_mission=_return_by_mission(env, cards),
        complete=complete,
        standard_error=float(np.std(returns)) / math.sqrt(len(returns)),
    )


def _return_by_mission(env: EnvBase, cards: list[_Scorecard]) -> dict[str, float]:
    returns = defaultdict(list)
    for card in cards:
        for mission, value in zip(card.missions, card.mission_returns, strict=True):
            returns[mission].append(value)
    if not returns or not hasattr(env, "mission_name"):
        return {}
    return {env.mission_name(*key): statistics.fmean(returns[key]) for key in sorted(returns)}


def _pooled(cards: list[_Scorecard]) -> dict[str, list[float]]:
    records: dict[str, list[float]] = defaultdict(list)
    for card in cards:
        for name, values in card.records.items():
            records[name] += values
    return {name: values for name, values in records.items() if values}


def _is_hopeless(cards: list[_Scorecard], target: float) -> bool:
    returns = _pooled(cards).get("return", [])
    if len(returns) < _FEWEST_TO_GIVE_UP:
        return False
    # The spread of the middle of the returns: a few disasters earn no benefit of the doubt.
    low, *_, high = statistics.quantiles(returns, n=6)
    return statistics.fmean(returns) + (high - low) / math.sqrt(len(returns)) < target


def _seat_random_opponents(
    cards: list[_Scorecard], td: TensorDictBase, chance: TensorDictBase, order: Tensor
) -> None:
    """Leave the policy one seat of each game, a different one each time; the rest play `chance`."""
    seats = [math.prod(card.group.agent_shape) for card in cards]
    games = torch.stack([card.by_env() for card in cards]).amax(0).reshape(order.shape)
    ours = torch.nn.functional.one_hot((order + games) % sum(seats), sum(seats)).bool()
    for card, own in zip(cards, ours.split(seats, dim=-1), strict=True):
        card.ours = own.reshape(card.played.shape)
        for key in [*card.group.action_keys, card.group.mask_key]:
            if (value := td.get(key, None)) is not None:
                where = card.ours.reshape(card.ours.shape + (1,) * (value.ndim - card.ours.ndim))
                td.set(key, torch.where(where, value, chance.get(key)))
