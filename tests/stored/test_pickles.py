"""A policy saved whole is versioned data and the user's own objects."""

import copy
import gc
import io
import pickle
import pickletools
import sys

import pytest
import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torch.nn.utils import prune

import torchspecs as ts
from tests.stored import parts, samples, trained, wholes
from tests.stored.samples import LearnedHook, assert_behaves, behaviour, not_last, ring
from torchspecs.spec.tensordicts import as_batch
from torchspecs.storage import pickles
from torchspecs.torchrl.policies.base import actors_of

RESTORER = {"torchspecs.storage.whole blank"}
RELEASE_2 = samples.SETS[1]


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def names_of_ours(value):
    """Our modules and names that its pickle holds, and that the pickles nested in it hold."""

    def names_in(data):
        names = set()
        for operation, argument, _ in pickletools.genops(data):
            if isinstance(argument, bytes) and argument.startswith(b"\x80\x05"):
                names |= names_in(argument)
            elif operation.name == "GLOBAL" or "UNICODE" in operation.name:
                names |= {argument} if argument.startswith("torchspecs.") else set()
        return names

    return names_in(pickle.dumps(value, protocol=3))


def assert_alike(env, policy, twin):
    assert_behaves(twin, behaviour(env, policy))
    assert list(twin.state_dict()) == list(policy.state_dict())
    assert (twin.in_keys, twin.out_keys) == (policy.in_keys, policy.out_keys)
    assert [part.training for part in twin.modules()] == [p.training for p in policy.modules()]


@pytest.mark.parametrize("name", samples.POLICIES)
def test_a_policy_names_one_function_of_ours(name):
    make_env, make_policy = samples.POLICIES[name]
    policy = make_policy(env := make_env())
    # The demo task's `Dependent` rule is code of ours, like a user's.
    assert names_of_ours(policy) - {"torchspecs.tasks.skirmish"} == RESTORER
    assert_alike(env, policy, reloaded(policy))


@pytest.mark.parametrize("name", trained.RUNS)
def test_a_trained_policy_keeps_its_critic_from_one_format_to_the_next(name):
    sample = RELEASE_2 / "trained" / name
    code = trained.RUNS[name][2]()
    env = ts.load_env(sample / "run", env=trained.RUNS[name][0], rule=code.pop("rule", None))
    from_run = ts.load(sample / "run", **code)
    old = torch.load(sample / "policy.pt", weights_only=False)
    assert names_of_ours(old) == RESTORER
    env.set_seed(0)
    states = as_batch(env.rollout(2, from_run))
    for policy in (old, reloaded(old), reloaded(from_run)):
        for actor, expected in zip(actors_of(policy), actors_of(from_run), strict=True):
            assert actor.native.pays_the_dead == (trained.RUNS[name][0] is trained.Lite)
            torch.testing.assert_close(actor.critic.state_dict(), expected.critic.state_dict())
            torch.testing.assert_close(
                actor.critic(actor, states), expected.critic(expected, states)
            )


def test_a_format_from_the_future_asks_for_an_upgrade(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickles, "VERSION", 99)
        data = pickle.dumps(ts.MaskedPolicy(ring()))
    with pytest.raises(ts.RunError, match=r"MaskedPolicy was saved in format 99.*Upgrade"):
        pickle.loads(data)


class Counting(ts.MaskedQPolicy):
    def __init__(self, env, step):
        super().__init__(env, epsilon=0.25, mask_hook=not_last)
        self.register_buffer("calls", torch.zeros(()))
        self.head = nn.Linear(1, 1)
        self._step = step

    def forward(self, tensordict):
        self.calls += self._step
        return super().forward(tensordict)


def test_a_subclass_keeps_its_own_attributes_through_two_saves():
    policy = Counting(env := ring(), step=3)
    policy(env.reset())
    twin = reloaded(reloaded(policy))
    twin(env.reset())
    assert (type(twin), twin.calls, twin.epsilon) == (Counting, 6, 0.25)
    assert twin.head.weight == policy.head.weight
    assert_alike(env, policy, twin)


@pytest.mark.parametrize("duplicate", [reloaded, copy.deepcopy])
def test_what_was_shared_stays_shared(duplicate):
    env, hook = ring(), LearnedHook(1, 4)
    policy = ts.MaskedPolicy(env, mask_hook=[hook, lambda td: hook(td)])
    optimizer = torch.optim.SGD(policy.parameters())
    hook, twin, optimizer = duplicate([hook, policy, optimizer])
    assert list(map(id, twin.parameters())) == list(map(id, optimizer.param_groups[0]["params"]))
    with torch.no_grad():
        hook.weight.zero_()
        hook.bias.copy_(torch.tensor([0.0, 1, 1, 1]))
    state = env.reset()
    state["action_mask"] = torch.ones(4, dtype=torch.bool)
    assert twin(state)["action_mask"].tolist() == [False, True, True, True]


def test_opening_leaves_the_random_generator_alone():
    data = pickle.dumps(ts.MaskedPolicy(ring()))
    before = torch.get_rng_state()
    pickle.loads(data)
    assert torch.equal(torch.get_rng_state(), before)


def test_changes_to_our_layers_are_kept():
    env = samples.camera()
    policy = samples.encoder_policy(env).double().float().eval()
    encoder = next(part for part in policy.modules() if isinstance(part, ts.ObservationEncoder))
    encoder.cnns[0].dense = nn.Sequential(encoder.cnns[0].dense, nn.LayerNorm(128))
    encoder.cnns[0].dense.weight = encoder.cnns[0].dense[0].weight
    prune.l1_unstructured(encoder.cnns[0].convolutions[0], "weight", 0.5)
    assert_alike(env, policy, reloaded(policy))


class Narrowed(ts.ObservationEncoder):
    def __init__(self, env):
        self._gain = 3
        super().__init__(env)
        self.mlp.append(nn.Linear(self.out_features, 7))
        self.out_features = 7


def test_what_a_subclass_sets_before_our_constructor_or_changes_after_it_is_kept():
    twin = reloaded(reloaded(Narrowed(ring())))
    assert (twin._gain, twin.out_features) == (3, 7)


def add_a_mark(module, weights, prefix, metadata):
    weights[f"{prefix}mark"] = torch.ones(())


def take_the_mark(module, weights, prefix, *_):
    module.mark = weights.pop(f"{prefix}mark")


def test_hooks_of_every_kind_are_kept_on_every_part():
    policy = ts.MaskedPolicy(env := ring(), parts.hooked_inside(env))
    policy.register_state_dict_post_hook(add_a_mark)
    policy.register_load_state_dict_pre_hook(take_the_mark)
    twin = reloaded(reloaded(policy))
    assert_alike(env, policy, twin)
    twin.load_state_dict(policy.state_dict())
    assert twin.mark == 1


def test_a_pruned_layer_of_our_own_is_kept():
    policy = ts.MaskedPolicy(env := ts.make("gym/FrozenLake-v1"))
    for part in policy.modules():
        if hasattr(part, "weight"):
            prune.l1_unstructured(part, "weight", 0.5)
    assert_alike(env, policy, reloaded(policy))


@pytest.mark.parametrize("recurrent", [None, "gru"])
def test_a_default_net_whose_layers_were_all_replaced_is_kept(recurrent):
    policy = ts.MaskedPolicy(env := ring(), recurrent=recurrent)
    for layers in [part for part in policy.modules() if isinstance(part, nn.Sequential)]:
        for place, layer in enumerate(layers):
            layers[place] = nn.Sequential(layer)
    assert_alike(env, policy, reloaded(policy))


def test_a_net_that_refers_to_its_policy_opens():
    net = parts.net_that_knows_its_policy(env := ring())
    twin = reloaded(net)
    assert isinstance(twin.owners[0], ts.MaskedPolicy)
    assert next(twin.owners[0].parameters()) is twin.weight
    assert_alike(env, net.owners[0], twin.owners[0])


def test_added_in_keys_are_kept():
    policy = ts.MaskedPolicy(ring())
    policy.in_keys = [*policy.in_keys, "done"]
    assert reloaded(policy).in_keys == policy.in_keys


def test_selected_out_keys_are_kept():
    policy = ts.MaskedPolicy(env := ring()).select_out_keys("action")
    twin = reloaded(policy)
    assert twin.out_keys == ["action"]
    assert "action_log_prob" not in twin(env.reset())


def test_a_view_of_one_group_stays_one():
    make_env, make_policy = samples.POLICIES["groups"]
    view = make_policy(env := make_env()).for_group("listener")
    twin = reloaded(view)
    assert twin.out_keys == view.out_keys
    assert_behaves(twin, behaviour(env, view))


def test_a_view_outlives_its_policy():
    make_env, make_policy = samples.POLICIES["groups"]
    view = make_policy(make_env()).for_group("listener")
    gc.collect()
    for each in (view, reloaded(view)):
        copy.deepcopy(each).load_state_dict(each.state_dict())


def test_our_networks_inside_a_users_module_name_no_inner_class():
    env = ts.with_mask(trained.TABLES())
    nets = nn.ModuleDict(
        {
            "rows": ts.CandidateNet(env, "jobs"),
            "board": ts.GridNet(ts.with_mask(trained.BOARD())),
            "encoder": ts.ObservationEncoder(env),
            "decoder": ts.ObservationDecoder(env),
            "hook": TensorDictSequential(ts.MaskHook(ring(), not_last)),
        }
    )
    assert names_of_ours(nets) == RESTORER
    twin, state = reloaded(nets), env.reset()
    torch.testing.assert_close(twin.state_dict(), nets.state_dict())
    torch.testing.assert_close(twin["rows"](state), nets["rows"](state))
    assert twin["rows"].key == "jobs"
    features = twin["encoder"](state)
    assert twin["decoder"].loss(features, state) == nets["decoder"].loss(features, state)


STORED = [path for folder in wholes.SETS for path in sorted(folder.glob("*.pt"))]


@pytest.mark.parametrize(
    "path",
    [path for path in STORED if path.stem != "expected"],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_a_users_own_policy_opens_from_every_format(path):
    expected = torch.load(path.parent / "expected.pt", weights_only=True)[path.stem]
    policy = torch.load(path, weights_only=False)
    assert names_of_ours(policy) == RESTORER
    for each in (policy, reloaded(policy)):
        assert_behaves(each, expected)
        if "critics" in expected:
            torch.testing.assert_close(wholes.critics_of(each), expected["critics"])


@pytest.fixture(scope="module")
def old_parts():
    return torch.load(parts.RELEASE_2, weights_only=False)


@pytest.mark.parametrize("name", parts.NETWORKS)
def test_an_old_network_without_a_policy_computes_what_it_did(old_parts, name):
    network, expected = old_parts[name]
    state = parts.first_state(parts.NETWORKS[name][0]())
    for each in (network, reloaded(network)):
        torch.testing.assert_close(each(state), expected)


def test_an_old_policy_keeps_what_its_user_added(old_parts):
    assert_behaves(*old_parts["hooked_inside"])
    net, expected = old_parts["back_reference"]
    assert_behaves(net.owners[0], expected)
    assert (old_parts["subclass"].fields, old_parts["subclass"]._groups) == (["north"], 3)


def test_an_old_action_spec_of_an_env_with_a_doubtful_mask_draws(old_parts):
    assert old_parts["doubted_spec"].is_in(old_parts["doubted_spec"].rand())


def test_an_old_loss_hands_its_weights_to_a_new_one(old_parts):
    policy, old, weights = old_parts["loss"]
    loss = ts.make_loss("ppo", policy, hidden=(2,))
    loss.load_state_dict(old.state_dict())
    torch.testing.assert_close(loss.state_dict(), weights)
    with pytest.raises(ts.RunError, match="Build it anew, and load its state_dict"):
        old(ring().rollout(2, policy))


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="they hold Python 3.11's bytecode")
@pytest.mark.parametrize("name", parts.TASKS)
def test_an_old_task_builds_its_env(old_parts, name):
    env = ts.make(pickle.loads(old_parts["tasks"][name]), num_envs=2)
    assert env.mask_source == ts.make(name, num_envs=2).mask_source
