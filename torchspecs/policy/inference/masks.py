"""Reads the mask and the bounds that are given to `act`, or says that they are missing."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchspecs.envs.codecs import Shape
from torchspecs.errors import MaskShapeError, MaskValueError, NoLegalActionError, SetupError
from torchspecs.kernels.branch_arrays import all_true, branch_arrays
from torchspecs.masks import forms
from torchspecs.masks.constraints import Constraints, idled, narrow_joint
from torchspecs.masks.discovery.request import MaskRequest
from torchspecs.masks.discovery.rows import rows_of
from torchspecs.masks.forms import LAYOUTS, Layout, MaskReader, RawMasks, marginals, tables_that_fit
from torchspecs.masks.layouts import MisfitError, numbers
from torchspecs.policy.actor import Actor
from torchspecs.policy.inference.entries import find
from torchspecs.policy.inference.observations import Tensors
from torchspecs.simulators.gym.action_wrappers import RenumberedReader
from torchspecs.spec.actions import bounds_of
from torchspecs.spec.branches import empty_branches

_FLAT = (None, forms.FLAT, forms.ROWS, forms.RESHAPED)
_LISTS = (forms.INDICES, forms.PADDED, forms.COMBINATIONS)
_MOST_ROWS_IN_NUMPY = 256
_OPT_OUT = "If every action is allowed, pass mask=False."


class LimitReader:
    """For one group. A mask is read in the form that the env gave it in training."""

    def __init__(self, actor: Actor) -> None:
        group = actor.group
        native = actor.native
        self._group = group
        self._native = native
        self._idle = actor.narrowing.idle
        self._layout = LAYOUTS.get(native.layout or "")
        self._parts = native.parts or group.parts
        self._named_mask = "mask" in (native.source or "mask").lower()
        env_keys = actor.narrowing.env_keys
        # A PettingZoo env without a mask has one in its specs all the same.
        may_have_masked = group.mask_key in env_keys and not (native.complete or actor.unmasked)
        self._needs_mask = bool(native.source) or may_have_masked
        self._needs_joint = group.joint_key in env_keys and not actor.unmasked
        self._needs_bounds = group.bounds_key in env_keys
        # Where an observation may hold the env's mask.
        self._paths = [native.path] if native.path else []
        if not native.is_named:
            self._paths.append(("action_mask",))
        if native.set_aside:
            self._paths = []

    def masks(self, observation: object, mask: object, form: str | None, leading: Shape) -> Tensors:
        """The `[rows, sum(branches)]` mask, and the `[rows, *branches]` joint mask if any."""
        group = self._group
        native = self._native
        if not group.branches:
            if mask is not None and mask is not False:
                raise SetupError(
                    f"{group} has no discrete actions to mask. Limit continuous ones with"
                    " bounds=(low, high)."
                )
            return {}
        if mask is False:
            return self._all_allowed(leading)
        if type(mask) is not ndarray:
            self._refuse_a_holder(mask)
        if form and not (type(form) is str and form in forms.FORMS):
            form = MaskRequest(mask_form=form).mask_form
        observed = self._observed_mask(observation)
        if mask is None and (native.rules or (self._needs_mask and observed is None)):
            raise self._missing(is_observed=observed is not None)
        masks = []
        if observed is not None and observed is not mask:
            asked = form if mask is None else None
            name = "the observation's mask"
            masks.append(self._rows(observed, asked, self._layout, leading, name))
        if mask is not None:
            layout = self._layout
            if native.joint_rule and not (layout and layout.joint):
                layout = None
            masks.append(self._rows(mask, form, layout, leading, "`mask`"))
            if native.form == "forbidden" and not form:
                self._require_polarity(masks)
        may_be_joint = masks[-1:] if native.joint_rule else masks
        if self._needs_joint and not any(each.ndim > 2 for each in may_be_joint):
            raise MaskShapeError(
                "this policy was trained under a joint mask, over combinations of branches, and"
                f" got one mask per branch. Pass one of shape {list(group.branches)}, with"
                f' mask_form="joint". {_OPT_OUT}'
            )
        return self._combined(masks, leading) if masks else self._all_allowed(leading)

    def bounds(self, bounds: object, leading: Shape) -> Tensors:
        """The `[rows, continuous_size, 2]` bounds, within the action spec's, if any apply."""
        spec = self._group.spec
        if not self._needs_bounds and (bounds is None or bounds is False):
            return {}
        if bounds is None:
            raise SetupError(
                "this policy was trained under a Bounds rule of the env, which it does not hold."
                " Pass what that gives: act(observation, bounds=(low, high)). For the action"
                " space's own bounds, pass bounds=False."
            )
        if not spec.continuous_size:
            raise SetupError(f"{self._group} has no continuous actions. Leave out `bounds`.")
        if bounds is False:
            bounds = (spec.low, spec.high)
        given = [numbers(end) for end in bounds] if isinstance(bounds, tuple | list) else []
        ends = [end for end in given if end is not None and not np.isnan(end).any()]
        if not len(given) == len(ends) == 2:
            raise MaskValueError(
                f"bounds is {bounds!r:.80}; expected the pair `(low, high)`, with no NaN. Use inf"
                " for an open end."
            )
        shape = (*leading, spec.continuous_size)
        if any(end.shape != shape[len(shape) - end.ndim :] for end in ends):
            raise MaskShapeError(
                f"the bounds have the shapes {[list(end.shape) for end in ends]}; expected"
                f" {list(shape)}, with one entry per continuous dimension, or a number."
            )
        low = np.broadcast_to(np.maximum(ends[0], spec.low), shape)
        high = np.broadcast_to(np.minimum(ends[1], spec.high), shape)
        if (low > high).any():
            raise NoLegalActionError(
                f"the bounds {bounds!r:.80} allow no value. Keep low at or below high, and let them"
                f" overlap those of the action space, {spec.low!r:.60} to {spec.high!r:.60}."
            )
        pairs = np.stack([low, high], -1).reshape(-1, spec.continuous_size, 2)
        return {self._group.bounds_key: torch.from_numpy(pairs).to(bounds_of(spec).dtype)}

    def _all_allowed(self, leading: Shape) -> Tensors:
        mask = np.ones((math.prod(leading), self._group.spec.mask_size), bool)
        return {self._group.mask_key: torch.from_numpy(mask)}

    def _observed_mask(self, observation: object) -> object:
        for path in () if type(observation) is ndarray else self._paths:
            mask = find(observation, path)
            if mask is not None:
                return mask
        return None

    def _refuse_a_holder(self, mask: object) -> None:
        """Raise for the method or the info that the mask is in."""
        if callable(mask):
            raise SetupError("`mask` is a function. Call it, and pass what it returns.")
        source = self._native.source or ""
        name = source.removeprefix('info["').removesuffix('"]')
        if source.startswith("info[") and isinstance(mask, Mapping) and name in mask:
            raise SetupError(f"`mask` is the whole info. Pass {source}.")

    def _missing(self, *, is_observed: bool) -> SetupError:
        native = self._native
        if not native.rules:
            source = f", {native.source}" if native.source else ""
            return SetupError(
                f"this policy was trained under the env's mask{source}, and got none. Pass it"
                f" after the observation, as in act(observation, mask). {_OPT_OUT}"
            )
        names = ", ".join(map(repr, native.rules))
        wider = " The observation's mask is wider than that." if is_observed else ""
        verb = f"and {native.source} both allow" if native.source and not is_observed else "allows"
        return SetupError(
            f"this policy was trained under the env's rule {names}, which it does not hold."
            f"{wider} Pass what the rule {verb}: act(observation, mask). {_OPT_OUT}"
        )

    def _require_polarity(self, masks: list[ndarray]) -> None:
        if self._native.rules or not np.array_equal(masks[0], masks[-1]):
            raise MaskShapeError(
                "the env's own mask marks what is forbidden, and `mask` need not be that one. Say"
                ' what True means in it: pass mask_form="allowed" or mask_form="forbidden".'
            )

    def _rows(
        self, value: object, asked: str | None, layout: Layout | None, leading: Shape, name: str
    ) -> ndarray:
        """New bools: a flat mask or a joint one for each row. `asked` is the caller's form."""
        if self._native.renumbering and not asked:
            return self._renumbered(value, leading, name)
        size = self._group.spec.mask_size
        form = asked or self._native.form
        if form != self._native.form:
            layout = None
        if layout in _FLAT and form in (None, "allowed", "forbidden"):
            # The usual mask has one reading, so a batch of those need not be split.
            array = value if type(value) is ndarray else numbers(value)
            if array is not None and array.shape == (*leading, size):
                allowed = array.astype(bool, order="C")
                is_no_list = layout or form or self._named_mask
                if array.dtype == bool or (is_no_list and all_true(allowed == array)):
                    return (~allowed if form == "forbidden" else allowed).reshape(-1, size)
        if leading and layout is None and isinstance(value, list):
            value = self._with_branches_joined(value, leading, name)
        rows = [self._one(row, asked, layout, name) for row in _split(value, leading, name)]
        if len({row.shape for row in rows}) > 1:
            raise MaskShapeError(f"{name} is a joint mask in some rows only. Use one form for all.")
        return np.stack(rows) if rows else np.zeros((0, size), bool)

    def _renumbered(self, value: object, leading: Shape, name: str) -> ndarray:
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

    def _with_branches_joined(self, value: list, leading: Shape, name: str) -> object:
        """One array for a list with a batch of masks per branch, as Unity gives; else `value`."""
        expected = [(*leading, size) for size in self._group.branches]
        if [getattr(each, "shape", None) for each in value] != expected:
            return value
        if len(value) == leading[0] > 1 and len(set(expected)) == 1:
            raise MaskShapeError(
                f"{name} is a list of {len(value)} arrays, which may be one per row or one per"
                " branch. Pass the branches as a tuple, or the rows as one array."
            )
        return np.concatenate([numbers(each) for each in value], -1)

    def _one(self, value: object, asked: str | None, layout: Layout | None, name: str) -> ndarray:
        """One row, in the `layout` of training or else in the only one that fits."""
        if value is None:
            raise SetupError(f"{name} is None in one row of the batch. Give a mask for each.")
        parts = self._parts
        form = asked or self._native.form
        subject = f"{name} has"
        reader = MaskReader(parts, form, name, named_mask=self._named_mask, subject=subject)
        if layout is None:
            return reader.read([value])[0]
        with suppress(MisfitError):
            allowed = layout.read(value, parts, form == "forbidden")
            if layout in _LISTS and not asked:
                self._require_list(value, allowed, layout, name)
            return allowed
        other = MaskReader(parts, None, name, named_mask=True, subject=subject)
        if form == "forbidden" or not other.readings(value):
            reader.layout = None if layout in _FLAT else layout  # None adds advice on forms.
            raise reader.misfit(value)
        return other.read([value])[0]

    def _require_list(self, value: object, allowed: ndarray, layout: Layout, name: str) -> None:
        """Raise for a table of 0 and 1 that happens to read as a list of actions too."""
        branches = self._group.branches
        count = _count(value)
        repeats = count != np.count_nonzero(allowed) * (len(branches) if layout.joint else 1)
        has_a_tables_size = count in (sum(branches), math.prod(branches))
        is_doubtful = has_a_tables_size and (self._native.rules or repeats)
        if is_doubtful and tables_that_fit(value, self._parts):
            raise MaskShapeError(
                f"{name} has {value!r:.80}, which can be read in more than one way. Say which:"
                f' pass mask_form="{self._native.form or layout.form}" for {layout.meaning}, as in'
                ' training, or mask_form="allowed" for one entry per action.'
            )

    def _combined(self, masks: list[ndarray], leading: Shape) -> Tensors:
        """What one or two masks both allow. An empty branch raises, or idles."""
        group = self._group
        first = masks[0]
        if first.ndim == masks[-1].ndim == 2 and 0 < len(first) <= _MOST_ROWS_IN_NUMPY:
            both = first & masks[1] if len(masks) > 1 else first
            if branch_arrays(group.branches, len(first)).none_is_empty(both):
                return {group.mask_key: torch.from_numpy(both)}
        flat = [marginals(each) if each.ndim > 2 else each for each in masks]
        tables = [each for each in masks if each.ndim > 2]
        mask: Tensor | None
        mask = torch.from_numpy(flat[0] & flat[-1])
        joint = None
        if tables:
            table = torch.from_numpy(tables[0] & tables[-1])
            mask, joint = narrow_joint(mask, table, group.branches)
        if self._idle:
            given = Constraints(torch.from_numpy(flat[0]))
            mask, joint, _ = idled(group, Constraints(mask, joint), given)
        assert mask is not None
        for row, branch in empty_branches(mask, group.branches).nonzero().tolist():
            subject = "`mask` and the observation's mask allow" if masks[1:] else "the mask allows"
            where = "" if tables else group.describe_branch(branch)
            in_batch = ""
            if leading:
                where += f" in row {', '.join(map(str, np.unravel_index(row, leading)))}"
                in_batch = ", or in a batch allow everything in its row"
            raise NoLegalActionError(
                f"{subject} no action{where}. Do not ask an agent that is done or waiting"
                f'{in_batch}. If True marks what is forbidden, pass mask_form="forbidden".'
            )
        if joint is None:
            return {group.mask_key: mask}
        return {group.mask_key: mask, group.joint_key: joint}


def _split(value: object, leading: Shape, name: str) -> RawMasks:
    """One mask per row."""
    if not leading:
        return [value]
    if isinstance(value, ndarray) and value.dtype == object:
        value = value.tolist()
    # A vector env's `call` gives one mask per env in a tuple, where `rows_of` expects parts.
    if isinstance(value, tuple) and not all(_is_batched(item, leading) for item in value):
        value = list(value)
    # Rows of tuples or dicts keep their types, which an array would lose.
    rows = value if isinstance(value, list) and len(value) == leading[0] else None
    if rows is not None and all(isinstance(row, Collection) for row in rows):
        return [one for row in rows for one in _split(row, leading[1:], name)]
    try:
        return rows_of(value, leading, name)
    except MaskShapeError:
        array = numbers(value)
        found = f"{value!r:.60}" if array is None else f"shape {list(array.shape)}"
        raise MaskShapeError(
            f"{name} has {found}, and the observation is a batch of shape {list(leading)}. Give one"
            " mask for each observation."
        ) from None


def _is_batched(part: object, leading: Shape) -> bool:
    return part is None or getattr(part, "ndim", 0) > len(leading)


def _count(value: object) -> int:
    """How many numbers are in nested collections."""
    array = numbers(value)
    if array is not None:
        return array.size
    if isinstance(value, Mapping):
        value = list(value.values())
    return sum(map(_count, value)) if isinstance(value, list | tuple) else 0
