import sys

import pytest

from torchspecs.cli import main


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs a command, and returns its output, or its message if it fails. `cli.err` is stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["torchspecs", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        assert stop.value.code == status, printed
        run.err = printed.err
        return printed.err if status in (2, 130) else printed.out

    return run
