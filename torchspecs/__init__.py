"""Action masks for TorchRL that are simple, right and fast."""

import importlib
from typing import TYPE_CHECKING, Any

from torchspecs import errors
from torchspecs.storage.migrations.modules import register_old_modules

if TYPE_CHECKING:
    from torchspecs.diagnostics.checker import check as check
    from torchspecs.diagnostics.mask_plot import plot_masks as plot_masks
    from torchspecs.distributions.categorical import MaskedCategorical as MaskedCategorical
    from torchspecs.distributions.multi_categorical import (
        MaskedMultiCategorical as MaskedMultiCategorical,
    )
    from torchspecs.errors import *  # noqa: F403
    from torchspecs.evaluation.evaluate import evaluate as evaluate
    from torchspecs.export.verify import verify_onnx as verify_onnx
    from torchspecs.export.writer import export_onnx as export_onnx
    from torchspecs.masks.rules import Bounds as Bounds, Dependent as Dependent, Joint as Joint
    from torchspecs.missions.scenarios import Scenario as Scenario
    from torchspecs.missions.wrapper import with_missions as with_missions
    from torchspecs.networks.decoder import ObservationDecoder as ObservationDecoder
    from torchspecs.networks.encoder import ObservationEncoder as ObservationEncoder
    from torchspecs.networks.shaped.candidate import CandidateNet as CandidateNet
    from torchspecs.networks.shaped.grid import GridNet as GridNet
    from torchspecs.observations.wrapper import select_observations as select_observations
    from torchspecs.simulators.godot.adapter import GodotEnv as GodotEnv
    from torchspecs.simulators.unity.adapter import UnityEnv as UnityEnv
    from torchspecs.spec.actions import ActionSpec as ActionSpec
    from torchspecs.storage.loading import load as load, load_env as load_env
    from torchspecs.tasks.listing import list_tasks as list_tasks
    from torchspecs.tasks.registry import (
        action_mask_spec as action_mask_spec,
        make as make,
        register as register,
    )
    from torchspecs.torchrl.losses.factory import make_loss as make_loss
    from torchspecs.torchrl.masking.wrapper import with_mask as with_mask
    from torchspecs.torchrl.policies.hook import MaskHook as MaskHook
    from torchspecs.torchrl.policies.q_policy import MaskedQPolicy as MaskedQPolicy
    from torchspecs.torchrl.policies.stochastic import MaskedPolicy as MaskedPolicy
    from torchspecs.training.trainer import TrainResult as TrainResult, train as train

# Names load on first use, so that importing the package is quick and needs no extra.
_NAMES = {
    "masks.rules": "Bounds Dependent Joint",
    "spec.actions": "ActionSpec",
    "diagnostics.checker": "check",
    "diagnostics.mask_plot": "plot_masks",
    "distributions.categorical": "MaskedCategorical",
    "distributions.multi_categorical": "MaskedMultiCategorical",
    "simulators.godot.adapter": "GodotEnv",
    "simulators.unity.adapter": "UnityEnv",
    "export.verify": "verify_onnx",
    "export.writer": "export_onnx",
    "torchrl.losses.factory": "make_loss",
    "networks.decoder": "ObservationDecoder",
    "networks.encoder": "ObservationEncoder",
    "networks.shaped.candidate": "CandidateNet",
    "networks.shaped.grid": "GridNet",
    "torchrl.policies.hook": "MaskHook",
    "torchrl.policies.q_policy": "MaskedQPolicy",
    "torchrl.policies.stochastic": "MaskedPolicy",
    "tasks.listing": "list_tasks",
    "tasks.registry": "action_mask_spec make register",
    "evaluation.evaluate": "evaluate",
    "storage.loading": "load load_env",
    "training.trainer": "TrainResult train",
    "torchrl.masking.wrapper": "with_mask",
    "missions.wrapper": "with_missions",
    "observations.wrapper": "select_observations",
    "missions.scenarios": "Scenario",
    "errors": " ".join(name for name in vars(errors) if name.endswith(("Error", "Warning"))),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}

__all__ = sorted(_HOMES)
register_old_modules()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'torchspecs' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"torchspecs.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
