"""Keeps a probe from moving the random streams that a user has seeded."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch


@contextmanager
def random_states_kept(owner: Any) -> Iterator[None]:
    """Afterwards, restore the global generators and those that are attributes of `owner`."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for one in (torch.default_generator, *vars(owner).values()):
            if isinstance(one, torch.Generator | np.random.RandomState):
                stack.callback(one.set_state, one.get_state())  # type: ignore[arg-type]
            elif isinstance(one, np.random.Generator):
                stack.callback(setattr, one.bit_generator, "state", one.bit_generator.state)
            elif type(one) is random.Random:
                stack.callback(one.setstate, one.getstate())
        yield
