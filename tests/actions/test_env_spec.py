import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from torchrl.envs import SerialEnv

import torchspecs as ts
from tests.export.models import Watcher
from torchspecs.spec.differences import differences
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


def anything(td):
    return [True, True]


def watcher(size=3, actions=2):
    return Watcher(spaces.Box(0, 1, (size,)), spaces.Discrete(actions))


def test_a_batch_and_one_env_have_the_same_spec_but_for_the_axes_that_hooks_get():
    one = spec_of(ts.with_mask(watcher()))
    batch = spec_of(SerialEnv(3, lambda: ts.with_mask(watcher())))
    assert differences(one, batch) == []
    assert batch.observation_spec["observation"].shape == (3,)
    assert (one.hook_batch_dims, batch.hook_batch_dims) == (0, 1)


def test_policies_that_share_a_spec_do_not_share_how_they_read_their_weights():
    spec = spec_of(ts.with_mask(Watcher(spaces.Box(0, 1, (3,)), spaces.Box(-1e10, 1e10, (1,)))))
    old, new = ts.MaskedPolicy(spec), ts.MaskedPolicy(spec)
    observation = np.ones(3, np.float32)
    before = new.act(observation)
    old.load_state_dict({k: v for k, v in old.state_dict().items() if "unscaled" not in k})
    assert abs(old.act(observation)) > 1e3
    assert new.act(observation) == before


@pytest.mark.parametrize(
    ("other", "kinds"),
    [
        (lambda: ts.with_mask(watcher(), anything), []),
        (lambda: ts.with_mask(watcher(size=4), anything), ["observation_shape"]),
        (lambda: ts.with_mask(watcher()), ["lost_rule"]),
        (lambda: ts.with_mask(watcher(), [anything, anything]), []),
        (lambda: ts.make("pettingzoo/tictactoe"), ["groups"]),
    ],
)
def test_differences_name_what_has_changed_and_nothing_else(other, kinds):
    trained = spec_of(ts.with_mask(watcher(), anything))
    for before in (trained, from_record(as_record(trained))):
        assert [mismatch.kind for mismatch in differences(before, spec_of(other()))] == kinds
