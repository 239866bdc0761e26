"""MaskedMultiCategorical against sb3-contrib's. TorchRL has no masked multi-categorical."""

from collections.abc import Iterator
from typing import Any

import torch
from sb3_contrib.common.maskable.distributions import MaskableMultiCategoricalDistribution
from torch import Tensor

from benchmarks.categorical import jobs, random_mask
from benchmarks.harness import Result, compare
from torchspecs import MaskedMultiCategorical

# Name, branches, batch, and the least ratio that we aim for.
CASES = [
    ("256 cells x (6, 4, 4, 4, 4, 7, 49)", (6, 4, 4, 4, 4, 7, 49) * 256, 24, 40),
    ("(10, 5)", (10, 5), 16, 1),
    ("(3, 3)", (3, 3), 4096, 1),
    ("(2, 40, 500)", (2, 40, 500), 256, 1),
]
SHARE = 0.5


def _case(label: str, branches: tuple[int, ...], batch: int, target: float) -> Iterator[Result]:
    peer = MaskableMultiCategoricalDistribution(list(branches))

    def ours(logits: Tensor, mask: Tensor) -> Any:
        return MaskedMultiCategorical(logits, mask, branches)

    def theirs(logits: Tensor, mask: Tensor) -> Any:
        peer.proba_distribution(logits).apply_masking(mask)
        return peer

    mask = torch.cat([random_mask((batch, size), SHARE) for size in branches], -1)
    logits = torch.randn(mask.shape)
    action = ours(logits, mask).sample()
    their_jobs = jobs(theirs, logits, mask, action)
    for kind, job in jobs(ours, logits, mask, action).items():
        name = f"MaskedMultiCategorical {label}, batch {batch}, {kind}"
        peers = {"sb3-contrib": their_jobs[kind]}
        yield compare(name, job, peers, target=target, rounds=5)


def run() -> Iterator[Result]:
    torch.manual_seed(0)
    for case in CASES:
        yield from _case(*case)
