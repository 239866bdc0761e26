"""What the algorithms that learn from a replay buffer share."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import partial, reduce
from itertools import pairwise
from typing import Any, ClassVar, TypeVar

import torch
from rich.filesize import decimal
from torch import Tensor, nn
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode

from torchspecs._compat.python import warn_caller
from torchspecs._memory import require_memory
from torchspecs.algorithms.adam import ClippedAdam
from torchspecs.algorithms.base import Algorithm, Policy, for_updates
from torchspecs.algorithms.gradient import Backward, Figures, Gradient
from torchspecs.algorithms.replay.buffer import Replay, stored_sizes
from torchspecs.algorithms.replay.n_step import greedy_transitions, n_step_limits, window_rows
from torchspecs.algorithms.replay.scales import RewardScales
from torchspecs.algorithms.replay.turn_gaps import TurnGaps
from torchspecs.algorithms.steps import UNPADDED_KEY, GroupSteps, stand_ins_for
from torchspecs.algorithms.taken_names import refuse_taken_names
from torchspecs.algorithms.targets import Targets, materialise
from torchspecs.algorithms.td import TDSettings
from torchspecs.errors import SpecError, TorchSpecsError
from torchspecs.policy.actor import Actor
from torchspecs.policy.group_net import OUR_NETWORKS
from torchspecs.spec.batch import Batch
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.policies.base import actors_of
from torchspecs.training.options import Options

Module = TypeVar("Module", bound=nn.Module)
Drawn = TypeVar("Drawn", Batch, Tensor)

# The default buffer holds the whole run, up to these limits.
_MOST_FRAMES = 1_000_000
_MOST_BYTES = 2 * 10**9
# The default warm-up is this share of the run, up to this many frames.
_WARMUP_SHARE = 0.1
_MOST_WARMUP = 1000
# The steps of a sequence that are learned from, with and without a memory.
_RECURRENT_STEPS = 16
_TURN_STEPS = 8


def require_discrete(spec: Spec, algorithm: str) -> None:
    """Raise if an action has a continuous part."""
    for group in spec.groups.values():
        if group.spec.continuous_size:
            raise SpecError(
                f"{algorithm} is for discrete actions, and {group} has"
                f" {group.spec.continuous_size} continuous action dimensions. Use"
                ' algorithm="ppo", or create the env with discrete actions.'
            )


def with_random_biases(net: nn.Module) -> nn.Module:
    """Prepare one of our networks for learning Q-values, and leave any other as it is.

    With biases of 0, tanh layers give an odd function of standardised inputs. Such a net is slow to
    learn the offset that all values share, or that both directions of a deviation are bad.
    """
    if not isinstance(net, OUR_NETWORKS):
        return net
    for part in net.modules():
        if isinstance(part, nn.Sequential):
            for layer, after in pairwise(part):
                if isinstance(layer, nn.Linear) and isinstance(after, nn.Tanh):
                    nn.init.uniform_(layer.bias, -1, 1)
    return net


def moved_to_policy(actor: Actor, module: Module) -> Module:
    """Move a default critic or mixer to the device and dtype of the policy's net."""
    weight = next(actor.net.parameters(), None)
    return module.to(actor.spec.device) if weight is None else module.to(weight)


class OffPolicy(Algorithm[Policy]):
    """One loss per team, under one optimiser and on one buffer of raw steps.

    A minibatch holds single frames, or sequences once agents wait or if the policy has a memory.

    Attributes:
        n_step: The most steps that the target of a single frame covers.
        teams: The actors that share each loss.
        summary: The buffer's size, in words.
    """

    n_step: ClassVar[int] = 1

    def __init__(self, env: EnvBase, policy: Policy, options: Options) -> None:
        super().__init__(env, policy, options)
        self.actors = [for_updates(actor, self.device) for actor in actors_of(policy)]
        refuse_taken_names(self.actors, off_policy=True)
        self.teams = self._find_teams()
        for actor in self.actors:
            materialise(actor, actor.net, None)
        self._is_recurrent = any(actor.memory_keys for actor in self.actors)
        self._stand_ins = {actor: stand_ins_for(actor) for actor in self.actors}
        self._turn_gaps = [TurnGaps(actor.group, self._stand_ins[actor]) for actor in self.actors]
        self._longest_gap = 0

        self._sizes = stored_sizes(self.actors)
        self._capacity = self._checked_capacity()
        self._warmup = self._checked_warmup()
        self._replay: Replay | None = None
        self._stored_replay: dict[str, Any] | None = None
        self._replay_is_suspect = False
        self._frames_seen = 0
        self._scales = RewardScales(self.teams, options.gamma, self.device)

        delayed = [module for team in self.teams for module in self._delayed(team)]
        self._targets = Targets(delayed, options.tau)
        self._critics = [actor.critic for actor in self.actors if actor.critic is not None]
        # As one module, since a user's critic may share layers with the policy.
        weights = list(nn.ModuleList([policy, *self._critics]).parameters())
        self.optimizer = torch.optim.Adam(weights, 0.0, eps=1e-5, fused=True)
        self._adam = ClippedAdam(self.optimizer)
        self._gradient: Gradient | None = None
        self._on_windows: Backward | None = None
        self._recorded_branches: list[int] = []
        # The fraction of a gradient step that earlier batches have left over.
        self._pending_updates = 0.999

    @abstractmethod
    def _delayed(self, team: list[Actor]) -> list[nn.Module]:
        """The modules of a team that have target weights."""

    @abstractmethod
    def _loss(self, team: list[GroupSteps], settings: TDSettings) -> tuple[Tensor, Figures]:
        """What a team minimises, and figures. Their "value_loss" is reported as the loss."""

    @abstractmethod
    def _follow_schedules(self, progress: float) -> dict[str, float]:
        """Set what changes over a run, such as how the next batch explores, and return figures."""

    def _find_teams(self) -> list[list[Actor]]:
        return [[actor] for actor in self.actors]

    @property
    def _learns_as_teams(self) -> bool:
        return False

    @property
    def _needs_sequences(self) -> bool:
        return self._is_recurrent or self._longest_gap > 0

    def _checked_capacity(self) -> int:
        options = self.options
        each = sum(self._sizes.values())
        frames = options.buffer_size or min(options.frames, _MOST_FRAMES, _MOST_BYTES // each)
        what = f"a replay buffer of {frames:,} frames, at {decimal(each)} each,"
        require_memory(frames * each, what, "Lower `buffer_size`.")
        self.summary = f"Replay buffer: {frames:,} frames, {decimal(frames * each)} when full."
        return frames

    def _checked_warmup(self) -> int:
        warmup = self.options.warmup
        frames = self.options.frames
        if warmup is None:
            return min(int(frames * _WARMUP_SHARE), _MOST_WARMUP)
        if warmup > frames:
            warn_caller(
                f"The run ends after {frames:,} frames, and learning starts after {warmup:,}. Lower"
                " `warmup`, or raise `frames`."
            )
        return warmup

    def update(self, batch: Batch, progress: float) -> dict[str, float]:
        self._check(batch)
        replay = self._store(batch)
        figures = self._follow_schedules(min(progress + batch.numel() / self.options.frames, 1))
        if self._frames_seen >= self._warmup:
            self.optimizer.param_groups[0]["lr"] = self.options.scheduled("lr", progress)
            try:
                figures |= self._learn(replay, batch)
            except TorchSpecsError:
                self._replay_is_suspect = True  # A step at fault would stop every resume too.
                raise
        return {**figures, "replay_frames": len(replay), "replay_mb": replay.used_bytes / 1e6}

    def _store(self, batch: Batch) -> Replay:
        following = batch.following()
        largest_rewards = self._scales.largest_rewards(following)  # Raises before a NaN is stored.
        if self._replay is None:
            envs, steps = batch.batch_size
            self._replay = Replay(self._sizes, envs, max(math.ceil(self._capacity / envs), steps))
            if self._stored_replay is not None:
                self._replay.load_state_dict(self._stored_replay)
                self._stored_replay = None
        groups = [actor.group for actor in self.actors]
        self._replay.add(batch, n_step_limits(groups, batch, self.n_step))
        self._frames_seen = max(self._frames_seen + batch.numel(), len(self._replay))
        self._scales.update(batch, largest_rewards, self._replay)
        for gaps in self._turn_gaps:
            longest = gaps.longest_in(batch, following, as_team=self._learns_as_teams)
            self._longest_gap = max(self._longest_gap, longest)
        return self._replay

    def _learn(self, replay: Replay, batch: Batch) -> dict[str, float]:
        """Take the gradient steps that a new batch pays for, and return the last one's figures."""
        size = min(self.options.minibatch, replay.steps * replay.envs)
        if self._needs_sequences:
            count, learned, ahead = self._sequence_shape(replay, size)
            size = count * learned
        self._pending_updates += self.options.epochs * batch.numel() / size
        updates = int(self._pending_updates)
        if not updates:
            return {}
        self._pending_updates -= updates
        length = min(self.n_step, batch.batch_size[1])
        gradient = self._refresh_gradient(replay, length)
        if self._needs_sequences:
            sequences = (_draw_sequences(replay, count, learned, ahead) for _ in range(updates))
            self._take_steps(gradient.backward, (each.to(self.device) for each in sequences))
        else:
            # A recorded loss reads its rows straight from the buffer.
            self._on_windows = self._on_windows or gradient.on_rows_of(replay.columns())
            rows = window_rows(replay, replay.draw(updates, size), length)
            self._take_steps(self._on_windows, map(torch.from_numpy, rows.reshape(updates, -1)))
        (figures,) = self._adam.finish()
        figures["loss"] = figures.pop("value_loss")
        return figures

    def _take_steps(
        self, backward: Callable[[Drawn], Figures], minibatches: Iterable[Drawn]
    ) -> None:
        for minibatch in minibatches:
            self._adam.zero_grad()
            self._adam.note([backward(minibatch)])
            self._adam.step()
            self._targets.step()

    def _sequence_shape(self, replay: Replay, frames: int) -> tuple[int, int, int]:
        """How many sequences, of how many steps to learn from, and how many more after those.

        The last only show how the moves before them turned out. Learning from them would favour
        the moves that end soon.
        """
        ahead = min(self._longest_gap, replay.filled // 2)
        usual = _RECURRENT_STEPS if self._is_recurrent else _TURN_STEPS
        learned = min(max(usual, ahead), frames, replay.filled - ahead)
        return round(frames / learned), learned, ahead

    def _refresh_gradient(self, replay: Replay, length: int) -> Gradient:
        """A recorded loss has its branches fixed, so it is made anew when one goes another way."""
        shared = [each.shares_rewards for each in self._stand_ins.values() if each is not None]
        branches = [self._needs_sequences, length, *shared]
        if self._gradient is None or branches != self._recorded_branches:
            calls_the_user = any(actor.hooks or actor.dependent for actor in self.actors)
            may_record = not (calls_the_user or self._needs_sequences)
            modules = [*(actor.net for actor in self.actors), *self._critics]
            of_windows = partial(self._windows_loss, replay, length)
            loss = self._minibatch_loss if self._needs_sequences else of_windows
            self._gradient = Gradient(loss, modules, may_record=may_record)
            self._recorded_branches = branches
        elif not self._gradient.refresh():
            return self._gradient
        self._on_windows = None
        self._targets.require_same_weights()
        self._adam = ClippedAdam(self.optimizer)  # The weights may lie elsewhere by now.
        return self._gradient

    def _windows_loss(self, replay: Replay, length: int, rows: Batch) -> tuple[Tensor, Figures]:
        """`_minibatch_loss` from the buffer's rows at `window_rows`, flattened."""
        frames = replay.as_added(rows).to(self.device)
        windows = frames.reshape(length, frames.numel() // length)
        return self._minibatch_loss(greedy_transitions(self.actors, windows, self.options.gamma))

    def _minibatch_loss(self, minibatch: Batch) -> tuple[Tensor, Figures]:
        """The sum of the teams' losses, and the mean of their figures."""
        gamma = self.options.gamma
        in_sequences = self._needs_sequences
        minibatch = self._scales.scaled(minibatch)
        the_dead_wait = self._longest_gap > 0 and any(self._stand_ins.values())
        results = []
        # The modes in which TorchRL's modules expect a loss to run them.
        with set_recurrent_mode(True), set_exploration_type(ExplorationType.DETERMINISTIC):
            for team in self.teams:
                target_weights = partial(self._targets.using, self._delayed(team))
                settings = TDSettings(gamma, target_weights, sums_greedy_steps=the_dead_wait)
                steps = [
                    GroupSteps(actor, minibatch, self._stand_ins[actor], in_sequences=in_sequences)
                    for actor in team
                ]
                results.append(self._loss(steps, settings))
        losses, figures = zip(*results, strict=True)
        totals = {name: reduce(torch.add, [each[name] for each in figures]) for name in figures[0]}
        means = {name: total / len(figures) for name, total in totals.items()}
        return reduce(torch.add, losses), means

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "targets": self._targets.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self._targets.load_state_dict(state["targets"])
        self._adam = ClippedAdam(self.optimizer)

    def resume_at(self, progress: float) -> None:
        self._follow_schedules(progress)

    def experience(self) -> dict[str, Any] | None:
        if self._replay_is_suspect:
            return {}
        if self._replay is None:
            return None  # The stored one, if there is one, is still the newest.
        return {
            "replay": self._replay.state_dict(),
            "seen": self._frames_seen,
            "longest_wait": self._longest_gap,
        }

    def load_experience(self, experience: dict[str, Any]) -> None:
        self._stored_replay = experience["replay"]
        self._frames_seen = experience["seen"]
        self._longest_gap = experience["longest_wait"]


def _draw_sequences(replay: Replay, count: int, learned: int, ahead: int) -> Batch:
    """`[count, learned + ahead]` steps, with the last `ahead` marked as padding."""
    sequences = replay.batch(replay.draw_sequences(count, learned + ahead))
    if ahead:
        is_learned = torch.arange(learned + ahead, device=sequences.device) < learned
        sequences[UNPADDED_KEY] = is_learned.expand(sequences.batch_size)
    return sequences
