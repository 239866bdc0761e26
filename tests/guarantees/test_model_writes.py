"""What a net writes beside its scores is obeyed or refused. The simulators count violations."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.envs import ExcludeTransform, GymWrapper, RenameTransform, TransformedEnv

import torchspecs as ts

QUICK = {"frames": 128, "steps": 32, "minibatch": 32, "epochs": 1, "eval_episodes": 2}


class Dial(gym.Env):
    """Shows 100, 101 or 102. The env has no mask: `is_legal(level, action)` is the model's duty."""

    def __init__(self, action_space, is_legal):
        self.observation_space = spaces.Box(0, 200, (1,))
        self.action_space = action_space
        self.is_legal = is_legal
        self.illegal = 0
        self.taken = []

    def observe(self):
        return np.array([100 + self.time % 3], np.float32)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.illegal += not self.is_legal(self.time % 3, action)
        self.taken.append(action)
        self.time += 1
        return self.observe(), 1.0, self.time == 8, False, {}


def level_of(td):
    return (td["observation"] - 100).round()


def mask_of(td):
    return torch.arange(3) == level_of(td)


def joint_of(td):
    sums = torch.arange(3)[:, None] + torch.arange(3)
    return sums == level_of(td).unsqueeze(-1) + 1


def bounds_of(td):
    return torch.stack([level_of(td), level_of(td) + 0.5], -1)


# The action space, the net's output size, what it writes, and the simulator's own judgement.
LIMITS = {
    "action_mask": (spaces.Discrete(3), 3, mask_of, lambda level, action: action == level),
    "joint_mask": (
        spaces.MultiDiscrete([3, 3]),
        6,
        joint_of,
        lambda level, action: action.sum() == level + 1,
    ),
    "action_bounds": (
        spaces.Box(-5, 5, (1,)),
        2,
        bounds_of,
        lambda level, action: level <= action[0] <= level + 0.5,
    ),
}


class Writer(TensorDictModuleBase):
    def __init__(self, size, key, fn, output="logits", declared=True):
        super().__init__()
        self.layer = nn.Linear(1, size)
        self.key = key
        self.fn = fn
        self.in_keys = ["observation"]
        self.out_keys = [output, key] if declared else [output]

    def forward(self, td):
        td[self.out_keys[0]] = self.layer(td["observation"] / 100)
        td[self.key] = self.fn(td)
        return td


def set_up(key, **options):
    space, size, fn, is_legal = LIMITS[key]
    return Dial(space, is_legal), Writer(size, key, fn, **options)


@pytest.mark.parametrize("wrap", [ts.with_mask, lambda env: GymWrapper(env)])
@pytest.mark.parametrize("key", LIMITS)
def test_a_limit_that_the_net_writes_is_obeyed_and_replayed(key, wrap):
    simulator, net = set_up(key)
    env = wrap(simulator)
    policy = ts.MaskedPolicy(env, net)
    with torch.no_grad():
        batch = env.rollout(24, policy, break_when_any_done=False)
    assert simulator.illegal == 0
    assert_close(policy.get_dist(batch).log_prob(batch["action"]), batch["action_log_prob"])
    losses = ts.make_loss("ppo", policy)(batch)
    assert abs(losses["kl_approx"]) < 1e-5
    assert losses["loss_objective"].isfinite()


@pytest.mark.parametrize("key", LIMITS)
def test_act_and_an_exported_model_obey_a_limit_that_the_net_writes(key, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    simulator, net = set_up(key)
    simulator.observation_space = spaces.Box(100, 102, (1,))
    policy = ts.MaskedPolicy(ts.with_mask(simulator), net)
    ts.export_onnx(policy, tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")

    def exported(observation):
        feed = {"observation": observation[None]}
        if key == "action_bounds":
            return session.run(["continuous_actions"], feed)[0][0]
        feed["action_mask"] = np.ones((1, net.layer.out_features), bool)
        return session.run(["discrete_actions"], feed)[0].squeeze()

    for choose in (exported, policy.act, lambda seen: policy.act(seen, greedy=False)):
        observation, _ = simulator.reset()
        for _ in range(6):
            observation, *_ = simulator.step(choose(observation))
    assert simulator.illegal == 0


@pytest.mark.parametrize(
    ("key", "algorithm", "declared"),
    [
        ("action_mask", "ppo", False),
        ("action_mask", "dqn", False),
        ("action_mask", "sac", True),
        ("joint_mask", "ppo", True),
        ("joint_mask", "dqn", True),
        ("action_bounds", "ppo", True),
    ],
)
def test_train_obeys_a_limit_that_the_net_writes(key, algorithm, declared, tmp_path):
    output = "action_value" if algorithm == "dqn" else "logits"
    simulator, net = set_up(key, output=output, declared=declared)
    before = net.layer.bias.clone()
    options = QUICK if algorithm == "ppo" else {**QUICK, "warmup": 32}
    result = ts.train(simulator, net=net, algorithm=algorithm, out=tmp_path, **options)
    assert len(simulator.taken) > 128
    assert simulator.illegal == 0
    assert all(weight.isfinite().all() for weight in result.policy.parameters())
    # One allowed action leaves a softmax nothing to learn.
    assert (key, output) == ("action_mask", "logits") or not net.layer.bias.equal(before)


def test_q_targets_are_those_of_the_combinations_that_the_net_allows():
    simulator, net = set_up("joint_mask", output="action_value")
    nn.init.zeros_(net.layer.weight)
    net.layer.bias.data = torch.tensor([0.0, 1, 2, 0, 1, 2])  # A combination's value is its sum.
    env = ts.with_mask(simulator)
    policy = ts.MaskedQPolicy(env, net)
    with torch.no_grad():
        batch = env.rollout(3, policy)
    ts.make_loss("dqn", policy, gamma=1.0, delay_value=False)(batch)
    values = torch.tensor([1.0, 2, 3])
    assert_close(batch["td_error"].flatten(), (1 + values.roll(-1) - values) ** 2)


def test_a_net_cannot_widen_the_bounds_of_the_env():
    simulator, _ = set_up("action_bounds")
    env = ts.with_mask(simulator, ts.Bounds(lambda td: bounds_of(td).unbind(-1)))
    net = Writer(2, "action_bounds", lambda td: torch.tensor([[-9.0, 9.0]]))
    env.rollout(8, ts.MaskedPolicy(env, net))
    assert simulator.illegal == 0


@pytest.mark.parametrize(
    ("value", "error"),
    [(torch.zeros(3), ts.MaskShapeError), (torch.tensor([[0, torch.nan]]), ts.MaskValueError)],
)
def test_malformed_bounds_are_refused(value, error):
    env = ts.with_mask(set_up("action_bounds")[0])
    with pytest.raises(error, match="the net wrote 'action_bounds'"):
        env.rollout(1, ts.MaskedPolicy(env, Writer(2, "action_bounds", lambda td: value)))


@pytest.mark.parametrize("key", ["joint_mask", "action_bounds"])
def test_a_joint_mask_or_bounds_left_out_of_out_keys_are_refused(key):
    simulator, net = set_up(key, declared=False)
    env = ts.with_mask(simulator)
    with pytest.raises(ts.SetupError, match=f"Add '{key}' to the net's out_keys"):
        env.rollout(8, ts.MaskedPolicy(env, net))
    assert not simulator.taken
    net.out_keys = ["logits", key]
    env.rollout(8, ts.MaskedPolicy(env, net))
    assert simulator.illegal == 0


@pytest.mark.parametrize(
    ("key", "declared"), [("action_mask", True), ("action_mask", False), ("action_bounds", True)]
)
def test_a_limit_is_never_computed_from_standardised_observations(key, declared, tmp_path):
    simulator, net = set_up(key, declared=declared)
    with pytest.raises(ts.SetupError, match=r"Leave `normalize` out, or .* `mask_hook`"):
        ts.train(simulator, net=net, normalize=True, out=tmp_path / "refused", **QUICK)
    assert not simulator.taken
    hook = mask_of if key == "action_mask" else ts.Bounds(lambda td: bounds_of(td).unbind(-1))
    ts.train(simulator, net=net.layer, normalize=True, mask_hook=hook, out=tmp_path / "a", **QUICK)
    assert simulator.illegal == 0


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize(
    ("kind", "output"), [(ts.MaskedPolicy, "logits"), (ts.MaskedQPolicy, "action_value")]
)
def test_a_net_that_writes_the_action_is_refused(kind, output, declared):
    simulator, _ = set_up("action_mask")
    env = ts.with_mask(simulator)
    net = Writer(3, "action", lambda td: level_of(td).long().squeeze(-1), output, declared)
    with pytest.raises(ts.SetupError, match=r"writes the action 'action'.*write a mask"):
        env.rollout(8, kind(env, net))
    assert not simulator.taken
    env.rollout(8, kind(env, Writer(3, "action_mask", mask_of, output)))
    assert simulator.illegal == 0


@pytest.mark.parametrize("name", ["mask", "action_masks", "legal_actions"])
def test_a_mask_under_another_name_is_refused(name):
    env = ts.with_mask(set_up("action_mask")[0])
    with pytest.raises(ts.SetupError, match=f"writes '{name}'.*name it 'action_mask'"):
        ts.MaskedPolicy(env, Writer(3, name, mask_of))


def test_a_mask_that_the_net_itself_uses_may_have_any_name():
    simulator, _ = set_up("action_mask")
    env = ts.with_mask(simulator)
    applied = TensorDictModule(
        lambda logits, mask: logits.masked_fill(~mask, -1e9), ["logits", "mask"], ["logits"]
    )
    net = TensorDictSequential(Writer(3, "mask", mask_of), applied)
    env.rollout(8, ts.MaskedPolicy(env, net))
    assert simulator.illegal == 0


def test_a_limit_for_another_kind_of_action_is_refused():
    env = ts.with_mask(set_up("action_bounds")[0])
    with pytest.raises(ts.SetupError, match=r"does not apply.*Write 'action_bounds'"):
        ts.MaskedPolicy(env, Writer(2, "action_mask", mask_of))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_plain_module_that_writes_into_its_tensordict_is_refused(in_place):
    class Net(nn.Module):
        def __init__(self, env):
            super().__init__()
            self.encoder = ts.ObservationEncoder(env)
            self.head = nn.LazyLinear(3)

        def forward(self, td):
            td.set("action_mask", mask_of(td), inplace=in_place)
            return self.head(self.encoder(td))

    simulator, _ = set_up("action_mask")
    env = ts.with_mask(simulator)
    with pytest.raises(ts.SetupError, match=r"out_keys = \['logits', 'action_mask'\]"):
        env.rollout(8, ts.MaskedPolicy(env, Net(env)))
    assert not simulator.taken


@pytest.mark.parametrize("declared", [True, False])
def test_a_net_that_reads_the_mask_that_it_narrows_is_replayed_exactly(declared):
    class Reader(Writer):
        def forward(self, td):
            td["logits"] = torch.arange(3.0) * td["action_mask"].sum(-1, keepdim=True)
            td["action_mask"] &= ~mask_of(td)
            return td

    simulator = Dial(spaces.Discrete(3), lambda level, action: action != level)
    env = ts.with_mask(simulator)
    net = Reader(3, "action_mask", None, declared=declared)
    net.in_keys = ["observation", "action_mask"]
    policy = ts.MaskedPolicy(env, net)
    batch = env.rollout(8, policy)
    assert_close(policy.get_dist(batch).log_prob(batch["action"]), batch["action_log_prob"])
    assert simulator.illegal == 0


def test_a_net_that_overwrites_its_observation_is_replayed_exactly():
    env = ts.with_mask(set_up("action_mask")[0])
    net = TensorDictSequential(
        TensorDictModule(lambda seen: seen / 100, ["observation"], ["observation"]),
        TensorDictModule(lambda seen: seen * torch.arange(3), ["observation"], ["logits"]),
    )
    policy = ts.MaskedPolicy(env, net)
    batch = env.rollout(8, policy)
    assert_close(policy.get_dist(batch).log_prob(batch["action"]), batch["action_log_prob"])


def test_a_branch_that_the_net_leaves_empty_idles_as_under_a_hook():
    simulator = Dial(spaces.MultiDiscrete([3, 3]), lambda level, action: action[1] == 0)
    env = ts.with_mask(simulator, idle_branches=True)
    net = Writer(6, "action_mask", lambda td: torch.arange(6) < 3)
    env.rollout(8, ts.MaskedPolicy(env, net))
    assert simulator.illegal == 0


class Crews(ParallelEnv):
    """Every agent must take action 1, and the env has no mask that says so."""

    def __init__(self, *agents):
        self.possible_agents = list(agents)
        self.metadata = {}
        self.illegal = 0
        self.steps = 0

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.each(np.ones(1, np.float32)), self.each({})

    def step(self, actions):
        self.illegal += sum(action != 1 for action in actions.values())
        self.steps += 1
        ended = self.each(self.steps % 4 == 0)
        return self.each(np.ones(1, np.float32)), self.each(0.0), ended, ended, self.each({})


def only_one(td):
    return (torch.arange(3) == 1).expand(*td["red", "observation"].shape[:-1], 3)


class CrewNet(TensorDictModuleBase):
    def __init__(self, groups, mask_keys, output="logits", declared=True):
        super().__init__()
        self.layer = nn.Linear(1, 3)
        self.mask_keys = mask_keys
        self.in_keys = [(group, "observation") for group in groups]
        self.out_keys = [(group, output) for group in groups] + mask_keys * declared

    def forward(self, td):
        for source, target in zip(self.in_keys, self.out_keys, strict=False):
            td[target] = self.layer(td[source])
        for key in self.mask_keys:
            td[key] = only_one(td)
        return td


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("algorithm", ["ppo", "vdn"])
def test_a_mask_at_the_root_of_an_env_with_a_group_is_refused(algorithm, declared, tmp_path):
    simulator = Crews("red_0", "red_1")
    output = "logits" if algorithm == "ppo" else "action_value"
    options = {**QUICK, "algorithm": algorithm, **({"warmup": 32} if algorithm == "vdn" else {})}
    net = CrewNet(["red"], ["action_mask"], output, declared)
    with pytest.raises(
        ts.SetupError, match=r"writes 'action_mask'.*Write \('red', 'action_mask'\)"
    ):
        ts.train(simulator, net=net, out=tmp_path / "refused", **options)
    assert simulator.steps == 0
    net = CrewNet(["red"], [("red", "action_mask")], output, declared)
    ts.train(simulator, net=net, out=tmp_path / "run", **options)
    assert simulator.illegal == 0


def test_the_mask_of_another_group_is_obeyed_from_a_shared_net_and_else_refused():
    simulator = Crews("red_0", "red_1", "blue_0", "blue_1")
    env = ts.with_mask(simulator)
    keys = [("red", "action_mask"), ("blue", "action_mask")]
    with pytest.raises(ts.SetupError, match=r"group 'red' writes \('blue', 'action_mask'\)"):
        ts.MaskedPolicy(env, {"red": CrewNet(["red"], keys)})
    env.rollout(4, ts.MaskedPolicy(env, CrewNet(["red", "blue"], keys)))
    assert simulator.steps == 4
    assert simulator.illegal == 0


@pytest.mark.parametrize("kind", [ts.MaskedPolicy, ts.MaskedQPolicy])
def test_a_transform_that_keeps_the_mask_from_the_policy_is_refused(kind):
    simulator, _ = set_up("action_mask")
    for transform in (ExcludeTransform("action_mask"), RenameTransform(["action_mask"], ["kept"])):
        env = TransformedEnv(ts.with_mask(simulator, mask_of), transform)
        with pytest.raises(ts.SetupError, match=r"Transform removes or renames.*Keep that entry"):
            kind(env)
    copied = RenameTransform(["action_mask"], ["kept"], create_copy=True)
    env = TransformedEnv(ts.with_mask(simulator, mask_of), copied)
    env.rollout(8, kind(env))
    assert simulator.illegal == 0


def test_a_hook_does_not_excuse_a_hidden_mask_where_nothing_checks_the_actions():
    class Masked(gym.ObservationWrapper):
        def __init__(self, env):
            super().__init__(env)
            mask = spaces.MultiBinary(3)
            self.observation_space = spaces.Dict(level=env.observation_space, action_mask=mask)

        def observation(self, level):
            return {"level": level, "action_mask": np.int8(np.arange(3) == level - 100)}

    hidden = ExcludeTransform("action_mask")
    env = TransformedEnv(GymWrapper(Masked(set_up("action_mask")[0])), hidden)
    with pytest.raises(ts.SetupError, match="ExcludeTransform removes"):
        ts.MaskedPolicy(env, mask_hook=lambda td: [True] * 3)


def test_a_nets_mask_for_a_dict_action_needs_names_since_gymnasium_sorts_the_keys(tmp_path):
    space = spaces.Dict({"turn": spaces.Discrete(3), "item": spaces.Discrete(3)})
    simulator = Dial(space, lambda level, action: action["turn"] == level != action["item"])
    env = ts.with_mask(simulator)
    as_written = Writer(6, "action_mask", lambda td: torch.cat([mask_of(td), ~mask_of(td)], -1))
    with pytest.raises(ts.MaskShapeError, match=r"the net wrote.*by name"):
        env.rollout(8, ts.MaskedPolicy(env, as_written))
    by_name = Writer(6, "action_mask", lambda td: {"turn": mask_of(td), "item": ~mask_of(td)})
    ts.train(env, net=by_name, out=tmp_path, **QUICK)
    assert simulator.taken
    assert simulator.illegal == 0
