"""Follows the episodes of an evaluation, and picks those that count.

Taking the first episodes to end would favour short ones. So every env plays a fixed number, in
rounds of one each. Where the env never ends and its agents restart on their own, the first episodes
to begin count, and each is a round.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torchspecs.algorithms.returns.advantage import active_agents, agent_flags
from torchspecs.envs.infos import Agent, Ending
from torchspecs.evaluation.episodes import Episode, EpisodeSums, missions_where
from torchspecs.evaluation.figures import Figures, figures_where, info_entries
from torchspecs.games.seats import POLICY_SEATS
from torchspecs.spec.batch import Batch, Key, as_path
from torchspecs.spec.groups import Group

# The name under which an episode's `sums` count the agent's moves.
MOVES = "_moves"
_TRACKED_NAMES = frozenset({"done", "reward", "active", "mission", "scenario", POLICY_SEATS})


def is_tracked(key: Key) -> bool:
    """Whether a tracker reads this entry of a state."""
    path = as_path(key)
    return path[-1] in _TRACKED_NAMES or "info" in path


class EpisodeTracker:
    """Reads consecutive `[envs, time]` batches on the CPU, from the first reset on.

    Args:
        episodes: How many are to count, in all envs together.
        never_ends: Whether only the agents have episodes.
        counts_moves: Whether to sum `MOVES`.

    Attributes:
        finished: The agents' episodes that count.
        games: How many episodes each env has finished.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        num_envs: int,
        episodes: int,
        *,
        never_ends: bool,
        has_missions: bool,
        counts_moves: bool,
    ) -> None:
        envs = torch.arange(num_envs, device="cpu")
        self.finished: list[Episode] = []
        self.games = torch.zeros_like(envs)
        self._quota = (episodes - envs + num_envs - 1) // num_envs
        self._groups = [_GroupTracker(group, self._quota) for group in groups]
        self._start_order = _StartOrder(groups, episodes) if never_ends else None
        self._has_missions = has_missions
        self._counts_moves = counts_moves
        self._endings: dict[tuple[int, int, Agent | None], list[Ending]] = defaultdict(list)

    def report(self, ending: Ending) -> None:
        """Take what a simulator says of an episode, ahead of the batch in which that ends."""
        self._endings[ending.env, ending.game, ending.agent].append(ending)

    def add(self, batch: Batch, step_figures: Mapping[str, Tensor]) -> None:
        """Take the next batch, and `[envs, time, n_agents]` figures to sum over each episode."""
        self._batch = batch
        self._count_games(batch)
        if self._start_order:
            self._start_order.add(batch)
        for tracker in self._groups:
            group = tracker.group
            figures = dict(step_figures)
            if self._counts_moves:
                figures[MOVES] = batch[group.active_key]
            whole_games = group.key(POLICY_SEATS) in batch
            ended, tracker.totals = tracker.sums.add(batch, figures, whole_games=whole_games)
            if ended.any():
                self._finish(tracker, ended, is_cut=False)

    def cut(self, rounds: int) -> None:
        """End the episodes under way, in the envs that have played no more than `rounds`."""
        for tracker in self._groups:
            behind = self._played(tracker) <= rounds
            agent_axes = (1,) * len(tracker.group.agent_shape)
            ended = torch.zeros_like(tracker.totals["return"], dtype=torch.bool)
            ended[-1] = behind.reshape(-1, *agent_axes) & tracker.sums.started
            self._finish(tracker, ended, is_cut=True)

    def keep_only(self, rounds: int) -> None:
        """Drop the later rounds: the envs that are ahead have had short episodes."""
        self.finished = [episode for episode in self.finished if episode.number < rounds]
        self._quota = self._quota.clamp(max=rounds)

    def needs_more(self, state: Batch) -> bool:
        """Whether an episode that is to count has yet to end. `state` follows the last batch."""
        if self._start_order:
            return self._start_order.finished < self._start_order.total
        for tracker in self._groups:
            is_due = tracker.played < tracker.quota
            active = state.get(tracker.group.active_key)
            if active is not None:
                if (self._played(tracker) < self._quota).any():
                    return True
                # An agent may sit out whole episodes, and is then not waited for.
                is_due &= active.cpu().reshape(is_due.shape) | tracker.sums.started
            if is_due.any():
                return True
        return False

    def rounds(self) -> int:
        """The fewest episodes that an env has played, among those that have more to play."""
        played = torch.stack([self._played(tracker) for tracker in self._groups])
        return int(torch.where(played < self._quota, played, self._quota.max()).min())

    def episodes(self) -> int:
        """How many of the envs' episodes count."""
        return max(int(self._played(one).minimum(self._quota).sum()) for one in self._groups)

    def _played(self, tracker: "_GroupTracker") -> Tensor:
        """The episodes that each env has finished, even if this group had no part in them."""
        if self._start_order:
            return self.games.new_tensor([self._start_order.finished])
        return tracker.played.reshape(len(self.games), -1).amax(-1).maximum(self.games)

    def _count_games(self, batch: Batch) -> None:
        done = batch.get(("next", "done"))
        if done is None:
            self._games_by_step = self.games.unsqueeze(-1).expand(batch.batch_size)
            return
        ends = done.reshape(*batch.batch_size, -1).sum(-1).clamp(max=1)
        after = self.games.unsqueeze(-1) + ends.cumsum(1)
        self._games_by_step = after - ends
        self.games = after[:, -1]

    def _finish(self, tracker: "_GroupTracker", ended: Tensor, *, is_cut: bool) -> None:
        """Add those that count of the episodes that end at these `[time, envs, n_agents]` flags."""
        group = tracker.group
        batch = self._batch
        if self._start_order:
            tracker.quota = self.games.new_tensor([self._start_order.counts(group)])
        numbers = tracker.played + ended.cumsum(0) - 1
        tracker.played = numbers[-1] + 1
        counted = ended & (numbers < tracker.quota)

        times, envs, agents = counted.reshape(*counted.shape[:2], -1).nonzero(as_tuple=True)
        columns = envs, agents, self._games_by_step[envs, times], numbers[counted]
        seats = batch.get(group.key(POLICY_SEATS))
        are_policys = (counted if seats is None else seats.transpose(0, 1))[counted].tolist()
        missions = missions_where(group, batch, counted) if self._has_missions else None
        sums = {name: total[counted].tolist() for name, total in tracker.totals.items()}
        entries = {} if is_cut else info_entries(group, batch.following())
        infos = figures_where({name: one.transpose(0, 1) for name, one in entries.items()}, counted)

        for row, (env, agent, game, number) in enumerate(torch.stack(columns, 1).tolist()):
            if self._start_order:
                number = self._start_order.finish((group.name, agent), number)
            reported, is_interrupted = self._reported(env, game, (group.name, agent))
            episode = Episode(
                group=group.name or "agent",
                env=env,
                agent=agent,
                game=game,
                number=number,
                is_cut=is_cut,
                is_interrupted=is_interrupted,
                is_policys=are_policys[row],
                mission=missions[row] if missions else (),
                sums={name: column[row] for name, column in sums.items()},
                figures=infos[row] | reported,
            )
            self.finished.append(episode)

    def _reported(self, env: int, game: int, agent: Agent) -> tuple[Figures, bool]:
        """The simulator's figures of an agent's episode, and whether that was interrupted."""
        of_env = self._endings.get((env, game, None))
        figures = of_env[0].figures if of_env else {}
        of_agent = self._endings.get((env, game, agent))
        if of_agent:
            return figures | of_agent.pop(0).figures, False
        return figures, bool(of_env and of_env[0].is_interrupted)


class _GroupTracker:
    """One group's part of an `EpisodeTracker`.

    Attributes:
        played: How many episodes each agent has finished, as `[envs, n_agents]`.
        quota: How many of those count.
        totals: The `sums` at each step of the last batch, as `[time, envs, n_agents]`.
    """

    def __init__(self, group: Group, quota: Tensor) -> None:
        self.group = group
        self.sums = EpisodeSums(group)
        self.played = quota.new_zeros(len(quota), *group.agent_shape)
        self.quota = quota.reshape(quota.shape + (1,) * len(group.agent_shape))
        self.totals: dict[str, Tensor] = {}


class _StartOrder:
    """Numbers the first `total` episodes to begin, of all the agents of one env.

    Attributes:
        finished: How many of the first ones have all ended.
    """

    def __init__(self, groups: Sequence[Group], total: int) -> None:
        self.total = total
        self.finished = 0
        self._groups = groups
        self._begun = 0
        self._numbers: dict[Agent, list[int]] = defaultdict(list)
        self._running: set[Agent] = set()
        self._ended: set[int] = set()

    def add(self, batch: Batch) -> None:
        """Number the episodes that begin in a `[1, time]` batch."""
        if self._begun == self.total:
            return
        events = []
        for group in self._groups:
            done = agent_flags(group, batch.following(), "done")[0]
            active = active_agents(group, batch)
            acts = torch.ones_like(done) if active is None else active[0]
            events += [(time, False, row, group.name) for time, row in acts.nonzero().tolist()]
            events += [(time, True, row, group.name) for time, row in done.nonzero().tolist()]
        # By row before name, so that groups take turns.
        for _, is_end, row, name in sorted(events):
            agent = name, row
            if is_end:
                self._running.discard(agent)
            elif agent not in self._running and self._begun < self.total:
                self._running.add(agent)
                self._numbers[agent].append(self._begun)
                self._begun += 1

    def counts(self, group: Group) -> list[int]:
        """How many numbered episodes each of its agents has."""
        return [len(self._numbers[group.name, row]) for row in range(group.agent_shape[-1])]

    def finish(self, agent: Agent, index: int) -> int:
        """Note that the agent's episode of this index has ended, and return its number."""
        number = self._numbers[agent][index]
        self._ended.add(number)
        while self.finished in self._ended:
            self.finished += 1
        return number
