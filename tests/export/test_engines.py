"""The models, fed and read as each engine's source does it. Neither engine runs here."""

import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from torchrl.envs import StepCounter, TransformedEnv

import torchspecs as ts
from tests.export.models import HYBRID, TARGETS, Model, Watcher, greedy, masked_bandit, opinionated
from tests.godot_game import SPACES, Controller, Game, plugin_actions
from torchspecs.networks.recurrent import RecurrentNetwork
from torchspecs.spec.groups import groups_of
from torchspecs.torchrl.policies.base import actor_of
from torchspecs.torchrl.spec import spec_of


def export(policy, tmp_path, target, **options):
    return Model(ts.export_onnx(policy, tmp_path / f"{target}.onnx", target=target, **options))


def recurrent(cell):
    env = masked_bandit(HYBRID)
    group = groups_of(env)[""]
    net = RecurrentNetwork(spec_of(env), group, cell, (8, 8))
    return opinionated(ts.MaskedPolicy(env, net))


def test_unity_finds_the_names_shapes_and_types_that_it_casts_to(tmp_path):
    model = export(opinionated(ts.MaskedPolicy(masked_bandit(HYBRID))), tmp_path, " Unity")
    assert model.inputs == {
        "obs_0": ("float", ["batch", 2]),
        "action_masks": ("float", ["batch", 8]),
    }
    assert model.outputs == {
        "version_number": ("float", [1]),
        "memory_size": ("float", [1]),
        "continuous_actions": ("float", ["batch", 2]),
        "continuous_action_output_shape": ("float", [1]),
        "deterministic_continuous_actions": ("float", ["batch", 2]),
        "discrete_actions": ("int64", ["batch", 2]),
        "discrete_action_output_shape": ("float", [1, 2]),
        "deterministic_discrete_actions": ("int64", ["batch", 2]),
    }
    # Unity learns the constants from one run on zeros.
    found = model(obs_0=torch.zeros(1, 2), action_masks=torch.zeros(1, 8))
    assert found["version_number"].tolist() == [3]
    assert found["memory_size"].tolist() == [0]
    assert found["continuous_action_output_shape"].tolist() == [2]
    assert found["discrete_action_output_shape"].tolist() == [[5, 3]]
    assert onnx.load(tmp_path / " Unity.onnx").opset_import[0].version == 15


@pytest.mark.parametrize("deterministic", [True, False])
def test_unitys_deterministic_outputs_are_greedy_and_the_others_sample_on_request(
    tmp_path, deterministic
):
    policy = ts.MaskedPolicy(masked_bandit(HYBRID))
    model = export(policy, tmp_path, "unity", deterministic=deterministic)
    mask = torch.tensor([0.0, 1, 0, 1, 0, 0, 0, 1]).expand(100, 8)
    found = model(obs_0=torch.ones(100, 2), action_masks=mask)
    for kind in ("discrete", "continuous"):
        assert len(found[f"deterministic_{kind}_actions"].unique(dim=0)) == 1
        assert (len(found[f"{kind}_actions"].unique(dim=0)) == 1) == deterministic
    assert {*map(tuple, found["discrete_actions"].tolist())} <= {(1, 2), (3, 2)}


@pytest.mark.parametrize("shape", [(3, 16, 12), (16, 12, 3)])
def test_unity_sends_pictures_channels_first_from_0_to_1_and_categories_as_floats(tmp_path, shape):
    seen = spaces.Dict(camera=spaces.Box(0, 255, shape, np.uint8), room=spaces.Discrete(7))
    env = ts.with_mask(Watcher(seen, spaces.Box(-1, 1, (2,))))
    policy, batch = opinionated(ts.MaskedPolicy(env), 0.02), env.rollout(3)
    camera = batch["camera"] if shape[0] == 3 else batch["camera"].permute(0, 3, 1, 2)
    found = export(policy, tmp_path, "unity")(
        obs_0=camera / 255, obs_1=batch["room"][:, None] + 0.0
    )
    torch.testing.assert_close(found["continuous_actions"], greedy(policy, batch)["action"])


def test_unity_stacks_frames_along_the_channels(tmp_path):
    camera = Watcher(spaces.Dict(camera=spaces.Box(0, 1, (3, 20, 20))), spaces.Box(-1, 1, (2,)))
    env = ts.select_observations(camera, cnn_keys=["camera"], screen_size=16, frame_stack=2)
    policy, batch = opinionated(ts.MaskedPolicy(ts.with_mask(env)), 0.02), env.rollout(3)
    found = export(policy, tmp_path, "unity")(obs_0=batch["camera"].reshape(3, 6, 16, 16) / 255)
    torch.testing.assert_close(found["continuous_actions"], greedy(policy, batch)["action"])


def test_unitys_sensors_keep_their_numbers(tmp_path):
    seen = spaces.Dict({f"obs_{n}": spaces.Box(-1, 1, (n + 1,)) for n in range(11)})
    env = ts.select_observations(Watcher(seen, spaces.Box(-1, 1, (1,))), mlp_keys=["obs_10"])
    inputs = export(ts.MaskedPolicy(ts.with_mask(env)), tmp_path, "unity").inputs
    assert inputs == {f"obs_{n}": ("float", ["batch", n + 1]) for n in range(11)}


@pytest.mark.parametrize(("cell", "size"), [("gru", 8), ("lstm", 16)])
def test_unity_carries_a_recurrent_state_as_one_memory(tmp_path, cell, size):
    policy = recurrent(cell)
    model, memory = export(policy, tmp_path, "unity"), torch.zeros(1, 1, size)
    td = (
        actor_of(policy).spec.observation_spec.zero([1]).set("action_mask", torch.ones(1, 8).bool())
    )
    for _ in range(3):
        td = greedy(policy, td.set("observation", torch.rand(1, 2)))
        found = model(obs_0=td["observation"], action_masks=torch.ones(1, 8), recurrent_in=memory)
        torch.testing.assert_close(found["continuous_actions"], td["action", "aim"])
        memory = found["recurrent_out"]
        td.update(td.pop("next"))
    assert found["memory_size"].tolist() == [size]


@pytest.mark.parametrize("space", SPACES)
def test_a_godot_policy_exports_to_every_target_and_plays_its_game(tmp_path, space):
    env = ts.with_mask(ts.GodotEnv(port=Game([Controller(space), Controller(space)]).start()))
    policy = opinionated(ts.MaskedPolicy(env))
    env.close()
    for target in TARGETS:
        ts.verify_onnx(policy, ts.export_onnx(policy, tmp_path / f"{target}.onnx", target=target))
    model, agent = Model(tmp_path / "godot.onnx"), Controller(space, seed=7)
    assert isinstance(model.outputs["output"][1][1], int)
    for _ in range(20):
        seen = {
            key: torch.tensor([value], dtype=torch.float32)
            for key, value in agent.get_obs().items()
        }
        output = model(**seen, state_ins=torch.ones(1))["output"][0].tolist()
        action = plugin_actions(output, agent.get_action_space())
        td = actor_of(policy).spec.observation_spec.zero([1]).update(seen)
        for name, expected in greedy(policy, td)["action"][0].items():
            assert action[name] == pytest.approx(expected.tolist(), abs=1e-5)
        agent.set_action(action)
    assert agent.illegal == 0


def test_godot_needs_no_mask_key_where_the_env_has_no_mask(tmp_path):
    seen = spaces.Dict(obs=spaces.Box(-1, 1, (2, 3)))
    policy = ts.MaskedPolicy(ts.with_mask(Watcher(seen, HYBRID)), mask_hook=lambda td: [1] * 8)
    model = export(policy, tmp_path, "godot")
    assert model.inputs == {"obs": ("float", ["batch", 6]), "state_ins": ("float", ["batch"])}
    assert model.outputs == {"output": ("float", ["batch", 12]), "state_outs": ("float", ["batch"])}


def test_godot_gets_means_alone_where_every_action_is_continuous(tmp_path):
    space = spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Box(0, 1, (1,)))
    model = export(ts.MaskedPolicy(masked_bandit(space)), tmp_path, "godot")
    assert model.outputs["output"] == ("float", ["batch", 3])


def test_godots_own_sampling_can_only_take_legal_dependent_actions(tmp_path):
    hook = ts.Joint(lambda td: torch.eye(3))
    policy = ts.MaskedPolicy(masked_bandit(spaces.MultiDiscrete([3, 3])), mask_hook=hook)
    model = export(opinionated(policy), tmp_path, "godot")
    feed = {"observation": torch.randn(50, 2), "action_mask": torch.ones(50, 6)}
    first, second = model(**feed, state_ins=torch.ones(50))["output"].split(3, dim=-1)
    assert (first.softmax(-1) * second.softmax(-1)).sum(-1).tolist() == [1] * 50


def counts_steps():
    env = TransformedEnv(masked_bandit(spaces.Discrete(2)), StepCounter())
    return ts.MaskedPolicy(env, mask_hook=lambda td: td["step_count"] >= torch.arange(2))


def with_rule(space, rule):
    return lambda: ts.MaskedPolicy(masked_bandit(space, rule))


JOINT = with_rule(spaces.MultiDiscrete([2, 2]), ts.Joint(lambda td: torch.eye(2)))
BOUNDS = with_rule(spaces.Box(-1, 1, (1,)), ts.Bounds(lambda td: (0, 1)))


@pytest.mark.parametrize(
    ("target", "make", "message"),
    [
        ("unity", JOINT, "'joint_mask'"),
        ("godot", JOINT, "'joint_mask'"),
        ("unity", BOUNDS, "'action_bounds'"),
        ("godot", BOUNDS, "'action_bounds'"),
        ("unity", counts_steps, "'step_count'"),
        ("godot", counts_steps, "'step_count'"),
        ("godot", lambda: recurrent("gru"), "never feeds a state back"),
        ("godot", with_rule(spaces.Box(-2, 2, (1,)), None), "from -2 to 2"),
    ],
)
def test_a_feature_that_an_engine_cannot_hold_is_an_error(tmp_path, target, make, message):
    with pytest.raises(ts.ExportError, match=f'{message}.*target="generic"'):
        export(policy := make(), tmp_path, target)
    assert not list(tmp_path.iterdir())
    export(policy, tmp_path, "generic")
