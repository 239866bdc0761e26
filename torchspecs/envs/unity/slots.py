"""Keeps the agents of one Unity behaviour, who come and go, in rows of a fixed number."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Binary, Bounded, Categorical, Composite, TensorSpec, Unbounded

from torchspecs.actions.spec import ActionSpec, parts_of
from torchspecs.actions.values import read_mask
from torchspecs.envs.group_specs import done_flags
from torchspecs.errors import SetupError

_NOBODY = -1


class Roster:
    """Which agent holds which row, and what each last observed.

    Attributes:
        deciding: The rows of the agents that wait for an action, in Unity's order.
    """

    def __init__(self, name: str, behaviour: Any, slots: int) -> None:
        self.name, self.slots = name, slots
        self.actions = ActionSpec.of(behaviour)
        # These are also the names of a Unity model's inputs.
        self._shapes = {
            f"obs_{index}": tuple(spec.shape)
            for index, spec in enumerate(behaviour.observation_specs)
        }
        self.clear()

    def clear(self) -> None:
        """Forget every agent."""
        self.deciding: list[int] = []
        self._rows: dict[int, int] = {}
        self._observations = {
            key: np.zeros((self.slots, *shape), np.float32) for key, shape in self._shapes.items()
        }

    def specs(self) -> tuple[int, Composite, Composite]:
        """The number of rows, and the specs of one row's observations and actions."""
        spec = Composite({key: _sensor_spec(shape) for key, shape in self._shapes.items()})
        if self.actions.mask_size:
            spec["action_mask"] = Binary(self.actions.mask_size, dtype=torch.bool)
        spec["active"] = Categorical(2, dtype=torch.bool)
        spec["info"] = Composite(agent_id=Unbounded(torch.Size([]), dtype=torch.int64))
        return self.slots, spec, Composite(action=self.actions.to_torchrl())

    def read(self, decisions: Any, terminals: Any) -> TensorDictBase:
        """Take in a step's `DecisionSteps` and `TerminalSteps`; return the group's entries."""
        ids = np.full(self.slots, _NOBODY, np.int64)
        ids[list(self._rows.values())] = list(self._rows)
        free = np.flatnonzero(ids == _NOBODY).tolist()
        for values in self._observations.values():
            values[free] = 0
        reward = np.zeros((self.slots, 1), np.float32)
        done, cut = np.zeros((2, self.slots, 1), bool)
        # Endings come first: an id in both lists ended one episode, and has begun the next.
        for index, agent in enumerate(terminals.agent_id.tolist()):
            # An agent that ends before its first decision has no row, and nothing to learn from.
            if (row := self._rows.pop(agent, None)) is not None:
                reward[row] = self._take(terminals, index, row)
                done[row], cut[row] = True, terminals.interrupted[index]
        self.deciding = self._seat(decisions.agent_id.tolist(), free)
        ids[self.deciding] = decisions.agent_id
        active = np.zeros(self.slots, bool)
        if self.deciding:
            active[self.deciding] = True
            reward[self.deciding, 0] = self._take(decisions, slice(None), self.deciding)
        arrays = {key: values.copy() for key, values in self._observations.items()}
        arrays |= {"active": active, "reward": reward}
        entries = {key: torch.from_numpy(values) for key, values in arrays.items()}
        entries |= done_flags(torch.from_numpy(done), torch.from_numpy(cut))
        if self.actions.mask_size:
            entries["action_mask"] = self._mask(decisions)
        return TensorDict({**entries, "info": {"agent_id": torch.from_numpy(ids)}}, [self.slots])

    def _take(self, steps: Any, index: Any, rows: Any) -> Any:
        """Store the observations at `index` in `rows`, and return their rewards."""
        for values, given in zip(self._observations.values(), steps.obs, strict=True):
            values[rows] = given[index]
        return steps.reward[index] + steps.group_reward[index]

    def _seat(self, agents: list[int], free: list[int]) -> list[int]:
        new = [agent for agent in dict.fromkeys(agents) if agent not in self._rows]
        if len(new) > len(free):
            needed = self.slots - len(free) + len(new)
            raise SetupError(
                f"the behaviour {self.name!r} needs {needed} rows now, and has {self.slots}. Make"
                " room for twice the most agents that it has at once:"
                f" ts.with_mask(ts.UnityEnv(env, slots={2 * needed}))."
            )
        self._rows.update(zip(new, free, strict=False))
        return [self._rows[agent] for agent in agents]

    def _mask(self, decisions: Any) -> torch.Tensor:
        mask = torch.ones(self.slots, self.actions.mask_size, dtype=torch.bool)
        if self.deciding and decisions.action_mask is not None:
            axes, subject = {"agents": (len(self.deciding),)}, f"Unity's mask for {self.name!r} has"
            forbidden = read_mask(decisions.action_mask, parts_of(self.actions), axes, subject)
            mask[self.deciding] = ~forbidden
        return mask


def _sensor_spec(shape: tuple[int, ...]) -> TensorSpec:
    # A camera's bounds are what marks it as an image. Releases differ in where its channels go.
    if len(shape) == 3 and {shape[0], shape[-1]} & {1, 3}:
        return Bounded(0.0, 1.0, torch.Size(shape), dtype=torch.float32)
    return Unbounded(torch.Size(shape), dtype=torch.float32)
