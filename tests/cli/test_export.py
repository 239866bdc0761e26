"""Where `torchspecs export` writes, and what it says."""

import shutil
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from gymnasium import spaces

import torchspecs as ts
from tests.stored.samples import SETS
from tests.toys import Bandit
from torchspecs.cli.exporting import _path_for_group
from torchspecs.export.metadata import group_in

TINY = {"frames": 4, "steps": 4, "epochs": 1, "eval_episodes": 1, "hidden": (4,)}


def dial():
    return Bandit(spaces.Box(-1, 1, (2,)))


def not_left(td):
    return torch.tensor([False, True, True])


def test_a_second_group_never_replaces_the_model_of_the_first(cli):
    ts.train("vmas/simple_tag", num_envs=1, env_kwargs={"max_steps": 4}, out="run", **TINY)
    for group in ("agent", "adversary", "adversary", "agent"):
        cli("export", "run", "--group", group)
    assert "generic-best.onnx" in cli("export", "run", "--group", "adversary", "--best")
    assert {path.name: group_in(path) for path in Path("run").glob("*.onnx")} == {
        "generic.onnx": "agent",
        "generic-adversary.onnx": "adversary",
        "generic-best.onnx": "adversary",
    }
    for group, name in [
        ("../Runner?team=0", "generic-Runner-team-0.onnx"),
        ("adversary?", "generic-adversary-2.onnx"),
        ("best", "generic-best-group.onnx"),
    ]:
        assert _path_for_group(Path("run"), "generic", group, ".onnx") == Path("run", name)


def test_a_task_without_the_runs_bounds_is_refused(cli):
    ts.train(ts.with_mask(dial(), ts.Bounds(lambda td: (0.5, 0.75))), out="run", **TINY)
    assert "a Bounds rule" in cli("export", "run", "--task", f"{__name__}:dial", status=2)
    assert "mask_hook=ts.Bounds" in cli("export", "run", "--target", "godot", status=2)
    assert not list(Path("run").glob("*.onnx"))
    assert "(low, high) in 'action_bounds'" in cli("export", "run")


def test_it_says_what_the_game_must_do(cli):
    ts.train(Bandit(spaces.Discrete(3, start=-1)), rule=not_left, out="run", **TINY)
    assert cli("export", "run", "--target", "unity").splitlines()[1:] == [
        "The model does not hold the rule 'not_left': the game must compute that, and send it in"
        " 'action_masks', 1 where allowed.",
        "Choices count from 0: the game must add [-1] to 'action'.",
    ]


def test_the_env_is_built_with_the_arguments_that_are_given_again(cli):
    ts.train("gym/FrozenLake-v1", out="run", **TINY)
    assert "Exported" in cli("export", "run", "--env-arg", "is_slippery=false")
    assert "does not fit" in cli("export", "run", "--env-arg", "map_name=8x8", status=2)


def test_godots_actions_are_reordered_by_name(cli):
    actions = spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(3))
    ts.train(Bandit(actions), out="run", **TINY)
    cli("export", "run", "--target", "godot", "--action-order", "b, a")
    assert b'"action_order": ["b", "a"]' in Path("run/godot.onnx").read_bytes()


class Renamed(gym.ObservationWrapper):
    def observation(self, observation):
        return 499 - observation


def format_1_run(task):
    run = shutil.copytree(SETS[0] / "runs" / "taxi", "run")
    content = torch.load(f"{run}/checkpoint.pt", weights_only=True)
    torch.save(content | {"task": task}, f"{run}/checkpoint.pt")
    return run


def test_a_run_of_format_1_is_checked_on_its_task(cli):
    ts.register("test/wrapped-taxi", lambda: Renamed(gym.make("Taxi-v4")))
    said = cli("export", format_1_run("test/wrapped-taxi"))
    assert "does not hold Renamed" in said
    assert "format 1" not in said


@pytest.mark.parametrize("task", [None, "test/unregistered"])
def test_it_says_what_a_run_of_format_1_without_a_task_leaves_unknown(cli, task):
    said = cli("export", format_1_run(task))
    assert "any rule that narrowed it" in said
    assert "format 1, which does not record its env's wrappers" in said
