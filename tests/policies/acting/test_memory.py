"""Recurrent states, raw images and frame stacks."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.envs import Compose, InitTracker, TransformedEnv
from torchrl.modules import GRUModule

import torchspecs as ts
from tests.policies.acting.sims import Sampler, assert_follows, assert_same, opinionated
from torchspecs.spec.records import as_record, from_record
from torchspecs.torchrl.spec import spec_of

# A continuous action shows any change of the net's inputs.
STEERING = spaces.Box(-np.inf, np.inf, (2,))


def own_gru(env):
    gru = GRUModule(input_size=3, hidden_size=8, in_key="observation", out_key="features")
    head = TensorDictModule(torch.nn.Linear(8, 4), ["features"], ["logits"])
    env = TransformedEnv(env, Compose(InitTracker(), gru.make_tensordict_primer()))
    return env, ts.MaskedPolicy(env, TensorDictSequential(gru, head))


@pytest.mark.parametrize(
    "build", [own_gru, lambda env: (env, ts.MaskedPolicy(env, recurrent="lstm"))]
)
def test_a_recurrent_policy_remembers_an_episode_and_no_more(build):
    simulator = Sampler(actions=STEERING)
    env, policy = build(ts.with_mask(simulator))
    memory = opinionated(policy).memory()
    assert_follows(
        env, simulator, policy, lambda: policy.act(simulator.seen, memory=memory), 9, memory.reset
    )
    with pytest.raises(ts.SetupError, match=r"is recurrent.*policy\.memory\(\)"):
        policy.act(simulator.seen)
    with pytest.raises(ts.SetupError, match=r"memory is for a batch of shape \[\]"):
        policy.act([simulator.seen] * 2, memory=memory)


def test_the_envs_of_a_batch_forget_one_by_one():
    policy = opinionated(ts.MaskedPolicy(ts.with_mask(Sampler(actions=STEERING)), recurrent="gru"))
    memory, seen = policy.memory(), np.ones((3, 3))
    with torch.inference_mode():
        first = policy.act(seen, memory=memory)
    second = policy.act(seen, memory=copy.deepcopy(memory))
    assert not np.allclose(first, second)
    memory.reset(np.array([False, True, False]))
    assert_same(policy.act(seen, memory=memory), np.stack([second[0], first[1], second[2]]))
    with pytest.raises(ts.SetupError, match=r"bools of shape \[3\]"):
        memory.reset([2])


def test_a_call_that_fails_leaves_the_memory_as_it_was():
    space = spaces.Dict(move=spaces.Discrete(2), steer=STEERING)
    env = ts.with_mask(Sampler(actions=space))
    policy = opinionated(ts.MaskedPolicy(env, recurrent="gru", mask_hook=lambda td: [1, 0]))
    memory = policy.memory()
    with pytest.raises(ts.NoLegalActionError):
        policy.act([1, 1, 1], [0, 1], memory=memory)
    calls = (policy.act([1, 1, 1], [1, 1], memory=each) for each in (memory, policy.memory()))
    assert_same(*calls)


RGB = spaces.Box(0, 255, (12, 16, 3), np.uint8)


@pytest.mark.parametrize(
    ("space", "options"),
    [
        (RGB, {"cnn_keys": "rgb", "grayscale": True}),
        (RGB, {"cnn_keys": "rgb", "frame_stack": 3, "frame_dilation": 2}),
        (spaces.Box(-1, 1, (3, 20, 24)), {"cnn_keys": "rgb", "frame_stack": 2}),
        (spaces.Dict(rgb=RGB, speed=spaces.Discrete(3)), {"cnn_keys": "rgb", "mlp_keys": "speed"}),
        (spaces.Discrete(4, start=1), {"cnn_keys": "drawn", "mlp_keys": "state", "frame_stack": 2}),
    ],
)
def test_raw_images_are_prepared_as_in_training(space, options):
    simulator = Sampler(space, STEERING, length=7)
    env = ts.select_observations(ts.with_mask(simulator), screen_size=8, **options)
    policy, loaded = (
        opinionated(ts.MaskedPolicy(env)),
        ts.MaskedPolicy(from_record(as_record(spec_of(env)))),
    )
    loaded.load_state_dict(policy.state_dict())
    memory, is_drawn = policy.memory(), options["cnn_keys"] == "drawn"

    def seen():
        return (
            {"state": simulator.seen, "drawn": simulator.render()} if is_drawn else simulator.seen
        )

    assert_follows(
        env, simulator, policy, lambda: loaded.act(seen(), memory=memory), 10, memory.reset
    )
    if "frame_stack" in options:
        with pytest.raises(ts.SetupError, match=r"stacks frames.*policy\.memory\(\)"):
            policy.act(seen())
    if is_drawn:
        with pytest.raises(ts.SetupError, match=r"'drawn': env\.render\(\)"):
            policy.act(simulator.seen, memory=memory)


def test_a_batch_of_cameras_keeps_a_stack_for_each():
    vector = gym.vector.SyncVectorEnv([lambda: Sampler(RGB, STEERING)])
    env = ts.select_observations(vector, cnn_keys="rgb", screen_size=8, frame_stack=2)
    policy = opinionated(ts.MaskedPolicy(env))
    films = np.random.default_rng(0).integers(0, 256, (3, 2, *RGB.shape), np.uint8)
    together, alone = policy.memory(), [policy.memory(), policy.memory()]
    for frames in films:
        expected = [policy.act(one, memory=own) for one, own in zip(frames, alone, strict=True)]
        assert_same(policy.act(frames, memory=together), np.stack(expected))
        together.reset([True, False])
        alone[0].reset(True)


def test_a_dependent_rule_sees_the_raw_image():
    def by_corner(td, chosen):
        return torch.arange(5) == td["observation"][..., 11, 15, :1] % 5

    simulator = Sampler(RGB, masked=False)
    env = ts.with_mask(simulator, ts.Dependent(by_corner))
    policy = ts.MaskedPolicy(ts.select_observations(env, cnn_keys="rgb", screen_size=8))
    for image in (RGB.sample() for _ in range(5)):
        assert policy.act(image) == image[11, 15, 0] % 5
