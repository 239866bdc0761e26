"""The `Spec` of a checkpoint."""  # TRANSITION

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torchspecs.spec.native_form import NativeForm
from torchspecs.spec.records import from_record
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.masking.action_spec import RULE


def stored_spec(content: dict[str, Any]) -> Spec:
    record = content["specs"]
    spec = from_record(record)
    forms = {name: _early_form(record, name, content["needs"]) for name in spec.groups}
    return replace(spec, native=spec.native or forms)


def _early_form(record: dict[str, Any], group: str, needs: Collection[str]) -> NativeForm:
    """What a record that has no "native" still says about the mask."""
    sources = (record.get("mask_source") or "").split(" and ")
    has_rule = ("rule" in needs or RULE in sources) and group not in record["unmasked"]
    source = next((text for text in sources if text != RULE and "; " not in text), None)
    return NativeForm(source=source or None, rules=("rule",) * has_rule)
