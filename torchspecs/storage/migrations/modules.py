"""The modules that the pickles of the first two releases name, and that have since gone.

A policy saved whole, and a BenchMARL folder, name each class by the module that it was written in.
This file is imported with the package, so it imports nothing until a pickle asks for a name.
"""

import importlib
import sys
from functools import partial
from types import ModuleType

_OLD_MODULES = (
    "actions actions.groups actions.history actions.parts actions.rules actions.spec"
    " envs.godot envs.godot.adapter envs.masks envs.masks.request envs.unity envs.unity.adapter"
    " losses losses.advantage losses.critics losses.dqn losses.factory losses.mixers losses.ppo"
    " losses.sac losses.shaped_value losses.state_value losses.team"
    " masking masking.action_spec masking.native_form masking.wrapper"
    " policies policies.actor policies.base policies.critic policies.decoder policies.encoder"
    " policies.env_specs policies.group_net policies.hook policies.huge_bounds policies.inputs"
    " policies.networks policies.q_policy policies.recurrent policies.stochastic"
    " tasks.envpool tasks.gym tasks.navigation_shield tasks.openspiel tasks.pettingzoo tasks.rl4co"
    " tasks.smax tasks.vmas"
    " training.algorithms training.algorithms.ppo training.algorithms.q_learning"
    " training.algorithms.sac training.evaluator training.loading training.runs"
    " training.runs.loading"
    " wrappers wrappers.image_layout wrappers.mask wrappers.missions wrappers.observations"
    " wrappers.random_actions wrappers.scenarios wrappers.selection wrappers.selection_transform"
)


def register_old_modules() -> None:
    """Make each old module importable."""
    for name in _OLD_MODULES.split():
        add_old_module(name)


def add_old_module(name: str) -> ModuleType:
    """An empty module of the package, whose names come from `old_names.find`."""
    module = sys.modules[f"torchspecs.{name}"] = ModuleType(f"torchspecs.{name}")
    vars(module).update(__getattr__=partial(_find, name), __path__=[])
    return module


def _find(module: str, name: str) -> object:
    # Tools that walk through `sys.modules` ask for such names.
    if name.startswith("__"):
        raise AttributeError(name)
    return importlib.import_module("torchspecs.storage.migrations.old_names").find(module, name)
