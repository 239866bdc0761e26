"""What the algorithms that learn from a replay buffer share."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar

import torch
from numpy import ndarray
from rich.filesize import decimal
from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import EnvBase

from torchspecs._compat.python import warn_caller
from torchspecs._memory import require_memory
from torchspecs.algorithms.adam import ClippedAdam
from torchspecs.algorithms.base import Algorithm, Policy
from torchspecs.algorithms.critics.stand_ins import pays_the_dead
from torchspecs.algorithms.replay.buffer import Replay, stored_sizes
from torchspecs.algorithms.replay.n_step import is_greedy
from torchspecs.algorithms.replay.scales import RewardScales
from torchspecs.algorithms.replay.turn_gaps import Waits
from torchspecs.algorithms.targets import Targets
from torchspecs.errors import SpecError, TorchSpecsError
from torchspecs.policy.actor import Actor
from torchspecs.policy.base import actors_of
from torchspecs.policy.group_net import OUR_NETWORKS
from torchspecs.spec.batch import as_path
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.losses.off_policy import OffPolicyLoss
from torchspecs.training.options import Options

# The default buffer holds the whole run, up to these limits.
_MOST_FRAMES, _MOST_BYTES = 1_000_000, 2 * 10**9
# The default warm-up is this share of the run, up to this many frames.
_WARMUP_SHARE, _MOST_WARMUP = 0.1, 1000
# The steps of a sequence that are learned from, with and without a memory.
_RECURRENT_STEPS, _TURN_STEPS = 16, 8


def require_discrete(spec: Spec, algorithm: str) -> None:
    """Raise if an action has a continuous part."""
    for group in spec.groups.values():
        if size := group.spec.continuous_size:
            raise SpecError(
                f"{algorithm} is for discrete actions, and {group} has {size} continuous action"
                ' dimensions. Use algorithm="ppo", or create the env with discrete actions.'
            )


def with_random_biases(net: Any) -> Any:
    """Prepare one of our networks for learning Q-values, and leave any other as it is.

    With biases of 0, tanh layers give an odd function of standardised inputs. Such a net is slow to
    learn the offset that all values share, or that both directions of a deviation are bad.
    """
    for part in net.modules() if isinstance(net, OUR_NETWORKS) else ():
        for layer, after in pairwise(part) if isinstance(part, nn.Sequential) else ():
            if isinstance(layer, nn.Linear) and isinstance(after, nn.Tanh):
                nn.init.uniform_(layer.bias, -1, 1)
    return net


class OffPolicy(Algorithm[Policy]):
    """One loss per group or team, under one optimiser and on one buffer of raw steps.

    Attributes:
        as_team: Whether a group's agents learn one value together.
        summary: The buffer's size, in words.
    """

    as_team: ClassVar[bool] = False

    def __init__(self, env: EnvBase, policy: Policy, options: Options) -> None:
        super().__init__(env, policy, options)
        self.actors = actors = actors_of(policy)
        critics: list[Any] = [actor.critic for actor in actors]
        self._sizes = stored_sizes(actors)
        self._reward_keys = [("next", *as_path(key)) for key in env.reward_keys]
        self._capacity = self._checked_capacity()
        self._replay: Replay | None = None
        self._experience: dict[str, Any] | None = None
        self._warmup = self._checked_warmup()
        teams = self._teams()
        self.losses = [self._loss(team[0]) for team in teams]
        for loss in self.losses:
            loss.checks_order = False
        self.targets = Targets(self.losses, options.tau)
        self.scales = RewardScales(teams, options.gamma)
        self._waits = self._new_waits(as_team=self.as_team)
        self._recurrent = any(actor.memory_keys for actor in actors)
        # A user's critic may share layers with the policy.
        parameters = list(nn.ModuleList([policy, *critics]).parameters())
        self.optimizer = torch.optim.Adam(parameters, 0.0, eps=1e-5, fused=True)
        # `_owed` is the fraction of a gradient step that earlier batches have left over.
        self._seen, self._longest_wait, self._owed = 0, 0, 0.999
        self._is_spoilt = False

    @property
    def _learns_as_teams(self) -> bool:
        return self.as_team

    def _teams(self) -> list[list[Actor]]:
        """The actors that share each loss."""
        return [[actor] for actor in self.actors]

    def _new_waits(self, *, as_team: bool) -> list[Waits]:
        return [Waits(actor, as_team=as_team) for actor in self.actors]

    def _checked_capacity(self) -> int:
        options, each = self.options, sum(self._sizes.values())
        frames = options.buffer_size or min(options.frames, _MOST_FRAMES, _MOST_BYTES // each)
        what = f"a replay buffer of {frames:,} frames, at {decimal(each)} each,"
        require_memory(frames * each, what, "Lower `buffer_size`.")
        self.summary = f"Replay buffer: {frames:,} frames, {decimal(frames * each)} when full."
        return frames

    def _checked_warmup(self) -> int:
        warmup, frames = self.options.warmup, self.options.frames
        if warmup is None:
            return min(int(frames * _WARMUP_SHARE), _MOST_WARMUP)
        if warmup > frames:
            warn_caller(
                f"The run ends after {frames:,} frames, and learning starts after {warmup:,}. Lower"
                " `warmup`, or raise `frames`."
            )
        return warmup

    @abstractmethod
    def _loss(self, actor: Actor) -> OffPolicyLoss:
        """The loss of this actor's team."""

    @abstractmethod
    def _follow_schedules(self, progress: float) -> dict[str, float]:
        """Set what the next batch is collected with, and return figures."""

    def _spans(self, batch: TensorDictBase) -> ndarray | None:
        """The most steps that each frame's target may cover; None for one each."""
        return None

    def update(self, batch: TensorDictBase, progress: float) -> dict[str, float]:
        options = self.options
        self._check(batch)
        largest = self.scales.largest_rewards(batch)  # Raises before a NaN gets into the buffer.
        replay = self._store(batch)
        self.scales.update(batch, largest, replay)
        figures = self._follow_schedules(min(progress + batch.numel() / options.frames, 1))
        if self._seen >= self._warmup:
            self.optimizer.param_groups[0]["lr"] = options.scheduled("lr", progress)
            try:
                figures |= self._learn(replay, batch.numel())
            except TorchSpecsError:
                self._is_spoilt = True  # The step that is at fault would stop every resume too.
                raise
        each = sum(column.strides[0] for column in replay.columns.values())
        return {**figures, "replay_frames": len(replay), "replay_mb": len(replay) * each / 1e6}

    def _store(self, batch: TensorDictBase) -> Replay:
        if self._replay is None:
            envs, steps = batch.shape
            self._replay = Replay(self._sizes, envs, max(math.ceil(self._capacity / envs), steps))
            if self._experience is not None:
                self._replay.load_state_dict(self._experience["replay"])
                self._experience = None
        self._replay.add(batch, self._spans(batch))
        self._seen = max(self._seen + batch.numel(), len(self._replay))
        for waits in self._waits:
            self._longest_wait = max(self._longest_wait, waits.longest_in(batch))
        return self._replay

    @property
    def _needs_sequences(self) -> bool:
        return self._recurrent or self._longest_wait > 0

    def _minibatches(self, replay: Replay, frames: int) -> Iterator[tuple[ndarray, int]]:
        """The rows of each gradient step that these new frames pay for.

        With them comes the number of last steps of each sequence that only show how the moves
        before them turned out. Learning from those would favour the moves that end soon.
        """
        size, ahead = min(self.options.minibatch, replay.steps * replay.envs), 0
        if self._needs_sequences:
            ahead = min(self._longest_wait, replay.filled // 2)
            steps = min(max(_RECURRENT_STEPS if self._recurrent else _TURN_STEPS, ahead), size)
            steps = min(steps, replay.filled - ahead)
            count = round(size / steps)
            size = count * steps
        self._owed += self.options.epochs * frames / size
        while self._owed >= 1:
            self._owed -= 1
            if self._needs_sequences:
                yield replay.draw_sequences(count, steps + ahead), ahead
            else:
                yield replay.draw(size), 0

    def _learn(self, replay: Replay, frames: int) -> dict[str, float]:
        self.targets.copy_buffers()
        the_dead_wait = self._longest_wait > 0 and any(map(pays_the_dead, self.actors))
        for loss in self.losses:
            loss.sums_greedy_steps = the_dead_wait
        adam, results = ClippedAdam(self.optimizer), []
        for rows, ahead in self._minibatches(replay, frames):
            sample = self._sample(replay, rows, ahead)
            results = [loss(sample) for loss in self.losses]
            terms = [v for result in results for k, v in result.items() if k.startswith("loss")]
            adam.zero_grad()
            torch.stack(terms).sum().backward()
            adam.step()
            self.targets.step()
        return self._figures(torch.stack(results).detach().float().mean()) if results else {}

    def _figures(self, result: TensorDictBase) -> dict[str, float]:
        """The metrics of the last minibatch, from the losses' mean outputs."""
        return {"loss": float(result.get("loss"))}

    def _is_greedy(self, replay: Replay, rows: ndarray) -> ndarray:
        return is_greedy(self.actors, replay.tensordict(rows).to(self.options.device))

    def _sample(self, replay: Replay, rows: ndarray, ahead: int) -> TensorDictBase:
        if rows.ndim == 1:
            paths = replay.paths(rows, self.options.gamma, partial(self._is_greedy, replay))
            sample = replay.transitions(paths, self._reward_keys)
        else:
            sample = replay.tensordict(rows)
        if ahead:
            learned = torch.arange(rows.shape[1]) < rows.shape[1] - ahead
            sample.set(("collector", "mask"), learned.expand(rows.shape))
        sample = sample.to(self.options.device)
        self.scales.scale(sample.get("next"))
        return sample

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "targets": self.targets.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self.targets.load_state_dict(state["targets"])

    def resume_at(self, progress: float) -> None:
        self._follow_schedules(progress)

    def experience(self) -> dict[str, Any] | None:
        if self._is_spoilt:
            return {}
        if self._replay is None:
            return None  # The stored one, if there is one, is still the newest.
        counts = {"seen": self._seen, "longest_wait": self._longest_wait}
        return {"replay": self._replay.state_dict(), **counts}

    def load_experience(self, experience: dict[str, Any]) -> None:
        self._experience = experience
        self._seen, self._longest_wait = experience["seen"], experience["longest_wait"]
