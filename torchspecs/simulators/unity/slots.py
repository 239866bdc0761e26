"""Keeps the agents of one Unity behaviour, who come and go, in a fixed number of rows."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torchrl.data import Bounded, Composite, TensorSpec, Unbounded

from torchspecs.envs.tables import AgentGroup
from torchspecs.errors import SetupError
from torchspecs.masks.values import read_mask

if TYPE_CHECKING:
    from mlagents_envs.base_env import BehaviorSpec, DecisionSteps, TerminalSteps

_NOBODY = -1


class Slots(AgentGroup):
    """Which agent holds which row, and what each last observed.

    Attributes:
        row_of: The row of each agent, by its id.
        deciding: The rows of the agents that wait for an action, in Unity's order.
    """

    def __init__(self, name: str, behaviour: BehaviorSpec, slots: int) -> None:
        # These are also the names of a Unity model's inputs.
        sensors = {
            f"obs_{index}": _sensor_spec(tuple(sensor.shape))
            for index, sensor in enumerate(behaviour.observation_specs)
        }
        info = Composite(agent_id=Unbounded(torch.Size([]), dtype=torch.int64))
        super().__init__((1, slots), Composite(**sensors, info=info), behaviour, independent=True)
        self._name = name
        self._sensors = list(sensors)
        self.row_of: dict[int, int] = {}
        self.deciding: list[int] = []

    def update(self, decisions: DecisionSteps, terminals: TerminalSteps) -> None:
        """Take in a step's `DecisionSteps` and `TerminalSteps`."""
        arrays = self.arrays
        ids = self.arrays["info", "agent_id"]
        free = sorted(set(self.rows).difference(self.row_of.values()))
        self.clear(free)
        ids[free] = _NOBODY
        # Endings come first: an id in both lists ended one episode, and has begun the next.
        for index, agent in enumerate(terminals.agent_id.tolist()):
            # An agent that ends before its first decision has no row, and nothing to learn from.
            row = self.row_of.pop(agent, None)
            if row is not None:
                self._take(terminals, index, row)
                self.finish([row], not terminals.interrupted[index], terminals.interrupted[index])
        self.deciding = self._assign_rows(decisions.agent_id.tolist(), free)
        arrays["active"][:] = False
        if self.mask_size:
            arrays["action_mask"][:] = True
        if not self.deciding:
            return
        ids[self.deciding] = decisions.agent_id
        arrays["active"][self.deciding] = True
        self._take(decisions, slice(None), self.deciding)
        if self.mask_size and decisions.action_mask is not None:
            axes = {"agents": (len(self.deciding),)}
            subject = f"Unity's mask for {self._name!r} has"
            forbidden = read_mask(decisions.action_mask, self.actions.parts, axes, subject)
            arrays["action_mask"][self.deciding] = ~forbidden.numpy()

    def _take(
        self, steps: DecisionSteps | TerminalSteps, index: int | slice, rows: int | list[int]
    ) -> None:
        """Store the observations and rewards at `index` in `rows`."""
        for key, given in zip(self._sensors, steps.obs, strict=True):
            self.arrays[key][rows] = given[index]
        self.arrays["reward"][rows, 0] = steps.reward[index] + steps.group_reward[index]

    def _assign_rows(self, agents: list[int], free: list[int]) -> list[int]:
        new = [agent for agent in dict.fromkeys(agents) if agent not in self.row_of]
        if len(new) > len(free):
            needed = self.size - len(free) + len(new)
            raise SetupError(
                f"the behaviour {self._name!r} needs {needed} rows now, and has {self.size}. Make"
                " room for twice the most agents that it has at once:"
                f" ts.with_mask(ts.UnityEnv(env, slots={2 * needed}))."
            )
        self.row_of.update(zip(new, free, strict=False))
        return [self.row_of[agent] for agent in agents]


def _sensor_spec(shape: tuple[int, ...]) -> TensorSpec:
    # A camera's bounds are what marks it as an image. Releases differ in where its channels go.
    if len(shape) == 3 and {shape[0], shape[-1]} & {1, 3}:
        return Bounded(0.0, 1.0, torch.Size(shape), dtype=torch.float32)
    return Unbounded(torch.Size(shape), dtype=torch.float32)
