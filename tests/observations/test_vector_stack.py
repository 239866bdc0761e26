"""`vector_stack` in the wrapper, on TorchRL's loop and on arrays."""

import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, settings, strategies as st
from torchrl.envs import (
    FlattenObservation,
    GymWrapper,
    PendulumEnv,
    SerialEnv,
    TransformedEnv,
    check_env_specs,
)

import torchspecs as ts
from tests.observations.cameras import Counter, Noise, image_space, vector_counter
from tests.observations.test_frames import Slots, assert_stacks_follow, expected_stack, makers
from tests.training.set_ups import SET_UPS
from torchspecs.networks.inputs import image_inputs, input_specs
from torchspecs.observations.wrapper import before_selection
from torchspecs.spec.groups import groups_of
from torchspecs.torchrl.spec import spec_of

VECTOR = spaces.Box(-1, 1, (3,))
SPACES = [
    VECTOR,
    spaces.Box(-np.inf, np.inf, (), np.float64),
    spaces.Box(-5, 5, (2, 3), np.int8),
    spaces.Box(0, 255, (16,), np.uint8),
    spaces.Discrete(5),
    spaces.MultiDiscrete([2, 7]),
    spaces.MultiBinary(4),
    spaces.Dict(at=spaces.Discrete(3), arm=spaces.Dict(angle=VECTOR)),
]


def inputs(env):
    (group,) = groups_of(env).values()
    found = input_specs(spec_of(env), group, with_mission=True)
    return {key: tuple(spec.shape) for key, spec in found.items()}


def assert_equal(td, expected):
    for name, value in expected.items():
        if isinstance(value, dict):
            assert_equal(td[name], value)
        else:
            np.testing.assert_array_equal(td[name].numpy(), value, strict=True)


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_stacks_equal_gymnasiums(space):
    reference = gym.wrappers.FrameStackObservation(Noise(pickle.loads(pickle.dumps(space)), 5), 3)
    simulator = Noise(space, 5)
    env = ts.select_observations(simulator, vector_stack=3)
    check_env_specs(env)
    for seed in (0, 1):
        expected = [reference.reset(seed=seed)[0], *(reference.step(0)[0] for _ in range(4))]
        space.seed(seed)
        for td, stack in zip(env.rollout(5, ts.MaskedPolicy(env)), expected, strict=True):
            assert_equal(td, stack if isinstance(stack, dict) else {"observation": stack})


@settings(max_examples=15)
@given(
    stack=st.integers(2, 5),
    dilation=st.integers(1, 3),
    resets=st.lists(st.tuples(st.booleans(), st.booleans(), st.booleans()), max_size=10),
)
def test_each_env_keeps_its_own_stack_through_any_partial_resets(stack, dilation, resets):
    batch = SyncVectorEnv([partial(vector_counter, length=99, start=n) for n in (0, 50, 100)])
    env = ts.select_observations(batch, vector_stack=stack, frame_dilation=dilation)
    td, ages = env.reset(), np.zeros(3, int)
    for marks in resets:
        td, ages = env.step_mdp(env.rand_step(td)), np.where(marks, 0, ages + 1)
        if any(marks):
            td = env.reset(td.set("_reset", torch.tensor(marks)[:, None]))
        expected = [expected_stack(50 * n, age, stack, dilation) for n, age in enumerate(ages)]
        assert td["observation"][..., 0].tolist() == expected


def test_stacks_work_inside_workers_and_under_a_later_mask():
    def worker(create):
        return ts.select_observations(create(), mlp_keys="state", vector_stack=2)

    env = ts.with_mask(SerialEnv(3, [partial(worker, f) for f in makers(vector_counter)]))
    assert_stacks_follow(env.rollout(9, break_when_any_done=False), 2, 1, "state")


def test_an_agent_stacks_what_it_saw_itself_and_all_share_the_envs_stack():
    rows = TransformedEnv(Slots(), FlattenObservation(-2, -1, in_keys=[("agents", "eye")]))
    env = ts.select_observations(rows, mlp_keys=["eye", "time"], vector_stack=3)
    frames = ts.select_observations(Slots(), cnn_keys="eye", frame_stack=3)
    found, expected = (one.rollout(6)["next", "agents"] for one in (env, frames))
    assert torch.equal(found["eye"][..., 0], expected["eye"][..., 0, 0, 0])
    assert found["eye"][-1, ..., 0].tolist() == [[7, 8, 9], [21, 21, 22]]
    assert found["time"][-1, ..., 0].tolist() == [[4, 5, 6]] * 2


def test_the_mask_the_mission_and_active_are_not_stacked():
    env = ts.with_missions(
        SET_UPS["dead agents"](2), {"a": 0, "b": 1, "c": 2}, apply=lambda *_: None
    )
    stacked = ts.select_observations(env, vector_stack=4)
    before, after = (dict(one.observation_spec.items(True, True)) for one in (env, stacked))
    assert {"mission", "active", "action_mask"} <= {key[-1] for key in before}
    assert {key[-1] for key in before if before[key].shape != after[key].shape} == {"observation"}
    named = ts.select_observations(env, mlp_keys=["observation", "mission"], vector_stack=4)
    assert named.observation_spec == stacked.observation_spec


@pytest.mark.parametrize(("name", "options"), [("valid_actions", {}), ("open", {"mask": "open"})])
def test_an_observation_that_is_the_mask_is_not_stacked(name, options):
    def make():
        return Counter(spaces.Dict({"x": VECTOR, name: spaces.MultiBinary(4)}), length=1, start=1)

    env = ts.select_observations(ts.with_mask(make(), **options), vector_stack=2)
    assert inputs(env) == {"x": (2, 3), name: (4,)}
    if not options:
        later = ts.with_mask(ts.select_observations(GymWrapper(make()), vector_stack=2))
        assert name in later.mask_source


def test_each_option_stacks_its_own_kind_and_unselected_vectors_stay():
    keys = {"cnn_keys": "rgb", "mlp_keys": "state", "screen_size": 8}
    both = ts.select_observations(Counter(), **keys, frame_stack=2, vector_stack=3)
    assert inputs(both) == {"rgb": (2, 3, 8, 8), "state": (3, 2)}
    assert both.reset()["secret"].shape == (1,)
    only = ts.select_observations(Counter(), **keys, vector_stack=3)
    assert inputs(only) == {"rgb": (3, 8, 8), "state": (3, 2)}
    no_keys = ts.select_observations(Counter(), vector_stack=3)
    assert inputs(no_keys) == {"rgb": (12, 16, 3), "secret": (3, 1), "state": (3, 2)}


def test_a_stack_of_bytes_is_not_taken_for_an_image():
    env = ts.select_observations(Noise(spaces.Box(0, 255, (128,), np.uint8)), vector_stack=8)
    assert not image_inputs(spec_of(env), groups_of(env)[""])


def test_two_calls_keep_each_others_choices():
    chosen = ts.select_observations(Counter(), mlp_keys="state")
    assert inputs(ts.select_observations(chosen, vector_stack=2)) == {"state": (2, 2)}
    stacked = ts.select_observations(Counter(), vector_stack=2)
    assert inputs(ts.select_observations(stacked, vector_stack=2))["state"] == (2, 2)
    policy = ts.MaskedPolicy(ts.select_observations(stacked, mlp_keys="state"))
    assert policy.act({"state": [1, 2]}, memory=policy.memory()) in range(4)
    with pytest.raises(ts.SetupError, match="stacked already, with vector_stack=2"):
        ts.select_observations(stacked, vector_stack=3)


def test_rules_see_one_step_and_hooks_the_stack():
    def rule(td):
        assert td["observation"].shape == (2,)
        return torch.arange(4) != td["observation"][0] % 4

    def dependent(td, chosen):
        assert td["observation"].shape == (2,)
        return torch.arange(4) != (td["observation"][0] + 1) % 4

    def hook(td):
        assert td["observation"].shape == (3, 2)
        return torch.arange(4) != (td["observation"][-1, 0] + 2) % 4

    masked = ts.with_mask(vector_counter(), [rule, ts.Dependent(dependent)])
    env = ts.select_observations(masked, vector_stack=3)
    assert inputs(env) == {"observation": (3, 2)}
    policy = ts.MaskedPolicy(env, mask_hook=hook)
    assert env.rollout(5, policy)["action"].tolist() == [3, 0, 1, 2, 3]
    memory = policy.memory()
    assert [policy.act([n, n], np.arange(4) != n, memory=memory) for n in range(3)] == [3, 0, 1]


@pytest.mark.parametrize("stack", [1, 3])
def test_a_tasks_figures_can_get_the_simulators_own_vectors_back(stack):
    def steps(env):
        env.set_seed(0)
        torch.manual_seed(0)
        return before_selection(env, env.rollout(3))

    plain, env = (SET_UPS["VMAS"](2) for _ in range(2))
    env = ts.select_observations(env, mlp_keys="own", vector_stack=stack)
    found, expected = steps(ts.select_observations(env, mlp_keys="own")), steps(plain)
    for key in (("agents", "observation"), ("next", "agents", "observation")):
        assert torch.equal(found[key], expected[key])


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (Counter, {"vector_stack": 0}, "vector_stack is 0.*1 to 64"),
        (Counter, {"vector_stack": 65}, "1 to 64"),
        (Counter, {"vector_stack": True}, "whole number"),
        (PendulumEnv, {"vector_stack": 2}, "back as its state, so it cannot be stacked"),
        (
            partial(Noise, spaces.Box(0, 1, (20_000,))),
            {"vector_stack": 64, "frame_dilation": 64},
            "MiB.*Lower vector_stack",
        ),
    ],
)
def test_a_stack_that_cannot_work_is_refused(make, options, message):
    with pytest.raises(ts.SetupError, match=message):
        ts.select_observations(make(), **options)


def test_a_stack_of_nothing_warns():
    with pytest.warns(UserWarning, match="there are none.*frame_stack stacks images"):
        ts.select_observations(Counter(image_space()), vector_stack=2)
