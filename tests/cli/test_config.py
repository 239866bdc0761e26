import json
import re
from pathlib import Path

import pytest
import typer.main
from hypothesis import given, strategies as st

import torchspecs as ts
from tests.cli.common import last_json
from torchspecs.cli import app, values
from torchspecs.cli.config import with_config
from torchspecs.missions.parsing import MAX_BYTES
from torchspecs.storage.folder import RunFolder

YAML = """\
task: gym/Taxi-v4
seeds: [0, 1]
frames: 100000
num_envs: 8
lr: [1e-3, 1e-4]
entropy: 1e-2
hidden: [32, 16]
normalize: false
env_kwargs: {is_rainy: true, name: café}
"""
TOML = """\
task = "gym/Taxi-v4"
seeds = [0, 1]
frames = 100_000
num-envs = 8
lr = [1e-3, 1e-4]
entropy = 1e-2
hidden = [32, 16]
normalize = false
[env_kwargs]
is_rainy = true
name = "café"
"""
AS_FLAGS = """\
Task: gym/Taxi-v4
seeds: 0-1
frames: 100_000
--num-envs: "8"
lr: 1e-3,1e-4
entropy: "0.01"
hidden: 32,16
no-normalize: on
env-arg: [is_rainy=True, name=café]
recurrent:
"""
OPTIONS = {
    "task": "gym/Taxi-v4",
    "seeds": [0, 1],
    "frames": 100_000,
    "num_envs": 8,
    "lr": (0.001, 0.0001),
    "entropy": 0.01,
    "hidden": [32, 16],
    "normalize": False,
    "env_kwargs": {"is_rainy": True, "name": "café"},
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="c.yaml", **flags):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return with_config(tmp_path / name, flags)

    return read


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (YAML, "c.yaml"),
        (YAML.replace("\n", "\r\n").encode("utf-8-sig"), "c.yml"),
        (YAML.encode("utf-16"), "c.txt"),
        (AS_FLAGS, "c.yaml"),
        (json.dumps(OPTIONS).encode("utf-8-sig"), "c.JSON"),
        (TOML, "c.toml"),
        (TOML.replace("\n", "\r\n").encode("utf-8-sig"), "c.TOML"),
    ],
)
def test_every_format_and_spelling_gives_the_same_options(read, content, name):
    assert read(content, name) == OPTIONS


def test_every_flag_of_train_is_a_key(read):
    for option in typer.main.get_command(app).commands["train"].params:
        for flag in {*option.opts, *option.secondary_opts} - {"--config"}:
            assert read(f"{flag.lstrip('-')}:") == {}


def test_flags_win_and_env_arguments_merge_by_name(read):
    flags = {"seed": 5, "lr": 0.5, "normalize": True, "env_kwargs": {"is_rainy": False}}
    merged = OPTIONS | flags | {"env_kwargs": {"is_rainy": False, "name": "café"}}
    del merged["seeds"]
    assert read(YAML, **flags) == merged
    assert read("overwrite: true\ndevice: cuda:99", resume=True, device="cpu") == {
        "resume": True,
        "device": "cpu",
    }


def test_paths_are_relative_to_the_file_and_names_stay_text(read, tmp_path):
    (tmp_path / "m.yaml").write_text("a: {x: 1}")
    assert read("out: 1.10\ninit: /runs/a\nmissions: m.yaml\nmlp_keys: [no, 7]\nmask: off") == {
        "out": tmp_path / "1.10",
        "init": Path("/runs/a"),
        "missions": tmp_path / "m.yaml",
        "mlp_keys": ["no", "7"],
        "mask": "off",
    }
    assert read("missions: {no: {x: 1e-1}}\nmask: False") == {
        "missions": {"missions": {"no": {"x": 0.1}}},
        "mask": False,
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("num-env: 4", "unknown option 'num-env'. Did you mean 'num_envs'?"),
        ("learning_rate: 1e-3", "Did you mean 'lr'?"),
        ("lr: 1\nlr: 2", "duplicate name 'lr'"),
        ("num-envs: 1\nnum_envs: 2", "'num_envs' is given twice"),
        ("normalize: true\nno-normalize: true", "'normalize' is given twice"),
        ("callback: os:getcwd", "takes Python code"),
        ("entropy: 0,01", "Write 0.01 for a number"),
        ("gamma: 2", "gamma is 2; expected a number from 0 to 1"),
        ("frames: 100,000", "frames is '100,000'; expected a whole number"),
        ("frames: yes", "expected a whole number"),
        ("resume: maybe", "expected true or false"),
        ("task: [a, b]", "expected one name"),
        ("hidden: {a: 1}", "expected one value or a flat list"),
        ("seeds: [1, 1]", "the seed 1 twice"),
        ("- lr: 1", "expected one option per line"),
        ("# Nothing.", "it is empty"),
        ("env_kwargs: " + "[" * 40 + "]" * 40, "nested deeper"),
        pytest.param(" " * (MAX_BYTES + 1), "larger than the limit", id="large"),
    ],
)
def test_a_mistake_names_the_file_and_the_fix(read, content, message):
    with pytest.raises(ts.TorchSpecsError, match=f"config file .*c.yaml.*{re.escape(message)}"):
        read(content)


def test_toml_has_the_same_limits(read):
    with pytest.raises(ts.SetupError, match="not valid TOML"):
        read("lr = 1\nlr = 2", "c.toml")
    with pytest.raises(ts.SetupError, match="nested deeper"):
        read("lr = " + "[" * 5000 + "]" * 5000, "c.toml")


@given(st.lists(st.floats(0, 10), min_size=1, max_size=3))
def test_a_schedule_reads_back_as_its_numbers(numbers):
    expected = tuple(numbers) if len(numbers) > 1 else numbers[0]
    assert values.schedule("lr", ",".join(map(repr, numbers))) == expected


def test_a_config_trains_a_task_from_the_module_beside_it(cli, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "shop_beside_config.py").write_text("from tests.cli.common import Shop")
    lines = "task: shop_beside_config:Shop", "out: run", "frames: 999", "num-envs: 4", "steps: 4"
    (project / "c.yaml").write_text("\n".join([*lines, "lr: 1e-2,1e-3", "eval-episodes: 4"]))
    result = last_json(cli("train", "--config", "project/c.yaml", "--frames", "16", "--json"))
    assert (result["frames"], result["episodes"]) == (16, 4)
    assert RunFolder(project / "run").read()["options"]["lr"] == (0.01, 0.001)
