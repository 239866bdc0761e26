"""What `act` remembers from one step to the next."""

from typing import Any

import numpy as np
import torch
from tensordict import NestedKey
from torch import Tensor

from torchspecs.errors import SetupError
from torchspecs.masks.layouts import MisfitError, bools
from torchspecs.policy.inference.entries import Shape


class Past:
    """One group's recurrent states and past frames, as `[envs, agents, ...]` tensors.

    Attributes:
        started: `[envs, agents]`: who has acted in this episode. The other rows hold nothing.
        shared: The states that are outside the group, as `[envs, ...]`.
    """

    def __init__(self, batch: Shape, agents: int) -> None:
        self.batch = batch
        self.started = np.zeros((np.prod(batch, dtype=int), agents), bool)
        self.entries: dict[NestedKey, Tensor] = {}
        self.shared: dict[NestedKey, Tensor] = {}

    def recall(self, key: NestedKey, seats: list[int], blank: Tensor | None) -> Tensor | None:
        """These agents' rows, and `blank` for those whose episode starts now."""
        if (kept := self.entries.get(key)) is None:
            return blank
        kept = kept[:, seats]
        blank = torch.zeros_like(kept) if blank is None else blank
        if blank.shape != kept.shape:
            raise SetupError("this memory is another policy's. Make one with policy.memory().")
        started = torch.from_numpy(self.started[:, seats]).to(kept.device)
        return torch.where(started.view(*started.shape, *[1] * (kept.ndim - 2)), kept, blank)

    def keep(self, seats: list[int], entries: dict[NestedKey, Tensor]) -> None:
        """Store `[envs, len(seats), ...]` tensors."""
        for key, new in entries.items():
            kept = self.entries.get(key, new.new_zeros(*self.started.shape, *new.shape[2:]))
            # Not in place: a tensor of inference mode could not be changed outside it.
            self.entries[key] = kept.index_copy(1, torch.tensor(seats, device=new.device), new)
        self.started[:, seats] = True


class Memory:
    """The recurrent states and past frames of one env, or of one batch of envs.

    Get one from `policy.memory()`. `copy.deepcopy` branches it.
    """

    def __init__(self) -> None:
        self._groups: dict[str, Past] = {}

    def reset(self, done: Any = None) -> None:
        """Forget everything; or, given one flag per env, the episodes that have ended."""
        if done is None:
            self._groups.clear()
        for past in self._groups.values():
            started = past.started.reshape(*past.batch, -1)
            try:
                flags = bools(done)
            except MisfitError:
                flags = None
            if flags is not None and flags.shape == (*past.batch, 1):
                flags = flags[..., 0]
            if flags is None or flags.shape != started.shape[: flags.ndim]:
                raise SetupError(
                    f"done is {done!r:.60}; expected bools of shape {list(past.batch)}, one for"
                    " each env. Leave it out to forget everything."
                )
            started[flags] = False


def past_of(memory: Memory, group: str, batch: Shape, agents: int) -> Past:
    """A group's part of a memory."""
    past = memory._groups.get(group)
    if past is None or not past.started.any():
        past = memory._groups[group] = Past(batch, agents)
    if (past.batch, past.started.shape[1]) != (batch, agents):
        raise SetupError(
            f"this memory is for a batch of shape {list(past.batch)}, and the observation has"
            f" {list(batch)}. Keep one memory for each env or batch, or call memory.reset()."
        )
    return past
