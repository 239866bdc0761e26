"""`network=` in `train`, and what is done with such a run afterwards."""

import logging
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import torchspecs as ts
from benchmarks import scheduling_envs
from tests.networks.shaped_envs import Auction, Noise, NoisyTeam, Treasure, box, flags
from torchspecs.algorithms.adam import ClippedAdam
from torchspecs.algorithms.critics import shaped as shaped_value
from torchspecs.spec.tensordicts import as_batch
from torchspecs.storage.folder import RunFolder
from torchspecs.torchrl.policies.base import actor_of

SPACES = {"candidates": (box(6, 3), 7), "grid": (flags(4, 5, 2), 20)}
CLASSES = {"candidates": ts.CandidateNet, "grid": ts.GridNet}
SHORT = {"frames": 32, "num_envs": 2, "steps": 8, "minibatch": 16, "epochs": 1, "eval_episodes": 2}


def team(*both):
    return partial(NoisyTeam, {"unit_0": both, "unit_1": both})


def options_of(run):
    return RunFolder(run).read()["options"]


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict())


@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": "ppo", "central_critic": True},
        {"algorithm": "ppo", "share_params": False},
        *({"algorithm": name} for name in ("iql", "vdn", "qmix", "sac")),
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_a_group_trains_resumes_and_loads(kind, options, tmp_path):
    factory = team(*SPACES[kind])
    first = ts.train(factory, out=tmp_path, **SHORT, **options)
    second = ts.train(factory, out=tmp_path, resume=True, frames=48)
    loaded = ts.load(tmp_path)
    assert type(actor_of(loaded).net.shaped) is CLASSES[kind]
    assert_same_weights(loaded, second.policy)
    pairs = zip(first.policy.parameters(), loaded.parameters(), strict=True)
    assert not all(torch.equal(*pair) for pair in pairs)
    seen, infos = factory().reset(seed=0)
    masks = {name: info["action_mask"] for name, info in infos.items()}
    assert loaded.value(seen, masks) == second.policy.value(seen, masks)
    assert all(masks[name][action] for name, action in loaded.act(seen, masks).items())


@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.parametrize(
    ("algorithm", "target"), [("ppo", "unity"), ("dqn", "generic"), ("sac", "godot")]
)
def test_a_trained_policy_exports(kind, algorithm, target, tmp_path):
    factory = partial(Noise, *SPACES[kind])
    ts.train(factory, algorithm=algorithm, out=tmp_path, **SHORT)
    path = ts.export_onnx(ts.load(tmp_path), tmp_path / "model.onnx", target=target)
    other = ts.train(factory, algorithm=algorithm, seed=1, out=tmp_path / "other", **SHORT).policy
    with pytest.raises(ts.ExportError):
        ts.verify_onnx(other, path)


def test_each_group_gets_its_own_choice_and_the_run_says_why(tmp_path, caplog):
    agents = {"picker_0": SPACES["candidates"], "walker_0": SPACES["grid"], "other_0": (box(4), 2)}
    with caplog.at_level(logging.INFO, "torchspecs"):
        result = ts.train(partial(NoisyTeam, agents), out=tmp_path, **SHORT)
    assert result.network.splitlines() == caplog.messages
    assert "'picker': candidates ('picker.observation' has a row for each" in result.network
    assert "'walker': grid ('walker.observation' is a 4 x 5 board" in result.network
    kinds = [type(actor_of(ts.load(tmp_path), name[:-2]).net.shaped) for name in agents]
    assert kinds == [ts.CandidateNet, ts.GridNet, type(None)]


def test_a_run_keeps_its_network_and_its_defaults(tmp_path):
    short = {"frames": 32, "eval_episodes": 2, "out": tmp_path}
    ts.train(Treasure, network=" MLP", **short)
    ts.train(Treasure, network="auto", resume=True, **{**short, "frames": 4096})
    assert [options_of(tmp_path)[name] for name in ("network", "num_envs")] == ["mlp", 16]
    with pytest.raises(ts.RunError, match="trained with network='mlp', so they do not fit 'grid'"):
        ts.train(Treasure, network="grid", resume=True, **short)
    ts.train(Treasure, overwrite=True, **short)
    assert [options_of(tmp_path)[name] for name in ("network", "num_envs")] == ["grid", 8]


def test_init_brings_its_network_to_a_task_that_has_another(tmp_path):
    task, first = "pettingzoo/connect_four", tmp_path / "first"
    policy = ts.train(task, network="grid", hidden=8, out=first, **SHORT).policy
    for at, init in enumerate([first, policy]):
        assert "grid" in ts.train(task, init=init, out=tmp_path / str(at), **SHORT).network


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": "candidate"}, "Did you mean 'candidates'"),
        ({"network": torch.nn.Linear(1, 1)}, "Pass a module as `net`"),
        ({"network": "grid", "net": torch.nn.Linear(1, 1)}, "Give one"),
        ({"network": "candidates", "recurrent": "gru"}, "has no memory"),
    ],
)
def test_a_mistake_in_network_says_how_to_fix_it(options, message, tmp_path):
    with pytest.raises(ts.SetupError, match=message):
        ts.train(Auction, out=tmp_path, **SHORT, **options)


@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_the_networks_serve_as_ones_own_net_and_critic(kind, algorithm, tmp_path):
    env = ts.with_mask(Noise(*SPACES[kind]))
    net, critic = CLASSES[kind](env), CLASSES[kind](env)
    before = next(critic.parameters()).clone()
    options = {**SHORT, "num_envs": None, "algorithm": algorithm}
    policy = ts.train(env, net=net, critic=critic, out=tmp_path, **options).policy
    assert not torch.equal(next(critic.parameters()), before)
    assert actor_of(policy).net.normalizer is not None
    loaded = ts.load(tmp_path, net=CLASSES[kind](env), critic=CLASSES[kind](env))
    seen = env.simulator.reset()[0], env.simulator.mask
    assert loaded.value(*seen) == policy.value(*seen)


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_losss_default_critic_is_like_the_net(name):
    env = ts.with_mask(Auction())
    policy = ts.MaskedPolicy(env, ts.CandidateNet(env))
    loss = ts.make_loss(name, policy)
    terms = loss(env.rollout(8, policy, break_when_any_done=False).detach())
    sum(value for key, value in terms.items() if key.startswith("loss")).backward()
    critic = loss.critic_network if name == "ppo" else loss.qvalue_network
    assert any(isinstance(part, ts.CandidateNet) for part in critic.modules())


def test_the_critic_sees_the_envs_mask_whatever_a_hook_makes_of_it(tmp_path, monkeypatch):
    counts, summary = set(), shaped_value.summary_of

    def watched(net, *inputs, mask, _raw):
        counts.update(mask.sum(-1).flatten().tolist())
        return summary(net, *inputs, mask=mask, _raw=_raw)

    def first_three(td):
        return td["action_mask"].cumsum(-1) <= 3

    monkeypatch.setattr(shaped_value, "summary_of", watched)
    ts.train(Auction, mask_hook=first_three, out=tmp_path, **SHORT)
    assert counts == {6}


def test_a_q_net_does_not_see_the_mask_of_a_dependent_draw():
    env = ts.with_mask(Noise(box(6, 3), [6, 6]), mask=False)
    another = ts.Dependent(lambda td, chosen: torch.arange(6) != (chosen[0] if len(chosen) else -1))
    policy = ts.MaskedQPolicy(env, ts.CandidateNet(env), mask_hook=another)
    step = policy(env.reset())
    assert not step["action_mask"].all()
    again = actor_of(policy).net(step, step["action_mask"])[0]
    torch.testing.assert_close(again, step["action_value"])


def test_a_run_goes_on_with_more_rows_only_as_a_new_run(tmp_path):
    larger, first = partial(Auction, 20), tmp_path / "first"
    policy = ts.train(Auction, out=first, **SHORT).policy
    with pytest.raises(ts.RunError, match=r"another number of rows, use `init`"):
        ts.train(larger, out=first, resume=True)
    with pytest.raises(ts.SetupError, match=r"ts\.load\(run, env=env\)"):
        ts.evaluate(policy, larger)
    with pytest.raises(ts.RunError, match="does not fit"):
        ts.load(first, env=Noise(box(20, 3), 20))
    for at, init in enumerate([first, policy]):
        ts.train(larger, init=init, out=tmp_path / str(at), lr=1e-12, **SHORT)
        nets = [actor_of(each).net.net for each in (ts.load(tmp_path / str(at)), policy)]
        assert_same_weights(*(net.mix for net in nets))
        critics = [actor_of(each).critic for each in (ts.load(tmp_path / str(at)), policy)]
        assert_same_weights(*(critic.net.net.head for critic in critics))


def test_kinds_of_rows_keep_their_columns_on_as_many_rows_as_kinds(tmp_path):
    def factory(rows):
        return partial(Noise, {"jobs": box(rows, 3), "kind": [8] * rows}, rows)

    ts.train(factory(6), out=tmp_path, **SHORT)
    env = factory(8)()
    assert np.isfinite(ts.load(tmp_path, env=factory(8)).value(env.reset()[0], env.mask))


def test_a_context_that_grows_with_the_rows_is_refused_with_what_may_grow(tmp_path):
    ts.train(partial(Noise, {"jobs": box(6, 3), "step": 12}, 6), out=tmp_path, **SHORT)
    with pytest.raises(ts.RunError, match=r"if \['jobs'\] and the branches \[0\] all change"):
        ts.load(tmp_path, env=Noise({"jobs": box(9, 3), "step": 18}, 9))


class Marked(Noise):
    """A row's or a cell's first value says whether it is allowed."""

    def __init__(self, shape, first):
        super().__init__(box(*shape), int(np.prod(shape[:-1])) + 1)
        self.first = first

    def step(self, action):
        seen, *rest = super().step(action)
        seen[..., 0] = (self.mask[1:] if self.first else self.mask[:-1]).reshape(seen.shape[:-1])
        return seen, *rest


@pytest.mark.parametrize("shape", [(8, 3), (4, 5, 2)])
@pytest.mark.parametrize("first", [False, True])
def test_the_masks_alone_tell_where_the_no_op_is(shape, first, tmp_path):
    policy = ts.train(partial(Marked, shape, first), algorithm="sac", out=tmp_path, **SHORT).policy
    actor = actor_of(policy)
    for net in (actor.net, *actor.critic.nets):
        assert net.net.extra_actions["0"].chance_of_first().item() == pytest.approx(
            int(first), abs=1e-6
        )


class Gappy(Noise):
    """Masked rows hold NaN, also in a vector that has an entry for the no-op."""

    def __init__(self):
        super().__init__({"jobs": box(8, 3), "bonus": box(9)}, 9)

    def step(self, action):
        seen, *rest = super().step(action)
        seen["jobs"][~self.mask[:8]] = seen["bonus"][~self.mask] = np.nan
        return seen, *rest


def test_a_table_that_is_padded_with_nan_trains_and_acts(tmp_path):
    policy, env = ts.train(Gappy, out=tmp_path, **SHORT).policy, Gappy()
    seen, _ = env.reset(seed=0)
    assert env.mask[policy.act(seen, env.mask)]


def test_a_net_inside_ones_own_module_gets_the_raw_pieces(tmp_path):
    env = ts.with_mask(Noise(spaces.Box(0, 2, (6, 7), np.int8), 7))
    net, options = ts.GridNet(env), {**SHORT, "num_envs": None}
    own = torch.nn.Sequential(net)
    policy = ts.train(env, net=own, normalize=True, out=tmp_path, **options).policy
    td = env.reset()
    torch.testing.assert_close(actor_of(policy).net(as_batch(td), None)[0], net(td))


def test_a_net_or_weights_from_elsewhere_say_how_to_fix_it(tmp_path):
    factory = partial(Noise, {"jobs": box(6, 3), "clock": box(1)}, 6)
    env = ts.with_mask(factory())
    with pytest.raises(ts.SetupError, match="Build it on the env with its missions and selected"):
        ts.train(factory, net=ts.CandidateNet(env), mlp_keys=["jobs"], out=tmp_path, **SHORT)
    weights = ts.train(factory, out=tmp_path, **SHORT).policy.state_dict()
    with pytest.raises(ts.RunError, match=r"pass ts\.CandidateNet\(env\) as `net`"):
        ts.MaskedPolicy(env).load_state_dict(weights)
    ts.MaskedPolicy(env, ts.CandidateNet(env)).load_state_dict(weights)


def test_weights_for_a_rows_place_decay_without_a_gradient():
    weights = torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(torch.ones(2))
    adam = ClippedAdam(torch.optim.Adam(weights, 0.01, fused=True), decayed=weights[:1])
    adam.step()
    assert [weight[0].item() for weight in weights] == pytest.approx([0.998, 1])


@pytest.mark.slow
@pytest.mark.parametrize("no_op", ["first", "last"])
def test_candidates_are_learned_wherever_the_no_op_is_and_on_more_rows(no_op, tmp_path):
    factory, larger = partial(Auction, 12, no_op), partial(Auction, 24, no_op)
    assert ts.train(factory, frames=10_000, eval_episodes=200, out=tmp_path).mean_return > 0.8
    assert (
        ts.evaluate(ts.load(tmp_path, env=larger), larger, episodes=200, seed=0).mean_return > 0.7
    )


@pytest.mark.slow
def test_a_board_is_learned(tmp_path):
    assert ts.train(Treasure, frames=8_000, eval_episodes=200, out=tmp_path).mean_return > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "options"),
    [(Auction, {"network": "mlp"}), (Auction, {"mask": False}), (Treasure, {"mask": False})],
)
def test_these_tasks_need_the_network_and_the_mask(factory, options, tmp_path):
    # The MLP's mean is about 0.66, so the standard error has to be far below the 0.03 of 200 games.
    result = ts.train(factory, frames=10_000, eval_episodes=5_000, out=tmp_path, **options)
    assert result.mean_return < 0.7


@pytest.mark.slow
def test_q_learning_learns_candidates(tmp_path):
    result = ts.train(Auction, algorithm="dqn", frames=5_000, eval_episodes=200, out=tmp_path)
    assert result.mean_return > 0.7


@pytest.mark.slow
def test_scheduling_in_raw_units_matches_a_dispatching_rule(tmp_path):
    policy = ts.train(scheduling_envs.Columns, frames=30_000, eval_episodes=1, out=tmp_path).policy
    env = scheduling_envs.Columns()
    ours, rule = (
        scheduling_envs.mean_cost(env, act, 100) for act in (policy.act, lambda *_: env.atc())
    )
    assert np.divide(ours, rule) < 1.05
