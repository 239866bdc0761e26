"""Keeps an export from replacing anything but an earlier model."""

from pathlib import Path

from torchspecs._extras import require
from torchspecs.errors import ExportError

# Refused even if absent: a model under such a name would make its folder a damaged run.
_RUN_FILES = {"checkpoint.pt", "best.pt", "replay.pt", "metrics.csv", "curve.png"}
# How `torch.save` begins a file: as a zip archive, or in its old format as a pickle.
_SAVED_BY_TORCH = (b"PK", b"\x80")
# Protocol buffers, and so a one-file model, end here.
MAX_BYTES = 2**31


def check_destination(file: Path) -> None:
    """Raise unless a model may be written to `file`."""
    try:
        problem = _problem(file)
    except OSError as error:
        raise ExportError(f"cannot write {str(file)!r}: {error.strerror or error}.") from error
    if problem:
        example = (file if file.is_dir() else file.parent) / "model.onnx"
        raise ExportError(
            f"{str(file)!r} {problem}; expected a new file, or an ONNX model to replace. Name"
            f" another file, such as {str(example)!r}."
        )


def _problem(file: Path) -> str | None:
    if file.is_dir():
        return "is a folder"
    if file.name.lower() in _RUN_FILES:
        return "has the name of one of a run's own files"
    if not file.exists():
        return None
    if not file.is_file():
        return "is not a plain file"
    with file.open("rb") as stream:
        start = stream.read(2)
    if start.startswith(_SAVED_BY_TORCH):
        return "holds an archive or a pickle, such as saved weights"
    # An empty file is a temporary one, and a damaged model is known by its name.
    if not start or file.suffix.lower() == ".onnx" or _is_model(file):
        return None
    return "holds something other than an ONNX model"


def _is_model(file: Path) -> bool:
    onnx = require("onnx", "onnx")
    if file.stat().st_size > MAX_BYTES:
        return False
    try:
        model = onnx.load_model_from_string(file.read_bytes())
    except require("google.protobuf.message", "onnx").DecodeError:
        return False
    return bool(model.opset_import and model.graph.output)
