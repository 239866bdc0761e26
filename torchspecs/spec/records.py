"""A `Spec` as built-in types, so that a run opens without its simulator."""

import dataclasses
from typing import Any

import torch
from torchrl import data as specs

from torchspecs.errors import RunError
from torchspecs.observations.selection import Selection
from torchspecs.spec.native_form import NativeForm
from torchspecs.spec.parts import ActionPart
from torchspecs.spec.spec import TENSOR_SPECS, LostLimit, Masking, Preprocessing, Spec

Record = dict[str, Any]


def as_record(spec: Spec) -> Record:
    """What a run folder holds. It has no code, so of a rule it has only the name."""
    tensors = {_name_in_record(name): _record(getattr(spec, name)) for name in TENSOR_SPECS}
    return tensors | _layers_record(spec)


def from_record(record: Record) -> Spec:
    """The spec of `as_record`, on the CPU."""
    try:
        tensors = {name: _rebuilt(record[_name_in_record(name)]) for name in TENSOR_SPECS}
        return _with_layers(Spec(**tensors, device=torch.device("cpu")), record)
    except (KeyError, TypeError, AttributeError) as error:
        raise RunError(f"the checkpoint is damaged: cannot read its specs ({error!r}).") from error


def pickle_record(spec: Spec) -> Record:
    """What a policy saved whole holds: TorchRL's own specs as they are, and all but the rules."""
    masking = spec.masking
    return {
        **_layers_record(spec),
        "tensors": {name: getattr(spec, name) for name in TENSOR_SPECS},
        "device": spec.device,
        "reads_history": masking.reads_history,
        "sorted_actions": sorted(masking.sorted_actions),
        "lost": {name: [tuple(one) for one in own] for name, own in masking.lost.items()},
    }


def from_pickle_record(record: Record) -> Spec:
    """The spec of `pickle_record`."""
    spec = _with_layers(Spec(**record["tensors"], device=record["device"]), record)
    masking = dataclasses.replace(
        spec.masking,
        reads_history=record["reads_history"],
        sorted_actions=frozenset(record["sorted_actions"]),
        lost={name: [LostLimit(*one) for one in own] for name, own in record["lost"].items()},
    )
    return dataclasses.replace(spec, masking=masking)


def _name_in_record(field: str) -> str:
    return field if field == "observation_spec" else f"full_{field}"


def _layers_record(spec: Spec) -> Record:
    masking = spec.masking
    return {
        "selection": spec.selection._asdict(),
        "unmasked": sorted(masking.unmasked),
        "mask_source": masking.source,
        "idle_branches": masking.idle,
        "native": {name: _form_record(form) for name, form in spec.native.items()},
        "dependent": {name: list(names) for name, names in masking.dependent_names.items()},
        "preprocessing": spec.preprocessing._asdict(),
        "missions": {scenario: list(names) for scenario, names in spec.mission_names.items()},
        "batch_dims": spec.hook_batch_dims,
        "knows_wrappers": spec.knows_wrappers,
    }


def _with_layers(spec: Spec, record: Record) -> Spec:
    masking = Masking(
        is_wrapped=True,
        source=record["mask_source"],
        unmasked=frozenset(record["unmasked"]),
        idle=record["idle_branches"],
        dependent_names=record["dependent"],
    )
    return dataclasses.replace(
        spec,
        native={name: _form(each) for name, each in record["native"].items()},
        selection=Selection(**record["selection"]),
        mission_names=record["missions"],
        preprocessing=Preprocessing(**record["preprocessing"]),
        masking=masking,
        hook_batch_dims=record["batch_dims"],
        knows_wrappers=record["knows_wrappers"],
    )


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


def _bound(values: torch.Tensor) -> object:
    distinct = values.unique()
    return distinct.item() if len(distinct) == 1 else values.tolist()


def _rebuilt(record: Record) -> specs.TensorSpec:
    kind = record["kind"]
    shape = torch.Size(record["shape"])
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
