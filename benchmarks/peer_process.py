"""Runs a baseline that needs other packages in its own process, which waits while ours runs."""

import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent


@contextmanager
def peer_process(python: str | Path, *first: str | Path) -> Iterator[Callable[..., Any]]:
    """Yield `call(function, *args)`, for a benchmark's function whose values fit in JSON.

    The packages in the folders `first` go before this repository's.
    """
    path = os.pathsep.join(map(str, [*first, ROOT]))
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [python, "-P", "-m", __name__],
            env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as peer,
    ):

        def call(function: Callable[..., Any], *args: Any) -> Any:
            name = f"{function.__module__}:{function.__name__}"
            print(json.dumps([name, *args]), file=peer.stdin, flush=True)
            if not (answer := peer.stdout.readline()):
                log.seek(0)
                raise RuntimeError(f"the baseline failed:\n{log.read()}")
            return json.loads(answer)

        yield call


if __name__ == "__main__":
    answers = sys.stdout
    with redirect_stdout(sys.stderr):
        for line in sys.stdin:
            name, *args = json.loads(line)
            print(json.dumps(pkgutil.resolve_name(name)(*args)), file=answers, flush=True)
