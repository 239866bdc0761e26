"""What each name in a pickle of the first two releases stands for.

A public name is today's object. An inner class is a `Holder`, which only keeps its state until
`restore_old_state` builds today's policy from it.
"""

import importlib
import sys
from functools import cache
from typing import Any, NoReturn, Self

from torch import Tensor, nn
from torchrl.data import Composite, TensorSpec

import torchspecs
from torchspecs._pickling import loads_with
from torchspecs.errors import RunError
from torchspecs.masks.rules import Rule
from torchspecs.observations.layer import UnderOldNames
from torchspecs.storage.migrations.modules import add_old_module
from torchspecs.torchrl.masking.action_spec import MaskedActionSpec, MaskInfo

# By old module, the classes and functions whose state is all that counts.
_HELD = {
    "actions.groups": "Group",
    "actions.history": "History",
    "envs.masks.request": "Suspect",
    "losses.advantage": "DecisionGAE",
    "losses.critics": "_WideCritic",
    "losses.dqn": "MaskedDQNLoss",
    "losses.mixers": "DefaultMixing GivenMixing Mixing",
    "losses.ppo": "GroupPPOLoss",
    "losses.sac": "MaskedSACLoss",
    "losses.shaped_value": "ShapedCritic _Value",
    "losses.state_value": "DefaultCritic OwnCritic _WideCritic",
    "losses.team": "DampedMixing DefaultMixing GivenMixing MaskedQMixLoss MaskedVDNLoss",
    "masking.action_spec": "CurrentState",
    "masking.native_form": "NativeForm",
    "policies.actor": "Actor",
    "policies.base": "_note_other_weights",
    "policies.critic": "ReturnScale",
    "policies.env_specs": "EnvSpecs LostLimit",
    "policies.group_net": "GroupNet _follow_normalization _refuse_another_network",
    "policies.hook": "Narrowing",
    "policies.huge_bounds": "_follow_mark",
    "policies.networks": "DefaultNetwork",
    "policies.recurrent": "RecurrentNetwork",
    "tasks.gym": "_constructor",
    "training.algorithms.ppo": "StateValue",
    "training.algorithms.q_learning": "BestValue",
    "training.algorithms.sac": "SoftValue _QWithMemory",
    "wrappers.random_actions": "LiveState",
    "wrappers.selection": "Selection",
}
# The same for modules that may still exist. A name is supplied only where it has gone.
_HELD_IF_GONE = {
    "envs.preprocessing": "Preprocessing",
    "networks.decoder": "_ImageDecoder _VectorDecoder",
    "networks.encoder": "ImageEncoder",
    "networks.inputs": "CategoryLayer InputShapes VectorFeatures",
    "networks.mlp": "DefaultNetwork",
    "networks.normalization": "Normalizer RowStandardizer Standardizer",
    "networks.per_agent": "PerAgentModule PerAgentNetwork",
    "networks.recurrent": "RecurrentNetwork",
    "networks.shaped.base": "Context",
    "networks.shaped.board_layout": "Head",
    "networks.shaped.candidate": "_Attention",
    "networks.shaped.extra_actions": "ExtraActions",
    "networks.shaped.places": "FromPlaces PlaceEmbedding ToPlaces _fit_the_rows",
    "networks.shaped.row_layout": "Table",
    "networks.shaped.rows": "RowReader",
    "observations.image_layout": "ImageLayout",
    "observations.selection": "Selection",
}
# What must still run: a BenchMARL folder holds its task, and a user's module one of our encoders.
_MOVED_MODULES = {
    "tasks.envpool": "simulators.envpool.tasks",
    "tasks.gym": "simulators.gym.tasks",
    "tasks.navigation_shield": "simulators.vmas.navigation_shield",
    "tasks.openspiel": "simulators.openspiel.tasks",
    "tasks.pettingzoo": "simulators.pettingzoo.tasks",
    "tasks.rl4co": "simulators.rl4co.tasks",
    "tasks.smax": "simulators.smax.tasks",
    "tasks.vmas": "simulators.vmas.tasks",
}
_MOVED = {
    "ActionPart": "spec.parts:ActionPart",
    "CategoryLayer": "networks.inputs:CategoryLayer",
    "ImageLayout": "observations.image_layout:ImageLayout",
    "MaskRequest": "masks.discovery.request:MaskRequest",
    "Rule": "masks.rules:Rule",
    "VectorFeatures": "networks.inputs:VectorFeatures",
    "_ImageDecoder": "networks.decoder:_ImageDecoder",
    "_ImageEncoder": "networks.encoder:ImageEncoder",
    "_VectorDecoder": "networks.decoder:_VectorDecoder",
}


class Holder(nn.Module):
    """The state of an object whose class has gone. A named tuple's is in `fields`."""

    fields: tuple[Any, ...]

    def __new__(cls, *fields: object) -> Self:
        holder = super().__new__(cls)
        vars(holder)["fields"] = fields
        return holder

    def forward(self, *arguments: object, **options: object) -> NoReturn:
        raise RunError(
            f"this {type(self).__name__} was pickled by an earlier torchspecs, of whose objects"
            " only policies, hooks and the public networks still open. Build it anew, and load"
            " its state_dict."
        )


def fields_of(value: tuple[Any, ...] | Holder) -> tuple[Any, ...]:
    """The values of an old named tuple, whether or not its class still exists."""
    return value.fields if isinstance(value, Holder) else tuple(value)


class _SelectedObservations(Composite):
    """Its attribute "extra", or in the first release "notes", is the selection."""


class _MaskedActionSpec(MaskedActionSpec):
    """Inside one of TorchRL's modules, it goes on drawing under its `Dependent` rules."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("_groups", None)
        if "notes" in state:
            state["extra"] = state.pop("notes")
        self.__class__ = MaskedActionSpec
        self.__setstate__(state)


class _MaskInfo:
    """Keeps the fields that a draw needs. No env updates a pickled spec's current state."""

    def __new__(  # type: ignore[misc]
        cls,
        current: object,
        dependent: dict[str, list[Rule]],
        unmasked: frozenset[str],
        stateless: bool = False,
        *others: object,
    ) -> MaskInfo:
        return MaskInfo(dependent=dependent, unmasked=unmasked, stateless=stateless)


class _UnderOldNames(UnderOldNames):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = UnderOldNames  # type: ignore[assignment]
        UnderOldNames.__init__(self, state["_rule"], state["_old_names"])


def _restored_rule(kind: type[Rule], data: bytes, networks: list[nn.Module]) -> Rule:
    return kind(loads_with(data, networks))


def _update_mask(spec: TensorSpec, current: object, mask: Tensor | None) -> None:
    type(spec).update_mask(spec, mask)


_CONVERTED = {
    "Doubt": int,
    "MaskInfo": _MaskInfo,
    "MaskNotes": _MaskInfo,
    "MaskedActionSpec": _MaskedActionSpec,
    "MaskedActions": _MaskedActionSpec,
    "SelectedObservations": _SelectedObservations,
    "_UnderOldNames": _UnderOldNames,
    "_restored": _restored_rule,
    "_update_mask": _update_mask,
}
_CONVERTED_IF_GONE = {
    "observations.selection": "SelectedObservations",
    "observations.transform": "_UnderOldNames",
}


def find(module: str, name: str) -> object:
    """What `torchspecs.<module>.<name>` stands for in an old pickle."""
    supply_gone_names()
    if name in _HELD.get(module, "").split():
        return _holder_class(name)
    if module in _MOVED_MODULES:
        return getattr(importlib.import_module(f"torchspecs.{_MOVED_MODULES[module]}"), name)
    if name in torchspecs.__all__:
        return getattr(torchspecs, name)
    if name in _CONVERTED:
        return _CONVERTED[name]
    if name in _MOVED:
        home, _, new_name = _MOVED[name].partition(":")
        return getattr(importlib.import_module(f"torchspecs.{home}"), new_name)
    raise AttributeError(f"module 'torchspecs.{module}' has no attribute {name!r}")


@cache
def _holder_class(name: str) -> type[Holder]:
    return type(name, (Holder,), {"__module__": __name__})


@cache
def supply_gone_names() -> None:
    """Every old policy names a module that has gone before it names any of these."""
    for module, names in _HELD_IF_GONE.items():
        for name in names.split():
            _namespace(module).setdefault(name, _holder_class(name))
    for module, name in _CONVERTED_IF_GONE.items():
        _namespace(module).setdefault(name, _CONVERTED[name])


def _namespace(module: str) -> dict[str, object]:
    try:
        return vars(importlib.import_module(f"torchspecs.{module}"))
    except ModuleNotFoundError as error:
        if error.name != f"torchspecs.{module}":
            raise
        return vars(sys.modules.get(error.name) or add_old_module(module))
