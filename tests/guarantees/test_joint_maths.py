"""Entropy, KL and the greedy action of dependent branches, against sums over every action."""

import math

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings, strategies as st
from tensordict.nn import TensorDictModule
from torch.distributions import kl_divergence
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import SoftUpdate

import torchspecs as ts

# The first choice leaves one option, or nine.
LOPSIDED = torch.tensor([[True] + [False] * 8, [True] * 9])


class Table(gym.Env):
    """One state, in which `legal` lists the combinations."""

    def __init__(self, legal):
        self.legal = legal
        self.illegal = 0
        self.observation_space = gym.spaces.Box(-1, 1, (1,))
        self.action_space = gym.spaces.MultiDiscrete(list(legal.shape))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.illegal += not self.legal[tuple(action)]
        return np.zeros(1, np.float32), 0.0, False, False, {}


class Fixed(torch.nn.Module):
    def __init__(self, logits):
        super().__init__()
        self.logits = torch.nn.Parameter(logits.clone())

    def forward(self, observation):
        return self.logits + 0 * observation


def reference(logits, legal):
    """The float64 log-probability of each legal action, drawn branch by branch."""
    by_branch = logits.double().split(list(legal.shape))
    found = {}
    for action in map(tuple, legal.nonzero().tolist()):
        found[action] = 0
        for branch, own in enumerate(by_branch):
            options = [k for k in range(len(own)) if legal[(*action[:branch], k)].any()]
            found[action] = found[action] + own[action[branch]] - own[options].logsumexp(0)
    return found


def entropy_of(log_probs):
    return -sum(each.exp() * each for each in log_probs.values())


def kl_of(ours, theirs):
    return sum(each.exp() * (each - theirs[action]) for action, each in ours.items())


def gradient(value, net):
    return torch.autograd.grad(value, net.logits)[0]


def joint(legal):
    return ts.Joint(lambda td: legal)


def dependent(legal):
    def next_mask(td, chosen):
        rest = legal.reshape(*legal.shape[: len(chosen) + 1], -1).any(-1)
        return rest[chosen]

    return ts.Dependent(next_mask)


@st.composite
def tables(draw):
    branches = draw(st.lists(st.integers(1, 4), min_size=2, max_size=3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 10_000)))
    legal = torch.rand(branches, generator=generator) < draw(st.sampled_from([0.2, 0.6]))
    legal[tuple(size - 1 for size in branches)] = True
    logits = torch.randn(2, sum(branches), generator=generator, dtype=torch.float64)
    return legal, logits * draw(st.sampled_from([0.3, 3, 40]))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(tables())
def test_joint_entropy_kl_their_gradients_and_the_mode_are_exact(table):
    legal, (logits, other_logits) = table
    env = ts.with_mask(Table(legal), joint(legal))
    net = Fixed(logits)
    policy = ts.MaskedPolicy(env, net)
    other = ts.MaskedPolicy(env, Fixed(other_logits))
    for td in (env.reset(), policy(env.reset())):
        exact = entropy_of(reference(net.logits, legal))
        entropy = policy.get_dist(td).entropy()
        assert_close(entropy, exact)
        assert_close(gradient(entropy, net), gradient(exact, net))
        exact = kl_of(reference(net.logits, legal), reference(other_logits, legal))
        kl = kl_divergence(policy.get_dist(td), other.get_dist(td))
        assert_close(kl, exact)
        assert_close(gradient(kl, net), gradient(exact, net))
        log_probs = reference(logits, legal)
        mode = tuple(policy.get_dist(td).mode.tolist())
        assert_close(log_probs[mode], max(log_probs.values()))


def test_joint_entropy_ignores_forbidden_and_impossible_logits_under_loss_scaling():
    legal = torch.tensor([[1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]], dtype=torch.bool)
    net = Fixed(torch.tensor([0, -math.inf, math.nan, 0, 0, 0, math.inf]))
    env = ts.with_mask(Table(legal), joint(legal))
    entropy = ts.MaskedPolicy(env, net).get_dist(env.reset()).entropy()
    assert entropy.item() == pytest.approx(math.log(2))
    assert_close(gradient(entropy * 65536, net), torch.zeros(7), atol=0.02, rtol=0)


def test_kl_is_infinite_where_the_other_joint_mask_forbids_an_action():
    env = ts.with_mask(Table(LOPSIDED))
    wide = ts.MaskedPolicy(env, mask_hook=joint(torch.ones_like(LOPSIDED)))
    narrow = ts.MaskedPolicy(env, mask_hook=joint(LOPSIDED))
    p, q = (policy.get_dist(policy(env.reset())) for policy in (wide, narrow))
    assert kl_divergence(p, q).isposinf()
    assert kl_divergence(q, p).isfinite()
    assert_close(q.expand((3,)).entropy(), q.entropy().expand(3))


def lopsided_net():
    """Action (0, 0) has p = 0.45, and the nine others 0.06 each."""
    return Fixed(torch.tensor([0.45, 0.55] + [1.0] * 9).log())


@pytest.mark.parametrize("place", ["rule", "hook"])
def test_the_greedy_action_is_the_likeliest_combination(place):
    simulator = Table(LOPSIDED)
    env = ts.with_mask(simulator, joint(LOPSIDED) if place == "rule" else None)
    hook = joint(LOPSIDED) if place == "hook" else None
    policy = ts.MaskedPolicy(env, lopsided_net(), mask_hook=hook)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        batch = env.rollout(2, policy)
    assert batch["action"].tolist() == [[0, 0]] * 2
    assert_close(batch["action_log_prob"].exp(), torch.full((2,), 0.45))
    mask = LOPSIDED.numpy() if place == "rule" else None
    assert policy.act(np.zeros(1, np.float32), mask).tolist() == [0, 0]
    assert simulator.illegal == 0


def test_an_exported_model_takes_the_likeliest_combination(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    env = ts.with_mask(Table(LOPSIDED))
    policy = ts.MaskedPolicy(env, lopsided_net(), mask_hook=joint(LOPSIDED))
    ts.export_onnx(policy, tmp_path / "model.onnx")
    feed = {"observation": np.zeros((1, 1), np.float32), "action_mask": np.ones((1, 11), bool)}
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(["discrete_actions"], feed)[0].tolist() == [[0, 0]]


@pytest.mark.parametrize(("rule", "tolerance"), [(joint, 1e-5), (dependent, 0.03)])
def test_the_ppo_loss_rewards_a_first_choice_that_leaves_more_options(rule, tolerance):
    torch.manual_seed(0)
    env = ts.with_mask(Table(LOPSIDED), rule(LOPSIDED))
    net = Fixed(torch.zeros(11))
    policy = ts.MaskedPolicy(env, net)
    batch = policy(env.reset().expand(8000).clone())
    batch["advantage"] = batch["value_target"] = torch.zeros(8000, 1)
    loss = ts.make_loss("ppo", policy, entropy_coeff=1.0)(batch)["loss_entropy"]
    assert -gradient(loss, net)[1].item() == pytest.approx(math.log(9) / 4, abs=tolerance)


def essentials(batch):
    """What a buffer that selects keys would keep."""
    keys = "observation", "action", "action_log_prob", "action_mask", "joint_mask"
    return batch.select(*keys, strict=False)


def test_joint_entropy_is_exact_or_refused_in_a_buffer_that_selects_keys():
    env = ts.with_mask(Table(LOPSIDED))
    net = lopsided_net()
    policy = ts.MaskedPolicy(env, net, mask_hook=joint(LOPSIDED))
    batch = essentials(env.rollout(8, policy))
    exact = entropy_of(reference(net.logits, LOPSIDED)).float()
    assert_close(policy.get_dist(batch).entropy(), exact.expand(8))
    with pytest.raises(ts.SetupError, match=r"no 'joint_mask'.*Keep that entry"):
        policy.get_dist(batch.exclude("joint_mask"))


@pytest.mark.parametrize("store", [lambda batch: batch, essentials], ids=["whole", "selected"])
@pytest.mark.parametrize("learned", [0, 0.5], ids=["first epoch", "later epoch"])
def test_dependent_entropy_and_kl_have_unbiased_gradients(store, learned):
    torch.manual_seed(0)
    legal = torch.rand(3, 3, 3) < 0.5
    env = ts.with_mask(Table(legal), dependent(legal))
    net = Fixed(torch.randn(9, dtype=torch.float64) / 2)
    other_logits = torch.randn(9, dtype=torch.float64)
    policy = ts.MaskedPolicy(env, net)
    other = ts.MaskedPolicy(env, Fixed(other_logits))
    batch = store(policy(env.reset().expand(4000).clone()))
    # One row for each action, weighted by its probability: the expectation itself.
    chances = {action: each.exp().item() for action, each in reference(net.logits, legal).items()}
    drawn = batch["action"].tolist()
    rows = batch[[drawn.index(list(action)) for action in chances]]
    weights = torch.tensor(list(chances.values()), dtype=torch.float64)
    net.logits.data += learned * torch.randn(9)

    entropy = weights @ policy.get_dist(rows).entropy()
    exact = entropy_of(reference(net.logits, legal))
    assert_close(entropy, exact)
    assert_close(gradient(entropy, net), gradient(exact, net))
    kl = weights @ kl_divergence(policy.get_dist(rows), other.get_dist(rows))
    exact = kl_of(reference(net.logits, legal), reference(other_logits, legal))
    assert_close(kl, exact)
    assert_close(gradient(kl, net), gradient(exact, net))


def test_a_dependent_rule_that_forbids_nothing_adds_no_noise_to_the_gradient():
    legal = torch.ones(3, 4, dtype=torch.bool)
    env = ts.with_mask(Table(legal), dependent(legal))
    net = Fixed(torch.arange(7) * 0.3)
    policy = ts.MaskedPolicy(env, net)
    entropy = policy.get_dist(policy(env.reset())).entropy()
    assert_close(gradient(entropy, net), gradient(entropy_of(reference(net.logits, legal)), net))


@pytest.mark.slow
def test_a_large_joint_mask_is_exact_and_keeps_no_table_for_the_backward_pass():
    legal = torch.ones(1000, 1000, dtype=torch.bool).tril()
    env = ts.with_mask(Table(legal), joint(legal))
    net = Fixed(torch.zeros(2000))
    rows = env.reset().expand(2, 9).clone()
    rows["joint_mask"][1, 8, 500:] = False
    rows["action_mask"][1, 8, 500:1000] = False
    sizes = []

    def note(tensor):
        sizes.append(tensor.numel() * tensor.is_floating_point())
        return tensor

    dist = ts.MaskedPolicy(env, net).get_dist(rows)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        entropy = dist.entropy()
    assert sum(sizes) < legal.numel()
    # The first choice is uniform, and choice k leaves k + 1 options.
    later = torch.arange(1, 1001, dtype=torch.float64).log()
    exact = [math.log(1000) + later.mean()] * 17 + [math.log(500) + later[:500].mean()]
    assert_close(entropy.flatten(), torch.stack(exact).float(), atol=1e-4, rtol=0)
    exact_gradient = (later - later.mean()) / 1000
    assert_close(gradient(entropy[0, 0], net)[:1000], exact_gradient.float())
    assert (dist.mode == 0).all()

    rising = ts.MaskedQPolicy(env, Fixed(torch.arange(2000.0)), epsilon=0)
    assert rising(rows)["action"].flatten(0, 1).tolist() == [[999, 999]] * 17 + [[499, 499]]


def test_train_counts_the_copies_of_a_joint_mask_before_it_collects(tmp_path):
    legal = torch.ones(1000, 1000, dtype=torch.bool)
    # The masks alone would take a quarter of the free memory, and a batch is many times that.
    steps = psutil.virtual_memory().available // legal.numel() // 4
    simulator = Table(legal)
    simulator.step = lambda action: pytest.fail("the batch was begun")
    with pytest.raises(ts.SetupError, match="Lower `steps`"):
        ts.train(simulator, mask_hook=joint(legal), steps=steps, frames=steps, out=tmp_path)


class MaskReader(torch.nn.Module):
    """Notes how many actions each mask allows that it learns from."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(11, 11)
        self.counts = set()

    def forward(self, observation, mask):
        self.counts.update(mask.sum(-1).flatten().tolist())
        return self.layer(mask.float())


def reading_net(output):
    return TensorDictModule(MaskReader(), ["observation", "action_mask"], [output])


@pytest.mark.parametrize("rule", [joint, dependent])
def test_a_q_net_learns_from_the_mask_that_it_acted_on(rule, tmp_path):
    net = reading_net("action_value")
    env = ts.with_mask(Table(LOPSIDED), rule(LOPSIDED))
    policy = ts.MaskedQPolicy(env, net, epsilon=1)
    loss = ts.make_loss("dqn", policy, gamma=0)
    SoftUpdate(loss, tau=0.1)
    batch = env.rollout(100, policy).detach()
    assert_close(loss(batch)["loss"], batch["chosen_action_value"].square().mean())

    simulator = Table(LOPSIDED)
    limited = gym.wrappers.TimeLimit(simulator, 8)
    options = {"algorithm": "dqn", "frames": 96, "eval_episodes": 1, "out": tmp_path}
    ts.train(limited, rule=rule(LOPSIDED), net=net, **options)
    assert net.module.counts == {11}
    assert simulator.illegal == 0


def test_a_net_that_reads_a_dependent_mask_asks_for_the_history_that_a_buffer_dropped():
    env = ts.with_mask(Table(LOPSIDED), dependent(LOPSIDED))
    policy = ts.MaskedPolicy(env, reading_net("logits"))
    batch = env.rollout(20, policy)
    with pytest.raises(ts.SetupError, match=r"no 'action_mask_history'.*Keep that entry"):
        policy.get_dist(essentials(batch))
    kept = essentials(batch).set("action_mask_history", batch["action_mask_history"])
    assert_close(policy.get_dist(kept).log_prob(batch["action"]), batch["action_log_prob"])
