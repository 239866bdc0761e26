"""MaskedCategorical against TorchRL's and sb3-contrib's: the targets, a sweep, and peak memory.

To act is to build, sample and score. To learn is to build, score, take the entropy and go backward.
Our checks are on. The peers run without torch's argument validation, which importing TorchRL
turns off.
"""

import os
import tracemalloc
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import torch
import torchrl.modules
from sb3_contrib.common.maskable.distributions import MaskableCategorical
from torch import Tensor

from benchmarks.harness import Result, compare
from torchspecs import MaskedCategorical

Build = Callable[[Tensor, Tensor], Any]
Job = Callable[[], object]

PEERS: dict[str, Build] = {
    "TorchRL": lambda logits, mask: torchrl.modules.MaskedCategorical(logits=logits, mask=mask),
    "sb3-contrib": lambda logits, mask: MaskableCategorical(logits=logits, masks=mask),
}
# Shape, share allowed, and the least ratios that we aim for.
TARGETS = [
    ((16, 6), 0.5, {"act": 1.5, "learn": 1.5}),
    ((1024, 4, 9), 0.7, {"act": 7, "learn": 4}),
    ((256, 8, 30), 0.3, {"act": 4, "learn": 3}),
    ((256, 4672), 0.007, {"act": 25, "learn": 15}),
]
SWEEP_SHAPES = [(1, 2), (1, 2000), (64, 18), (600, 2), (256, 200), (32768, 5), (4, 50_000)]
SWEEP_SHARES = [0.02, 0.3, 1.0]


def random_mask(shape: tuple[int, ...], share: float) -> Tensor:
    """A mask that allows about `share` of the actions, and at least one per row."""
    mask = torch.rand(shape) < share
    one = torch.zeros_like(mask).scatter(-1, torch.randint(shape[-1], (*shape[:-1], 1)), True)
    return torch.where(mask.any(-1, keepdim=True), mask, one)


def jobs(build: Build, logits: Tensor, mask: Tensor, action: Tensor) -> dict[str, Job]:
    """Acting and learning with one library's distribution."""
    leaf = logits.clone().requires_grad_()

    def act() -> None:
        dist = build(logits, mask)
        dist.log_prob(dist.sample())

    def learn() -> None:
        dist = build(leaf, mask)
        (dist.log_prob(action) + dist.entropy()).sum().backward()
        leaf.grad = None

    return {"act": act, "learn": learn}


def peak_bytes(job: Job) -> int:
    """torch's peak, plus that of NumPy and Python: an upper bound on their joint peak."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        job()
        outside_torch = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(accumulate(changes, initial=0)) + outside_torch


def compare_memory(name: str, ours: Job, peers: dict[str, Job]) -> Result:
    """How many times more memory the best peer takes."""
    own, peaks = peak_bytes(ours), {peer: peak_bytes(job) for peer, job in peers.items()}
    leanest = min(peaks, key=peaks.__getitem__)
    note = f"{own / 1e3:,.1f} kB vs {peaks[leanest] / 1e3:,.1f} kB"
    return Result(f"{name}, peak memory", leanest, [peaks[leanest] / own], 1, note)


def _comparisons(
    shape: tuple[int, ...], share: float
) -> Iterator[tuple[str, str, Job, dict[str, Job]]]:
    logits, mask = torch.randn(shape), random_mask(shape, share)
    action = MaskedCategorical(logits, mask).sample()
    theirs = {peer: jobs(build, logits, mask, action) for peer, build in PEERS.items()}
    for kind, ours in jobs(MaskedCategorical, logits, mask, action).items():
        name = f"MaskedCategorical {list(shape)}, {share * 100:g}% allowed, {kind}"
        yield name, kind, ours, {peer: each[kind] for peer, each in theirs.items()}


def run() -> Iterator[Result]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs each start and stop.
    torch.manual_seed(0)
    for shape, share, targets in TARGETS:
        for name, kind, ours, peers in _comparisons(shape, share):
            yield compare(name, ours, peers, target=targets[kind])
            yield compare_memory(name, ours, peers)
    for shape in SWEEP_SHAPES:
        for share in SWEEP_SHARES:
            for name, _, ours, peers in _comparisons(shape, share):
                yield compare(f"Sweep: {name}", ours, peers, target=1, rounds=5, least=0.015)
                yield compare_memory(f"Sweep: {name}", ours, peers)
