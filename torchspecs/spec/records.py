"""A `Spec` as built-in types, so that a run opens without its simulator."""

import dataclasses
from typing import Any

import torch
from torchrl import data as specs

from torchspecs.errors import RunError
from torchspecs.observations.selection import Selection
from torchspecs.spec.native_form import NativeForm
from torchspecs.spec.parts import ActionPart
from torchspecs.spec.spec import Masking, Preprocessing, Spec

Record = dict[str, Any]
# The fields of `Spec` that hold tensor specs, and their names in a record.
_TENSOR_SPECS = {
    "observation_spec": "observation_spec",
    "state_spec": "full_state_spec",
    "action_spec": "full_action_spec",
    "reward_spec": "full_reward_spec",
    "done_spec": "full_done_spec",
}


def as_record(spec: Spec) -> Record:
    """What `from_record` reads. It holds no code, so of a rule it has only the name."""
    masking = spec.masking
    return {
        **{name: _record(getattr(spec, field)) for field, name in _TENSOR_SPECS.items()},
        "selection": spec.selection._asdict(),
        "unmasked": sorted(masking.unmasked),
        "mask_source": masking.source,
        "idle_branches": masking.idle,
        "native": {name: _form_record(form) for name, form in spec.native.items()},
        "dependent": {name: list(names) for name, names in masking.dependent_names.items()},
        "preprocessing": spec.preprocessing._asdict(),
        "missions": {scenario: list(names) for scenario, names in spec.mission_names.items()},
        "batch_dims": spec.hook_batch_dims,
    }


def from_record(record: Record) -> Spec:
    """The recorded spec, on the CPU."""
    try:
        masking = Masking(
            is_wrapped=True,
            source=record.get("mask_source"),
            unmasked=frozenset(record["unmasked"]),
            idle=record.get("idle_branches", False),
            dependent_names=record.get("dependent", {}),
        )
        return Spec(
            **{field: _rebuilt(record[name]) for field, name in _TENSOR_SPECS.items()},
            device=torch.device("cpu"),
            native={name: _form(each) for name, each in record.get("native", {}).items()},
            selection=Selection(**record["selection"]),
            mission_names=record.get("missions", {}),
            preprocessing=Preprocessing(**record.get("preprocessing", {})),
            masking=masking,
            hook_batch_dims=record.get("batch_dims"),
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise RunError(f"the checkpoint is damaged: cannot read its specs ({error!r}).") from error


def _form_record(form: NativeForm) -> Record:
    parts = [dataclasses.asdict(part) for part in form.parts]
    return {**form._asdict(), "parts": parts, "starts": list(form.starts.items())}


def _form(record: Record) -> NativeForm:
    parts = tuple(ActionPart(**part) for part in record["parts"])
    return NativeForm(**{**record, "parts": parts, "starts": dict(record["starts"])})


def _record(spec: specs.TensorSpec) -> Record:
    shape = list(spec.shape)
    if isinstance(spec, specs.Composite | specs.StackedComposite):
        entries = {
            name: _record(child)
            for name, child in spec.items()
            if child is not None and not isinstance(child, specs.NonTensor)
        }
        return {"kind": "composite", "shape": shape, "entries": entries}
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


def _rebuilt(record: Record) -> specs.TensorSpec:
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
