"""Finds a call's recipe. Any operator can run as itself, with its result copied into place."""

from functools import partial

from numpy import ndarray
from torch import from_numpy

from torchspecs._compat.torch_calls import Operator, works_in_place
from torchspecs.kernels.steps.base import Step, as_tensors
from torchspecs.kernels.steps.copies import COPIES
from torchspecs.kernels.steps.entries import ENTRY_BY_ENTRY
from torchspecs.kernels.steps.products import PRODUCTS
from torchspecs.kernels.steps.reductions import REDUCTIONS

_RECIPES = COPIES | ENTRY_BY_ENTRY | PRODUCTS | REDUCTIONS


def steps_for(
    operator: Operator, args: list[object], kwargs: dict[str, object], outs: list[ndarray | None]
) -> list[Step]:
    """Steps that write `operator(*args, **kwargs)` into `outs`, with arrays for tensors."""
    recipe = _RECIPES.get(operator)
    steps = None if recipe is None else recipe(*outs, *args, **kwargs)
    if steps is not None:
        return steps
    options = {name: as_tensors(value) for name, value in kwargs.items()}
    call = partial(operator, *map(as_tensors, args), **options)
    if works_in_place(operator):
        return [call]
    targets = [None if out is None else from_numpy(out) for out in outs]

    def step() -> None:
        result = call()
        results = result if isinstance(result, tuple | list) else [result]
        for target, value in zip(targets, results, strict=True):
            if target is not None:
                target.copy_(value)

    return [step]


def may_overwrite(operator: Operator | None) -> bool:
    """Whether the operator's result may lie exactly where one of its arguments does."""
    return operator in ENTRY_BY_ENTRY
