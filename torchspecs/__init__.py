"""Action masks for TorchRL that are simple, right and fast."""

import importlib
from typing import TYPE_CHECKING, Any

from torchspecs._moved import register_old_modules

if TYPE_CHECKING:
    from torchspecs.actions.rules import Bounds as Bounds
    from torchspecs.actions.rules import Dependent as Dependent
    from torchspecs.actions.rules import Joint as Joint
    from torchspecs.actions.spec import ActionSpec as ActionSpec
    from torchspecs.diagnostics.checker import check as check
    from torchspecs.diagnostics.mask_plot import plot_masks as plot_masks
    from torchspecs.distributions.categorical import MaskedCategorical as MaskedCategorical
    from torchspecs.distributions.multi_categorical import (
        MaskedMultiCategorical as MaskedMultiCategorical,
    )
    from torchspecs.envs.godot.adapter import GodotEnv as GodotEnv
    from torchspecs.envs.unity.adapter import UnityEnv as UnityEnv
    from torchspecs.errors import ExportError as ExportError
    from torchspecs.errors import IllegalActionError as IllegalActionError
    from torchspecs.errors import MaskShapeError as MaskShapeError
    from torchspecs.errors import MaskValueError as MaskValueError
    from torchspecs.errors import MissingExtraError as MissingExtraError
    from torchspecs.errors import NoLegalActionError as NoLegalActionError
    from torchspecs.errors import RunError as RunError
    from torchspecs.errors import SetupError as SetupError
    from torchspecs.errors import SimulatorError as SimulatorError
    from torchspecs.errors import SpecError as SpecError
    from torchspecs.errors import TorchSpecsError as TorchSpecsError
    from torchspecs.errors import UnknownNameError as UnknownNameError
    from torchspecs.errors import UnknownTaskError as UnknownTaskError
    from torchspecs.export.verify import verify_onnx as verify_onnx
    from torchspecs.export.writer import export_onnx as export_onnx
    from torchspecs.losses.factory import make_loss as make_loss
    from torchspecs.masking.transform import with_mask as with_mask
    from torchspecs.missions.scenarios import Scenario as Scenario
    from torchspecs.missions.wrapper import with_missions as with_missions
    from torchspecs.networks.decoder import ObservationDecoder as ObservationDecoder
    from torchspecs.networks.encoder import ObservationEncoder as ObservationEncoder
    from torchspecs.observations.wrapper import select_observations as select_observations
    from torchspecs.policies.hook import MaskHook as MaskHook
    from torchspecs.policies.q_policy import MaskedQPolicy as MaskedQPolicy
    from torchspecs.policies.stochastic import MaskedPolicy as MaskedPolicy
    from torchspecs.tasks.registry import action_mask_spec as action_mask_spec
    from torchspecs.tasks.registry import list_tasks as list_tasks
    from torchspecs.tasks.registry import make as make
    from torchspecs.tasks.registry import register as register
    from torchspecs.training.runs.loading import load as load
    from torchspecs.training.runs.loading import load_env as load_env
    from torchspecs.training.trainer import TrainResult as TrainResult
    from torchspecs.training.trainer import train as train

# Names load on first use, so that importing the package is quick and needs no extra.
_HOMES = {
    "Bounds": "actions.rules",
    "Dependent": "actions.rules",
    "Joint": "actions.rules",
    "ActionSpec": "actions.spec",
    "check": "diagnostics.checker",
    "plot_masks": "diagnostics.mask_plot",
    "MaskedCategorical": "distributions.categorical",
    "MaskedMultiCategorical": "distributions.multi_categorical",
    "GodotEnv": "envs.godot.adapter",
    "UnityEnv": "envs.unity.adapter",
    "ExportError": "errors",
    "IllegalActionError": "errors",
    "MaskShapeError": "errors",
    "MaskValueError": "errors",
    "MissingExtraError": "errors",
    "NoLegalActionError": "errors",
    "RunError": "errors",
    "SetupError": "errors",
    "SimulatorError": "errors",
    "SpecError": "errors",
    "TorchSpecsError": "errors",
    "UnknownNameError": "errors",
    "UnknownTaskError": "errors",
    "verify_onnx": "export.verify",
    "export_onnx": "export.writer",
    "make_loss": "losses.factory",
    "ObservationDecoder": "networks.decoder",
    "ObservationEncoder": "networks.encoder",
    "MaskHook": "policies.hook",
    "MaskedQPolicy": "policies.q_policy",
    "MaskedPolicy": "policies.stochastic",
    "action_mask_spec": "tasks.registry",
    "list_tasks": "tasks.registry",
    "make": "tasks.registry",
    "register": "tasks.registry",
    "load": "training.runs.loading",
    "load_env": "training.runs.loading",
    "TrainResult": "training.trainer",
    "train": "training.trainer",
    "with_mask": "masking.transform",
    "with_missions": "missions.wrapper",
    "select_observations": "observations.wrapper",
    "Scenario": "missions.scenarios",
}

__all__ = sorted(_HOMES)
register_old_modules()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'torchspecs' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"torchspecs.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
