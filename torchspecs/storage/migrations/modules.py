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
    "losses.critics": ("algorithms.critics.state_value", "_WideCritic"),
    "losses.mixers": ("torchrl.losses.team", "DefaultMixing GivenMixing"),
    "policies.decoder": ("networks.decoder", "ObservationDecoder _ImageDecoder _VectorDecoder"),
    "policies.encoder": ("networks.encoder", "ObservationEncoder _ImageEncoder:ImageEncoder"),
    "policies.inputs": ("networks.inputs", "CategoryLayer VectorFeatures"),
    "policies.networks": ("networks.mlp", "DefaultNetwork"),
    "policies.recurrent": ("networks.recurrent", "RecurrentNetwork"),
    "training.loading": ("storage.loading", "load load_env"),
    "wrappers": ("", ""),
    "wrappers.image_layout": ("observations.image_layout", "ImageLayout"),
    "wrappers.mask": ("torchrl.masking.wrapper", "with_mask"),
    "wrappers.missions": ("missions.wrapper", "with_missions"),
    "wrappers.observations": ("observations.wrapper", "select_observations"),
    "wrappers.random_actions": (
        "torchrl.masking.action_spec",
        "MaskedActions:MaskedActionSpec MaskNotes:MaskInfo",
    ),
    "wrappers.scenarios": ("missions.scenarios", "Scenario"),
    "wrappers.selection": ("observations.selection", "SelectedObservations Selection"),
    "wrappers.selection_transform": ("observations.transform", "_UnderOldNames"),
}
_MOVED |= {
    "actions.groups": ("spec.groups", "*"),
    "actions.history": ("masks.history", "*"),
    "actions.parts": ("spec.parts", "*"),
    "actions.rules": ("masks.rules", "*"),
    "actions.spec": ("spec.actions", "*"),
    "envs.masks.request": ("masks.discovery.request", "*"),
    "losses.shaped_value": ("algorithms.critics.shaped", "*"),
    "losses.state_value": ("algorithms.critics.state_value", "*"),
    "losses.team": ("torchrl.losses.team", "*"),
    "masking.action_spec": ("torchrl.masking.action_spec", "*"),
    "masking.native_form": ("spec.native_form", "*"),
    "policies.actor": ("policy.actor", "*"),
    "policies.base": ("torchrl.policies.base", "*"),
    "policies.critic": ("policy.critic", "*"),
    "policies.env_specs": ("spec.env_specs", "*"),
    "policies.group_net": ("policy.group_net", "*"),
    "policies.hook": ("policy.hook", "*"),
    "policies.q_policy": ("policy.q_policy", "*"),
    "policies.stochastic": ("policy.stochastic", "*"),
    "tasks.gym": ("simulators.gym.tasks", "*"),
    "tasks.navigation_shield": ("simulators.vmas.navigation_shield", "*"),
    "tasks.pettingzoo": ("simulators.pettingzoo.tasks", "*"),
    "tasks.vmas": ("simulators.vmas.tasks", "*"),
    "training.algorithms.ppo": ("algorithms.ppo", "*"),
    "training.algorithms.q_learning": ("algorithms.q_learning", "*"),
    "training.algorithms.sac": ("algorithms.sac", "*"),
}
_MOVED |= dict.fromkeys(
    ["actions", "envs.masks", "losses", "masking", "policies", "training.algorithms"], ("", "")
)


def _find(module: str, names: str, name: str) -> Any:
    if names == "*" and not name.startswith("__"):
        name = {"Narrowing": "MaskHooks"}.get(name, name)
        return getattr(importlib.import_module(f"torchspecs.{module}"), name)
    for old, _, new in (entry.partition(":") for entry in names.split()):
        if old == name:
            return getattr(importlib.import_module(f"torchspecs.{module}"), new or old)
    raise AttributeError(name)


def register_old_modules() -> None:
    """Make each old module importable, without importing its new home yet."""
    for old, (new, names) in _MOVED.items():
        alias = sys.modules[f"torchspecs.{old}"] = ModuleType(f"torchspecs.{old}")
        vars(alias).update(__getattr__=partial(_find, new, names), __path__=[])
