"""One step of torch's GRU and LSTM kernels as plain arithmetic, which every engine can run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

Bias = Tensor | None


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


def _stacked(*args: Any) -> Any:
    """`torch.gru` or `torch.lstm` over a sequence of one step; NotImplemented for any other."""
    x, state, weights, has_bias, layers, _, _, bidirectional, batch_first = args
    time = int(bool(batch_first))
    if isinstance(weights, Tensor) or bidirectional or x.shape[time] != 1:
        return NotImplemented
    each, used = len(weights) // layers, 4 if has_bias else 2
    x, hs, cs = x.select(time, 0), [], []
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
SINGLE_STEP: dict[str, Callable[..., Any]] = {
    "gru": _stacked,
    "lstm": _stacked,
    "gru_cell": _gru_cell,
    "lstm_cell": _lstm_cell,
}
