import pickle

import gymnasium
import numpy as np
import pytest
import torch
from torchrl.envs.utils import check_env_specs

import torchspecs as ts
from tests.envs.smac_toys import Lite, Original
from torchspecs.errors import (
    IllegalActionError,
    MaskShapeError,
    MaskValueError,
    NoLegalActionError,
    SimulatorError,
    SpecError,
)
from torchspecs.tasks import listing

pytestmark = pytest.mark.filterwarnings("error::torchspecs.errors.MaskWarning")
both = pytest.mark.parametrize("kind", [Lite, Original])


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(listing, "registered", {})


def make(factory, num_envs=8, seed=0, **options):
    ts.register("toy/battle", factory, **options)
    return ts.make("toy/battle", num_envs=num_envs, seed=seed)


def changed(kind, **methods):
    return type("Changed", (kind,), methods)()


@pytest.mark.parametrize(
    ("build", "source"),
    [
        (Lite, "get_avail_actions()"),
        (lambda: gymnasium.wrappers.TimeLimit(Lite(), 9), "get_avail_actions()"),
        (Original, "get_avail_agent_actions()"),
    ],
)
def test_the_team_is_one_group_with_the_envs_masks_and_state(build, source):
    env = ts.with_mask(raw := build())
    raw, td = getattr(raw, "unwrapped", raw), env.reset()
    assert env.mask_source == source
    for _ in range(12):
        assert td["agents", "action_mask"].tolist() == [list(raw.available(i)) for i in range(3)]
        assert td["agents", "active"].tolist() == [raw.time < 2, True, True]
        assert td["state"].tolist() == raw.get_state().tolist()
        np.testing.assert_array_equal(td["agents", "observation"], raw.get_obs())
        weak = raw.weak
        step, td = env.step_and_maybe_reset(env.rand_action(td))
        hits = (step["agents", "action"] == 2 + weak).sum().item()
        assert step["next", "agents", "reward"].flatten().tolist() == [hits] * 3
    check_env_specs(env)


@both
def test_a_batch_plays_legally_through_partial_resets_and_a_seed_repeats_it(kind):
    def play(seed):
        env = pickle.loads(pickle.dumps(make(kind, seed=seed)))
        torch.manual_seed(0)
        return env.rollout(12, break_when_any_done=False)

    steps = play(0)
    done = steps["next", "done"]
    assert (done.any(0) & ~done.all(0)).any()
    assert (steps["next", "state"][..., 0] == steps["state"][..., 0] + 1).all()
    assert (steps == play(0)).all()
    assert not (steps == play(1)).all()


def test_an_illegal_action_is_stopped_and_a_dead_agent_sends_the_no_op():
    env = ts.with_mask(Lite())
    td, stop = env.reset(), torch.ones(3, dtype=torch.int64)
    with pytest.raises(IllegalActionError):
        env.step(td.clone().set(("agents", "action"), 0 * stop))
    for _ in range(3):
        td = env.step_mdp(env.step(td.set(("agents", "action"), stop)))
    assert td["state"][0] == 3


def test_the_time_limit_truncates_the_dead_too_and_a_finished_env_waits():
    env = make(Original)
    td = env.reset()
    for _ in range(7):
        td = env.step_mdp(env.rand_step(td))
    late = td["state"][:, 0] == 5
    assert 0 < late.sum() < 8
    assert torch.equal(td["truncated"][:, 0], late)
    assert torch.equal(td["terminated"][:, 0], ~late)
    cut = late[:, None].expand(-1, 3)
    assert torch.equal(td["agents", "truncated"][..., 0], cut)
    assert torch.equal(td["agents", "terminated"][..., 0], ~cut)


@pytest.mark.parametrize("padded", [True, False])
def test_agents_with_fewer_actions_stay_in_the_group(padded):
    raw = Lite((5, 3, 5))
    if not padded:
        raw.get_avail_actions = lambda: [raw.available(i)[:n] for i, n in enumerate(raw.counts)]
    masks = ts.with_mask(raw).rollout(20, break_when_any_done=False)["agents", "action_mask"]
    assert masks.any(0)[1].tolist() == [False, True, True, False, False]


def test_an_agent_with_no_action_is_an_error_unless_it_may_idle():
    def masks(self):
        return [mask * (mask[0] == 0) for mask in Lite.get_avail_actions(self)]

    with pytest.raises(NoLegalActionError):
        ts.with_mask(changed(Lite, get_avail_actions=masks)).rollout(4)
    ts.with_mask(changed(Lite, get_avail_actions=masks), idle_branches=True).rollout(4)


def test_the_mask_options_apply_to_a_batch():
    def forbidden(env):
        return np.array([(env.available(unit) == 0) | (np.arange(5) == 1) for unit in range(3)])

    steps = make(Original, mask=forbidden, mask_form="forbidden").rollout(4)
    assert (steps["agents", "action"] != 1).all()
    make(Lite, mask="get_avail_actions").rollout(4)
    assert make(Lite, mask=False).reset()["agents", "action_mask"].all()


@pytest.mark.parametrize("num_envs", [None, 2])
def test_a_rule_for_the_team_narrows_its_mask(num_envs):
    def never_stop(td):
        return td["agents", "action_mask"] & (torch.arange(5) != 1)

    assert (make(Lite, num_envs, rule=never_stop).rollout(4)["agents", "action"] != 1).all()


def test_a_rule_for_the_team_as_one_agent_keeps_its_reading():
    raw = Lite()
    steps = ts.with_mask(raw, lambda td: np.concatenate(raw.get_avail_actions())).rollout(4)
    assert steps["action_mask"].shape == (4, 15)

    def stop_or_die(td):
        return (torch.arange(15) % 5 < 2).expand(*td["observation", "0"].shape[:-1], 15)

    assert make(Lite, 2, rule=stop_or_die).rollout(4)["action_mask"].shape == (2, 4, 15)


def test_a_run_that_was_trained_on_the_team_as_one_agent_opens_that_way(tmp_path):
    as_one = gymnasium.vector.SyncVectorEnv([Lite])
    ts.train(as_one, frames=8, steps=8, eval_episodes=1, out=tmp_path)
    env = ts.load_env(tmp_path, env=Lite())
    assert env.rollout(4, ts.load(tmp_path))["action_mask"].shape == (4, 15)
    assert ts.train(Lite(), out=tmp_path, resume=True, frames=16).frames == 16


def test_one_agent_with_tuple_spaces_and_a_mask_of_its_own_stays_one_agent():
    vector = ts.with_mask(gymnasium.vector.SyncVectorEnv([Lite] * 2))
    assert vector.rollout(4)["action_mask"].shape == (2, 4, 15)

    def flat(self):
        return np.concatenate(Lite.get_avail_actions(self))

    for name in ("action_masks", "get_avail_actions"):
        assert ts.with_mask(changed(Lite, **{name: flat})).rollout(4)["action_mask"].shape == (
            4,
            15,
        )


@pytest.mark.parametrize(
    ("name", "result", "error", "message"),
    [
        ("get_env_info", {"n_agents": 3}, SpecError, "expected a dict with.*obs_shape"),
        ("get_avail_actions", [[0, 1, 1, 1, 1]] * 2, MaskShapeError, "each of its 3 agents"),
        ("get_avail_agent_actions", [0, 1], MaskShapeError, "agent 0.*each of its 5 actions"),
        ("get_avail_agent_actions", [1, 3], MaskValueError, "agent 0"),
        ("get_obs", [[0, 0, 0]], SpecError, "each of its 3 agents"),
        ("step", (0.0, False), SimulatorError, r"expected \(reward, terminated, info\)"),
        ("step", ([0, 1], False, {}), SpecError, "2 rewards"),
    ],
)
def test_a_method_that_returns_the_wrong_thing_is_named(name, result, error, message):
    with pytest.raises(error, match=message):
        ts.with_mask(changed(Original, **{name: lambda *_: result})).rollout(2)


@both
def test_check_finds_no_fault(kind):
    assert ts.check(kind(), steps=30).ok


@both
def test_training_learns_to_aim(kind, tmp_path):
    ts.register("toy/battle", kind)
    options = {"frames": 4000, "num_envs": 16, "steps": 16, "lr": 5e-3, "eval_episodes": 32}
    result = ts.train("toy/battle", out=tmp_path, progress=False, **options)
    assert result.illegal_actions == 0
    assert result.mean_return > 7  # Random play gets 3.7, and the best 11.
