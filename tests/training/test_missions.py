"""Missions on a user's own env, through `train`, `eval`, workers and resume."""

import json
import shutil
from itertools import cycle

import onnx
import pytest
import torch
from torchrl.envs import ParallelEnv, SerialEnv
from torchrl.envs.utils import check_env_specs
from typer.testing import CliRunner

import torchspecs as ts
from tests.training.mission_tasks import KEYS, Lock, register, set_key, some, with_keys
from torchspecs.cli import app
from torchspecs.diagnostics.curve import curve_figure
from torchspecs.storage.folder import RunFolder
from torchspecs.storage.playback import Playback

register()
SMALL = {"steps": 32, "minibatch": 64, "lr": 0.02, "eval_episodes": 48, "seed": 0}
SOLVED = dict.fromkeys(KEYS, 1.0)
GIVEN = {"factory": None, "apply": KEYS, "own": None}


@pytest.fixture(scope="module", params=GIVEN)
def trained(request, tmp_path_factory):
    task, out = f"test/lock-{request.param}", tmp_path_factory.mktemp("run")
    options = {"missions": GIVEN[request.param], "frames": 1024, "num_envs": 4, **SMALL}
    return task, ts.train(task, out=out, **options)


def written(folder, missions):
    (file := folder / "other.json").write_text(json.dumps(missions))
    return file


def resumed(task, run, tmp_path, **options):
    """The figures of one more batch, which is played before it is learned from."""
    rows, out = [], shutil.copytree(run, tmp_path / "copy")
    options |= {"frames": 1025, "callback": lambda now: rows.append(now.figures)}
    result = ts.train(task, out=out, resume=True, **options)
    assert rows[0]["train_return"] > 0.9
    return result


def test_each_mission_is_learned_and_reported(trained):
    task, result = trained
    assert result.by_mission == SOLVED
    assert Playback(result.out, None).evaluate(24, 0).by_mission == SOLVED
    assert ts.evaluate(ts.load(result.out), task, seed=0).by_mission == SOLVED
    header = (result.out / "metrics.csv").read_text().splitlines()[0].split(",")
    assert {"train_return/mission/b", "greedy_return/mission/c"} <= set(header)
    returns, _, missions = curve_figure(RunFolder(result.out).history(), task).axes
    assert (len(returns.lines), len(missions.lines)) == (2, 3)


@pytest.mark.parametrize("names", ["cab", "c", "cb"])
def test_eval_matches_a_file_by_name_for_the_policy_and_the_rule(trained, tmp_path, names):
    playback = Playback(trained[1].out, None, missions=written(tmp_path, some(names)))
    assert playback.evaluate(24, 0).by_mission == dict.fromkeys(names, 1.0)


@pytest.mark.parametrize("names", ["cab", "cb"])
def test_a_resume_matches_a_file_by_name_and_forgets_no_name(trained, tmp_path, names):
    task, first = trained
    result = resumed(task, first.out, tmp_path, missions=written(tmp_path, some(names)))
    assert result.by_mission == dict.fromkeys(names, 1.0)
    playback = Playback(result.out, None, missions=written(tmp_path, KEYS))
    assert playback.evaluate(24, 0).by_mission == SOLVED


def test_an_env_with_its_own_order_is_matched_by_name(trained, tmp_path):
    run, policy = trained[1].out, ts.load(trained[1].out)
    assert ts.evaluate(policy, with_keys("cab"), episodes=24, seed=0).by_mission == SOLVED
    start = {"init": run, "frames": 1, "out": tmp_path / "new", **SMALL}
    assert ts.train(with_keys("bca"), eval_env=with_keys("cba"), **start).by_mission == SOLVED
    assert [policy.act([0.0], [n != "c", 1, 1, 0], mission=n) for n in KEYS] == [0, 1, 2]


@pytest.mark.parametrize("trained", ["factory"], indirect=True)
def test_a_factory_whose_order_has_changed_resumes_and_its_rule_holds(trained, tmp_path):
    task, first = trained
    result = resumed(task, first.out, tmp_path, env_kwargs={"order": "cab"})
    assert result.by_mission == Playback(result.out, None).evaluate(24, 0).by_mission == SOLVED
    env = ts.load_env(result.out, num_envs=3, seed=0)
    check_env_specs(env)
    batch = env.rollout(9, break_when_any_done=False)
    assert torch.equal(batch["action_mask"][..., 0], batch["mission"] != 2)
    assert torch.equal(batch["next", "reward"][..., 0] > 0, batch["action"] == batch["mission"])


def test_a_mission_that_the_policy_never_met_is_named(trained, tmp_path):
    def returns(missions):
        playback = Playback(trained[1].out, None, missions=written(tmp_path, missions))
        return playback.evaluate(24, 0).by_mission

    with pytest.warns(UserWarning, match=r"not on \['new'\]"):
        assert returns({"new": KEYS["b"], **some("ac")}) == {"a": 1, "c": 1, "new": 1}
    with pytest.raises(ts.RunError, match="at most 3 missions"):
        returns({**KEYS, "new": KEYS["a"]})


@pytest.mark.parametrize("trained", ["apply"], indirect=True)
def test_several_scenarios_are_evaluated_apart_and_not_trained_as_one(trained, tmp_path):
    task, first = trained
    scenarios = {"scenarios": {"x": {"missions": some("cb")}, "y": {"missions": some("b")}}}
    found = Playback(first.out, None, missions=written(tmp_path, scenarios)).evaluate(48, 0)
    assert found.by_mission == {"x/b": 1, "x/c": 1, "y/b": 1}
    with pytest.raises(ts.RunError, match="cannot tell all of"):
        resumed(task, first.out, tmp_path, missions=scenarios)


def test_reordered_scenarios_keep_their_numbers(tmp_path):
    x, y = {"missions": {"m": KEYS["a"], "n": KEYS["b"]}}, {"missions": {"m": KEYS["c"]}}
    options = {"frames": 1024, "num_envs": 4, "out": tmp_path / "run", **SMALL, "lr": 0.01}
    ts.train("test/lock-apply", missions={"scenarios": {"x": x, "y": y}}, **options)
    other = {"scenarios": {"y": y, "x": x}}
    result = resumed("test/lock-apply", options["out"], tmp_path, missions=other)
    assert result.by_mission == {"x/m": 1, "x/n": 1, "y/m": 1}
    alone = written(tmp_path, {"scenarios": {"y": y}})
    assert Playback(result.out, None, missions=alone).evaluate(8, 0).by_mission == {"m": 1}


def test_a_factory_may_list_its_missions_otherwise_each_time():
    orders = cycle(["abc", "cab", "bca"])
    ts.register("test/lock-shuffled", lambda: with_keys(next(orders)))
    batch = ts.make("test/lock-shuffled", num_envs=3).rollout(30, break_when_any_done=False)
    paid = batch[batch["next", "reward"][..., 0] > 0]
    assert len(set(zip(paid["mission"].tolist(), paid["action"].tolist(), strict=True))) == 3


def paying(**options):
    """Key 0 opens the first third of the missions."""
    ts.register("test/lock-paying", lambda: ts.with_missions(Lock(), apply=set_key, **options))
    return "test/lock-paying"


def first_key(td):
    return td.set("action", torch.zeros(td.shape, dtype=torch.int64))


@pytest.mark.parametrize(
    "options",
    [
        {"missions": KEYS, "strategy": "cycle"},
        {"missions": lambda rng: KEYS, "strategy": "cycle"},
        {"scenarios": {name: {"missions": some(name)} for name in KEYS}},
    ],
)
@pytest.mark.parametrize("episodes", [3, 18])
def test_an_evaluation_plays_each_scenario_and_assignment_equally_often(options, episodes):
    own = SerialEnv(2, lambda: ts.with_missions(Lock(), apply=set_key, **options))
    for source in (paying(**options), own):
        result = ts.evaluate(first_key, source, episodes=episodes)
        assert (result.mean_return, len(result.by_mission)) == (pytest.approx(1 / 3), 3)


def test_the_batch_of_a_factory_has_the_missions_as_a_whole():
    env = ts.make(paying(missions=KEYS, strategy="cycle"), num_envs=4)
    assert env.reset()["mission"].tolist() == [0, 1, 2, 0]
    assert (env.mission_name(1), env.assignment(2).names) == ("b", {"agent": "c"})


def test_each_env_of_a_factory_keeps_missions_of_its_own():
    keys = cycle(range(3))

    def factory():
        return ts.with_missions(Lock(), {"only": {"key": next(keys)}}, apply=set_key)

    assert ts.evaluate(first_key, factory, episodes=3).by_mission == {"only": pytest.approx(1 / 3)}


def test_workers_that_disagree_on_the_numbers_are_not_reported_by_mission():
    env = SerialEnv(2, [lambda: with_keys("ab"), lambda: with_keys("ba")])
    with pytest.warns(UserWarning, match="no results are given by mission"):
        assert ts.evaluate(first_key, env, episodes=4).by_mission == {}


def test_the_apply_of_register_replaces_that_of_the_factory():
    given = []
    ts.register(
        "test/lock-twice", with_keys, missions=some("b"), apply=lambda _, a: given.append(a)
    )
    ts.make("test/lock-twice").reset()
    assert given == [{"agent": KEYS["b"]}]


def test_an_opponent_sees_its_missions_under_its_own_numbers():
    def game(order):
        env = ts.make("pettingzoo/tictactoe", num_envs=2)
        pins = {"player_1": "x", "player_2": "y"}
        return ts.with_missions(env, dict.fromkeys(order), pinned=pins, apply=lambda *_: None)

    seen = set()

    def watch(td):
        seen.update(map(tuple, td["player", "mission"].tolist()))
        return [True] * 9

    env, opponent = game("yx"), ts.MaskedPolicy(game("xy"), mask_hook=watch)
    seen.clear()
    ts.evaluate(ts.MaskedPolicy(env), env, opponent=opponent, episodes=2)
    assert seen == {(0, 1)}


@pytest.mark.parametrize("trained", ["apply"], indirect=True)
def test_an_exported_model_names_its_missions(trained, tmp_path):
    said = CliRunner().invoke(app, ["export", str(trained[1].out), "--out", str(tmp_path / "m")])
    assert "mission: a is 0; b is 1; c is 2." in " ".join(said.output.split())
    entries = {entry.key: entry.value for entry in onnx.load(tmp_path / "m").metadata_props}
    assert json.loads(entries["torchspecs.missions"]) == {"": ["a", "b", "c"]}


def test_a_run_trained_without_missions_is_evaluated_on_any(tmp_path):
    ts.train("test/lock-apply", task_rule=False, frames=1, out=tmp_path, **SMALL)
    playback = Playback(tmp_path, None, missions=written(tmp_path, KEYS))
    assert list(playback.evaluate(24, 0).by_mission) == list(KEYS)


def test_the_apply_of_a_task_serves_with_missions():
    env = ts.with_missions(ts.make("test/lock-apply", task_rule=False), some("b"))
    env.reset()
    assert env.simulator.key == 1


def test_missions_without_apply_name_the_way_out(tmp_path):
    with pytest.raises(ts.SetupError, match=r"apply=fn to ts.with_missions or ts.register"):
        ts.train(Lock, missions=KEYS, out=tmp_path)


def played_under_a_curriculum(source, out, setter=None, **options):
    seen = []

    def callback(now):
        seen.append("".join(c[-1] for c in now.figures if c.startswith("train_return/mission/")))
        (setter or now.set_mission_weights)({name: name == "cba"[len(seen) % 3] for name in KEYS})

    result = ts.train(source, callback=callback, out=out, **SMALL | options)
    return seen, result


@pytest.mark.parametrize(
    ("task", "workers"),
    [("own", 0), ("factory", 0), pytest.param("factory", 2, marks=pytest.mark.slow)],
)
def test_a_callback_steers_the_training_envs_alone(task, workers, tmp_path):
    options = {"num_envs": 2, "frames": 192, "workers": workers}
    seen, result = played_under_a_curriculum(f"test/lock-{task}", tmp_path, **options)
    # Each env is in an episode when the weights change.
    assert [seen[0], seen[1].strip("ac"), seen[2].strip("b")] == ["abc", "b", "a"]
    assert list(result.by_mission) == list(KEYS)


def test_a_callback_can_steer_the_env_that_it_passed_in(tmp_path):
    env = ts.with_missions(Lock(), KEYS, apply=set_key)
    seen, _ = played_under_a_curriculum(env, tmp_path, env.set_mission_weights, frames=96)
    assert seen[2].strip("b") == "a"


def test_weights_for_a_run_without_missions_are_refused(tmp_path):
    with pytest.raises(ts.SetupError, match="no missions to weigh"):
        played_under_a_curriculum(Lock, tmp_path, frames=1)


@pytest.mark.slow
def test_missions_inside_the_workers_of_a_parallel_env_are_reported(trained):
    env = ParallelEnv(2, with_keys, mp_start_method="fork")
    assert ts.evaluate(trained[1].policy, env, episodes=24, seed=0).by_mission == SOLVED
    env.close(raise_if_closed=False)
