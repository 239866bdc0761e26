"""Reads the mask that is given to `act`, or says that it is missing."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from torchspecs.errors import MaskShapeError, NoLegalActionError, SetupError
from torchspecs.kernels.branch_arrays import all_true, branch_arrays
from torchspecs.masks import forms
from torchspecs.masks.constraints import Constraints, idled, narrow_joint
from torchspecs.masks.discovery.request import MaskRequest
from torchspecs.masks.discovery.rows import rows_of
from torchspecs.masks.forms import LAYOUTS, Layout, MaskReader, marginals, tables_that_fit
from torchspecs.masks.layouts import MisfitError, numbers
from torchspecs.policy.actor import Actor
from torchspecs.policy.inference.entries import Shape, find
from torchspecs.simulators.gym.action_wrappers import RenumberedReader
from torchspecs.spec.branches import empty_branches

_FLAT = (None, forms.FLAT, forms.ROWS, forms.RESHAPED)
_LISTS = (forms.INDICES, forms.PADDED, forms.COMBINATIONS)
_MOST_QUICK_ROWS = 256
_OPT_OUT = "If every action is allowed, pass mask=False."


class GivenMasks:
    """For one group. A mask is read in the form that the env gave it in training."""

    def __init__(self, actor: Actor) -> None:
        self._group, self._native = group, native = actor.group, actor.native
        self._idle, self._layout = actor.narrowing.idle, LAYOUTS.get(native.layout or "")
        self._parts, env_keys = native.parts or group.parts, actor.narrowing.env_keys
        self._needs_joint = group.joint_key in env_keys and not actor.unmasked
        # A PettingZoo env without a mask has one in its specs all the same.
        may_mask = not native.complete and group.mask_key in env_keys and not actor.unmasked
        self._needed = bool(native.source) or may_mask
        usual = () if native.is_named else ("action_mask",)
        paths = [] if native.set_aside else [native.path, usual]
        self._paths = list(dict.fromkeys(filter(None, paths)))
        self._named_mask = "mask" in (native.source or "mask").lower()

    def read(self, observation: Any, mask: Any, form: Any, leading: Shape) -> list[ndarray]:
        """The `[rows, sum(branches)]` mask, then the `[rows, *branches]` joint mask if any."""
        group, native = self._group, self._native
        if not group.branches:
            if mask is not None and mask is not False:
                raise SetupError(
                    f"{group} has no discrete actions to mask. Limit continuous ones with"
                    " bounds=(low, high)."
                )
            return []
        if mask is False:
            return [np.ones((math.prod(leading), group.spec.mask_size), bool)]
        if type(mask) is not ndarray:
            self._refuse_a_holder(mask)
        form = form and MaskRequest(mask_form=form).mask_form
        own = None
        for path in () if type(observation) is ndarray else self._paths:
            own = find(observation, path) if own is None else own
        if mask is None and (native.rules or (self._needed and own is None)):
            raise self._missing(own is not None)
        masks = []
        if own is not None and own is not mask:
            own_form = form if mask is None else None
            masks.append(self._rows(own, own_form, self._layout, leading, "the observation's mask"))
        if mask is not None:
            is_own = not native.joint_rule or (self._layout and self._layout.joint)
            masks.append(
                self._rows(mask, form, self._layout if is_own else None, leading, "`mask`")
            )
            if native.form == "forbidden" and not form:
                self._require_polarity(masks)
        judged = masks[-1:] if native.joint_rule else masks
        if self._needs_joint and not any(each.ndim > 2 for each in judged):
            raise MaskShapeError(
                "this policy was trained under a joint mask, over combinations of branches, and"
                f" got one mask per branch. Pass one of shape {list(group.branches)}, with"
                f' mask_form="joint". {_OPT_OUT}'
            )
        return self._combined(masks, leading) if masks else self.read(None, False, None, leading)

    def _refuse_a_holder(self, mask: Any) -> None:
        """Raise for the method or the info that the mask is in."""
        if callable(mask):
            raise SetupError("`mask` is a function. Call it, and pass what it returns.")
        source = self._native.source or ""
        from_info = isinstance(mask, Mapping) and source.startswith("info[")
        if from_info and source.removeprefix('info["').removesuffix('"]') in mask:
            raise SetupError(f"`mask` is the whole info. Pass {source}.")

    def _missing(self, has_own: bool) -> SetupError:
        native = self._native
        if native.rules:
            own = " The observation's mask is wider than that." * has_own
            names, verb = ", ".join(map(repr, native.rules)), "allows"
            if native.source and not has_own:
                verb = f"and {native.source} both allow"
            return SetupError(
                f"this policy was trained under the env's rule {names}, which it does not hold."
                f"{own} Pass what the rule {verb}: act(observation, mask). {_OPT_OUT}"
            )
        source = f", {native.source}" if native.source else ""
        return SetupError(
            f"this policy was trained under the env's mask{source}, and got none. Pass it"
            f" after the observation, as in act(observation, mask). {_OPT_OUT}"
        )

    def _require_polarity(self, masks: list[ndarray]) -> None:
        if self._native.rules or not np.array_equal(masks[0], masks[-1]):
            raise MaskShapeError(
                "the env's own mask marks what is forbidden, and `mask` need not be that one. Say"
                ' what True means in it: pass mask_form="allowed" or mask_form="forbidden".'
            )

    def _rows(
        self, value: Any, asked: str | None, layout: Layout | None, leading: Shape, name: str
    ) -> ndarray:
        """New bools: a flat mask or a joint one for each row. `asked` is the caller's form."""
        if self._native.renumbering and not asked:
            return self._renumbered(value, leading, name)
        form, size = asked or self._native.form, self._group.spec.mask_size
        layout = layout if form == self._native.form else None
        if layout in _FLAT and form in (None, "allowed", "forbidden"):
            array = value if type(value) is ndarray else numbers(value)
            if array is not None and array.shape == (*leading, size):
                allowed, sure = array.astype(bool), layout or form or self._named_mask
                if array.dtype == bool or (sure and all_true(allowed == array)):
                    return (~allowed if form == "forbidden" else allowed).reshape(-1, size)
        if leading and layout is None and self._is_by_branch(value, leading, name):
            value = np.concatenate([numbers(each) for each in value], -1)
        rows = [self._one(row, asked, layout, name) for row in _split(value, leading, name)]
        if len({row.shape for row in rows}) > 1:
            raise MaskShapeError(f"{name} is a joint mask in some rows only. Use one form for all.")
        return np.stack(rows) if rows else np.zeros((0, size), bool)

    def _renumbered(self, value: Any, leading: Shape, name: str) -> ndarray:
        """The simulator's own masks, in the numbers of the wrapper that the policy acts through."""
        native = self._native
        if native.rules and name == "`mask`":
            raise MaskShapeError(
                "the env's own mask is in other numbers than its rule's, since a wrapper renumbers"
                f" the actions. Take the entries {list(native.renumbering)!r:.80} of the former,"
                ' combine them with the rule\'s, and pass mask_form="allowed".'
            )
        source = native.source or "mask"
        reader = RenumberedReader(native.renumbering, native.simulator_choices, native.form, source)
        reader.inner.layout = self._layout
        return reader.read(_split(value, leading, name))

    def _is_by_branch(self, value: Any, leading: Shape, name: str) -> bool:
        """Whether this is a list with a batch of masks for each branch, as Unity gives."""
        expected = [(*leading, size) for size in self._group.branches]
        if not isinstance(value, list) or [getattr(v, "shape", None) for v in value] != expected:
            return False
        if len(value) == leading[0] > 1 and len(set(expected)) == 1:
            raise MaskShapeError(
                f"{name} is a list of {len(value)} arrays, which may be one per row or one per"
                " branch. Pass the branches as a tuple, or the rows as one array."
            )
        return True

    def _one(self, value: Any, asked: str | None, layout: Layout | None, name: str) -> ndarray:
        if value is None:
            raise SetupError(f"{name} is None in one row of the batch. Give a mask for each.")
        parts, form = self._parts, asked or self._native.form
        new_reader = partial(MaskReader, parts, source=name, subject=f"{name} has")
        reader = new_reader(form, named_mask=self._named_mask)
        if layout:
            with suppress(MisfitError):
                allowed = layout.read(value, parts, form == "forbidden")
                if layout in _LISTS and not asked:
                    self._require_list(value, allowed, layout, name)
                return allowed
            # Another form than in training is taken, if there is no doubt about what it means.
            other = new_reader(None, named_mask=True)
            if form == "forbidden" or not other.readings(value):
                reader.layout = None if layout in _FLAT else layout  # None adds advice on forms.
                raise reader.misfit(value)
            reader = other
        return reader.read([value])[0]

    def _require_list(self, value: Any, allowed: ndarray, layout: Layout, name: str) -> None:
        """Raise for a table of 0 and 1 that happens to read as a list of actions too."""
        branches, count = self._group.branches, _count(value)
        distinct = count == np.count_nonzero(allowed) * (len(branches) if layout.joint else 1)
        doubted = count in (sum(branches), math.prod(branches)) and (
            self._native.rules or not distinct
        )
        if doubted and tables_that_fit(value, self._parts):
            raise MaskShapeError(
                f"{name} has {value!r:.80}, which can be read in more than one way. Say which:"
                f' pass mask_form="{self._native.form or layout.form}" for {layout.meaning}, as in'
                ' training, or mask_form="allowed" for one entry per action.'
            )

    def _combined(self, masks: list[ndarray], leading: Shape) -> list[ndarray]:
        """What all of `masks` allow. An empty branch raises, or idles."""
        branches, first = self._group.branches, masks[0]
        if first.ndim == masks[-1].ndim == 2 and 0 < len(first) <= _MOST_QUICK_ROWS:
            both = first & masks[1] if masks[1:] else first
            if branch_arrays(branches, len(first)).none_is_empty(both):
                return [both]
        flat = [torch.from_numpy(marginals(each) if each.ndim > 2 else each) for each in masks]
        joint = [torch.from_numpy(each) for each in masks if each.ndim > 2]
        constraints = Constraints(flat[0] & flat[-1])
        if joint:
            constraints = Constraints(
                *narrow_joint(flat[0] & flat[-1], joint[0] & joint[-1], branches)
            )
        if self._idle:
            constraints = idled(self._group, constraints, Constraints(flat[0]))
        assert constraints.mask is not None
        if len(empty := empty_branches(constraints.mask, branches).nonzero()):
            row, branch = empty[0].tolist()
            where = "" if joint else self._group.describe_branch(branch)
            if leading:
                where += f" in row {', '.join(map(str, np.unravel_index(row, leading)))}"
            subject = "`mask` and the observation's mask allow" if masks[1:] else "the mask allows"
            in_batch = ", or in a batch allow everything in its row" * bool(leading)
            raise NoLegalActionError(
                f"{subject} no action{where}. Do not ask an agent that is done or waiting"
                f'{in_batch}. If True marks what is forbidden, pass mask_form="forbidden".'
            )
        return [each.numpy() for each in constraints if each is not None]


def _split(value: Any, leading: Shape, name: str) -> Any:
    """One mask per row."""
    if not leading:
        return [value]
    if isinstance(value, ndarray) and value.dtype == object:
        value = value.tolist()
    # A vector env's `call` gives one mask per env in a tuple, where `rows_of` expects parts.
    if isinstance(value, tuple) and not all(_is_batched(item, leading) for item in value):
        value = list(value)
    # Rows of tuples or dicts keep their types, which an array would lose.
    is_list = isinstance(value, list) and len(value) == leading[0]
    if is_list and all(isinstance(row, Collection) for row in value):
        return [one for row in value for one in _split(row, leading[1:], name)]
    try:
        return rows_of(value, leading, name)
    except MaskShapeError:
        array = numbers(value)
        found = f"{value!r:.60}" if array is None else f"shape {list(array.shape)}"
        raise MaskShapeError(
            f"{name} has {found}, and the observation is a batch of shape {list(leading)}. Give one"
            " mask for each observation."
        ) from None


def _is_batched(part: Any, leading: Shape) -> bool:
    return part is None or getattr(part, "ndim", 0) > len(leading)


def _count(value: Any) -> int:
    """How many numbers are in nested collections."""
    if (array := numbers(value)) is not None:
        return array.size
    items = value.values() if isinstance(value, Mapping) else value
    return sum(map(_count, items)) if isinstance(value, Mapping | list | tuple) else 0
