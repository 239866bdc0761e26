"""One file and one line add a simulator; the base adapter gives it all the rest."""

import pickle

import pytest
import torch
from torchrl.envs.utils import check_env_specs

import torchspecs as ts
from tests.envs.toy_simulator import Corridor, CorridorAdapter
from torchspecs.envs.registry import SIMULATORS

TOY = "tests.envs.toy_simulator"


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(SIMULATORS, f"{TOY}.Corridor", f"{TOY}:CorridorAdapter")
    ts.register("test/corridor", Corridor)


def cells(env):
    return [corridor.cell for corridor in env.simulators]


@pytest.mark.parametrize("num_envs", [None, 3])
def test_it_batches_and_its_own_mask_is_obeyed(num_envs):
    env = ts.make("test/corridor", num_envs=num_envs, seed=0, cells=4)
    assert len(env.simulators) == (num_envs or 1)
    check_env_specs(env)
    data = env.rollout(60, ts.MaskedPolicy(env), break_when_any_done=False)
    assert data.shape == (*filter(None, [num_envs]), 60)
    assert torch.equal(data["action_mask"][..., 1], data["observation"] < 3)
    assert torch.equal(data["next", "terminated"][..., 0], data["next", "observation"] == 0)
    assert torch.equal(data["next", "reward"], data["next", "done"].float())
    assert ts.check(env).ok


def test_each_env_gets_a_seed_of_its_own_once():
    env, same = (ts.make("test/corridor", num_envs=4, seed=7, cells=1000) for _ in "ab")
    first = env.reset()["observation"].tolist()
    assert len(set(first)) == 4
    assert pickle.loads(pickle.dumps(same)).reset()["observation"].tolist() == first
    assert env.reset()["observation"].tolist() != first
    assert env.reset(seed=7)["observation"].tolist() == first


def test_a_partial_reset_or_step_leaves_the_other_envs_alone():
    env = ts.make("test/corridor", num_envs=2, seed=0, cells=1000)
    td, before = env.reset(), cells(env)
    td = env.reset(td.set("_reset", torch.tensor([[True], [False]])))
    assert td["observation"].tolist() == cells(env)
    assert (cells(env)[0] != before[0], cells(env)[1]) == (True, before[1])
    before = cells(env)
    td.update({"action": torch.tensor([0, 0]), "_step": torch.tensor([False, True])})
    assert env.step(td)["next", "observation"].tolist() == [before[0], before[1] - 1]


def test_each_env_renders_its_own_picture():
    env = ts.make("test/corridor", num_envs=3, seed=0, cells=200)
    td = ts.select_observations(env, cnn_keys="rgb", screen_size=4).reset()
    assert td["rgb"][:, 0, 0, 0].tolist() == cells(env)
    assert env.render()[0, 0, 0] == cells(env)[0]


def test_it_takes_missions():
    def set_goal(corridor, assignment):
        corridor.goal = assignment["agent"]

    env = ts.with_missions(ts.make("test/corridor", num_envs=8), [2, 5], apply=set_goal, seed=0)
    goals = [(2, 5)[mission] for mission in env.reset()["mission"]]
    assert [corridor.goal for corridor in env.simulators] == goals
    assert set(goals) == {2, 5}


def test_a_step_before_the_first_reset_is_refused():
    env = ts.with_mask(Corridor(), on_illegal="ignore")
    with pytest.raises(ts.SetupError, match="before its first reset"):
        env.step(env.full_action_spec.zero())


def test_the_adapter_runs_without_torchrl_and_leaves_earlier_results_alone():
    adapter = CorridorAdapter([Corridor(1000), Corridor(1000)])
    first = adapter.reset(seed=0)
    after = adapter.step(first.like({"action": torch.tensor([0, 0])}), torch.tensor([False, True]))
    assert (first["observation"] - after["observation"]).tolist() == [0, 1]
