import json
import subprocess
import sys

import onnx
import pytest
from PIL import Image

import torchspecs as ts
from tests.docs_code import ROOT
from torchspecs.cli import main

TINY = ["--frames", "16", "--num-envs", "4", "--steps", "4", "--epochs", "1"]


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["torchspecs", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        assert stop.value.code == status, printed
        return printed.err if status == 2 else printed.out

    return run


def last_json(text):
    return json.loads(text.splitlines()[-1])


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "torchspecs", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "train" in done.stdout
    assert "torch" not in {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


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
