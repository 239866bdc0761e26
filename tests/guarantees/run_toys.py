"""Toy envs, and a command runner, for the tests of run folders."""

import csv
import sys
from importlib.metadata import entry_points

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

TINY = {"num_envs": 4, "steps": 4, "epochs": 1, "eval_episodes": 4, "hidden": 8}
# The same for an env object.
ALONE = {"steps": 16, "epochs": 1, "eval_episodes": 4, "hidden": 8}


class Slots(gym.Env):
    """Every pull pays `prize`. The third of three arms is broken, and pulls of it are counted."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, prize=1.0, shows_mask=True):
        self.prize = prize
        self.shows_mask = shows_mask
        self.illegal = 0

    def _info(self):
        return {"action_mask": np.array([True, True, False])} if self.shows_mask else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), self._info()

    def step(self, action):
        self.illegal += action == 2
        return np.zeros(1, np.float32), self.prize, True, False, self._info()


def not_the_third(td):
    return [True, True, False]


def rows_of(run):
    with (run / "metrics.csv").open(newline="") as table:
        return list(csv.DictReader(table))


def files_of(run):
    return {str(path): path.read_bytes() for path in run.rglob("*") if path.is_file()}


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `torchspecs ...`, checks its exit status, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (script,) = {*entry_points(group="console_scripts", name="torchspecs")}

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["torchspecs", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            script.load()()
        printed = capsys.readouterr()
        assert stop.value.code == status, printed
        return printed.err + printed.out

    return run
