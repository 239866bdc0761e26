"""What an exported model records about itself."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from torchspecs.actions.spec import ActionSpec, parts_of
from torchspecs.errors import ExportError
from torchspecs.export.targets.base import Settings

FORMAT_VERSION = 1
_VERSION, _SPEC, _SETTINGS = (
    f"torchspecs.{name}" for name in ("format_version", "action_spec", "settings")
)


def describe_spec(spec: ActionSpec) -> dict[str, Any]:
    """An action spec as JSON that any parser takes: an open bound is null."""
    return {
        "continuous_size": spec.continuous_size,
        "discrete_branches": list(spec.discrete_branches),
        "low": [end if math.isfinite(end) else None for end in spec.low],
        "high": [end if math.isfinite(end) else None for end in spec.high],
        "parts": [
            {
                "name": part.name,
                "continuous_size": len(part.low),
                "discrete_branches": list(part.branches),
                "start": list(part.start or (0,) * len(part.branches)),
            }
            for part in parts_of(spec)
        ],
    }


def write_metadata(settings: Settings, spec: ActionSpec) -> dict[str, str]:
    """The entries for a model's `metadata_props`."""
    return {
        _VERSION: str(FORMAT_VERSION),
        _SPEC: json.dumps(describe_spec(spec)),
        _SETTINGS: json.dumps(dataclasses.asdict(settings)),
    }


def read_metadata(entries: Mapping[str, str], subject: str) -> tuple[Settings, ActionSpec]:
    """The settings and the action sizes that the model named by `subject` was exported with."""
    if _VERSION not in entries:
        raise ExportError(f"{subject} has no torchspecs metadata. Write it with ts.export_onnx.")
    if entries[_VERSION] != str(FORMAT_VERSION):
        raise ExportError(
            f"{subject} has format version {entries[_VERSION]!r:.20}; this release reads version"
            f" {FORMAT_VERSION}. Upgrade torchspecs, or export the policy again."
        )
    try:
        spec = json.loads(entries[_SPEC])
        low = [-math.inf if end is None else end for end in spec["low"]]
        high = [math.inf if end is None else end for end in spec["high"]]
        return Settings(**json.loads(entries[_SETTINGS])), ActionSpec(
            len(low), spec["discrete_branches"], low=low, high=high
        )
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ExportError(
            f"{subject} has damaged metadata ({error!r:.120}). Export the policy again."
        ) from error
