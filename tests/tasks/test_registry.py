import pickle
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
import vmas
from torchrl.data import Binary
from torchrl.envs import GymWrapper, VmasEnv, check_env_specs

import torchspecs as ts
from tests.toys import Ring, ring_rule

SCENARIOS = [task for task in ts.list_tasks() if task.startswith("vmas/")]


def test_vmas_has_all_its_scenarios():
    assert len(SCENARIOS) >= 41


@pytest.mark.parametrize("task", SCENARIOS)
def test_every_vmas_scenario_steps_under_its_spec(task):
    env = ts.make(task, num_envs=2, seed=0)
    td = env.rollout(2, ts.MaskedPolicy(env))[:, -1]
    spec = ts.action_mask_spec(env)
    assert set(spec.keys()) == set(env.group_map)
    assert spec.is_in(td[0].select(*spec.keys(True, True)))
    assert env.observation_spec.is_in(td["next"].select(*env.observation_spec.keys(True, True)))


def test_every_gymnasium_id_resolves_or_names_what_to_install():
    resolved = set()
    for name in gym.registry:
        try:
            ts.action_mask_spec(f"gym/{name}")
            resolved.add(name)
        except ts.MissingExtraError:
            continue
        except ts.SetupError:
            assert name.startswith("GymV2"), "only the shells for legacy envs need an argument"
    assert {"Taxi-v4", "Blackjack-v1", "Pendulum-v1", "LunarLander-v3"} <= resolved


def test_the_mask_spec_is_unbatched_and_needs_no_mask():
    expected = Binary(9, (4, 9), dtype=torch.bool, device="cpu")
    raw = vmas.make_env("navigation", 5, continuous_actions=False)
    for source in (
        "vmas/navigation",
        raw,
        VmasEnv("navigation", num_envs=5, continuous_actions=False),
    ):
        spec = ts.action_mask_spec(source)
        assert list(spec.keys(True, True)) == [("agents", "action_mask")]
        assert spec["agents", "action_mask"] == expected
    assert ts.action_mask_spec("gym/Pendulum-v1").is_empty()


@pytest.mark.parametrize("integer", [True, False])
def test_a_rule_for_one_of_two_groups_leaves_the_other_free(integer):
    inner = VmasEnv(
        "simple_speaker_listener", num_envs=3, continuous_actions=False, categorical_actions=integer
    )
    env = ts.with_mask(inner, {"listener": lambda td: torch.arange(9) == 2})
    check_env_specs(env)
    batch = env.rollout(3)
    action = batch["listener", "action"]
    assert ((action if integer else action.long().argmax(-1)) == 2).all()
    assert batch["speaker", "action_mask"].all()
    with pytest.raises(ts.UnknownNameError, match="Did you mean 'listener'"):
        ts.with_mask(inner, {"listner": ring_rule})


def test_unequal_agents_in_one_group_are_told_to_split():
    together = {"all": ["speaker_0", "listener_0"]}
    env = VmasEnv(
        "simple_speaker_listener", num_envs=2, continuous_actions=False, group_map=together
    )
    with pytest.raises(ts.SpecError, match="Split the group"):
        ts.with_mask(env)


@pytest.mark.parametrize("task", ["gym/Taxi-v4", "vmas/navigation"])
def test_a_seed_reproduces_an_env_whatever_else_runs(task):
    first, second, other = (ts.make(task, num_envs=4, seed=seed) for seed in (1, 1, 2))
    third = pickle.loads(pickle.dumps(first))
    starts = [env.reset() for env in (first, other, second, third)]
    assert (starts[0] == starts[2]).all()
    assert (starts[0] == starts[3]).all()
    assert not (starts[0] == starts[1]).all()


def test_running_out_of_steps_in_vmas_is_a_truncation():
    last = ts.make("vmas/navigation", num_envs=2, max_steps=3).rollout(5)[:, -1]["next"]
    assert last["truncated"].all()
    assert not last["terminated"].any()


def test_the_shield_prevents_the_collisions_of_a_reckless_policy():
    def collisions(task_rule):
        env = ts.make("vmas/navigation", num_envs=32, seed=0, task_rule=task_rule)
        axis = torch.tensor([0.0, -1.0, 1.0])
        net = torch.nn.Linear(18, 9, bias=False)
        net.weight.data.zero_()[:, 4:6] = -50 * torch.cartesian_prod(axis, axis)
        batch = env.rollout(40, ts.MaskedPolicy(env, net), break_when_any_done=False)
        return -batch["next", "agents", "info", "agent_collisions"].sum()

    assert collisions(task_rule=False) > 50
    assert collisions(task_rule=True) == 0


@pytest.mark.parametrize("factory", ["tests.toys:Ring", lambda **kw: GymWrapper(Ring(**kw))])
def test_a_registered_task_batches_and_its_rule_can_be_narrowed_or_left_out(factory):
    ts.register("test/ring", factory, rule=ring_rule)
    assert "test/ring" in ts.list_tasks()

    def first_mask(**options):
        env = ts.make("test/ring", num_envs=2, source=None, **options)
        return env.reset()["action_mask"].int().tolist()

    assert first_mask() == [[1, 1, 0, 0]] * 2
    assert first_mask(rule=lambda td: [0, 1, 1, 1]) == [[0, 1, 0, 0]] * 2
    assert first_mask(task_rule=False) == [[1, 1, 1, 1]] * 2


def test_another_package_adds_a_task_by_entry_point(tmp_path, monkeypatch):
    info = tmp_path / "plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[torchspecs.tasks]\nplugin/ring = tests.toys:Ring\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "plugin/ring" in ts.list_tasks()
    assert ts.make("plugin/ring").reset()["action_mask"].sum() == 2


@pytest.mark.parametrize(
    ("typed", "nearest"), [("vmas/navigaton", "vmas/navigation"), ("Taxi-v4", "gym/Taxi-v4")]
)
def test_an_unknown_task_suggests_the_nearest(typed, nearest):
    with pytest.raises(ts.UnknownTaskError, match=f"Did you mean '{nearest}'"):
        ts.make(typed)


def test_letter_case_and_blanks_in_an_id_do_not_matter():
    assert ts.action_mask_spec(" GYM/taxi-v4 ") == ts.action_mask_spec("gym/Taxi-v4")


def test_a_missing_extra_names_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "vmas", None)
    with pytest.raises(ts.MissingExtraError, match=r'pip install "\.\[vmas\]"'):
        ts.make("vmas/navigation")
    assert "gym/Taxi-v4" in ts.list_tasks()


def test_a_numpy_seed_is_as_good_as_an_int():
    first, second = (ts.make("gym/Taxi-v4", num_envs=4, seed=seed) for seed in (np.int64(3), 3))
    assert (first.reset() == second.reset()).all()


@pytest.mark.parametrize("options", [{"seed": -1}, {"device": "gpu"}, {"num_envs": 0}])
def test_a_bad_argument_of_make_is_named(options):
    with pytest.raises(ts.SetupError, match=f"{next(iter(options))} is"):
        ts.make("gym/Taxi-v4", **options)


@pytest.mark.parametrize("wrap", [lambda env: env, GymWrapper])
def test_a_factory_that_returns_one_env_again_is_refused(wrap):
    env = wrap(Ring())
    ts.register("test/same", lambda: env)
    with pytest.raises(ts.SetupError, match="twice"):
        ts.make("test/same", num_envs=2)
