"""The global random generators, which envs, rules and opponents may all draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch

from torchspecs._arguments import short_seed
from torchspecs._random import random_states_kept


@contextmanager
def generators_kept() -> Iterator[None]:
    """Afterwards, they are all as they were."""
    gpus = range(_gpus_in_use())
    with random_states_kept(SimpleNamespace()), torch.random.fork_rng(devices=gpus):
        yield


def seed_generators(seed: int | None) -> None:
    """Seed them all; with None, from the system."""
    chosen = random.SystemRandom().getrandbits(31) if seed is None else short_seed(seed)
    random.seed(chosen)
    np.random.seed(chosen)
    torch.default_generator.manual_seed(chosen)
    if _gpus_in_use():
        torch.cuda.manual_seed_all(chosen)


def _gpus_in_use() -> int:
    return torch.cuda.device_count() if torch.cuda.is_initialized() else 0
