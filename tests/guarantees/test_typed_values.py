"""A value in a flag or a config file means what was typed, or is refused as ambiguous."""

import sys

import gymnasium as gym
import pytest
import torch

import torchspecs as ts
from torchspecs.cli import main

TINY = ["--frames", "4", "--num-envs", "1", "--steps", "4", "--epochs", "1", "--eval-episodes", "1"]
# As typed, and as meant.
ARGUMENTS = [
    ("off", False),
    ("On", True),
    ("no", False),
    ("False", False),
    ("1_000", 1000),
    ("1_000.5", 1000.5),
    ("1e-3", 0.001),
    ("9.810", 9.81),
    ("None", None),
    ("null", None),
    ('"off"', "off"),
    ("'1,024'", "1,024"),
    ("007", "007"),
    ("10_5", "10_5"),
    ("8x8", "8x8"),
    ("1.2.3", "1.2.3"),
    ("[1_000, 0, True, None]", [1000, 0, True, None]),
]


@pytest.fixture
def train(monkeypatch, capsys, tmp_path):
    """Runs the command, and returns its error message, or what the env was built with."""
    monkeypatch.chdir(tmp_path)
    received = {}

    def factory(**kwargs):
        received.update(kwargs)
        return gym.make("CartPole-v1", max_episode_steps=2)

    ts.register("test/typed", factory)

    def run(*flags, config=None, name="c.yaml", status=0):
        if config is not None:
            (tmp_path / name).write_text(config)
            flags = (*flags, "--config", name)
        monkeypatch.setattr(sys, "argv", ["torchspecs", "train", "test/typed", *flags])
        with pytest.raises(SystemExit) as stop:
            main()
        message = capsys.readouterr().err
        assert stop.value.code == status, message
        return message if status else received

    return run


@pytest.mark.parametrize("source", ["flags", "file"])
def test_the_env_gets_what_was_meant_and_none_is_no_folder(train, tmp_path, source):
    typed = {f"a{n}": text for n, (text, _) in enumerate(ARGUMENTS)}
    if source == "flags":
        flags = [f"--env-arg={name}={text}" for name, text in typed.items()]
        received = train(*TINY, *flags, "--out", "None", "--init", "None", "--gamma", "None")
    else:
        entries = ", ".join(f"{name}: {text}" for name, text in typed.items())
        config = f"env_kwargs: {{{entries}}}\nout: None\ninit: None\ngamma: None"
        received = train(*TINY, config=config)
    assert repr([received[name] for name in typed]) == repr([meant for _, meant in ARGUMENTS])
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["runs"]


def test_flags_are_stored_as_meant_and_none_sets_the_files_value_aside(train, tmp_path):
    flags = ["--minibatch", "1_000", "--hidden", "16,128", "--no-anneal", "--clip", "0.100"]
    train(*TINY, *flags, "--recurrent", "none", config="recurrent: gru\nout: run\nlr: [0, 1e-3]")
    stored = torch.load(tmp_path / "run/checkpoint.pt", weights_only=True)["options"]
    names = ["minibatch", "hidden", "anneal", "clip", "recurrent", "lr"]
    assert [stored[name] for name in names] == [1000, (16, 128), False, 0.1, None, (0, 0.001)]


@pytest.mark.parametrize(
    ("option", "text"),
    [
        ("frames", "100.000"),
        ("frames", "100,000"),
        ("frames", "1.000.000"),
        ("buffer-size", "2.500"),
        ("target-return", "1.000"),
        ("hidden", "1,024"),
        ("hidden", "2,500"),
        ("hidden", "[1,024]"),
        ("hidden", "[64, 1.000]"),
        ("lr", "0,001"),
        ("lr", "[0,001]"),
        ("epsilon", "[1, 0,05]"),
        ("seeds", "1,000"),
    ],
)
def test_an_ambiguous_option_is_refused(train, option, text):
    by_flag = train(f"--{option}", text, status=2)
    by_file = train(config=f"{option}: {text}", status=2)
    assert "ambiguous" in by_flag
    assert f"--{option}" in by_flag
    assert "ambiguous" in by_file
    assert option.replace("-", "_") in by_file


@pytest.mark.parametrize("text", ["1.000", "0,5", "1,024", "[0,001]"])
def test_an_ambiguous_argument_of_the_env_is_refused(train, text):
    assert "ambiguous" in train("--env-arg", f"size={text}", status=2)
    assert "ambiguous" in train(config=f"env_kwargs:\n  size: {text}", status=2)
    assert "ambiguous" in train(config=f"env_kwargs: {{size: {text}}}", status=2)


@pytest.mark.parametrize(
    ("name", "config"), [("c.json", '{"frames": 100.000}'), ("c.toml", "frames = 100.000")]
)
def test_thousands_with_a_dot_are_refused_in_every_format(train, name, config):
    assert "100_000" in train(config=config, name=name, status=2)
