"""Calls torch's TorchScript exporter. The newer one writes opset 18, whatever it is asked for."""

import io
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from torchspecs._extras import require
from torchspecs.errors import ExportError, TorchSpecsError

if TYPE_CHECKING:
    from onnx import ModelProto

Traceable = Callable[..., tuple[Tensor, ...]]


class _Traced(nn.Module):
    def __init__(self, fn: Traceable) -> None:
        super().__init__()
        self.forward = fn


def exported(
    fn: Traceable,
    example: Mapping[str, Tensor],
    outputs: list[str],
    unbatched: Collection[str],
    opset: int,
) -> "ModelProto":
    """The model of `fn`, of exactly this opset."""
    _require_exporter(opset)
    try:
        model = _export(fn, example, outputs, unbatched, opset)
    except TorchSpecsError:
        raise
    except Exception as error:
        raise ExportError(
            f"the net or a hook cannot be traced to ONNX opset {opset}: {_reason(error)}. Write"
            " that step with other torch operations."
        ) from error
    _require_opset(model, opset)
    return model


def _export(
    fn: Traceable,
    example: Mapping[str, Tensor],
    outputs: list[str],
    unbatched: Collection[str],
    opset: int,
) -> "ModelProto":
    axes = {name: {0: "batch"} for name in [*example, *outputs] if name not in unbatched}
    stream = io.BytesIO()
    # The tracer warns of every check of a shape; the guard and the verification tell the harmful
    # cases from those.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _Traced(fn),
            tuple(example.values()),
            stream,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=opset,
            input_names=list(example),
            output_names=outputs,
            dynamic_axes=axes,
        )
    return require("onnx", "onnx").load_model_from_string(stream.getvalue())


def _require_exporter(opset: int) -> None:
    """Export a function that cannot be at fault, so that torch's failure is not the net's."""
    try:
        model = _export(lambda value: (-value,), {"x": torch.zeros(1)}, ["y"], (), opset)
    except Exception as error:
        raise _no_exporter(opset, f"it failed with {_reason(error)!r}") from error
    _require_opset(model, opset)


def _require_opset(model: "ModelProto", opset: int) -> None:
    found = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    if found != [opset]:
        raise _no_exporter(opset, f"it wrote opset {', '.join(map(str, found))}")


def _no_exporter(opset: int, problem: str) -> ExportError:
    return ExportError(
        f"this target needs ONNX opset {opset}, which only torch's TorchScript exporter"
        f" (dynamo=False) writes, and torch {torch.__version__} lacks a working one: {problem}."
        ' Export with torch 2.9 to 2.13: pip install "torch<2.14", in another virtual environment'
        " if need be. A run folder opens there too."
    )


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")[:300]
