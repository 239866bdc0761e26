"""Saves a Matplotlib figure to the file that a user named."""

import os
from collections.abc import Callable
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from torchspecs._files import atomic_path
from torchspecs.errors import SetupError


def save_figure(draw: Callable[[], Figure], path: str | os.PathLike[str]) -> Path:
    """Write `draw()` in the format of the file's suffix, which is checked first."""
    file = Path(path).expanduser()
    if file.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise SetupError(
            f"{file.name!r} has no picture format. End the name in .png, .svg or .pdf."
        )
    figure = draw()
    with atomic_path(file) as scratch:
        figure.savefig(scratch, dpi=110)
    return file
