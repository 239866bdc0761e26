"""Each action is looked up in jumanji's own state, as its `step` does to end an illegal game."""

import jumanji
import numpy as np
import pytest
from jumanji.wrappers import JumanjiToGymWrapper

import torchspecs as ts

IS_LEGAL = {
    "Snake-v1": lambda mask, action: mask[action],
    "Tetris-v0": lambda mask, action: mask[tuple(action)],
    "Sudoku-v0": lambda mask, action: mask[tuple(action)],
    "JobShop-v0": lambda mask, action: mask[np.arange(len(mask)), action].all(),
}


class Judged(JumanjiToGymWrapper):
    def __init__(self, name):
        super().__init__(jumanji.make(name, **({"time_limit": 30} if "Snake" in name else {})))
        self.is_legal, self.illegal, self.steps = IS_LEGAL[name], 0, 0

    def step(self, action):
        self.illegal += not self.is_legal(np.asarray(self._state.action_mask), action)
        self.steps += 1
        return super().step(action)


@pytest.mark.parametrize("name", IS_LEGAL)
def test_random_actions_and_training_are_legal_with_the_mask_and_not_without(name, tmp_path):
    env = ts.with_mask(simulator := Judged(name))
    steps = env.rollout(100, break_when_any_done=False)
    assert ("joint_mask" in steps.keys()) == (name in ("Tetris-v0", "Sudoku-v0"))
    result = ts.train(env, frames=64, steps=32, eval_episodes=1, out=tmp_path)
    assert (result.mask_source, simulator.illegal) == ('obs["action_mask"]', 0)
    assert simulator.steps > 164
    ts.with_mask(simulator, mask=False).rollout(100, break_when_any_done=False)
    assert simulator.illegal


@pytest.mark.filterwarnings("error::torchspecs.MaskWarning")
def test_an_env_with_no_mask_works():
    env = ts.with_mask(JumanjiToGymWrapper(jumanji.make("RubiksCube-v0")))
    report = ts.check(env, steps=3)
    assert (env.mask_source, report.findings) == (None, [])
