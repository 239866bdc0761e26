"""Checks of the plain arguments that several functions take."""

import inspect
import math
import operator
import random
from collections.abc import Callable
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import torch

from torchspecs.errors import SetupError


def whole_number(name: str, value: Any, least: float, most: float = math.inf) -> int:
    """`value` as an int; 1e5 and NumPy's integers count."""
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not is_whole or not least <= int(value) <= most:
        allowed = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise SetupError(f"{name} is {value!r}; expected a whole number {allowed}.")
    return int(value)


def real_number(name: str, value: Any, least: float, most: float) -> float:
    """`value` as a float."""
    if not isinstance(value, Real | torch.Tensor) or not least <= float(value) <= most:
        raise SetupError(f"{name} is {value!r}; expected a number from {least:g} to {most:g}.")
    return float(value)


def checked_seed(seed: Any) -> int:
    """A seed, of any size, as an int."""
    with suppress(TypeError):
        seed = operator.index(seed)  # An integer tensor too.
    return whole_number("seed", seed, 0)


def short_seed(seed: int) -> int:
    """A seed of 32 bits, the most that `np.random.seed` takes. One that fits stays as it is."""
    return seed if seed < 2**32 else random.Random(seed).getrandbits(32)


def checked_device(device: Any) -> str:
    """The name of a device that torch can use here."""
    try:
        probe = torch.zeros(1, device=device)
        probe.item()  # "meta" holds no values.
    except Exception as error:  # Each missing backend has an error of its own.
        raise SetupError(
            f'device is {device!r}, which torch cannot use here. Give "cpu" or a GPU that it has.'
        ) from error
    return str(probe.device)


def unfitting_signature(function: Callable[..., object], count: int) -> inspect.Signature | None:
    """The function's signature, if that does not take `count` positional arguments."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # A compiled function may have none.
        return None
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return signature
    return None
