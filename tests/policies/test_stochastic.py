import copy
import pickle

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import ExplorationType, GymWrapper, set_exploration_type
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import torchspecs as ts
from tests.toys import Ring, ring_rule

KEEP_FIRST = torch.tensor([True, False, False, False])


def random_hook(td):
    return (torch.rand(*td.batch_size, 4) < 0.5) | KEEP_FIRST


class MaskingNet(TensorDictModuleBase):
    in_keys = ("observation",)
    out_keys = ("logits", "action_mask")

    def __init__(self, hook, in_place=False):
        super().__init__()
        self.layer, self.hook, self.in_place = nn.Linear(1, 4), hook, in_place

    def forward(self, td):
        td["logits"] = self.layer(td["observation"])
        return td.set("action_mask", self.hook(td), inplace=self.in_place)


POLICIES = {
    "hook": lambda env: ts.MaskedPolicy(env, mask_hook=random_hook),
    "net": lambda env: ts.MaskedPolicy(env, MaskingNet(random_hook)),
    "net in place": lambda env: ts.MaskedPolicy(env, MaskingNet(random_hook, in_place=True)),
}


@pytest.mark.parametrize("kind", POLICIES)
@pytest.mark.parametrize("wrap", [lambda env: env, GymWrapper], ids=["integer", "one-hot"])
def test_stock_ppo_sees_a_ratio_of_one_under_a_random_hook(kind, wrap):
    env = ts.with_mask(wrap(Ring(None)), lambda td: [1, 1, 1, 0])
    policy = POLICIES[kind](env)
    critic = TensorDictModule(nn.Linear(1, 1), ["observation"], ["state_value"])
    batch = next(iter(Collector(env, policy, frames_per_batch=64)))
    assert not batch["action_mask"][:, 3].any()
    assert 0.3 < batch["action_mask"][:, 1:3].float().mean() < 0.7
    with torch.no_grad():
        GAE(gamma=0.9, lmbda=0.9, value_network=critic)(batch)
    buffer = ReplayBuffer(storage=LazyTensorStorage(64))
    buffer.extend(batch)
    sample = buffer.sample(64)
    replayed = policy.get_dist(sample).log_prob(sample["action"])
    torch.testing.assert_close(replayed, sample["action_log_prob"], rtol=0, atol=1e-6)
    losses = ClipPPOLoss(policy, critic)(sample)
    assert abs(losses["kl_approx"]) < 1e-6
    (losses["loss_objective"] + losses["loss_entropy"]).backward()
    assert all(p.grad.isfinite().all() for p in policy.parameters())
    assert any(p.grad.any() for p in policy.parameters())


@pytest.mark.parametrize("mode", list(ExplorationType))
def test_every_exploration_type_obeys_the_mask(mode):
    env = ts.with_mask(Ring(None, length=60), lambda td: [0, 1, 1, 1])
    net = nn.Linear(1, 4)
    nn.init.zeros_(net.weight)
    net.bias.data = torch.tensor([1e9, 0.0, 0.5, 1e9])
    with set_exploration_type(mode):
        actions = env.rollout(60, ts.MaskedPolicy(env, net, mask_hook=lambda td: [1, 1, 1, 0]))[
            "action"
        ]
    assert set(actions.tolist()) == ({1, 2} if mode == ExplorationType.RANDOM else {2})


@pytest.mark.parametrize(
    "build",
    [
        lambda env: ts.MaskedPolicy(env, mask_hook=ring_rule),
        lambda env: ts.MaskedPolicy(env, MaskingNet(ring_rule)),
        lambda env: TensorDictSequential(ts.MaskHook(env, ring_rule), ts.MaskedPolicy(env)),
    ],
)
@pytest.mark.parametrize("wrap", [ts.with_mask, GymWrapper], ids=["with spec", "without spec"])
def test_a_hook_is_obeyed_and_never_stale(build, wrap):
    env = wrap(Ring(None))
    batch = env.rollout(12, build(env), break_when_any_done=False)
    assert torch.equal(batch["action_mask"], ring_rule(batch))


def test_a_hook_that_leaves_nothing_is_named():
    env = ts.make("vmas/navigation", num_envs=2)
    nothing_for_one = torch.ones(2, 4, 9).index_put(
        (torch.tensor(1), torch.tensor(2)), torch.zeros(9)
    )
    with pytest.raises(ts.NoLegalActionError, match="env 1, group 'agents', agent 2"):
        env.rollout(1, ts.MaskedPolicy(env, mask_hook=lambda td: nothing_for_one))


def test_a_lost_mask_is_an_error():
    env = ts.with_mask(Ring())
    policy = ts.MaskedPolicy(env)
    for call in (policy, policy.get_dist):
        with pytest.raises(ts.SetupError, match="no 'action_mask'"):
            call(env.reset().exclude("action_mask"))


def test_a_net_of_the_wrong_size_is_named():
    env = ts.with_mask(Ring())
    with pytest.raises(ts.SetupError, match=r"shape \[3\]; expected shape \[4\]"):
        env.rollout(1, ts.MaskedPolicy(env, nn.Linear(1, 3)))


def test_groups_of_different_sizes_each_get_a_distribution():
    env = ts.make("vmas/simple_speaker_listener", num_envs=3)
    policy = ts.MaskedPolicy(env, mask_hook={"listener": lambda td: torch.arange(9) == 4})
    batch = env.rollout(4, policy)
    assert (batch["listener", "action"] == 4).all()
    assert batch["speaker", "action_mask"].all()
    assert policy.get_dist(batch, "speaker").probs.shape == (3, 4, 1, 27)
    alone = policy.for_group("speaker")
    assert set(alone.parameters()) < set(policy.parameters())
    assert torch.equal(alone.get_dist(batch).probs, policy.get_dist(batch, "speaker").probs)
    with pytest.raises(ts.SetupError, match="several groups"):
        policy.get_dist(batch)
    with pytest.raises(ts.UnknownNameError, match="Did you mean 'speaker'"):
        policy.get_dist(batch, "speeker")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_a_policy_with_a_lambda_copies_and_changes_dtype(duplicate):
    env = ts.with_mask(Ring(None))
    policy = ts.MaskedPolicy(env, mask_hook=lambda td: [0, 0, 1, 0])
    twin = duplicate(policy).to(torch.float64)
    assert env.rollout(3, twin)["action"].tolist() == [2, 2, 2]
    assert {p.dtype for p in policy.parameters()} == {torch.float32}


def test_the_policy_keeps_what_a_hook_before_it_has_just_written():
    env = GymWrapper(Ring(None))
    net = MaskingNet(lambda td: torch.ones(4, dtype=torch.bool))
    policy = TensorDictSequential(ts.MaskHook(env, ring_rule), ts.MaskedPolicy(env, net))
    batch = env.rollout(5, policy)
    assert torch.equal(batch["action_mask"], ring_rule(batch))


def test_a_net_that_writes_no_mask_obeys_one_that_the_env_gained_later():
    net = TensorDictModule(nn.Linear(1, 4), ["observation"], ["logits"])
    policy = ts.MaskedPolicy(GymWrapper(Ring(None)), net)
    batch = ts.with_mask(GymWrapper(Ring())).rollout(5, policy)
    assert torch.equal(batch["action_mask"], ring_rule(batch))


class Gated(nn.Linear):
    def gate(self, td):
        return self.bias > 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
@pytest.mark.parametrize("as_method", [True, False])
def test_a_copys_hook_reads_the_copys_weights(duplicate, as_method):
    env, net = ts.with_mask(Ring(None)), Gated(1, 4)
    net.bias.data.fill_(1)
    hook = net.gate if as_method else lambda td: net.gate(td)
    twin = duplicate(ts.MaskedPolicy(env, net, mask_hook=hook))
    list(twin.parameters())[1].data[:3] = -1
    assert twin(env.reset())["action_mask"].tolist() == [False, False, False, True]


def test_habits_from_other_libraries_are_named():
    env = ts.make("gym/Taxi-v4")
    with pytest.raises(ts.SetupError, match=r"nn\.Embedding"):
        ts.MaskedPolicy(env, nn.Linear(500, 6))(env.reset())
    with pytest.raises(ts.SetupError, match="root tensordict"):
        ts.MaskedPolicy(env)(torch.tensor(3))
