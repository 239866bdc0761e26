"""SMAC-style envs, one or many."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from torchspecs.envs.adapter import Adapter, ByGroup
from torchspecs.envs.base import ResetOptions
from torchspecs.envs.codecs import ObservationCodec
from torchspecs.envs.tables import AgentGroup
from torchspecs.errors import MaskShapeError, SpecError
from torchspecs.masks.discovery.places import Seat
from torchspecs.masks.discovery.request import Found, MaskRequest
from torchspecs.masks.values import as_bool
from torchspecs.simulators.gym.adapter import GymBatch
from torchspecs.simulators.smac.interface import Team


class SmacBatch(Adapter):
    """Steps teams in a loop. The agents are the group "agents".

    An agent that has only action 0, the no-op, is dead. It is inactive, but its episode lasts as
    long as the team's, whose later rewards it shares.
    """

    pays_the_dead = True

    def __init__(self, envs: Sequence[Any]) -> None:
        self._teams = [Team(env) for env in envs]
        first = self._teams[0]
        first.reset()
        self._agents = list(range(len(first.action_counts)))
        self.max_steps = first.max_steps
        self.group_map = {"agents": [f"agent_{index}" for index in self._agents]}
        choices = spaces.Discrete(max(first.action_counts))
        shape = len(envs), len(self._agents)
        self._group = AgentGroup(shape, first.observation_space, choices, independent=True)
        super().__init__(envs, {"agents": self._group})
        self._available(first)
        self.mask_source = f"{first.mask_method}()"
        self._is_over = [False] * len(envs)
        self._state = None
        state = first.state()
        if state is not None:
            box = spaces.Box(-np.inf, np.inf, np.shape(state))
            self._state = ObservationCodec(spaces.Dict(state=box))
            self.root_spec = self._state.spec()
            self.root.arrays["state"] = np.zeros((len(envs), *box.shape), np.float32)

    def as_one_agent(self) -> Adapter | None:
        if not self._teams[0].is_gymnasium:
            return None
        single = GymBatch(self.simulators)
        single.batched = self.batched
        single.borrowed = self.borrowed
        return single

    def find_masks(self, request: MaskRequest | None) -> dict[str, Found]:
        if request and request.names_a_place:
            self.mask_source = None
        return super().find_masks(request)

    def _available(self, team: Team) -> np.ndarray:
        """The team's masks, `[n_agents, n_actions]`. Those with fewer actions may be padded."""
        masks = team.available_actions()
        size = self._group.mask_size
        self._check_count(masks, f"{team.mask_method}()", MaskShapeError)
        allowed = np.zeros((len(self._agents), size), bool)
        for agent, (mask, count) in enumerate(zip(masks, team.action_counts, strict=True)):
            subject = f"for agent {agent}, the env's {team.mask_method}() has"
            mask = as_bool(mask, subject, count).numpy(force=True)
            if mask.ndim != 1 or len(mask) < count or mask[size:].any():
                raise MaskShapeError(
                    f"{subject} shape {list(mask.shape)}; expected a 0 or a 1 for each of its"
                    f" {count} actions. Correct the method, or the env's number of actions."
                )
            allowed[agent, : len(mask)] = mask[:size]
        return allowed

    def _check_count(self, values: Any, source: str, error: type[Exception]) -> None:
        if not hasattr(values, "__len__") or len(values) != len(self._agents):
            raise error(
                f"the env's {source} gave {values!r:.80}; expected one entry for each of its"
                f" {len(self._agents)} agents. Give dead agents one too."
            )

    def _show(self, env: int, observations: Any, ended: bool = False, cut: bool = False) -> None:
        """Store one env's state, before a simulator can refill its arrays."""
        team = self._teams[env]
        group = self._group
        rows = group.rows_of([env])
        allowed = self._available(team)
        self._check_count(observations, "observations", SpecError)
        group.observe(rows, observations)
        alive = allowed[:, 1:].any(1) | ~allowed[:, 0]
        group.write(rows, {"active": alive, "action_mask": allowed})
        group.finish(rows, [ended] * len(rows), [cut] * len(rows))
        self.root.finish([env], [ended], [cut])
        self._is_over[env] = ended or cut
        if self._state:
            self.root.write([env], self._state.stack([{"state": team.state()}]))
        if self.mask_source is None:  # The user has said where the masks are.
            for agent, row in enumerate(rows):
                seat = Seat(team.simulator, agent, self._agents)
                group.read_mask(row, observations[agent], None, seat, done=ended or cut)

    def _reset(self, envs: list[int], seeds: list[int | None], options: ResetOptions) -> None:
        for env, seed in zip(envs, seeds, strict=True):
            self._show(env, self._teams[env].reset(seed, options))

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        group = self._group
        chosen = group.actions.batch(actions["agents"])
        # Nothing checks the action of an inactive agent, and the simulator insists on the no-op.
        chosen = np.where(group.arrays["active"], chosen, 0).reshape(group.shape).tolist()
        for env in envs:
            if self._is_over[env]:  # It stays as it ended, so that the others can play on.
                continue
            observations, reward, ended, cut, info = self._teams[env].step(chosen[env])
            if (ended or cut) and self.infos:
                self.infos.ended(env, info)
            if np.size(reward) not in (1, group.size):
                raise SpecError(
                    f"the env's step() gave {np.size(reward)} rewards; expected one for the team,"
                    f" or one for each of its {group.size} agents."
                )
            group.pay(group.rows_of([env]), np.broadcast_to(np.ravel(reward), group.size))
            self._show(env, observations, ended, cut)
