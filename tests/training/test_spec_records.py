import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import torchspecs as ts
from tests.export.models import Watcher
from torchspecs.storage.spec_records import env_from_record, record_specs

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
    rebuilt = env_from_record(record_specs(batch))
    assert rebuilt.observation_spec["observation"] == one.observation_spec["observation"].to("cpu")
    assert ts.ActionSpec.of(rebuilt.full_action_spec["action"]) == ts.ActionSpec.of(
        simulator().action_space
    )
