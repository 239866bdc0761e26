import io
import sys
import warnings

import pytest

from tests.cli.common import SHOP, TINY, Shop, last_json
from torchspecs.cli import main, printing

NAME = "北\x1b[31m"
SHOWN = r"\u5317\x1b[31m"


def named_observation():
    from gymnasium import spaces, wrappers

    space = spaces.Dict({NAME: Shop.observation_space})
    return wrappers.TransformObservation(Shop(), lambda observation: {NAME: observation}, space)


@pytest.fixture
def cp1252(monkeypatch, tmp_path):
    """Runs a command on a Windows terminal, and returns all that it shows."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        terminal = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["torchspecs", *arguments])
            patch.setattr(sys, "stdout", terminal)
            patch.setattr(sys, "stderr", terminal)
            with pytest.raises(SystemExit) as stop:
                main()
        shown = terminal.buffer.getvalue().decode("cp1252")
        assert stop.value.code == status, shown
        assert "\x1b" not in shown
        return shown

    return run


def test_every_command_prints_names_as_text(cp1252):
    train = ["train", SHOP, *TINY, "--eval-episodes", "4", "--env-arg", f"figure={NAME}"]
    run = f"{NAME}/seed-0"
    assert cp1252(*train, "--seeds", "0", "--out", NAME).count(SHOWN) >= 3
    assert SHOWN in cp1252("eval", run, "--task", SHOP, "--episodes", "2")
    as_json = cp1252("eval", run, "--task", SHOP, "--episodes", "2", "--json")
    assert NAME in last_json(as_json)["figures"]
    assert cp1252("compare", NAME, "--metric", NAME, "--out", f"{NAME}.png").count(SHOWN) >= 3
    assert SHOWN in cp1252("export", run)
    assert SHOWN in cp1252("show", "tests.cli.test_printing:named_observation")
    assert SHOWN in cp1252("eval", NAME, status=2)
    assert r"\u5317" in cp1252("北", status=2)


def test_a_warning_prints_names_as_text():
    with printing.escaping():
        assert "a\\x1b\n" in warnings.formatwarning("a\x1b", UserWarning, "file", 1)


def test_a_figure_cannot_replace_a_key_of_the_result(cli):
    arguments = ["--env-arg", "figure=mean_return", "--eval-episodes", "4", "--json"]
    result = last_json(cli("train", SHOP, *TINY, *arguments))
    assert result["figures"]["mean_return"] == pytest.approx(10 * result["mean_return"])
