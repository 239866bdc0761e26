"""These tests run on CUDA where there is a GPU, and else on the stand-in of `second_device.py`."""

import traceback
import warnings
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
import vmas

import torchspecs as ts
from tests.integration.devices import second_device
from torchspecs._devices import has_float64

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else second_device.install()
SHORT = {
    "frames": 32,
    "num_envs": 2,
    "steps": 8,
    "minibatch": 8,
    "epochs": 1,
    "hidden": (8, 8),
    "eval_episodes": 2,
}


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture
def stand_in():
    if HAS_GPU:
        pytest.skip("only the stand-in can count transfers, lack float64 or use the CPU's seeds")
    return second_device


@pytest.fixture
def without_float64(stand_in, monkeypatch):
    monkeypatch.setattr(stand_in, "has_float64", False)
    has_float64.cache_clear()
    yield
    has_float64.cache_clear()


@pytest.fixture
def train(tmp_path):
    """Two batches, of two minibatches each."""

    def run(task, **options):
        return ts.train(task, **{**SHORT, "device": DEVICE, "out": tmp_path / "run", **options})

    return run


class Events(list):
    """Each is "wait", "upload" or "download", with the code objects of the stack that caused it."""

    def add(self, kind, stack):
        self.append((kind, stack))

    def within(self, function):
        return Events(event for event in self if function.__code__ in event[1])

    def outside(self, function):
        return Events(event for event in self if function.__code__ not in event[1])

    def ours(self):
        """Without those that VMAS makes itself."""
        return Events(
            (kind, stack)
            for kind, stack in self
            if not any(code.co_filename.startswith(vmas.__path__[0]) for code in stack)
        )

    def kinds(self):
        return Counter(kind for kind, _ in self)


@contextmanager
def cuda_waits(events):
    def note(message, *_):
        if "synchronizing" in str(message):
            events.add("wait", [frame.f_code for frame, _ in traceback.walk_stack(None)])

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def events(monkeypatch):
    """All that happens during the test. CUDA reports only its waits."""
    found = Events()
    if HAS_GPU:
        with cuda_waits(found):
            yield found
    else:
        monkeypatch.setattr(second_device, "listeners", [found.add])
        yield found
