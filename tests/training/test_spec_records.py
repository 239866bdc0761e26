import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import torchspecs as ts
from tests.export.models import Watcher
from torchspecs.spec.records import as_record, from_record
from torchspecs.torchrl.spec import spec_of

SPACES = {
    "bounds per dimension": spaces.Box(np.float32([-1, 0]), np.float32([2, 5])),
    "image": spaces.Box(0, 255, (4, 4, 3), np.uint8),
    "discrete": spaces.Discrete(5),
    "multi-discrete": spaces.MultiDiscrete([2, 7]),
    "binary": spaces.MultiBinary(3),
}


@pytest.mark.parametrize("name", SPACES)
def test_a_record_gives_back_the_specs_of_one_env(name):
    def simulator():
        return Watcher(SPACES[name], SPACES["discrete" if name == "image" else name])

    one, batch = ts.with_mask(simulator()), ts.with_mask(gym.vector.SyncVectorEnv([simulator] * 3))
    rebuilt = from_record(as_record(spec_of(batch)))
    assert rebuilt.observation_spec["observation"] == one.observation_spec["observation"].to("cpu")
    assert ts.ActionSpec.of(rebuilt.action_spec["action"]) == ts.ActionSpec.of(
        simulator().action_space
    )
