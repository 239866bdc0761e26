"""Nothing that a user trained is lost or relabelled, and a run keeps its masks."""

import cProfile
import json
import os
import pstats
import resource
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from torchrl.envs import SerialEnv

import torchspecs as ts
from tests.guarantees import run_toys
from tests.guarantees.run_toys import ALONE, TINY, Slots, files_of, not_the_third, rows_of

command = run_toys.command
ts.register("runs/slots", Slots, train_defaults=TINY)


def same_weights(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


@pytest.fixture(scope="module")
def five_batches(tmp_path_factory):
    return ts.train("runs/slots", frames=80, out=tmp_path_factory.mktemp("run")).out


@pytest.fixture
def run(five_batches, tmp_path):
    return shutil.copytree(five_batches, tmp_path / "run")


def test_a_resume_on_another_problem_keeps_the_best_weights_and_the_buffer(tmp_path):
    first = ts.train("runs/slots", algorithm="dqn", frames=32, out=tmp_path)
    before = {name: (tmp_path / name).read_bytes() for name in ("best.pt", "replay.pt")}
    with pytest.warns(UserWarning, match=r"another env_kwargs.*until-32"):
        ts.train("runs/slots", resume=True, frames=48, env_kwargs={"prize": -1.0}, out=tmp_path)
    kept = tmp_path / "until-32"
    assert {name: (kept / name).read_bytes() for name in before} == before
    assert same_weights(ts.load(kept), first.policy)
    assert rows_of(tmp_path)[-1]["replay_frames"] == "16"
    assert torch.load(tmp_path / "best.pt", weights_only=True)["mean_return"] == -1


def test_another_argument_of_a_partial_is_another_problem_too(tmp_path):
    ts.train(partial(Slots, prize=1.0), frames=16, out=tmp_path, **TINY)
    best = (tmp_path / "best.pt").read_bytes()
    with pytest.warns(UserWarning, match="another argument of the factory"):
        ts.train(partial(Slots, prize=2.0), resume=True, frames=32, out=tmp_path)
    assert (tmp_path / "until-16" / "best.pt").read_bytes() == best


def without(arm):
    return lambda td: np.arange(3) != arm


@pytest.mark.parametrize("part", ["rule", "mask_hook"])
def test_steps_from_before_a_rule_was_edited_are_set_aside(tmp_path, part):
    train = partial(ts.train, "runs/slots", algorithm="dqn", out=tmp_path)
    train(frames=32, **{part: without(0)})
    train(frames=48, resume=True, **{part: without(0)})
    assert rows_of(tmp_path)[-1]["replay_frames"] == "48"
    replay = (tmp_path / "replay.pt").read_bytes()
    with pytest.warns(UserWarning, match=f"another {part}"):
        train(frames=64, resume=True, **{part: without(1)})
    assert rows_of(tmp_path)[-1]["replay_frames"] == "16"
    assert (tmp_path / "until-48" / "replay.pt").read_bytes() == replay


def test_a_config_that_now_says_resume_is_not_another_env(tmp_path):
    for config in ({"frames": 32, "resume": False}, {"frames": 48, "resume": True}):
        config["prize"] = 2.0
        options = {"frames": config["frames"], "resume": config["resume"], "buffer_size": 99}
        factory = lambda config=config: Slots(config["prize"])  # noqa: E731
        ts.train(factory, algorithm="dqn", out=tmp_path, **options, **TINY)
    assert rows_of(tmp_path)[-1]["replay_frames"] == "48"


@pytest.mark.parametrize("algorithm", ["dqn", "sac"])
def test_an_edit_that_nothing_shows_costs_no_weights_and_no_illegal_action(tmp_path, algorithm):
    illegal = []

    class Edited(Slots):
        broken = 0

        def _info(self):
            return {"action_mask": np.arange(3) != self.broken}

        def step(self, action):
            illegal.append(action == self.broken)
            return super().step(action)

    train = partial(ts.train, Edited, algorithm=algorithm, warmup=0, out=tmp_path, **TINY)
    train(frames=32, minibatch=16)
    best = ts.load(tmp_path, best=True)
    Edited.broken = 1
    train(frames=96, resume=True)
    assert not any(illegal)
    assert not same_weights(ts.load(tmp_path, best=True), best)
    assert same_weights(ts.load(tmp_path / "until-32", best=True), best)


def test_a_buffer_that_a_faulty_step_spoils_leaves_the_stored_one(tmp_path):
    class Fault:
        is_on = False

    def hook(td):  # Goes wrong in a minibatch, which is larger than the batch of envs.
        is_wrong = Fault.is_on and td.numel() > TINY["num_envs"]
        return [True] * (7 if is_wrong else 3)

    def turn_on(now):
        Fault.is_on = True

    train = partial(ts.train, "runs/slots", algorithm="dqn", mask_hook=hook, out=tmp_path)
    train(frames=32, minibatch=16)
    replay = (tmp_path / "replay.pt").read_bytes()
    with pytest.raises(ts.MaskShapeError):
        train(frames=96, resume=True, callback=turn_on)
    assert (tmp_path / "until-32" / "replay.pt").read_bytes() == replay


def test_a_best_checkpoint_that_cannot_be_read_is_kept(run):
    (run / "best.pt").write_bytes(b"from a later version")
    with pytest.warns(UserWarning, match=r"best\.pt cannot be read"):
        ts.train("runs/slots", resume=True, frames=96, out=run)
    assert (run / "until-80" / "best.pt").read_bytes() == b"from a later version"


def test_a_resume_without_its_eval_env_is_refused(tmp_path):
    ts.train("runs/slots", eval_env=partial(Slots, 7.0), frames=16, out=tmp_path)
    before = files_of(tmp_path)
    resume = partial(ts.train, "runs/slots", resume=True, out=tmp_path)
    with pytest.raises(ts.RunError, match="`eval_env=`"):
        resume(frames=32)
    assert files_of(tmp_path) == before
    assert resume(frames=32, eval_env=partial(Slots, 7.0)).mean_return == 7
    with pytest.warns(UserWarning, match="another eval_env"):
        assert resume(frames=48, eval_env="runs/slots").mean_return == 1


def in_german(text):
    return text.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize("saved", [str, in_german], ids=["commas", "semicolons"])
def test_metrics_that_a_spreadsheet_sorted_keep_every_row(run, saved):
    before = rows_of(run)
    header, *lines = (run / "metrics.csv").read_text().splitlines()
    (run / "metrics.csv").write_text(saved("\n".join([header, *reversed(lines)])))
    ts.train("runs/slots", resume=True, frames=96, out=run)
    assert rows_of(run)[:-1] == before


def test_frames_that_may_be_grouped_in_thousands_are_not_guessed(run):
    (run / "metrics.csv").write_text("frames;seconds\n2.000;1\n")
    with pytest.raises(ts.RunError, match=r"line 2, 'frames' is '2\.000'"):
        ts.train("runs/slots", resume=True, frames=96, out=run)


def test_a_run_goes_on_while_its_metrics_cannot_be_written(tmp_path):
    metrics = tmp_path / "metrics.csv"

    def block(now):  # No user can write to a folder as a file, not even root.
        if not metrics.is_dir():
            metrics.unlink(missing_ok=True)
            metrics.mkdir()

    with pytest.warns(UserWarning, match="Close the program"):
        result = ts.train("runs/slots", frames=64, callback=block, out=tmp_path)
    assert same_weights(ts.load(tmp_path), result.policy)
    metrics.rmdir()
    ts.train("runs/slots", resume=True, out=tmp_path)
    assert [row["frames"] for row in rows_of(tmp_path)] == ["16", "32", "48", "64"]


def test_a_finished_run_is_not_relabelled(run, command):
    before = files_of(run)
    with pytest.warns(UserWarning, match=r"nothing is trained or changed.*--frames"):
        command("train", "runs/slots", "--out", run, "--resume", "--lr", "0.5")
    assert files_of(run) == before


def test_a_run_that_met_its_target_trains_on_only_for_a_higher_one(tmp_path):
    train = partial(ts.train, "runs/slots", out=tmp_path)
    first = train(frames=64, target_return=0.5)
    before = files_of(tmp_path)
    with pytest.warns(UserWarning, match="has met its target"):
        assert train(resume=True).frames == first.frames < 64
    assert files_of(tmp_path) == before
    assert train(resume=True, target_return=2).frames == 64


def test_an_animation_never_replaces_a_checkpoint(run, command):
    before = files_of(run)
    options = ["--task", "runs/filmed", "--gif", run / "best.pt"]
    ts.register("runs/filmed", lambda render_mode=None: Slots())
    assert "is no GIF" in command("eval", run, *options, status=2)
    assert files_of(run) == before


def test_runs_that_move_together_find_each_other_and_name_no_folder_above_them(
    tmp_path, monkeypatch
):
    (tmp_path / "private").mkdir()
    monkeypatch.chdir(tmp_path / "private")
    train = partial(ts.train, "pettingzoo/tictactoe", network="mlp", **TINY)
    train(frames=16, out="a")
    train(frames=16, out="b", opponent="./a", init=os.path.abspath("a"))
    assert not any(b"private" in data for data in files_of(tmp_path / "private" / "b").values())
    monkeypatch.chdir(tmp_path)
    os.rename("private", "moved")
    assert train(frames=32, out="moved/b", resume=True).frames == 32
    assert not list(tmp_path.glob("moved/b/until-*/checkpoint.pt"))


LIMITS = {
    "mask": lambda: ts.with_mask(Slots()),
    "rule": lambda: ts.with_mask(Slots(shows_mask=False), not_the_third),
}


@pytest.fixture(scope="module", params=LIMITS)
def masked_run(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("masked")
    return ts.train(LIMITS[request.param](), frames=16, out=out, **ALONE)


@pytest.mark.parametrize("route", ["resume", "load", "load_env", "init run", "init policy"])
def test_an_env_that_lost_its_mask_or_rule_is_refused(masked_run, route, tmp_path):
    run = shutil.copytree(masked_run.out, tmp_path / "run")
    simulator = Slots(shows_mask=False)
    anew = {"frames": 16, "out": tmp_path / "new", **ALONE}
    attempt = {
        "resume": lambda env: ts.train(env, out=run, resume=True, frames=32),
        "load": lambda env: ts.load(run, env=env),
        "load_env": lambda env: ts.load_env(run, env=env),
        "init run": lambda env: ts.train(env, init=run, **anew),
        "init policy": lambda env: ts.train(env, init=masked_run.policy, **anew),
    }[route]
    with pytest.raises(ts.RunError, match="trained under a mask"):
        attempt(simulator)
    attempt(ts.with_mask(simulator, not_the_third))
    assert simulator.illegal == 0


def test_a_hook_or_an_open_rule_takes_the_place_of_a_lost_limit(masked_run):
    simulator = Slots(shows_mask=False)
    env = ts.with_mask(simulator)
    policy = ts.load(masked_run.out, env=env, mask_hook=not_the_third)
    env.rollout(30, policy, break_when_any_done=False)
    assert simulator.illegal == 0
    ts.load_env(masked_run.out, env=simulator, rule=lambda td: [True] * 3)


def test_setting_the_envs_mask_aside_does_not_excuse_a_lost_rule(tmp_path):
    ts.train(LIMITS["rule"](), frames=16, out=tmp_path, **ALONE)
    with pytest.raises(ts.RunError, match="not_the_third"):
        ts.load_env(tmp_path, env=Slots(), mask=False)


def test_the_runs_own_hook_does_not_pass_for_its_lost_rule(tmp_path):
    def not_the_first(td):
        return [False, True, True]

    ts.train(LIMITS["rule"](), mask_hook=not_the_first, frames=16, out=tmp_path, **ALONE)
    with pytest.raises(ts.RunError, match="one more `mask_hook`"):
        ts.load(tmp_path, env=Slots(shows_mask=False), mask_hook=not_the_first)
    ts.load(tmp_path, env=Slots(shows_mask=False), mask_hook=[not_the_first, not_the_third])


def test_an_earlier_runs_only_hook_does_not_pass_for_its_lost_rule(tmp_path):
    ts.train(LIMITS["rule"](), mask_hook=without(0), frames=16, out=tmp_path, **ALONE)
    content = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    del content["hooks"]  # As 0.1 wrote it.
    torch.save(content, tmp_path / "checkpoint.pt")
    with pytest.raises(ts.RunError, match="one more `mask_hook`"):
        ts.load(tmp_path, env=Slots(shows_mask=False), mask_hook=without(0))
    with pytest.warns(ts.MaskWarning, match="did not record"):
        ts.load(tmp_path, env=Slots(shows_mask=False), mask_hook=[without(0), not_the_third])


def by_number(config):
    arm = config.arm
    return lambda td: np.arange(3) != arm


def by_config(config):
    return lambda td: np.arange(3) != config.arm


@pytest.mark.parametrize("make_hook", [by_number, by_config])
def test_compare_pools_only_the_runs_that_had_the_same_hook(command, make_hook):
    for seed, arm in enumerate([0, 1, 0]):
        config = SimpleNamespace(arm=arm, out=f"all/{seed}")
        ts.train(Slots, mask_hook=make_hook(config), seed=seed, frames=16, out=config.out, **TINY)
    groups = json.loads(command("compare", "all", "--json").splitlines()[-1])["groups"]
    assert [group["seeds"] for group in groups] == [[0, 2], [1]]


BUILT = {
    "plain": Slots,
    "masked": lambda prize: ts.with_mask(Slots(prize)),
    "wrapped": lambda prize: gym.wrappers.TimeLimit(Slots(), int(prize)),
    "batch": lambda prize: SerialEnv(2, lambda: ts.with_mask(Slots(prize))),
    "missions": lambda prize: ts.with_missions(Slots(), {"a": prize}, apply=lambda *_: None),
    "made": lambda prize: gym.make("FrozenLake-v1", is_slippery=prize == 1, max_episode_steps=3),
}


@pytest.mark.parametrize("build", BUILT.values(), ids=BUILT)
def test_compare_pools_only_env_objects_that_were_built_alike(command, build):
    for seed, prize in enumerate([1.0, 2.0, 1.0]):
        ts.train(build(prize), seed=seed, frames=16, out=f"all/{seed}", **ALONE)
    groups = json.loads(command("compare", "all", "--json").splitlines()[-1])["groups"]
    assert [group["seeds"] for group in groups] == [[0, 2], [1]]


def test_the_work_of_compare_is_linear_in_the_runs(five_batches, command):
    content = torch.load(five_batches / "checkpoint.pt", weights_only=True)
    content |= {"policy": {}, "critics": [], "learner": {}, "specs": {}}  # Quicker to read.

    def calls_for(count):
        for number in range(count):
            folder = Path(f"{count}/{number}")
            folder.mkdir(parents=True)
            content["options"]["lr"] = (number + 1) / 1000
            torch.save(content, folder / "checkpoint.pt")
            shutil.copy(five_batches / "metrics.csv", folder)
        profile = cProfile.Profile()
        profile.runcall(command, "compare", count, "--json")
        calls = pstats.Stats(profile).stats.items()
        package = os.path.dirname(ts.__file__)
        return sum(figures[1] for place, figures in calls if place[0].startswith(package))

    calls_for(2)  # It imports.
    few, more, most = map(calls_for, (10, 20, 30))
    # One call for each pair of runs would make the second step 200 calls larger.
    assert (most - more) - (more - few) < 50


def test_many_envs_still_give_a_run_many_updates(tmp_path):
    def stop(now):
        now.stop()

    result = ts.train(Slots, num_envs=1024, callback=stop, eval_episodes=4, out=tmp_path)
    assert 200_000 / result.frames > 25


class Wide(gym.Env):
    observation_space = spaces.Box(0, 1, (10_000,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(10_000, np.float32), {}

    def step(self, action):
        raise AssertionError("the run was to be refused")


def test_a_batch_that_cannot_fit_is_refused_before_the_first_step(tmp_path):
    with pytest.raises(ts.SetupError, match=r"64 envs x 100,000 steps.*Lower `steps`"):
        ts.train(Wide, num_envs=64, steps=100_000, out=tmp_path)


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="only Linux enforces this limit")
def test_a_batch_beyond_the_ulimit_is_refused(tmp_path):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9, before[1]))
    try:
        with pytest.raises(ts.SetupError, match="Lower `steps`"):
            ts.train(Wide, num_envs=4, steps=3_000, out=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"callback": lambda: None}, r"def callback\(now\)"), ({"out": 5}, "out is 5")],
)
def test_a_wrong_argument_is_named_before_training(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ts.SetupError, match=message):
        ts.train("runs/slots", **options)
    assert not os.listdir()
