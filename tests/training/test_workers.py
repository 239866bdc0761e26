import multiprocessing
import os
import signal
import time

import pytest

import torchspecs as ts
from tests.training import worker_checks
from tests.training.tasks import QUICK, Doors


@pytest.fixture(autouse=True)
def _no_process_is_left():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.slow
def test_workers_get_rules_hooks_missions_seeds_and_weights():
    worker_checks.workers_get_rules_hooks_missions_seeds_and_weights(None)


@pytest.mark.slow
def test_a_dead_worker_ends_the_run_and_it_resumes(tmp_path):
    worker_checks.a_dead_worker_ends_the_run_and_it_resumes(None, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (KeyError("door"), ts.SimulatorError, "a worker failed with KeyError: 'door'.*--resume"),
        (ts.NoLegalActionError("all are shut"), ts.NoLegalActionError, "^all are shut"),
    ],
)
def test_an_error_in_a_worker_reaches_the_caller(tmp_path, error, kind, message):
    worker_checks.an_error_in_a_worker_reaches_the_caller(None, tmp_path, error, kind, message)


@pytest.mark.slow
def test_a_seed_gives_the_same_weights(tmp_path):
    worker_checks.a_seed_gives_the_same_weights(None, tmp_path)


class Hanging(Doors):
    """In a worker's second batch, it does what Ctrl-C in a terminal does, and then hangs."""

    def __init__(self, home, closed):
        super().__init__()
        self.home = home
        self.closed = closed
        self.steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps > QUICK["steps"] and os.getpid() != self.home:
            os.kill(os.getpid(), signal.SIGINT)
            os.kill(self.home, signal.SIGINT)
            time.sleep(600)
        return super().step(action)

    def close(self):
        if os.getpid() != self.home:
            self.closed.touch()


@pytest.mark.slow
def test_ctrl_c_saves_the_run_and_closes_the_envs_of_a_busy_worker(tmp_path):
    home = os.getpid()
    closed = tmp_path / "closed"
    with pytest.raises(KeyboardInterrupt) as caught:
        ts.train(lambda: Hanging(home, closed), workers=1, out=tmp_path / "run", **QUICK)
    assert "at 64 frames" in "".join(caught.value.__notes__)
    assert closed.exists()


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_the_pool_plays_each_batch_with_new_weights(workers):
    worker_checks.the_pool_reaches_the_workers(None, workers)


def test_envs_must_divide_among_the_workers(tmp_path):
    with pytest.raises(ts.SetupError, match="multiple of 3"):
        ts.train("gym/CartPole-v1", num_envs=4, workers=3, out=tmp_path)
