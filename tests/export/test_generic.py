import json

import gymnasium as gym
import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import InitTracker, TransformedEnv
from torchrl.modules import GRUModule, LSTMModule, MultiAgentMLP

import torchspecs as ts
from tests.export.models import HYBRID, Model, Watcher, greedy, masked_bandit, opinionated
from torchspecs.torchrl.policies.base import actor_of

PAIRS = spaces.MultiDiscrete([3, 3])
NOT_BOTH_ONE = torch.tensor([[1, 1, 1], [1, 0, 1], [1, 1, 1]]).bool()


def not_both_one(td, chosen):
    return NOT_BOTH_ONE[chosen[0]] if chosen else [True] * 3


class Fixed(nn.Module):
    def __init__(self, *outputs):
        super().__init__()
        self.outputs = torch.tensor(outputs)

    def forward(self, observation):
        return self.outputs.expand(*observation.shape[:-1], -1)


def export(policy, tmp_path, **options):
    return Model(ts.export_onnx(policy, tmp_path / "policy.onnx", **options))


def test_the_model_drives_taxi_as_the_policy_does(tmp_path):
    env = ts.with_mask(gym.make("Taxi-v4"))
    policy = opinionated(ts.MaskedPolicy(env))
    model = export(policy, tmp_path)
    assert model.inputs == {
        "observation": ("int64", ["batch"]),
        "action_mask": ("bool", ["batch", 6]),
    }
    assert model.outputs == {"discrete_actions": ("int64", ["batch", 1])}
    batch = env.rollout(40).exclude("action")
    found = model(**batch.select("observation", "action_mask"))["discrete_actions"]
    assert torch.equal(found[:, 0], greedy(policy, batch)["action"])
    assert list(tmp_path.iterdir()) == [tmp_path / "policy.onnx"]


def test_a_hybrid_action_comes_as_integers_and_scaled_values(tmp_path):
    space = spaces.Dict(aim=spaces.Box(10, 20, (2,)), move=spaces.MultiDiscrete([2, 3]))
    net = Fixed(5.0, 1, 0, 2, 1, 0.5, -7, 0, 0)
    model = export(ts.MaskedPolicy(masked_bandit(space), net), tmp_path, logits=True)
    mask = torch.tensor([[0, 1, 1, 1, 1], [1, 1, 1, 0, 1], [0, 0, 1, 0, 0]]).bool()
    found = model(observation=torch.zeros(3, 2), action_mask=mask)
    assert found["discrete_actions"].tolist() == [[1, 1], [0, 2], [0, 0]]  # An empty row is open.
    assert found["continuous_actions"].tolist() == [[17.5, 10.0]] * 3
    assert found["logits"][1].softmax(-1)[3] == 0
    assert found["logits"][1, [0, 1, 2, 4]].tolist() == [5, 1, 0, 1]


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize(
    "logits", [(0.0, 1e9, 0), (0.0, float("nan"), 0), (-1e9, 0, -1e9), (-np.inf, 0, -3e38)]
)
def test_no_logit_makes_a_forbidden_action_win(tmp_path, logits, deterministic):
    hook = lambda td: [True, False, True]  # noqa: E731
    env = masked_bandit(spaces.Discrete(3))
    # Finite while it is verified, since the policy itself has no answer to some of these.
    net = TensorDictModule(
        lambda x: torch.where(x[..., :1] > 5, torch.tensor(logits), 0.0), "observation", "logits"
    )
    model = export(ts.MaskedPolicy(env, net, mask_hook=hook), tmp_path, deterministic=deterministic)
    found = model(observation=torch.full((200, 2), 9.0), action_mask=torch.ones(200, 3).bool())
    taken = set(found["discrete_actions"].flatten().tolist())
    assert taken <= {0, 2}
    assert deterministic or logits[0] != logits[2] or taken == {0, 2}


@pytest.mark.parametrize("kind", ["softmax", "epsilon-greedy"])
def test_a_stochastic_model_draws_with_the_exact_frequencies(tmp_path, kind):
    env, net = masked_bandit(spaces.Discrete(4)), Fixed(1.0, 2, 3, 0.5)
    if kind == "softmax":
        policy, expected = ts.MaskedPolicy(env, net), [0.119203, 0, 0.880797, 0]
    else:
        policy, expected = ts.MaskedQPolicy(env, net, epsilon=0.5), [0.25, 0, 0.75, 0]
    model = export(policy, tmp_path, deterministic=False)
    mask = torch.tensor([True, False, True, False]).expand(40_000, 4)
    found = model(observation=torch.zeros(40_000, 2), action_mask=mask)["discrete_actions"]
    shares = found.flatten().bincount(minlength=4) / 40_000
    assert shares.tolist() == pytest.approx(expected, abs=0.015)
    assert not shares[[1, 3]].any()


@pytest.mark.parametrize("make", [ts.MaskedPolicy, ts.MaskedQPolicy])
@pytest.mark.parametrize("rule", [ts.Joint(lambda td: NOT_BOTH_ONE), ts.Dependent(not_both_one)])
def test_dependent_actions_never_meet(tmp_path, rule, make):
    policy = make(masked_bandit(PAIRS, rule), Fixed(0.9, 1, 0, 0, 2, 0.5))
    feed = {"observation": torch.zeros(3000, 2), "action_mask": torch.ones(3000, 6).bool()}
    if isinstance(rule, ts.Joint):
        feed["joint_mask"] = NOT_BOTH_ONE.expand(3000, 3, 3)
    searched = isinstance(rule, ts.Joint)
    best = export(policy, tmp_path)(**feed)["discrete_actions"]
    assert best.unique(dim=0).tolist() == [[0, 1] if searched else [1, 2]]
    drawn = export(policy, tmp_path, deterministic=False)(**feed)["discrete_actions"]
    assert drawn.unique(dim=0).tolist() == NOT_BOTH_ONE.nonzero().tolist()


@pytest.mark.parametrize("side", ["env", "model"])
def test_sampled_values_stay_in_the_bounds_of_the_state(tmp_path, side):
    rule = ts.Bounds(lambda td: (td["observation"] - 0.1, td["observation"] + 0.1))
    env = masked_bandit(spaces.Box(-1, 1, (2,)), rule if side == "env" else None)
    policy = opinionated(ts.MaskedPolicy(env, mask_hook=rule if side == "model" else None))
    model = export(policy, tmp_path, deterministic=False)
    batch = env.rollout(50, break_when_any_done=False)
    assert list(model.inputs) == ["observation", "action_bounds"][: 1 + (side == "env")]
    offsets = model(**batch.select(*model.inputs))["continuous_actions"] - batch["observation"]
    assert 0.08 < offsets.abs().max() <= 0.1 + 1e-6


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 2]]),
        spaces.MultiBinary(3),
        spaces.Discrete(53),
        spaces.Box(0, np.inf, (2, 2), np.float64),
        spaces.Box(np.float32([-np.inf, 2]), np.float32([np.inf, 2])),
    ],
    ids=str,
)
def test_every_action_space_exports_and_records_its_spec(tmp_path, space):
    export(opinionated(ts.MaskedPolicy(masked_bandit(space))), tmp_path, deterministic=False)
    model = onnx.load(tmp_path / "policy.onnx")
    onnx.checker.check_model(model, full_check=True)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert metadata["torchspecs.format_version"] == "1"
    recorded = json.loads(metadata["torchspecs.action_spec"], parse_constant=pytest.fail)
    spec = ts.ActionSpec.of(space)
    assert recorded["discrete_branches"] == list(spec.discrete_branches)
    assert recorded["continuous_size"] == spec.continuous_size


def test_each_observation_key_is_an_input_in_its_own_type(tmp_path):
    seen = spaces.Dict(
        camera=spaces.Box(0, 255, (3, 16, 16), np.uint8),
        cell=spaces.MultiDiscrete([4, 5]),
        body=spaces.Dict(speed=spaces.Box(-9, 9, (2,), np.float64)),
    )
    env = ts.with_mask(Watcher(seen, HYBRID))
    policy = opinionated(ts.MaskedPolicy(env), 0.02)
    model = export(policy, tmp_path)
    assert model.inputs == {
        "body.speed": ("double", ["batch", 2]),
        "camera": ("uint8", ["batch", 3, 16, 16]),
        "cell": ("int64", ["batch", 2]),
        "action_mask": ("bool", ["batch", 8]),
    }
    batch = env.rollout(5)
    found = model(**batch.flatten_keys(".").select(*model.inputs))
    torch.testing.assert_close(found["continuous_actions"], greedy(policy, batch)["action", "aim"])


def test_an_observation_that_was_not_selected_is_an_input_only_if_a_hook_reads_it(tmp_path):
    box = spaces.Box(-1, 1, (3,))
    env = ts.with_mask(Watcher(spaces.Dict(a=box, b=box, c=box), spaces.Discrete(3)))
    env = ts.select_observations(env, mlp_keys=["a"])
    policy = ts.MaskedPolicy(env, mask_hook=lambda td: td["c"] > 0)
    assert list(export(policy, tmp_path).inputs) == ["a", "action_mask", "c"]


@pytest.mark.parametrize("module", [GRUModule, LSTMModule])
def test_a_recurrent_model_follows_the_policy_through_an_episode(tmp_path, module):
    cell = module(2, 8, num_layers=2, in_key="observation", out_key="memory")
    env = ts.with_mask(Watcher(spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (1,))))
    env = TransformedEnv(env, InitTracker()).append_transform(cell.make_tensordict_primer())
    net = TensorDictSequential(cell, TensorDictModule(nn.Linear(8, 2), "memory", "logits"))
    policy = ts.MaskedPolicy(env, net)
    model = export(policy, tmp_path)
    states = {name: torch.zeros(1, 2, 8) for name in model.inputs if name != "observation"}
    assert len(states) == 1 + (module is LSTMModule)
    for step in env.rollout(6, lambda td: td.update(greedy(policy, td))):
        found = model(observation=step["observation"][None], **states)
        torch.testing.assert_close(found["continuous_actions"][0], step["action"])
        states = {name: found[f"next_{name}"] for name in states}


def test_the_group_that_is_named_is_exported_one_row_an_agent(tmp_path):
    env = ts.make("vmas/simple_adversary", num_envs=2)
    policy = opinionated(ts.MaskedPolicy(env))
    with pytest.raises(ts.SetupError, match=r"several groups.*`group`"):
        export(policy, tmp_path)
    with pytest.raises(ts.UnknownNameError, match="Did you mean 'agent'"):
        export(policy, tmp_path, group="agnt")
    td = greedy(policy, env.reset())["agent"].reshape(-1)
    found = export(policy, tmp_path, group="agent")(**td.select("observation", "action_mask"))
    assert torch.equal(found["discrete_actions"][:, 0], td["action"])


def test_the_mission_is_an_integer_input(tmp_path):
    missions = {f"m{n}": {"start": [n / 5, 0], "goal": [0, n / 5]} for n in range(4)}
    env = ts.with_missions(ts.make("vmas/navigation", num_envs=2), missions)
    model = export(opinionated(ts.MaskedPolicy(env)), tmp_path)
    assert model.inputs["mission"] == ("int64", ["batch"])


def test_a_shared_net_that_wants_its_agent_axis_still_gives_a_row_an_agent(tmp_path):
    env = ts.make("vmas/navigation", num_envs=2)
    net = MultiAgentMLP(18, 9, 4, centralized=False, share_params=True, depth=1)
    assert export(ts.MaskedPolicy(env, net), tmp_path).inputs["observation"][1] == ["batch", 18]


@pytest.mark.parametrize("centralized", [False, True])
def test_a_net_with_weights_for_each_agent_keeps_the_agent_axis(tmp_path, centralized):
    env = ts.make("vmas/navigation", num_envs=2)
    net = MultiAgentMLP(18, 9, 4, centralized=centralized, share_params=False, depth=1)
    policy, td = ts.MaskedPolicy(env, net), env.reset()
    model = export(policy, tmp_path, agent_axis=True)
    found = model(**td["agents"].select(*model.inputs))["discrete_actions"]
    assert torch.equal(found[..., 0], greedy(policy, td)["agents", "action"])


def test_a_hook_sees_a_tensordict_of_the_envs_own_form(tmp_path):
    def hook(td):
        mask = torch.zeros(*td["agents"].shape, 9, dtype=torch.bool)
        mask[td["agents", "observation"][..., 0] > 0, 3] = True
        return mask | td["done"].unsqueeze(-1)

    model = export(
        ts.MaskedPolicy(ts.make("vmas/navigation", num_envs=2), mask_hook=hook), tmp_path
    )
    found = model(observation=torch.ones(5, 18), action_mask=torch.ones(5, 9).bool())
    assert found["discrete_actions"].tolist() == [[3]] * 5


def test_a_hook_that_tells_agents_apart_needs_the_agent_axis(tmp_path):
    env = ts.make("vmas/navigation", num_envs=2)
    policy = ts.MaskedPolicy(env, mask_hook=lambda td: torch.eye(4, 9))
    with pytest.raises(ts.ExportError, match="agent_axis=True"):
        export(policy, tmp_path)
    model = export(policy, tmp_path, agent_axis=True)
    found = model(observation=torch.zeros(2, 4, 18), action_mask=torch.ones(2, 4, 9).bool())
    assert found["discrete_actions"].tolist() == [[[0], [1], [2], [3]]] * 2


def test_an_export_leaves_the_policy_and_the_random_state_as_they_were(tmp_path):
    net = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))
    policy = ts.MaskedPolicy(masked_bandit(spaces.Discrete(4)), net)
    weights, state = TensorDict.from_module(net).clone(), torch.get_rng_state()
    export(policy, tmp_path)
    export(policy.double(), tmp_path)
    assert all(module.training for module in policy.modules())
    assert net[0].weight.dtype == torch.float64
    assert (TensorDict.from_module(net.float()) == weights).all()
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(ts.NoLegalActionError):
        policy.eval()(actor_of(policy).spec.observation_spec.zero([3]))
