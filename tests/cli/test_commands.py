import json
import subprocess
import sys

import gymnasium as gym
import onnx
import pytest
import torch
from PIL import Image

import torchspecs as ts
from tests.cli.common import TINY, last_json
from tests.docs_code import ROOT
from torchspecs.storage.folder import RunFolder

DRAWS_CURVES = True


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "torchspecs", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "train" in done.stdout
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert imported.isdisjoint(["torch", "numpy", "gymnasium"])


def test_a_task_of_the_users_trains_resumes_evaluates_and_exports(cli):
    task = "tests.training.tasks:Doors"
    trained = last_json(cli("train", task, *TINY, "--out", "run", "--json"))
    assert {"frames", "seconds", "mean_return", "illegal_actions"} <= set(trained)
    assert "already holds a run" in cli("train", task, *TINY, "--out", "run", status=2)
    assert "curve.png" in cli("train", task, "--frames", "32", "--out", "run", "--resume")
    assert f"--task {task}" in cli("eval", "run", status=2)
    played = last_json(cli("eval", "run", "--task", task, "--episodes", "7", "--json"))
    assert (played["episodes"], played["illegal_actions"]) == (7, 0)
    assert "render_mode" in cli("eval", "run", "--task", task, "--gif", "a.gif", status=2)
    for target in ("generic", "Unity", "godot"):
        cli("export", "run", "--target", target)
        assert any(
            "action_mask" in port.name
            for port in onnx.load(f"run/{target.lower()}.onnx").graph.input
        )


def test_eval_draws_an_episode(cli):
    cli(
        "eval",
        str(ROOT / "tests/data/run_v1"),
        "--episodes",
        "2",
        "--gif",
        "a.gif",
        "--plot",
        "a.png",
    )
    assert Image.open("a.gif").n_frames > 5
    assert Image.open("a.png").width > 300


def test_eval_reports_each_mission_under_its_own_name(cli, tmp_path):
    names = ["[bold]north", "=1+1"]
    missions = {
        name: {"start": [x, 0], "goal": [x, 0.5]}
        for name, x in zip(names, (-0.5, 0.5), strict=True)
    }
    (tmp_path / "missions.json").write_text(json.dumps({"missions": missions}))
    small = [
        "--env-arg",
        "n_agents=2",
        "--env-arg",
        "max_steps=2",
        "--num-envs",
        "100",
        "--steps",
        "1",
    ]
    cli(
        "train",
        "vmas/navigation",
        "--frames",
        "1",
        *small,
        "--missions",
        "missions.json",
        "--out",
        "run",
    )
    assert list(last_json(cli("eval", "run", "--json"))["return_by_mission"]) == names
    assert "[bold]north" in cli("eval", "run", "--missions", "missions.json")


def test_show_prints_the_specs_of_each_group(cli):
    shown = cli("show", "vmas/simple_speaker_listener")
    assert all(
        text in shown for text in ("speaker.action_mask", "(27,)", "listener.action", "(9,)")
    )
    keys = ["--cnn-keys", "custom_cnn_key", "--mlp-keys", "custom_mlp_key"]
    lines = cli("show", "gym/LunarLander-v3", *keys, "--picture", "seen.png").splitlines()
    assert any("(3, 64, 64)" in line and "uint8" in line for line in lines)
    assert any("(8,)" in line and "float32" in line for line in lines)
    assert Image.open("seen.png").width > 200


def test_list_prints_one_id_a_line(cli):
    assert cli("list").splitlines() == ts.list_tasks()
    assert cli("list", "TAXI").splitlines() == ["gym/Taxi-v4"]


def dropped_mask():
    from torchrl.envs import GymEnv

    return GymEnv("Taxi-v4")


def test_check_exits_1_on_a_fault(cli):
    assert last_json(cli("check", "gym/Taxi-v4", "--json"))["ok"]
    assert "with_mask" in cli("check", "tests.cli.test_commands:dropped_mask", status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "gym/Taxi"], "Did you mean 'gym/Taxi-v4'"),
        (["train", "gym/Taxi-v4", "--frames", "0"], "frames is 0"),
        (["train", "gym/Taxi-v4", "--hidden", "big"], "as in 64,64"),
        (["train", "gym/Taxi-v4", "--hidden", "1,280"], "Write 1280 for one"),
        (["train", "gym/Taxi-v4", "--hidden", "2,560"], "Write 2560 for one"),
        (["train", "gym/Taxi-v4", "--central-critic", "--central-critic-agents"], "Keep one"),
        (["train", "gym/Taxi-v4", "--env-arg", "rainy"], "NAME=VALUE"),
        (["train", "vmas/navigation", "--missions", "absent.yaml"], "absent.yaml"),
        (["show", "nowhere:env"], "cannot load"),
        (["eval"], "Missing argument"),
        (["eval", "."], "no run in"),
        (["export", str(ROOT / "tests/data/run_v1"), "--target", "unreal"], "unknown target"),
    ],
)
def test_a_mistake_exits_2_with_its_message(cli, arguments, message):
    assert message in cli(*arguments, status=2)


def test_each_command_says_where_the_mask_comes_from(cli):
    task = "tests.training.test_mask_options:walled"
    flags = ["--mask", "walls", "--mask-form", "forbidden"]
    trained = cli("train", task, *TINY, *flags, "--out", "run")
    evaluated = cli("eval", "run", "--task", task, "--episodes", "2")
    for printed in (trained, evaluated, cli("check", task, *flags), cli("show", task, *flags)):
        assert 'info["walls"]' in printed
    assert "illegal actions" in trained
    assert "illegal actions" in evaluated


def test_with_no_mask_the_commands_say_so_and_count_no_illegal_actions(cli):
    trained = cli("train", "gym/CartPole-v1", *TINY, "--out", "run")
    for printed in (
        trained,
        cli("eval", "run", "--episodes", "2"),
        cli("check", "gym/CartPole-v1"),
    ):
        assert "no mask" in printed
        assert "illegal" not in printed
    assert last_json(cli("eval", "run", "--episodes", "2", "--json"))["mask_source"] is None


def test_check_fails_on_a_mask_that_was_not_adopted(cli):
    task = ["tests.masking.offers:Offer", "--env-arg", "name=mask"]
    assert "unadopted-mask" in cli("check", *task, status=1)
    assert "no mask" in cli("check", *task, "--mask", "False")


def test_the_flags_reach_the_run(cli):
    flags = "--no-normalize --no-share-params --eval-every 8 --eval-env gym/CartPole-v0"
    flags += " --target-kl 0.02 --lr 1e-3,1e-4 --entropy 0.1,0,0.5 --eval-episodes 2"
    flags += " --hidden [8,128] --central-critic-agents"
    cli("train", "gym/CartPole-v1", *TINY, *flags.split(), "--out", "first")
    stored = RunFolder("first").read()
    expected = {"normalize": False, "share_params": False, "eval_every": 8, "target_kl": 0.02}
    expected |= {"lr": (1e-3, 1e-4), "entropy": (0.1, 0, 0.5)}
    expected |= {"hidden": (8, 128), "central_critic": "agents"}
    assert {name: stored["options"][name] for name in expected} == expected
    assert stored["eval_env"] == "gym/CartPole-v0"
    cli("train", "gym/CartPole-v1", *TINY, "--init", "first", "--lr", "1e-12", "--out", "second")
    torch.testing.assert_close(ts.load("second").state_dict(), ts.load("first").state_dict())


def test_the_flags_of_the_replay_buffer_reach_the_run(cli):
    flags = "--algorithm DQN --buffer-size 1e3 --warmup 0 --epsilon 1,0 --eval-episodes 2"
    cli("train", "gym/CartPole-v1", *TINY, *flags.split(), "--out", "run")
    expected = {"algorithm": "dqn", "buffer_size": 1000, "warmup": 0, "epsilon": (1, 0)}
    assert expected.items() <= RunFolder("run").read()["options"].items()


class Lever(gym.Env):
    """Action 1 pays 1. Each action is an episode."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action), True, False, {}


def test_best_takes_the_weights_of_the_best_evaluation(cli):
    def prefer(now):
        """Action 1 for the second evaluation, and action 0 after it."""
        *_, bias = now.policy.parameters()
        bias.data[:] = torch.tensor([0.0, 99.0] if now.frames == 4 else [99.0, 0.0])

    task = f"{__name__}:Lever"
    small = {"num_envs": 2, "steps": 2, "eval_episodes": 2, "eval_every": 4}
    ts.train(task, frames=12, callback=prefer, out="run", **small)
    for flags, name, action in (([], "generic", 0), (["--best"], "generic-best", 1)):
        played = cli("eval", "run", "--task", task, "--episodes", "2", "--json", *flags)
        assert last_json(played)["mean_return"] == action
        cli("export", "run", *flags)
        ts.verify_onnx(ts.load("run", best=bool(flags)), f"run/{name}.onnx")
    assert "no best.pt" in cli("eval", str(ROOT / "tests/data/run_v1"), "--best", status=2)


def test_a_game_prints_its_win_rate_and_two_groups_their_own_returns(cli):
    few = [*TINY, "--eval-episodes", "4"]
    cli("train", "pettingzoo/tictactoe", *few, "--out", "game")
    assert cli("eval", "game", "--episodes", "4").count("win rate") == 1
    assert 0 <= last_json(cli("eval", "game", "--episodes", "4", "--json"))["win_rate"] <= 1
    printed = cli("train", "vmas/simple_speaker_listener", *few, "--env-arg", "max_steps=2")
    assert all(text in printed for text in ("standard error", "\n  speaker ", "\n  listener "))
