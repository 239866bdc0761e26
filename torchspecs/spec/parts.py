"""One leaf of an action space."""

import math
from dataclasses import dataclass
from typing import Literal

from torchspecs.errors import SpecError

Path = tuple[str | int, ...]
Form = Literal["discrete", "multi_discrete", "binary", "one_hot", "multi_one_hot", "box"]


def describe_path(path: Path) -> str:
    """Name a part in a message."""
    return f"action part {'.'.join(map(str, path))!r}" if path else "the action"


@dataclass(frozen=True)
class ActionPart:
    """A leaf of an action space, with all that is needed to rebuild its native values.

    `path` leads to the leaf: a string for a dict's key, an int for a tuple's position. `shape` is
    that of one agent's value; one-hot forms leave their last axis out of it. `is_integer_box`
    marks a discrete part whose native values are always arrays.
    """

    path: Path
    form: Form
    shape: tuple[int, ...]
    dtype: str
    branches: tuple[int, ...] = ()
    start: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    is_integer_box: bool = False

    def __post_init__(self) -> None:
        what = describe_path(self.path)
        if self.size < 1 or min(self.branches, default=1) < 1:
            sizes = self.branches or self.shape
            raise SpecError(f"{what} has size {list(sizes)}; every size must be 1 or more.")
        for dimension, (low, high) in enumerate(zip(self.low, self.high, strict=True)):
            if low > high:
                raise SpecError(
                    f"{what} has low {low} above high {high} in dimension {dimension}."
                    " Give bounds with low <= high."
                )
            if not (low < math.inf and high > -math.inf):
                raise SpecError(
                    f"{what} has bounds [{low}, {high}] in dimension {dimension}, which contain no"
                    " number. For no bound, use -inf for low and inf for high."
                )

    @property
    def name(self) -> str:
        """The dotted path, or "action" for a space of one leaf."""
        return ".".join(map(str, self.path)) or "action"

    @property
    def is_continuous(self) -> bool:
        return self.form == "box"

    @property
    def is_python_int(self) -> bool:
        """Whether the simulator takes one plain number, as from a `Discrete`."""
        return self.form == "discrete" and not self.is_integer_box

    @property
    def size(self) -> int:
        """The number of continuous dimensions, or of discrete branches."""
        return math.prod(self.shape)
