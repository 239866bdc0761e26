"""`act` and `value` on policies from `train`, from `load`, and from the first release."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import torchspecs as ts
from tests.envs.smac_toys import Lite
from tests.policies.acting.sims import Sampler, assert_follows, greedily, opinionated
from tests.stored import samples
from tests.toys import Ring, ring_rule
from torchspecs.spec.records import from_record
from torchspecs.spec.tensordicts import as_batch
from torchspecs.storage.folder import RunFolder
from torchspecs.torchrl.policies.base import actor_of, actors_of

QUICK = {"frames": 32, "steps": 8, "eval_episodes": 1, "hidden": (8,), "progress": False}
OLD = samples.SETS[0]


def test_a_run_acts_and_values_without_its_simulator_and_while_it_trains(tmp_path):
    space = spaces.Tuple([spaces.Box(4970, 5030, (3,), np.float64), spaces.Discrete(3, start=-1)])
    simulator = Sampler(space, spaces.Tuple([spaces.Discrete(5, start=2)] * 3))
    watched = Sampler(space, simulator.action_space)
    env = ts.with_mask(watched)

    def follows(policy):
        assert_follows(env, watched, policy, lambda: policy.act(watched.seen, watched.mask), 4)

    options = QUICK | {"lr": 0.1, "callback": lambda now: follows(now.policy)}
    result = ts.train(simulator, out=tmp_path, **options)
    follows(loaded := ts.load(tmp_path))
    td, actor = env.reset(), actor_of(result.policy)
    value = loaded.value(watched.seen)
    assert type(value) is float
    assert value == pytest.approx(actor.critic(actor, as_batch(td)).item(), rel=1e-5)
    assert loaded.value([watched.seen] * 2).tolist() == pytest.approx([value] * 2, rel=1e-5)


def test_the_value_is_in_the_units_of_the_rewards(tmp_path):
    options = QUICK | {"frames": 1536, "steps": 64, "lr": 0.02, "gamma": 0.5, "epochs": 8}
    policy = ts.train(Ring(length=3, terminates=True), out=tmp_path, **options).policy
    assert policy.value([[0], [1], [2]]).tolist() == pytest.approx([1.75, 1.5, 1], abs=0.1)


@pytest.mark.parametrize("algorithm", ["dqn", "sac"])
def test_a_value_from_q_values_is_over_the_allowed_actions(algorithm, tmp_path):
    ts.train(Ring(), algorithm=algorithm, out=tmp_path, **QUICK)
    policy = ts.load(tmp_path)
    each = np.array([policy.value([2], mask) for mask in np.eye(4)])
    td, actor = (
        ts.with_mask(Ring()).reset().set("observation", torch.tensor([2.0])),
        actor_of(policy),
    )
    assert policy.value([2], [1, 1, 0, 0]) == pytest.approx(
        actor.critic(actor, as_batch(td)).item()
    )
    assert len(set(each)) == 4
    if algorithm == "dqn":
        assert policy.value([2], False) == each.max()
    with pytest.raises(ts.SetupError, match="trained under the env's mask"):
        policy.value([2])


def test_value_says_where_a_critic_comes_from(tmp_path):
    with pytest.raises(ts.SetupError, match=r"ts\.train or ts\.load"):
        ts.MaskedPolicy(ts.with_mask(Ring())).value([0])
    trained = ts.train(Ring(), critic=torch.nn.Linear(1, 1), out=tmp_path, **QUICK).policy
    with pytest.raises(ts.SetupError, match=r"critic=\.\.\."):
        ts.load(tmp_path).value([2])
    assert ts.load(tmp_path, critic=torch.nn.Linear(1, 1)).value([2]) == trained.value([2])


def test_a_central_critic_takes_the_whole_group_and_the_state(tmp_path):
    ts.train(Lite(), central_critic=True, out=tmp_path, **QUICK)
    policy, td = ts.load(tmp_path), ts.with_mask(Lite()).reset()
    seen, actor = td["agents", "observation"], actor_of(policy)
    expected = actor.critic(actor, as_batch(td)).tolist()
    assert policy.value(seen, state=td["state"]).tolist() == pytest.approx(expected, rel=1e-5)
    by_name = {f"agent_{seat}": one for seat, one in enumerate(seen)}
    values = policy.value(by_name, state={"state": td["state"]})
    assert list(values.values()) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ts.SetupError, match=r"'state' is needed too.*state=env\.state\(\)"):
        policy.value(seen)
    with pytest.raises(ts.SetupError, match="critic reads the other agents"):
        policy.value(seen[0], agent=0, state=td["state"])


def test_a_recurrent_value_reads_the_memory_and_leaves_it():
    env, policy = samples.open_run(OLD / "runs" / "cartpole_lstm", "cartpole_lstm")
    actor, memory, td = actor_of(policy), policy.memory(), env.reset()
    for _ in range(4):
        expected = actor.critic(actor, as_batch(greedily(policy, td.clone()))).detach().numpy()
        np.testing.assert_allclose(policy.value(td["state"], memory=memory), expected, rtol=1e-5)
        policy.act(td["state"], memory=memory)
        td = env.step_mdp(env.step(greedily(policy, td)))


def assert_acts_as_in(env, policy):
    td, memory = env.reset(), policy.memory()
    for _ in range(3):
        before, td = td.clone(), greedily(policy, td)
        for actor in actors_of(policy):
            group = actor.group
            own = (before[group.prefix] if group.prefix else before).to_dict()
            acting = own.get("active", torch.tensor(True)).numpy()
            action = policy.act(own, own.get("action_mask"), group=group.name, memory=memory)
            parts = action.values() if isinstance(action, dict) else [action]
            for part, key in zip(parts, group.action_keys, strict=True):
                np.testing.assert_allclose(
                    np.array(part)[acting], td[key].numpy()[acting], atol=1e-6
                )
        td = env.step_mdp(env.step(td))


@pytest.mark.parametrize("name", samples.RUNS)
def test_a_run_of_the_first_release_acts(name):
    assert_acts_as_in(*samples.open_run(OLD / "runs" / name, name))


@pytest.mark.parametrize("name", ["default", "q_learned_hook", "skirmish", "bounds_hook", "groups"])
def test_a_policy_that_the_first_release_saved_whole_acts(name):
    policy = torch.load(OLD / "policies" / f"{name}.pt", weights_only=False)
    assert_acts_as_in(samples.POLICIES[name][0](), policy)


def test_a_saved_policy_of_the_first_release_takes_raw_images():
    policy, env = torch.load(OLD / "policies" / "images.pt", weights_only=False), samples.camera()
    opinionated(policy)
    for seed in range(5):
        expected = greedily(policy, env.reset(seed=seed))["action"].tolist()
        assert policy.act(samples.Camera().reset(seed=seed)[0]).tolist() == expected


def test_a_run_of_the_first_release_asks_for_the_mask_that_it_may_have_had():
    with pytest.raises(ts.SetupError, match="and got none"):
        ts.load(OLD / "runs" / "taxi").act(3)
    content = RunFolder(OLD / "runs" / "own_code").read()
    policy = ts.MaskedPolicy(from_record(content["specs"]))
    with pytest.raises(ts.SetupError, match=r"rule.*does not hold"):
        policy.act({"observation": [0], "action_mask": [1, 1, 1, 1]})
    assert policy.act([0], ring_rule({"observation": torch.tensor([2.0])})) in (2, 3)


def test_value_refuses_a_critic_that_was_trained_beside_other_weights(tmp_path):
    one, other = (
        ts.train(Ring(), seed=seed, out=tmp_path / str(seed), **QUICK).policy for seed in (0, 1)
    )
    before = one.value([1])
    one.load_state_dict(ts.load(tmp_path / "0").state_dict())
    assert one.value([1]) == before
    one.load_state_dict(other.state_dict())
    with pytest.raises(ts.SetupError, match=r"holds no critic.*best=True"):
        one.value([1])


def test_act_runs_a_net_without_dropout_and_leaves_its_mode():
    net = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(0.5))
    policy = ts.MaskedPolicy(ts.with_mask(Ring()), net)
    assert {policy.act([1], False) for _ in range(20)} == {net[0](torch.ones(1)).argmax().item()}
    assert net[1].training
