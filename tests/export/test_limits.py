"""Each limit of training is in the model, is an input that the user is told of, or is refused."""

import json
import shutil
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces

import torchspecs as ts
from tests.export.models import TARGETS, Model
from tests.stored.samples import SETS
from tests.toys import Bandit
from torchspecs.storage.folder import RunFolder
from torchspecs.storage.loading import open_policy

ENGINES = ["unity", "godot"]
Dial = partial(Bandit, spaces.Box(-1, 1, (2,)))
Pair = partial(Bandit, spaces.MultiDiscrete([3, 3]))
Normalized = gym.wrappers.NormalizeObservation


def not_first(td):
    return torch.tensor([0, 1, 1, 0, 1, 1]).bool()


def second_differs(td, chosen):
    return torch.arange(3) != (chosen[0].unsqueeze(-1) if chosen else 3)


def narrow(td):
    return 0.5, 0.75


def ones_only(td):
    return (torch.arange(9) == 4).reshape(3, 3)


def doors(simulator):
    return np.array([1, 1, 0, 1, 1, 0], bool)


def frozen():
    env = Normalized(Pair())
    env.update_running_mean = False
    return env


SET_UPS = {
    "rule": (Pair, {"rule": not_first}),
    "function": (Pair, {"mask": doors}),
    "rule and function": (Pair, {"rule": not_first, "mask": doors}),
    "bounds": (Dial, {"rule": ts.Bounds(narrow)}),
    "bounds and hook": (Dial, {"rule": ts.Bounds(narrow), "mask_hook": ts.Bounds(narrow)}),
    "joint": (Pair, {"rule": ts.Joint(ones_only)}),
    "dependent": (Pair, {"rule": [ts.Dependent(second_differs), ts.Dependent(lambda *_: [1] * 3)]}),
    "frozen": (frozen, {}),
    "rescaled": (lambda: gym.wrappers.RescaleObservation(Pair(), np.float32(0), np.float32(1)), {}),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, results = tmp_path_factory.mktemp("runs"), {}

    def result(name):
        if name not in results:
            make, code = SET_UPS[name]
            tiny = {"frames": 4, "steps": 4, "epochs": 1, "eval_episodes": 1, "hidden": (4,)}
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                results[name] = ts.train(make(), out=folder / name, **tiny, **code)
        return results[name]

    return result


@pytest.fixture
def export(tmp_path):
    return lambda policy, target="generic": ts.export_onnx(policy, tmp_path / "m", target=target)


def every_route(result, folder):
    torch.save(result.policy, folder / "whole.pt")
    return result.policy, ts.load(result.out), torch.load(folder / "whole.pt", weights_only=False)


@pytest.mark.parametrize(
    ("name", "target", "said"),
    [
        ("rule", "unity", "rule 'not_first'.*send it in 'action_masks'"),
        (
            "rule and function",
            "godot",
            r"rule 'not_first'.*own mask \(function doors.*'action_mask'",
        ),
        ("function", "generic", "function doors.*send it in 'action_mask'"),
        ("joint", "generic", "rule 'ones_only'.*'action_mask' and 'joint_mask'"),
        ("bounds", "generic", "Bounds rule.*'action_bounds'"),
        ("rescaled", "unity", "RescaleObservation: the game must do that to its observations"),
    ],
)
def test_what_the_game_must_compute_is_said(trained, export, tmp_path, name, target, said):
    for policy in every_route(trained(name), tmp_path):
        with pytest.warns(UserWarning, match=said):
            export(policy, target)


@pytest.mark.filterwarnings("error::UserWarning")
def test_nothing_is_said_of_what_the_model_holds_or_the_game_already_has(export):
    export(ts.MaskedPolicy(ts.with_mask(gym.make("Taxi-v4"))))
    env = ts.with_mask(Pair(), ts.Dependent(second_differs))
    export(ts.MaskedPolicy(env, mask_hook=not_first))


@pytest.mark.parametrize(("name", "kind"), [("bounds", "Bounds"), ("joint", "Joint")])
def test_a_run_does_not_load_on_an_env_without_its_rule(trained, name, kind):
    run, make = trained(name).out, SET_UPS[name][0]
    for opened in (ts.load, partial(ts.load_env, rule=[])):
        with pytest.raises(ts.RunError, match=f"under a {kind} rule.*mask_hook=ts.{kind}"):
            opened(run, env=ts.with_mask(make()))


def test_a_policy_opened_without_its_bounds_on_purpose_is_not_exported(trained, export):
    folder = RunFolder(trained("bounds").out)
    policy = open_policy(folder, ts.with_mask(Dial()), without_task_rule=True)
    with pytest.raises(ts.ExportError, match="trained with a Bounds rule"):
        export(policy)


def test_one_of_two_dependent_rules_is_missed(trained):
    env = ts.with_mask(Pair(), ts.Dependent(lambda *_: [1] * 3))
    with pytest.raises(ts.RunError, match="Dependent rule 'second_differs'"):
        ts.load(trained("dependent").out, env=env)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("target", ENGINES)
@pytest.mark.parametrize("name", ["bounds", "joint"])
def test_an_engine_refuses_a_rule_and_takes_it_as_a_hook(trained, export, name, target):
    run, (make, code) = trained(name).out, SET_UPS[name]
    with pytest.raises(ts.ExportError, match=f"mask_hook=ts.{name.title()}"):
        export(ts.load(run), target)
    model = Model(export(ts.load(run, env=make(), mask_hook=code["rule"]), target))
    found = model(**{key: torch.ones(9, *shape[1:]) for key, (_, shape) in model.inputs.items()})
    if name == "bounds":
        values = found["continuous_actions" if target == "unity" else "output"]
        assert ((values >= 0.5) & (values <= 0.75)).all()
    else:
        choices = found["output"].view(9, 2, 3).argmax(-1) if target == "godot" else None
        assert (found.get("discrete_actions", choices) == 1).all()


def test_the_runs_own_hook_does_not_pass_for_its_lost_rule(trained):
    run, env = trained("bounds and hook").out, ts.with_mask(Dial())
    with pytest.raises(ts.RunError, match="a Bounds rule"):
        ts.load(run, env=env, mask_hook=ts.Bounds(narrow))


def test_a_rule_is_missed_where_the_envs_own_mask_remains(trained):
    with pytest.raises(ts.RunError, match="the rule 'not_first'"):
        ts.load(trained("rule and function").out, env=ts.with_mask(Pair(), mask=doors))


def test_a_godot_model_without_an_input_for_the_runs_mask_is_refused(trained, export):
    policy = open_policy(
        RunFolder(trained("rule").out), ts.with_mask(Pair()), without_task_rule=True
    )
    with pytest.raises(ts.ExportError, match=r"'not_first'.*no input.*no `env`"):
        export(policy, "godot")


def test_a_run_of_format_1_misses_its_mask_too():
    env = gym.make("Taxi-v4")
    blind = gym.Wrapper(gym.make("FrozenLake-v1"))
    blind.observation_space, blind.action_space = env.observation_space, env.action_space
    with pytest.raises(ts.RunError, match="trained under a mask"):
        ts.load(SETS[0] / "runs" / "taxi", env=ts.with_mask(blind))


def test_a_run_of_format_1_misses_its_bounds_too(trained, tmp_path):
    run = shutil.copytree(trained("bounds").out, tmp_path / "run")
    content = torch.load(run / "checkpoint.pt", weights_only=True)
    old = torch.load(SETS[0] / "runs" / "taxi" / "checkpoint.pt", weights_only=True)["specs"]
    content["specs"] = {name: content["specs"][name] for name in old}
    torch.save(content, run / "checkpoint.pt")
    with pytest.raises(ts.RunError, match="a Bounds rule"):
        ts.load(run, env=ts.with_mask(Dial()))


@pytest.fixture
def running(trained, tmp_path):
    """A run as an earlier release wrote it, when `train` still took running statistics."""
    run = shutil.copytree(trained("frozen").out, tmp_path / "running")
    content = torch.load(run / "checkpoint.pt", weights_only=True)
    content["specs"]["preprocessing"] = {"running": ("NormalizeObservation",)}
    torch.save(content, run / "checkpoint.pt")
    return run


@pytest.mark.parametrize("target", TARGETS)
def test_running_statistics_outside_the_policy_are_refused(running, export, tmp_path, target):
    for policy in (ts.load(running), ts.MaskedPolicy(ts.with_mask(Normalized(Pair())))):
        with pytest.raises(ts.ExportError, match=r"NormalizeObservation.*`normalize`.*freeze"):
            export(policy, target)
    assert not (tmp_path / "m").exists()


def test_frozen_statistics_are_left_to_the_game(running, export):
    with pytest.warns(UserWarning, match="does not hold NormalizeObservation"):
        export(ts.load(running, env=frozen()))


def test_the_metadata_gives_the_simulators_starts(tmp_path):
    space = spaces.Dict(
        a=spaces.Discrete(3, start=-1), b=spaces.MultiDiscrete([2, 2], start=[0, 5])
    )
    path = ts.export_onnx(ts.MaskedPolicy(ts.with_mask(Bandit(space))), tmp_path / "m.onnx")
    entries = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    parts = json.loads(entries["torchspecs.action_spec"])["parts"]
    assert {part["name"]: part["start"] for part in parts} == {"a": [-1], "b": [0, 5]}
