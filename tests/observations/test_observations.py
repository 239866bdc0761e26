import copy
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.envs import (
    GymWrapper,
    ParallelEnv,
    PendulumEnv,
    RenameTransform,
    SelectTransform,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    check_env_specs,
)

import torchspecs as ts
from tests.observations.cameras import Counter, Still, image_space, vector_counter
from tests.toys import Ring, ring_rule
from torchspecs.networks.inputs import input_specs
from torchspecs.observations.wrapper import needs_renderer
from torchspecs.torchrl.policies.base import actor_of
from torchspecs.torchrl.spec import spec_of


def seen(env):
    spec = spec_of(env)
    return [key for group in spec.groups.values() for key in input_specs(spec, group)]


def nested():
    vector = spaces.Box(0, 255, (2,), np.float32)
    return Counter(spaces.Dict(arm=spaces.Dict(cam=image_space(), q=vector, v=vector), goal=vector))


def tiny_camera():
    return Counter(spaces.Dict(camera=image_space((4, 4, 3))), render_mode="rgb_array")


def test_lunar_lander_takes_any_names_for_its_vector_and_its_rendering():
    raw = gym.make("LunarLander-v3", render_mode="rgb_array")
    env = ts.select_observations(raw, cnn_keys=["custom_cnn_key"], mlp_keys=["custom_mlp_key"])
    assert {key: (spec.shape, spec.dtype) for key, spec in env.observation_spec.items()} == {
        "custom_cnn_key": ((3, 64, 64), torch.uint8),
        "custom_mlp_key": ((8,), torch.float32),
    }
    check_env_specs(env)


def test_a_lone_image_takes_any_name():
    env = ts.select_observations(Counter(image_space()), cnn_keys="eye")
    assert list(env.observation_spec.keys()) == ["eye"] == seen(env)


def test_a_vector_that_is_not_selected_keeps_its_name():
    env = ts.select_observations(vector_counter(render_mode="rgb_array"), cnn_keys="eye")
    assert seen(env) == ["eye"]
    assert "observation" in env.reset()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("goal", ["goal"]),
        ([" goal ", "goal"], ["goal"]),
        ("arm.q", [("arm", "q")]),
        (("arm", "q"), [("arm", "q")]),
        ([["arm", "q"]], [("arm", "q")]),
        (("goal", ("arm", "v"), "arm.v"), ["goal", ("arm", "v")]),
        ({"goal", "arm.q"}, [("arm", "q"), "goal"]),
    ],
)
def test_keys_are_taken_as_users_type_them(keys, expected):
    env = ts.select_observations(nested(), mlp_keys=keys, cnn_keys=[("arm", "cam")])
    assert seen(env) == [("arm", "cam"), *expected]
    check_env_specs(env)


def test_the_name_of_a_tuple_or_dict_selects_all_in_it():
    env = ts.select_observations(gym.make("Blackjack-v1"), mlp_keys="observation")
    assert seen(env) == [("observation", index) for index in "012"]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (Counter, {}, "at least one key.*'rgb', 'state', 'secret'"),
        (Counter, {"mlp_keys": "stat"}, "Did you mean 'state'.*'rgb', 'state', 'secret'"),
        (Counter, {"cnn_keys": "RGB"}, "Did you mean 'rgb'"),
        (tiny_camera, {"cnn_keys": "camra"}, "Did you mean 'camera'"),
        (nested, {"cnn_keys": "arm.camera"}, "Did you mean 'arm.cam'"),
        (Counter, {"mlp_keys": "rgb"}, "takes only vectors. Move it to cnn_keys"),
        (Counter, {"cnn_keys": "state"}, "expected an image.*Move it to mlp_keys"),
        (Counter, {"mlp_keys": [3]}, "holds 3; expected names"),
        (Counter, {"mlp_keys": ""}, "expected names"),
        (partial(Counter, image_space()), {"mlp_keys": "x"}, "image-only env"),
        (partial(Counter, image_space()), {"mlp_keys": "x", "cnn_keys": "y"}, "image-only env"),
        (partial(Counter, image_space()), {"cnn_keys": ["x", "y"]}, "would both be"),
        (partial(Counter, image_space((4, 9, 9))), {"cnn_keys": "x"}, "with frame_stack"),
        (vector_counter, {"mlp_keys": ["a", "b"]}, "both be the observation 'observation'"),
        (vector_counter, {"cnn_keys": ["a", "b"]}, "both be the rendered image"),
        (vector_counter, {"cnn_keys": "a", "mlp_keys": "a"}, "in both"),
        (vector_counter, {"cnn_keys": "a"}, 'render_mode="rgb_array"'),
        (vector_counter, {"mlp_keys": "reward"}, "Pick another"),
        (Ring, {"mlp_keys": "action_mask"}, "always kept"),
        (Counter, {"mlp_keys": "state", "decoder_mlp_keys": "secret"}, "subset.*'state'"),
        (Counter, {"mlp_keys": "state", "decoder_cnn_keys": "rgb"}, "subset"),
        (Counter, {"mlp_keys": "state", "decoder_mlp_keys": []}, "all empty"),
        (Counter, {"cnn_keys": "rgb", "frame_stack": 0}, "frame_stack is 0.*1 to 64"),
        (Counter, {"cnn_keys": "rgb", "frame_stack": 65}, "1 to 64"),
        (Counter, {"cnn_keys": "rgb", "frame_stack": True}, "whole number"),
        (Counter, {"cnn_keys": "rgb", "frame_dilation": -1}, "frame_dilation is -1"),
        (Counter, {"cnn_keys": "rgb", "screen_size": 0}, "screen_size is 0"),
        (Counter, {"cnn_keys": "rgb", "screen_size": 10**9}, "1 to 1024"),
        (Counter, {"cnn_keys": "rgb", "screen_size": (64, 48)}, "whole number"),
        (Counter, {"cnn_keys": "rgb", "grayscale": "no"}, "True or False"),
        (
            Counter,
            {"cnn_keys": "rgb", "screen_size": 1024, "frame_stack": 64, "frame_dilation": 64},
            "limit is 256 MiB",
        ),
    ],
)
def test_a_mistake_names_its_cause(make, options, message):
    with pytest.raises(ts.TorchSpecsError, match=message):
        ts.select_observations(make(), **options)


def test_a_stack_without_images_warns():
    with pytest.warns(UserWarning, match="cnn_keys, which is empty"):
        ts.select_observations(Counter(), mlp_keys="state", frame_stack=4)


def test_only_a_new_name_on_an_env_without_images_needs_the_renderer():
    assert needs_renderer(vector_counter(), cnn_keys="rgb", mlp_keys="state", frame_stack=2)
    assert not needs_renderer(vector_counter(), mlp_keys="state")
    assert not needs_renderer(Counter(), cnn_keys="rgb")
    assert not needs_renderer(Still(np.zeros((4, 4, 3), np.uint8)), cnn_keys="rgb")


def test_a_native_mask_survives():
    env = ts.with_mask(ts.select_observations(Ring(length=50), mlp_keys="state"))
    batch = env.rollout(30, ts.MaskedPolicy(env))
    assert torch.equal(batch["action_mask"], ring_rule({"observation": batch["state"]}))


def test_a_rule_sees_the_names_and_images_of_the_time_it_was_attached():
    def before(td):
        assert td["observation"].shape == (12, 16, 3)
        return torch.arange(4) != td["observation"][0, 0, 0] % 4

    def after(td):
        assert td["eye"].shape == (2, 3, 8, 8)
        return torch.arange(4) != (td["eye"][-1, 0, 0, 0] + 1) % 4

    inner = ts.with_mask(Counter(image_space(), length=20), before)
    env = ts.select_observations(inner, cnn_keys="eye", screen_size=8, frame_stack=2)
    env = ts.with_mask(env, after)
    for policy in (None, ts.MaskedPolicy(env)):
        batch = env.rollout(12, policy)
        assert ((batch["action"] - torch.arange(12)) % 4 >= 2).all()


@pytest.mark.parametrize("outer", [lambda env: env, ts.with_mask])
@pytest.mark.parametrize(
    ("space", "options", "read"),
    [
        (spaces.Box(0, 255, (2,)), {"mlp_keys": "state"}, "observation"),
        (image_space(), {"cnn_keys": "eye"}, "observation"),
        (None, {"cnn_keys": "rgb"}, "rgb"),
    ],
)
def test_a_dependent_rule_keeps_its_names_when_the_policy_calls_it(space, options, read, outer):
    raw = Counter(space, length=20)
    shape = (raw.observation_space if space else raw.observation_space[read]).shape

    def rule(td, chosen):
        assert td[read].shape == shape
        return torch.arange(4) == td[read].flatten()[0] % 4

    env = outer(ts.select_observations(ts.with_mask(raw, ts.Dependent(rule)), **options))
    check_env_specs(env)
    for policy in (None, ts.MaskedPolicy(env)):
        assert env.rollout(6, policy)["action"].tolist() == [0, 1, 2, 3, 0, 1]


def test_rules_and_hooks_read_what_the_network_is_not_given():
    def avoids(offset):
        return lambda td: torch.arange(4) != (td["secret"].long() + offset) % 4

    env = ts.select_observations(ts.with_mask(Counter(length=20), avoids(0)), mlp_keys="state")
    env = ts.with_mask(env, avoids(1))
    policy = ts.MaskedPolicy(env, mask_hook=avoids(2))
    batch = env.rollout(8, policy)
    assert torch.equal(batch["action"], (torch.arange(8) + 3) % 4)
    opened = batch.set("action_mask", torch.ones(8, 4, dtype=torch.bool))
    changed = opened.clone().set("secret", torch.rand(8, 1))
    assert torch.equal(policy.get_dist(opened).probs, policy.get_dist(changed).probs)


def selected(**options):
    return ts.select_observations(Counter(**options), mlp_keys="state", cnn_keys="rgb")


@pytest.mark.parametrize(
    "make",
    [
        lambda: ts.with_mask(selected()),
        lambda: TransformedEnv(TransformedEnv(selected(), StepCounter()), auto_unwrap=False),
        lambda: SerialEnv(2, selected),
        lambda: SerialEnv(2, [selected, partial(selected, length=3)]),
        lambda: SerialEnv(
            2, lambda: TransformedEnv(selected(), SelectTransform("secret", "state", "rgb"))
        ),
        lambda: ts.with_mask(SerialEnv(2, lambda: ts.with_mask(selected()))).to("cpu"),
        lambda: pickle.loads(pickle.dumps(selected())),
        lambda: copy.deepcopy(selected()),
    ],
)
def test_the_selection_shows_through_outer_layers(make):
    env = make()
    policy = pickle.loads(pickle.dumps(ts.MaskedPolicy(env)))
    assert seen(env) == seen(actor_of(policy).spec) == ["rgb", "state"]
    assert env.rollout(2, policy)["rgb"].shape[-3:] == (3, 64, 64)
    env.close(raise_if_closed=False)


def test_the_selection_shows_before_parallel_workers_start():
    env = ParallelEnv(2, selected)
    assert seen(env) == seen(actor_of(ts.MaskedPolicy(env)).spec) == ["rgb", "state"]


def test_a_selected_key_that_is_renamed_later_is_reported():
    env = TransformedEnv(selected(), RenameTransform(["state"], ["other"]))
    with pytest.raises(ts.SetupError, match="'state' was selected"):
        ts.MaskedPolicy(env)


def test_the_env_below_keeps_its_own_observations():
    inner = ts.with_mask(GymWrapper(Counter()))
    ts.select_observations(inner, cnn_keys="rgb").rollout(2)
    assert inner.reset()["rgb"].shape == (12, 16, 3)
    assert "secret" in seen(inner)


def test_an_env_that_reads_its_state_from_the_tensordict_still_finds_it():
    env = ts.select_observations(PendulumEnv(), mlp_keys=["thdot", "th"])
    check_env_specs(env)
    assert seen(env) == ["thdot", "th"]


def test_a_name_serves_every_group_and_missions_survive():
    missions = {name: {"start": [x, 0], "goal": [x, 0.5]} for name, x in (("a", 0), ("b", 0.5))}
    for first in (True, False):
        env = ts.make("vmas/navigation", num_envs=2, n_agents=2)
        env = ts.with_missions(env, missions) if first else env
        env = ts.select_observations(env, mlp_keys="state")
        env = env if first else ts.with_missions(env, missions)
        check_env_specs(env)
        assert ts.ObservationEncoder(env).in_keys == [("agents", "state"), ("agents", "mission")]
        assert env.rollout(2, ts.MaskedPolicy(env))["agents", "action_mask"].shape == (2, 2, 2, 9)


def test_a_group_without_a_selected_key_keeps_what_it_had():
    env = ts.make("vmas/simple_speaker_listener", num_envs=2)
    env = ts.select_observations(env, mlp_keys=("speaker", "goal"))
    assert seen(env) == [("speaker", "goal"), ("listener", "observation")]
    env.rollout(2, ts.MaskedPolicy(env))
