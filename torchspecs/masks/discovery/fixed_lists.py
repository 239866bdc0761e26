"""A list of actions in a plain attribute, which may be a fixed table and no mask."""

import numpy as np

from torchspecs.masks.discovery.request import Suspect, refusal
from torchspecs.masks.forms import MaskReader, RawMasks
from torchspecs.masks.layouts import Parts

MOST_STEPS = 500


class ListOnTrial(MaskReader):
    """Reads an attribute that was adopted unasked, and raises `suspect` if it never changes."""

    def __init__(self, parts: Parts, source: str, suspect: Suspect) -> None:
        super().__init__(parts, None, source, named_mask=False)
        self._suspect = suspect
        self._first: np.ndarray | None = None
        self._has_changed = False
        self._steps = 0

    def read(self, masks: RawMasks) -> np.ndarray:
        allowed = super().read(masks)
        if self._has_changed:
            return allowed
        if self._first is None:
            self._first = allowed[0].copy()
        self._has_changed = bool((allowed != self._first).any())
        self._steps += 1
        if self._steps > MOST_STEPS and not self._has_changed:
            raise refusal(self._suspect, "")
        return allowed
