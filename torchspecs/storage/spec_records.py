"""An env's specs as plain data, so that a run opens without its simulator."""

import dataclasses
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import torch
from torchrl import data as specs
from torchrl.envs import EnvBase

from torchspecs.envs.preprocessing import Preprocessing
from torchspecs.errors import RunError
from torchspecs.observations.selection import SelectedObservations, Selection, selection_of
from torchspecs.spec.env_specs import EnvSpecs, missions_of, native_forms, preprocessing_of
from torchspecs.spec.groups import groups_of
from torchspecs.spec.native_form import NativeForm
from torchspecs.spec.parts import ActionPart
from torchspecs.torchrl.masking.action_spec import RULE, MaskedActionSpec, MaskInfo, mask_info

_SPECS = ("observation_spec", *(f"full_{x}_spec" for x in ("state", "action", "reward", "done")))


def record_specs(env: EnvBase) -> dict[str, Any]:
    """The specs of one env of the batch."""
    dependent = mask_info(env).dependent
    return {
        **{name: _record(getattr(env, name), len(env.batch_size)) for name in _SPECS},
        "selection": selection_of(env)._asdict(),
        "unmasked": sorted(mask_info(env).unmasked),
        "mask_source": mask_info(env).source_text,
        "idle_branches": mask_info(env).idle,
        "native": {name: _form_record(form) for name, form in native_forms(env).items()},
        "dependent": {name: [rule.name for rule in rules] for name, rules in dependent.items()},
        "preprocessing": preprocessing_of(env)._asdict(),
        "missions": {scenario: list(names) for scenario, names in missions_of(env).items()},
        "batch_dims": len(env.batch_size),
    }


def env_from_record(record: dict[str, Any], needs: Collection[str] = ()) -> EnvSpecs:
    """An env that has the recorded specs and no simulator.

    `needs` is the run's own code, which for an early record is the only sign of a rule.
    """
    try:
        built = {name: _rebuilt(record[name]) for name in _SPECS}
        native = {name: _form(each) for name, each in record.get("native", {}).items()}
        preprocessing = Preprocessing(**record.get("preprocessing", {}))
    except (KeyError, TypeError, AttributeError) as error:
        raise RunError(f"the checkpoint is damaged: cannot read its specs ({error!r}).") from error
    env = EnvSpecs(SimpleNamespace(device=torch.device("cpu"), batch_size=torch.Size(), **built))
    selection = Selection(**record["selection"])
    info = MaskInfo(unmasked=frozenset(record["unmasked"]), idle=record.get("idle_branches", False))
    env.observation_spec = SelectedObservations.of(built["observation_spec"], selection)
    env.full_action_spec = MaskedActionSpec.of(built["full_action_spec"], info)
    env.native = native or {name: _early_form(record, name, needs) for name in groups_of(env)}
    env.mission_names = record.get("missions", {})
    env.hook_batch_dims, env.preprocessing = record.get("batch_dims"), preprocessing
    return env


def _form_record(form: NativeForm) -> dict[str, Any]:
    parts = [dataclasses.asdict(part) for part in form.parts]
    return {**form._asdict(), "parts": parts, "starts": list(form.starts.items())}


def _form(record: dict[str, Any]) -> NativeForm:
    parts = tuple(ActionPart(**part) for part in record["parts"])
    return NativeForm(**{**record, "parts": parts, "starts": dict(record["starts"])})


def _early_form(record: dict[str, Any], group: str, needs: Collection[str]) -> NativeForm:
    """What a record that has no "native" still says about the mask."""
    sources = (record.get("mask_source") or "").split(" and ")
    has_rule = ("rule" in needs or RULE in sources) and group not in record["unmasked"]
    source = next((text for text in sources if text != RULE and "; " not in text), None)
    return NativeForm(source=source or None, rules=("rule",) * has_rule)


def _record(spec: Any, batch_ndim: int) -> dict[str, Any]:
    shape = list(spec.shape[batch_ndim:])
    if isinstance(spec, specs.Composite | specs.StackedComposite):
        entries = {
            name: _record(child, batch_ndim)
            for name, child in spec.items()
            if child is not None and not isinstance(child, specs.NonTensor)
        }
        return {"kind": "composite", "shape": shape, "entries": entries}
    spec = spec[(0,) * batch_ndim] if batch_ndim else spec
    leaf = {"shape": shape, "dtype": str(spec.dtype).removeprefix("torch.")}
    if isinstance(spec, specs.MultiOneHot):
        return {**leaf, "kind": "multi_one_hot", "sizes": [int(n) for n in spec.nvec]}
    if isinstance(spec, specs.OneHot):
        return {**leaf, "kind": "one_hot"}
    if isinstance(spec, specs.MultiCategorical):
        return {**leaf, "kind": "multi_categorical", "sizes": spec.nvec.expand(shape).tolist()}
    if isinstance(spec, specs.Binary):
        return {**leaf, "kind": "binary"}
    if isinstance(spec, specs.Categorical):
        return {**leaf, "kind": "categorical", "size": int(spec.space.n)}
    if isinstance(spec, specs.Bounded):
        return {**leaf, "kind": "bounded", "low": _bound(spec.low), "high": _bound(spec.high)}
    return {**leaf, "kind": "unbounded"}


def _bound(values: torch.Tensor) -> Any:
    distinct = values.unique()
    return distinct.item() if len(distinct) == 1 else values.tolist()


def _rebuilt(record: dict[str, Any]) -> specs.TensorSpec:
    kind, shape = record["kind"], torch.Size(record["shape"])
    if kind == "composite":
        entries = {name: _rebuilt(child) for name, child in record["entries"].items()}
        return specs.Composite(entries, shape=shape, device="cpu")
    common = {"shape": shape, "dtype": vars(torch)[record["dtype"]], "device": "cpu"}
    if kind == "multi_one_hot":
        return specs.MultiOneHot(record["sizes"], **common)
    if kind == "one_hot":
        return specs.OneHot(shape[-1], **common)
    if kind == "multi_categorical":
        return specs.MultiCategorical(torch.tensor(record["sizes"]), **common)
    if kind == "binary":
        return specs.Binary(**common)
    if kind == "categorical":
        return specs.Categorical(record["size"], **common)
    if kind == "bounded":
        ends = (torch.tensor(record[end], dtype=common["dtype"]) for end in ("low", "high"))
        return specs.Bounded(*(end.expand(shape) for end in ends), **common)
    return specs.Unbounded(**common)
