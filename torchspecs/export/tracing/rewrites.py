"""Equivalent forms of calls in hooks and nets that torch's exporter or an engine gets wrong.

Each of `REWRITES` returns NotImplemented where the call is best left as it is.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.functional import linear
from torchrl.modules import MultiAgentNetBase

from torchspecs._compat.torch_modules import storage_owner

Bias = Tensor | None

_TAKE_A_SCALAR = [
    *(name + end for name in ("scatter", "masked_fill", "index_fill") for end in ("", "_")),
    *("fill_", "eq", "ne", "__eq__", "__ne__"),
]


def _logic(operation: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., object]:
    """`mask &= other` and the like, which rebind the name to their result."""

    def rewritten(mask: Tensor, other: Tensor | bool) -> object:
        is_mask = mask.dtype == torch.bool
        return operation(mask, torch.as_tensor(other)) if is_mask else NotImplemented

    return rewritten


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> object:
    """The exporter knows `copy_` only into a slice."""
    if storage_owner(target) is not target or not target.is_floating_point():
        return NotImplemented
    return target.fill_(0).add_(source)


def _squeeze(value: Tensor, dim: object = None) -> object:
    """The exporter would ask at run time whether the axis has size 1, with an `If`."""
    if not isinstance(dim, int) or not value.ndim:
        return NotImplemented
    return value.select(dim, 0) if value.shape[dim] == 1 else value


def _add(first: Tensor, second: Tensor, **options: object) -> object:
    """ONNX adds no bools."""
    masks = all(isinstance(term, Tensor) and term.dtype == torch.bool for term in (first, second))
    return first | second if masks and not options else NotImplemented


def _cumsum(value: Tensor, *args: Any, **kwargs: Any) -> object:
    return value.long().cumsum(*args, **kwargs) if value.dtype == torch.bool else NotImplemented


def _nan_to_num(value: Tensor, nan: float | None = None, *ends: float, **named: float) -> object:
    """The exporter looks for infinities in float64, which Unity lacks."""
    if ends or named or not value.is_floating_point():
        return NotImplemented
    largest = torch.finfo(value.dtype).max
    return torch.where(value.isnan(), nan or 0.0, value.clamp(-largest, largest))


def _eye(
    n: int,
    m: int | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: object = None,
    **others: object,
) -> object:
    """Unity has no `EyeLike`, and onnxruntime none for bools."""
    if others:
        return NotImplemented
    diagonal = torch.arange(n).unsqueeze(-1) == torch.arange(n if m is None else m)
    return diagonal.to(dtype or torch.get_default_dtype())


def _with_integer(name: str) -> Callable[..., object]:
    """The tracer fails on a bool as a method's scalar, as in `mask.scatter(-1, i, False)`."""

    def rewritten(target: Tensor, *args: object, **kwargs: object) -> object:
        if not any(type(arg) is bool for arg in (*args, *kwargs.values())):
            return NotImplemented
        numbers = [int(arg) if type(arg) is bool else arg for arg in args]
        named = {key: int(arg) if type(arg) is bool else arg for key, arg in kwargs.items()}
        return getattr(target, name)(*numbers, **named)

    return rewritten


def _assign(target: Tensor, index: Any, value: object) -> object:
    """`mask[rows, 2] = x` with bool `rows`, or `mask[..., [0, 2]] = x`, through plain slices."""
    items = list(index) if isinstance(index, tuple) else [index]
    others = [at for at, item in enumerate(items) if not _is_plain(item)]
    if len(others) != 1:
        return NotImplemented
    before = items[: others[0]]
    picker, *after = items[others[0] :]
    by_list = isinstance(picker, list) and all(type(item) is int for item in picker)
    if not by_list and not (isinstance(picker, Tensor) and picker.dtype == torch.bool):
        return NotImplemented
    axes = 1 if by_list else picker.ndim
    plain = (*before, *[slice(None)] * axes, *after)
    old = target[plain]
    new = torch.as_tensor(value).to(target.dtype)
    if any(item is Ellipsis for item in before):
        trailing = sum(isinstance(item, slice) for item in after)
    else:
        trailing = old.ndim - axes - sum(isinstance(item, slice) for item in before)
    if by_list:
        for position, at in enumerate(picker):
            axis = new.ndim - 1 - trailing
            own = new.select(axis, position % int(new.shape[axis])) if axis >= 0 else new
            target[(*before, at, *after)] = own
    elif axes and new.ndim <= trailing:
        target[plain] = torch.where(picker[(..., *[None] * trailing)], new, old)
    else:  # One value for each chosen row.
        return NotImplemented
    return None


def _is_plain(item: object) -> bool:
    return item is Ellipsis or type(item) in (int, slice)


def _gru_cell(
    x: Tensor, h: Tensor, w_x: Tensor, w_h: Tensor, b_x: Bias = None, b_h: Bias = None
) -> Tensor:
    size = int(w_h.shape[1])
    x_reset, x_keep, x_new = linear(x, w_x, b_x).split([size] * 3, dim=-1)
    h_reset, h_keep, h_new = linear(h, w_h, b_h).split([size] * 3, dim=-1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_keep + h_keep).sigmoid() * (h - new)


def _lstm_cell(
    x: Tensor, state: Sequence[Tensor], w_x: Tensor, w_h: Tensor, b_x: Bias = None, b_h: Bias = None
) -> tuple[Tensor, Tensor]:
    gates = linear(x, w_x, b_x) + linear(state[0], w_h, b_h)
    write, keep, new, show = gates.split([int(w_x.shape[0]) // 4] * 4, dim=-1)
    c = keep.sigmoid() * state[1] + write.sigmoid() * new.tanh()
    return show.sigmoid() * c.tanh(), c


def _stacked(*args: Any) -> object:
    """`torch.gru` or `torch.lstm` over a sequence of one step; NotImplemented for any other."""
    x, state, weights, has_bias, layers, _, _, bidirectional, batch_first = args
    time = int(bool(batch_first))
    if isinstance(weights, Tensor) or bidirectional or x.shape[time] != 1:
        return NotImplemented
    each = len(weights) // layers
    used = 4 if has_bias else 2
    x = x.select(time, 0)
    hs = []
    cs = []
    for layer in range(layers):
        own = weights[layer * each : (layer + 1) * each]
        if isinstance(state, Tensor):
            x = _gru_cell(x, state[layer], *own)
        else:
            x, c = _lstm_cell(x, [part[layer] for part in state], *own[:used])
            x = linear(x, own[used]) if each > used else x  # An LSTM with `proj_size`.
            cs.append(c)
        hs.append(x)
    return x.unsqueeze(time), *(torch.stack(part) for part in (hs, cs) if part)


# By the name of the torch function that each stands in for.
REWRITES: dict[str, Callable[..., object]] = {
    "__iand__": _logic(torch.logical_and),
    "__ior__": _logic(torch.logical_or),
    "__ixor__": _logic(torch.logical_xor),
    **dict.fromkeys(["add", "__add__"], _add),
    **{name: _with_integer(name) for name in _TAKE_A_SCALAR},
    "cumsum": _cumsum,
    "nan_to_num": _nan_to_num,
    "eye": _eye,
    "copy_": _copy,
    "squeeze": _squeeze,
    "__setitem__": _assign,
    # One step of a recurrent kernel as plain arithmetic, which every engine can run.
    **dict.fromkeys(["gru", "lstm"], _stacked),
    "gru_cell": _gru_cell,
    "lstm_cell": _lstm_cell,
}


@contextmanager
def agents_in_turn(net: nn.Module) -> Iterator[None]:
    """Have TorchRL's multi-agent nets loop over unshared weights: vmap cannot be traced."""
    with ExitStack() as restore:
        for module in net.modules():
            if isinstance(module, MultiAgentNetBase):
                module.vmap_func_module = _looped
                restore.callback(vars(module).pop, "vmap_func_module", None)
        yield


def _looped(
    module: nn.Module, in_dims: tuple[int, int | None], out_dims: tuple[int], **_: object
) -> Callable[..., Tensor]:
    def run(weights: TensorDictBase, inputs: Tensor) -> Tensor:
        outputs = []
        for agent in range(weights.batch_size[0]):
            with weights[agent].to_module(module):
                own = inputs if in_dims[1] is None else inputs.select(in_dims[1], agent)
                outputs.append(module(own))
        return torch.stack(outputs, dim=out_dims[0])

    return run
