"""What an exported model records about itself."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchspecs._extras import require
from torchspecs.errors import ExportError
from torchspecs.export.graph.ports import Port
from torchspecs.export.targets.base import Settings
from torchspecs.missions.numbering import MissionNames
from torchspecs.spec.actions import ActionSpec, parts_of
from torchspecs.spec.parts import ActionPart

FORMAT_VERSION = 1
_VERSION = "torchspecs.format_version"
_SPEC = "torchspecs.action_spec"
_SETTINGS = "torchspecs.settings"
_MISSIONS = "torchspecs.missions"
_STARTS = "torchspecs.observation_starts"
_RENUMBERING = "torchspecs.mask_entries"


def describe_spec(spec: ActionSpec, native: Sequence[ActionPart] = ()) -> dict[str, object]:
    """An action spec as JSON that any parser takes: an open bound is null.

    The starts are those of `native`, the simulator's parts, since an env's specs count from 0.
    """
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
                "start": list(own.start or (0,) * len(part.branches)),
            }
            for part, own in zip(parts_of(spec), native or parts_of(spec), strict=True)
        ],
    }


def write_metadata(
    settings: Settings,
    spec: ActionSpec,
    native: Sequence[ActionPart],
    missions: MissionNames,
    inputs: Sequence[Port],
) -> dict[str, str]:
    """The entries for a model's `metadata_props`."""
    arguments = dataclasses.asdict(settings)
    if not settings.action_order:
        del arguments["action_order"]
    starts = {port.name: port.start for port in inputs if port.start is not None}
    renumbering = next((port.renumbering for port in inputs if port.renumbering), None)
    entries = {_VERSION: FORMAT_VERSION, _SPEC: describe_spec(spec, native), _SETTINGS: arguments}
    optional = {_MISSIONS: missions, _STARTS: starts, _RENUMBERING: renumbering}
    entries |= {key: value for key, value in optional.items() if value}
    return {key: json.dumps(value) for key, value in entries.items()}


def takes_native_inputs(entries: Mapping[str, str]) -> bool:
    """Whether a model takes its simulator's numbers. Without these entries it takes the env's."""
    return _STARTS in entries or _RENUMBERING in entries


def group_in(path: Path) -> str | None:
    """The group of the model in a file; None if there is no model of ours."""
    onnx = require("onnx", "onnx")
    try:
        entries = onnx.load_model_from_string(path.read_bytes()).metadata_props
        return json.loads({entry.key: entry.value for entry in entries}[_SETTINGS])["group"]
    except Exception:  # Protobuf's errors are among them.
        return None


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
        settings = Settings(**json.loads(entries[_SETTINGS]))
        return settings, ActionSpec(len(low), spec["discrete_branches"], low=low, high=high)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ExportError(
            f"{subject} has damaged metadata ({error!r:.120}). Export the policy again."
        ) from error
