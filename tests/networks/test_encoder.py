import copy
import io

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.nn.functional import one_hot
from torchrl.data import Unbounded

import torchspecs as ts
from examples import pixels_and_state
from tests.observations.cameras import Counter, Noise, image_space
from torchspecs.networks.inputs import image_inputs
from torchspecs.networks.mlp import DefaultNetwork, mlp
from torchspecs.observations.image_layout import is_picture
from torchspecs.spec.groups import groups_of
from torchspecs.torchrl.spec import spec_of

VECTOR = spaces.Box(-1, 1, (3,), np.float32)


def mixed(**options):
    space = spaces.Dict(
        rgb=image_space(), state=VECTOR, gear=spaces.Discrete(4), secret=spaces.Box(0, 1, (5,))
    )
    keys = {"cnn_keys": "rgb", "mlp_keys": ["state", "gear"], "screen_size": 16}
    return ts.select_observations(Noise(space), **(keys | options))


def convolutions(module):
    return [part for part in module.modules() if isinstance(part, nn.Conv2d)]


def test_the_default_policy_encodes_the_selected_keys_and_no_other():
    env = mixed(frame_stack=2)
    policy, batch = ts.MaskedPolicy(env), env.rollout(5)
    assert any(isinstance(part, ts.ObservationEncoder) for part in policy.modules())
    before = policy.get_dist(batch).probs
    for key in ("rgb", "state", "gear", "secret"):
        changed = batch.clone().set(key, torch.zeros_like(batch[key]))
        assert torch.equal(policy.get_dist(changed).probs, before) == (key == "secret")


@pytest.mark.parametrize(
    ("shape", "to_planes"),
    [
        ((12, 16, 3), lambda x: x.permute(0, 3, 1, 2)),
        ((3, 12, 16), lambda x: x),
        ((4, 12, 16), lambda x: x),
        ((12, 16, 4), lambda x: x.permute(0, 3, 1, 2)),
        ((12, 16), lambda x: x[:, None]),
        ((2, 12, 16, 3), lambda x: x.permute(0, 1, 4, 2, 3).flatten(1, 2)),
        ((2, 3, 12, 16), lambda x: x.flatten(1, 2)),
    ],
)
def test_images_get_a_cnn_without_a_selection_and_it_sees_centred_planes(shape, to_planes):
    env = ts.with_mask(Noise(image_space(shape)))
    policy, batch, given = ts.MaskedPolicy(env), env.rollout(4), []
    convolutions(policy)[0].register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    policy.get_dist(batch)
    expected = to_planes(batch["observation"]).double() / 255 - 0.5
    torch.testing.assert_close(given[0], expected.float())


def test_unitys_float_cameras_count_as_images():
    assert is_picture(Unbounded((3, 84, 84)))
    assert is_picture(Unbounded((20, 30, 1)))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 1, (6, 7, 2), np.int8),
        spaces.Box(0, 1, (19, 19, 3), np.int8),
        spaces.Box(0, 1, (19, 19, 3), np.float32),
        spaces.Box(0, 1, (8, 8, 111), bool),
        spaces.Box(0, 1, (9, 9, 3), np.uint8),
        spaces.Box(0, 255, (7, 7, 3), np.uint8),
        spaces.Box(0, 255, (128,), np.uint8),
        spaces.Box(0, 255, (32, 32, 20), np.uint8),
        spaces.Box(-1, 1, (30, 30), np.float32),
    ],
)
def test_boards_and_tables_stay_vectors(space):
    env = ts.with_mask(Noise(space))
    assert not image_inputs(spec_of(env), groups_of(env)[""])
    assert not convolutions(ts.MaskedPolicy(env))


@pytest.mark.parametrize(
    ("options", "net"),
    [
        ({}, nn.Linear(7, 3)),
        ({}, nn.Sequential(nn.Flatten(-3), nn.Linear(768, 3))),
        ({"mlp_keys": []}, nn.Sequential(nn.Linear(16, 3), nn.Tanh())),
    ],
)
def test_a_net_of_vectors_refuses_an_image_with_the_reason(options, net):
    with pytest.raises(ts.SetupError, match=r"'rgb' is an image.*only vectors.*ObservationEncoder"):
        ts.MaskedPolicy(mixed(**options), net)


def test_a_users_own_net_gets_a_lone_image_as_it_is():
    class Brightness(nn.Module):
        def forward(self, image):
            assert image.dtype == torch.uint8
            return image.float().mean((-1, -2))

    env = mixed(mlp_keys=[])
    env.rollout(2, ts.MaskedPolicy(env, Brightness()))
    with pytest.raises(ts.SetupError, match=r"gets it as torch\.uint8, failed on it"):
        env.rollout(2, ts.MaskedPolicy(env, nn.Conv2d(3, 3, 16)))


def test_a_net_that_holds_the_encoder_serves_a_policy():
    env = mixed()
    encoder = ts.ObservationEncoder(env)
    net = nn.Sequential(encoder, nn.Linear(encoder.out_features, 3))
    policy = copy.deepcopy(ts.MaskedPolicy(env, net))
    batch = env.rollout(3, policy)
    torch.testing.assert_close(policy.get_dist(batch).probs, net(batch).softmax(-1))


def test_the_encoder_takes_any_leading_axes_and_follows_the_dtype():
    env = mixed()
    encoder, batch = ts.ObservationEncoder(env).double(), env.rollout(6)
    rows = torch.stack([encoder(td) for td in batch])
    assert rows.dtype == torch.float64
    torch.testing.assert_close(encoder(batch.reshape(2, 3)), rows.reshape(2, 3, -1))
    torch.testing.assert_close(encoder(*(batch[key] for key in encoder.in_keys)), rows)


def test_the_encoder_refuses_what_it_was_not_built_for():
    encoder, td = ts.ObservationEncoder(mixed()), mixed().reset()
    with pytest.raises(ts.SetupError, match=r"ends in \[3, 16, 16\]"):
        encoder(td.clone().set("rgb", td["rgb"].permute(1, 2, 0)))
    with pytest.raises(ts.SetupError, match="no tensor for 'state'"):
        encoder(td.exclude("state"))
    with pytest.raises(ts.SetupError, match="got 1 tensors"):
        encoder(td["rgb"])


NETWORKS = {
    "selected": lambda: mixed(frame_stack=2, screen_size=48),
    "channels last": lambda: ts.with_mask(Noise(image_space((2, 12, 16, 3)))),
    "category": lambda: ts.with_mask(Noise(spaces.Discrete(50))),
    "categories": lambda: ts.with_mask(Noise(spaces.MultiDiscrete([5, 7]))),
}


def network_and_inputs(name):
    env = NETWORKS[name]()
    net, batch = DefaultNetwork(spec_of(env), groups_of(env)[""], 3, out_gain=1.0), env.rollout(5)
    return net, [batch[key] for key in net.in_keys]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize("name", NETWORKS)
def test_default_networks_export_with_a_dynamic_batch(name, opset):
    net, inputs = network_and_inputs(name)
    names, file = [f"in{index}" for index in range(len(inputs))], io.BytesIO()
    torch.onnx.export(
        net,
        tuple(value[:2] for value in inputs),
        file,
        dynamo=False,
        opset_version=opset,
        input_names=names,
        dynamic_axes={name: {0: "batch"} for name in names},
    )
    feed = {name: value.numpy() for name, value in zip(names, inputs, strict=True)}
    (found,) = onnxruntime.InferenceSession(file.getvalue()).run(None, feed)
    np.testing.assert_allclose(found, net(*inputs).detach(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_default_networks_compile_as_one_graph(name):
    net, inputs = network_and_inputs(name)
    torch.compiler.reset()
    compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), net(*inputs))


@pytest.mark.slow
def test_the_encoder_compiles_on_a_tensordict():
    env = mixed()
    encoder, batch = ts.ObservationEncoder(env), env.rollout(3)
    compiled = torch.compile(encoder, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(batch), encoder(batch))


@pytest.mark.parametrize("sizes", [[500], [3, 5, 2]])
def test_the_row_look_up_is_the_dense_layer_on_one_hot_vectors(sizes):
    space = spaces.MultiDiscrete(sizes) if sizes[1:] else spaces.Discrete(sizes[0])
    env = ts.with_mask(Noise(space))
    states = env.rollout(7)["observation"].repeat_interleave(2, 0)
    torch.manual_seed(1)
    net = DefaultNetwork(spec_of(env), groups_of(env)[""], 3, out_gain=1.0).double()
    torch.manual_seed(1)
    dense = mlp(sum(sizes), (64, 64), 3, 1.0).double()
    columns = zip(states.reshape(14, -1).T, sizes, strict=True)
    hot = torch.cat([one_hot(column, size) for column, size in columns], -1).double()
    torch.testing.assert_close(net(states), dense(hot))
    net(states).square().sum().backward()
    dense(hot).square().sum().backward()
    torch.testing.assert_close(net.encoder.weight.grad, dense[0].weight.grad.T)
    torch.testing.assert_close(net.encoder.bias.grad, dense[0].bias.grad)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["rgb", "state", "gear"]),
        ({"decoder_mlp_keys": "gear"}, ["rgb", "gear"]),
        ({"decoder_mlp_keys": []}, ["rgb"]),
        ({"decoder_cnn_keys": ()}, ["state", "gear"]),
    ],
)
def test_the_decoder_rebuilds_its_keys_alone(options, expected):
    env = mixed(frame_stack=2, **options)
    rebuilt = ts.ObservationDecoder(env)(ts.ObservationEncoder(env)(env.rollout(3)))
    shapes = {"rgb": (3, 2, 3, 16, 16), "state": (3, 3), "gear": (3, 4)}
    assert {key: value.shape for key, value in rebuilt.items()} == {k: shapes[k] for k in expected}


@settings(max_examples=12)
@given(st.integers(8, 100), st.integers(8, 100))
def test_the_decoder_gives_back_an_image_of_any_size(height, width):
    env = ts.with_mask(Counter(image_space((height, width, 3))))
    rebuilt = ts.ObservationDecoder(env)(ts.ObservationEncoder(env)(env.reset()))
    assert rebuilt["observation"].shape == (height, width, 3)


def test_the_reconstruction_loss_is_the_squared_error_of_those_that_act():
    env = mixed()
    batch, decoder = env.rollout(4), ts.ObservationDecoder(env, in_features=5)
    features = torch.randn(4, 5)
    rebuilt = decoder(features).double()
    targets = {"rgb": batch["rgb"] / 255 - 0.5, "state": batch["state"]}
    targets["gear"] = one_hot(batch["gear"], 4)
    rows = sum((rebuilt[k] - v).square().flatten(1).mean(1) for k, v in targets.items()).float()
    torch.testing.assert_close(decoder.loss(features, batch), rows.mean())
    batch["active"] = torch.tensor([True, False, False, True])
    torch.testing.assert_close(decoder.loss(features, batch), rows[[0, 3]].mean())
    with pytest.raises(ts.SetupError, match="the features were computed from"):
        decoder.loss(features, batch[:1])
    with pytest.raises(ts.SetupError, match=r"\[\.\.\., 5\]"):
        decoder(torch.zeros(4, 6))


def test_a_groups_decoder_writes_under_the_group():
    env = ts.select_observations(ts.make("vmas/simple_tag", num_envs=2), mlp_keys="state")
    td = env.reset()
    features = ts.ObservationEncoder(env, group="adversary")(td)
    rebuilt = ts.ObservationDecoder(env, group="adversary")(features)
    assert rebuilt.batch_size == (2,)
    assert rebuilt["adversary", "state"].shape == td["adversary", "state"].shape


class Lamp(gym.Env):
    """The lit third of the image pays 1. The last action would pay more, and is forbidden."""

    observation_space = spaces.Dict(rgb=image_space((12, 12, 3)), noise=VECTOR)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lit, image = self.np_random.integers(3), np.zeros((12, 12, 3), np.uint8)
        image[:, 4 * self.lit : 4 * self.lit + 4] = 255
        return {"rgb": image, "noise": self.np_random.uniform(-1, 1, 3).astype(np.float32)}, {}

    def step(self, action):
        reward = 2.0 if action == 3 else float(action == self.lit)
        return self.reset()[0], reward, False, False, {}


@pytest.mark.slow
def test_a_policy_learns_the_best_allowed_action_from_pixels():
    env = ts.with_mask(gym.vector.SyncVectorEnv([Lamp] * 32), lambda td: [1, 1, 1, 0])
    env = ts.select_observations(env, cnn_keys="rgb", mlp_keys="noise", screen_size=12)
    env.set_seed(0)
    policy = ts.MaskedPolicy(env)
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3)
    for _ in range(60):
        batch = env.rollout(2, policy)
        reward = batch["next", "reward"].squeeze(-1)
        optimizer.zero_grad()
        (-policy.get_dist(batch).log_prob(batch["action"]) * (reward - 0.5)).mean().backward()
        optimizer.step()
    assert 0.9 < reward.mean() <= 1


@pytest.mark.slow
def test_the_example_learns_to_rebuild_its_pixels():
    history = pixels_and_state.main(iterations=4, num_envs=2, steps=16, screen_size=16)
    assert history[-1][1] < history[0][1] / 2
