"""Run by .ci/suites/packaging.sh, in a venv that holds torchspecs and its core dependencies."""

import json
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import torchspecs

command = str(Path(sys.executable).with_name("torchspecs"))


def run(*arguments, status=0):
    done = subprocess.run([command, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done


assert Path(torchspecs.__file__).is_relative_to(sys.prefix)
assert files("torchspecs").joinpath("py.typed").is_file()
assert all(getattr(torchspecs, name) for name in torchspecs.__all__)
train = run("train", "gym/Taxi-v4", "--target-return", "7", "--json")
result = json.loads(train.stdout.splitlines()[-1])
assert result["mean_return"] >= 7
assert result["illegal_actions"] == 0
assert ".[onnx]" in run("export", result["out"], status=2).stderr
print(f"Installed torchspecs solved Taxi: {result}")
