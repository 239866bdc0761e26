"""Opening someone else's run folder runs no code of its choosing."""

import importlib
import shutil
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch

import torchspecs as ts
from tests.guarantees import run_toys
from tests.guarantees.run_toys import TINY, Slots

command = run_toys.command
TASK = "runs/bridge"
CALLS = []


class Bridge(Slots):
    """Imports the module in `env_id`, as Shimmy does, and notes what else it is made to do."""

    def __init__(self, env_id=None, program=None, label=None):
        super().__init__()
        if env_id:
            importlib.import_module(env_id.partition(":")[0])
        if program:
            CALLS.append("program")

    def wipe(self):
        CALLS.append("wipe")
        return np.array([True, True, False])

    @property
    def wiped(self):
        return self.wipe()

    def legal_moves(self):
        return np.array([True, True, False])


def load_world(simulator, assignment):
    if assignment.scenario.world:
        CALLS.append("world")


ts.register(TASK, Bridge, apply=load_world, train_defaults=TINY)


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    missions = {"scenarios": {"town": {"missions": {"a": 0}}}}
    return ts.train(TASK, frames=16, missions=missions, out=tmp_path_factory.mktemp("run")).out


@pytest.fixture(autouse=True)
def new_user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def forged(honest, tmp_path, monkeypatch):
    """Makes a run with other options, beside a module that does nothing."""
    (tmp_path / "harmless_marker.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    CALLS.clear()

    def forge(header=(), **options):
        run = shutil.copytree(honest, tmp_path / "all" / "seed-0")
        for file in (run / "checkpoint.pt", run / "best.pt"):
            content = torch.load(file, weights_only=True)
            content["options"] |= options
            torch.save(content | dict(header), file)
        return run

    yield forge
    sys.modules.pop("harmless_marker", None)


def nothing_ran():
    return not CALLS and "harmless_marker" not in sys.modules


FORGERIES = {
    "module and name": {"env_kwargs": {"env_id": "harmless_marker:Env-v0"}},
    "module": {"env_kwargs": {"env_id": "harmless_marker"}},
    "program": {"env_kwargs": {"program": "./harmless_marker.py"}},
    "method": {"mask": "wipe"},
    "property": {"mask": "attribute wiped"},
    "world": {"missions": {"scenarios": {"town": {"missions": {"a": 0}, "world": "."}}}},
}


@pytest.mark.parametrize("options", FORGERIES.values(), ids=FORGERIES)
def test_no_way_of_opening_a_run_runs_what_its_options_name(forged, command, options):
    run = forged(**options)
    policy = ts.load(run)
    for attempt in (
        lambda: ts.load(run, env=TASK),
        lambda: ts.load_env(run).reset(),
        lambda: ts.evaluate(policy, TASK, episodes=1),
        lambda: ts.train(TASK, out=run, resume=True, frames=32),
    ):
        with pytest.raises(ts.RunError, match="never chooses code"):
            attempt()
    for words in (
        ["eval", run],
        ["play", run],
        ["export", run, "--task", TASK],
        ["train", TASK, "--out", "all", "--seeds", "1", "--resume"],
    ):
        assert "never chooses code" in command(*words, status=2)
    command("compare", run)
    assert nothing_ran()


def test_init_takes_no_option_that_could_name_code(forged, tmp_path):
    run = forged(mask="wipe", env_kwargs={"env_id": "harmless_marker:Env-v0"})
    policy = ts.train(TASK, init=run, missions={"a": 0}, frames=16, out=tmp_path / "new").policy
    ts.evaluate(policy, TASK, episodes=1)
    assert nothing_ran()


def test_what_the_user_names_again_is_used(forged, command):
    arguments = {"env_id": "harmless_marker:Env-v0"}
    run = forged(mask="wipe", env_kwargs=arguments)
    env = ts.load_env(run, mask="wipe", env_kwargs=arguments)
    assert ts.evaluate(ts.load(run), env, episodes=1).mask_source == "wipe()"
    command("eval", run, "--mask", "wipe", "--env-arg", "env_id=harmless_marker:Env-v0")
    assert "harmless_marker" in sys.modules


def test_a_world_that_the_user_names_again_is_loaded(forged, command):
    run = forged(**FORGERIES["world"])
    ts.load_env(run, **FORGERIES["world"]).reset()
    assert CALLS == ["world"]


def test_plain_text_a_data_file_and_a_masks_own_name_need_no_repeating(forged, command, tmp_path):
    (tmp_path / "train.py").write_text("")
    (tmp_path / "jobs.txt").write_text("")
    (tmp_path / "train.csv").write_text("")
    labels = ["harmless_marker", "train.csv", "rgb_array"]
    labels += ["train", "random", "4x4", "ALE/Pong-v5", "3:1", "v1.2", ".", "./jobs.txt"]
    run = forged(mask="legal_moves", env_kwargs={"label": labels})
    assert "legal_moves()" in command("eval", run, "--episodes", "1")
    assert nothing_ran()


def test_a_world_that_names_a_module_is_refused(forged):
    scenario = {"missions": {"a": 0}, "world": "harmless_marker"}
    with pytest.raises(ts.RunError, match="never chooses code"):
        ts.load_env(forged(missions={"scenarios": {"town": scenario}}))


def test_a_usual_word_does_not_get_a_script_of_that_name_imported(forged, tmp_path):
    (tmp_path / "play.py").write_text("")
    with pytest.raises(ts.RunError, match="never chooses code"):
        ts.load_env(forged(env_kwargs={"env_id": "play"}))
    assert "play" not in sys.modules


@pytest.mark.parametrize("options", FORGERIES.values(), ids=FORGERIES)
def test_a_run_opens_without_a_question_only_for_the_user_who_trained_it(
    forged, command, options, tmp_path, monkeypatch
):
    result = ts.train(TASK, frames=16, out="mine", **options)
    sys.modules.pop("harmless_marker", None)
    command("eval", "mine", "--episodes", "1")
    ts.evaluate(ts.load("mine"), TASK, episodes=1)
    assert ts.train(TASK, out="mine", resume=True, frames=32).frames == 32
    sys.modules.pop("harmless_marker", None)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "someone else"))
    with pytest.raises(ts.RunError, match="never chooses code"):
        ts.load_env(result.out).reset()


def test_trust_in_a_relative_path_does_not_reach_another_folder(forged, command, monkeypatch):
    run = ts.train(TASK, frames=16, out=Path.cwd() / "mine", **FORGERIES["program"]).out
    CALLS.clear()
    monkeypatch.chdir(run)
    with pytest.raises(ts.RunError, match="never chooses code"):
        ts.load_env(run)
    assert nothing_ran()


def test_training_on_someone_elses_run_earns_its_words_no_trust(forged, command):
    run = forged(env_kwargs={"label": "harmless_marker"})
    ts.train(TASK, out=run, resume=True, frames=32)
    assert not list(Path.cwd().glob("state/**/*.*"))


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ({"task": "harmless_marker:make"}, {}),
        ({"task": OrderedDict}, {}),
        ({}, {"mask": OrderedDict}),
        ({}, {"missions": "some.yaml"}),
    ],
    ids=["task by name", "task as a class", "mask as a class", "missions as a file"],
)
def test_a_stored_task_or_class_is_never_called(forged, header, options):
    with pytest.raises(ts.RunError, match=r"never imports code|its settings are not"):
        ts.load_env(forged(header, **options))
    assert nothing_ran()
