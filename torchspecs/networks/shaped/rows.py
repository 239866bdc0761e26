"""Gathers one set of rows from its observations: their features, and which of them count."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchspecs.errors import SetupError
from torchspecs.networks.shaped.base import Seen
from torchspecs.networks.shaped.row_layout import Inputs, RowSet, Table
from torchspecs.spec.batch import Key, joined

# A row that has this or more in every column stands for "none".
_HUGE = 1e6
_LEAST_VARIANCE = 1e-3
_MOST_SPREADS = 3.0


class Rows(NamedTuple):
    """`features` are `[states, rows, size]`, and 0 in a blank row. Flags are `[states, rows]`.

    Attributes:
        looked_up: The rows that the indices name, as `[states, size]`.
        present: The rows that are not blank. A blank one is masked, and filled with one value.
        allowed: The rows that the mask allows, whether extra actions come first or last.
        maybe_allowed: Those that it allows in one of these two cases.
    """

    features: Tensor
    looked_up: list[Tensor]
    present: Tensor
    allowed: Tensor
    maybe_allowed: Tensor


class RowReader:
    """It has no weights, and takes any number of rows.

    Attributes:
        extras: By branch that chooses a row, its number of other actions.
        own_branches: The branches that each row has, if none chooses a row.
    """

    def __init__(self, rows: RowSet, inputs: Inputs, branches: Sequence[int]) -> None:
        self.tables = rows.tables
        self._indices = rows.indices
        self.count = count = rows.size(inputs)
        self.extras = {at: branches[at] - count for at in rows.branches}
        self.own_branches = () if rows.branches else tuple(branches[: len(branches) // count])
        columns = 0
        for key, axis, gap, categories in self.tables:
            cells = math.prod(inputs[key].shape) // inputs[key].shape[axis]
            columns += cells * max(categories, 1) * (2 if gap else 1)
        lookups = sum(math.prod(inputs[key].shape) for key in self._indices)
        self._view_count = sum(2 if extra else 1 for extra in self.extras.values()) or 1
        self.size = 2 * columns + self._view_count + lookups * (1 + columns)
        self.looked_up_size = columns + lookups * (1 + columns)

    def count_in(self, seen: Seen) -> int:
        """The number of rows in these inputs."""
        counts = {
            key: int(seen.raw[key].shape[1 + axis]) - gap for key, axis, gap, _ in self.tables
        }
        if len(set(counts.values())) > 1:
            raise SetupError(
                f"these observations were read as columns of one table, and now give the numbers"
                f" of rows {counts}. Name the table's own: ts.CandidateNet(env, key=[...])."
            )
        return counts[self.tables[0].key]

    def read(self, seen: Seen, masks: Sequence[Tensor] | None, dtype: torch.dtype) -> Rows:
        """`masks` has each branch's mask; with own branches, the whole mask alone."""
        count = self.count_in(seen)
        raw = [self._by_row(seen.raw[t.key], t) for t in self.tables if not t.gap]
        cells = joined([each.float() for each in raw], -1)
        places = torch.arange(count, device=cells.device)
        picks = [
            index.unsqueeze(-1) == places
            for key in self._indices
            for index in seen.raw[key].long().unsqueeze(-1).flatten(1).unbind(1)
        ]
        views, allowed, maybe_allowed = self._views(masks, count, cells)
        # Without a mask, no row is known to be allowed.
        present = _present(cells, picks, allowed if masks else ~allowed, maybe_allowed)
        by_table = [part for table in self.tables for part in self._columns(seen, table, dtype)]
        columns = joined(by_table, -1)
        columns = torch.where(present.unsqueeze(-1), columns, 0.0)
        standing, spread = _standing(columns, (maybe_allowed & present).to(dtype))
        parts = [columns, standing, torch.stack(views, -1).to(dtype)]
        looked_up = [spread]
        for pick in picks:
            flag = pick.to(dtype).unsqueeze(-1)
            row = (flag * columns).sum(1, keepdim=True)
            parts += [flag, (columns - row).abs()]
            looked_up += [row.flatten(1), flag.sum(1)]
        features = torch.cat(parts, -1) * present.unsqueeze(-1).to(dtype)
        return Rows(features, looked_up, present, allowed & present, maybe_allowed & present)

    def _views(
        self, masks: Sequence[Tensor] | None, count: int, cells: Tensor
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """The masks by row, and the rows that are allowed for sure and perhaps."""
        if masks is None:
            every = torch.ones_like(cells[..., 0]) > 0
            return [every] * self._view_count, every, every
        if self.own_branches:
            choices = masks[0].float().reshape(-1, count, sum(self.own_branches)).sum(-1)
            has_a_choice = choices > len(self.own_branches)
            return [has_a_choice], has_a_choice, has_a_choice
        views = []
        sure = []
        maybe = []
        for at, extra in self.extras.items():
            last = masks[at][:, :count]
            first = masks[at][:, extra:]
            views += [last, first] if extra else [last]
            sure.append(last & first if extra else last)
            maybe.append(last | first if extra else last)
        return views, reduce(torch.logical_or, sure), reduce(torch.logical_or, maybe)

    def _by_row(self, value: Tensor, table: Table) -> Tensor:
        value = value.transpose(1, 1 + table.axis) if table.axis else value
        return value.unsqueeze(-1).flatten(2)

    def _columns(self, seen: Seen, table: Table, dtype: torch.dtype) -> list[Tensor]:
        """A table of another length is aligned with the first row, and again with the last."""
        key, _, gap, size = table
        if size:
            codes = self._by_row(seen.raw[key], table).long().unsqueeze(-1)
            value = (codes == torch.arange(size, device=codes.device)).flatten(2).to(dtype)
        else:
            value = self._by_row(seen.scaled[key], table).to(dtype)
        if gap:  # A filler must not reach the neighbouring row.
            value = torch.where(value.abs() < math.inf, value, 0.0)
        if gap > 0:
            return [value[:, :-gap], value[:, gap:]]
        return [pad(value, (0, 0, 0, -gap)), pad(value, (0, 0, -gap, 0))] if gap else [value]

    def counted(self, rows: Rows) -> dict[Key, tuple[Tensor, Tensor]]:
        """By table, the rows that its statistics come from."""
        return {
            key: (_aligned(rows.allowed, gap), _aligned(rows.allowed, gap) if gap else rows.present)
            for key, _, gap, _ in self.tables
        }


def _standing(columns: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """Each value as a z-score among the allowed rows of its state, and each column's spread.

    What decides between rows is often small beside how they all drift during an episode.
    """
    shares = (allowed / allowed.sum(-1, keepdim=True).clamp(min=1)).unsqueeze(1)
    centred = columns - shares @ columns
    variance = shares @ (centred * centred)
    spread = (variance + _LEAST_VARIANCE).sqrt()
    return (centred / spread).clamp(-_MOST_SPREADS, _MOST_SPREADS), spread.flatten(1)


def _aligned(flags: Tensor, gap: int) -> Tensor:
    """For a table that is `gap` longer: the rows whose flag is set in both of its alignments."""
    if gap < 0:
        return flags[:, :gap] & flags[:, -gap:]
    return pad(flags, (0, gap), value=True) & pad(flags, (gap, 0), value=True)


def _present(cells: Tensor, picks: list[Tensor], allowed: Tensor, maybe_allowed: Tensor) -> Tensor:
    """The rows that carry something. One that may be allowed is left out only if it is a filler."""
    highest = cells.amax(-1)
    lowest = cells.amin(-1)
    is_finite = highest.abs() + lowest.abs() < math.inf
    varies = highest > lowest
    is_wide = int(cells.shape[-1]) > 1
    if is_wide:
        is_kept = varies | (maybe_allowed & (highest != 0) & (highest.abs() < _HUGE))
    else:
        is_kept = (highest != 0) & (maybe_allowed | (highest != -1))
    return allowed | (is_finite & reduce(torch.logical_or, picks, is_kept))
