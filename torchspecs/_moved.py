"""Where old pickles find the classes and functions that have since moved.

A policy saved whole, and a BenchMARL folder, name the modules that they were written from.
"""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

# Each old module, and its names that a pickle can hold, as "old name" or "old name:new name".
_MOVED = {
    "losses.critics": ("losses.state_value", "_WideCritic"),
    "losses.mixers": ("losses.team", "DefaultMixing GivenMixing"),
    "policies.decoder": ("networks.decoder", "ObservationDecoder _ImageDecoder _VectorDecoder"),
    "policies.encoder": ("networks.encoder", "ObservationEncoder _ImageEncoder"),
    "policies.inputs": ("networks.inputs", "CategoryLayer VectorFeatures"),
    "policies.networks": ("networks.mlp", "DefaultNetwork"),
    "policies.recurrent": ("networks.recurrent", "RecurrentNetwork"),
    "training.loading": ("training.runs.loading", "load load_env"),
    "wrappers": ("", ""),
    "wrappers.image_layout": ("observations.image_layout", "ImageLayout"),
    "wrappers.mask": ("masking.wrapper", "with_mask"),
    "wrappers.missions": ("missions.wrapper", "with_missions"),
    "wrappers.observations": ("observations.wrapper", "select_observations"),
    "wrappers.random_actions": (
        "masking.action_spec",
        "MaskedActions:MaskedActionSpec MaskNotes:MaskInfo",
    ),
    "wrappers.scenarios": ("missions.scenarios", "Scenario"),
    "wrappers.selection": ("observations.selection", "SelectedObservations Selection"),
    "wrappers.selection_transform": ("observations.transform", "_UnderOldNames"),
}


def _find(module: str, names: str, name: str) -> Any:
    for old, _, new in (entry.partition(":") for entry in names.split()):
        if old == name:
            return getattr(importlib.import_module(f"torchspecs.{module}"), new or old)
    raise AttributeError(name)


def register_old_modules() -> None:
    """Make each old module importable, without importing its new home yet."""
    for old, (new, names) in _MOVED.items():
        alias = sys.modules[f"torchspecs.{old}"] = ModuleType(f"torchspecs.{old}")
        vars(alias).update(__getattr__=partial(_find, new, names), __path__=[])
