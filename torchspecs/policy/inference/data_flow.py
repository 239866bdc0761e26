"""Follows which agents' rows each element of a tensor came from, through the calls that code makes.

Each element has a label, and a result's label is the OR of those that it was computed from. An
agent's label holds its number and that number's complement, so no mix of agents looks like one.
Labels are kept by storage, which makes views and writes in place need no rule.

It errs on one side only. What cannot be followed counts as read by every result: a value that
leaves torch, a shape that depends on values, or an operator that has no rule here.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial, reduce
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchspecs._compat.torch_calls import (
    BasicCalls,
    Operator,
    named_arguments,
    uncompiled,
    works_in_place,
)

_NO_LABEL = np.zeros((), np.int32)


def agent_labels(agent_shape: Sequence[int]) -> ndarray:
    """The label of each agent of a group, which has at most 65,536."""
    numbers = np.arange(math.prod(agent_shape), dtype=np.int32).reshape(agent_shape)
    return numbers | (~numbers << 16)


class _Stored(NamedTuple):
    """The labels of a storage, whose elements have `item_size` bytes."""

    labels: ndarray
    item_size: int


class DataFlow:
    """`mark` some tensors, run code on them while `following`, and ask what a result `reads`.

    Attributes:
        lost_in: The first call through which a label could not be followed.
    """

    def __init__(self) -> None:
        self.lost_in: str | None = None
        self._lost = _NO_LABEL
        self._stored: WeakKeyDictionary[torch.UntypedStorage, _Stored] = WeakKeyDictionary()

    def mark(self, tensor: Tensor, labels: ndarray) -> None:
        """Give `tensor` these labels, which broadcast to its shape."""
        storage = tensor.untyped_storage()
        if storage not in self._stored:
            size = tensor.element_size()
            self._stored[storage] = _Stored(np.zeros(storage.nbytes() // size, np.int32), size)
        if tensor.numel():
            own = self._view(tensor)
            if own is None:
                self.lose(labels, "a view as another dtype")
            else:
                own[...] = labels

    def reads(self, tensor: Tensor) -> ndarray:
        """For each element, the OR of the labels that may have had a part in it."""
        return self.labels(tensor) | self._lost

    def labels(self, tensor: Tensor) -> ndarray:
        """`reads`, without what was lost."""
        stored = self._find(tensor)
        if stored is None or not tensor.numel():
            return np.zeros(tensor.shape, np.int32)
        own = self._view(tensor)
        return np.full(tensor.shape, _total(stored.labels)) if own is None else own

    def lose(self, labels: ndarray, call: str) -> None:
        """Count these labels as read by everything."""
        if labels.any():
            self._lost = self._lost | _total(labels)
            self.lost_in = self.lost_in or call

    @contextmanager
    def following(self) -> Iterator[None]:
        """A context in which torch's calls pass labels on."""
        with uncompiled(), _Exits(self), BasicCalls(self._follow):
            yield

    def _find(self, tensor: Tensor) -> _Stored | None:
        is_dense = tensor.layout is torch.strided
        return self._stored.get(tensor.untyped_storage()) if is_dense else None

    def _view(self, tensor: Tensor) -> ndarray | None:
        """None if the storage is read as another dtype than it was marked in, or has grown."""
        storage = tensor.untyped_storage()
        labels, size = self._stored[storage]
        if size != tensor.element_size() or len(labels) != storage.nbytes() // size:
            return None
        step = labels.itemsize
        strides = [stride * step for stride in tensor.stride()]
        return ndarray(tensor.shape, np.int32, labels, int(tensor.storage_offset()) * step, strides)

    def _follow(
        self,
        operator: Operator,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        result: object,
    ) -> None:
        inputs = list(_tensors([*args, *kwargs.values()]))
        marked = [tensor for tensor in inputs if self._find(tensor) is not None]
        outputs = list(_tensors(result))
        if not marked or _is_view(operator, inputs[0], outputs):
            return
        if _name(operator) in _ON_LISTS:
            self._follow_lists(args, outputs or list(_tensors(args[0])))
            return
        rule = _rule_for(operator)
        found = None
        if rule is not None and outputs and all(map(_stays_in_torch, outputs)):
            found = rule(_Call(operator, named_arguments(operator, args, kwargs), outputs, self))
        if found is None:
            for tensor in marked:
                self.lose(self.labels(tensor), str(operator))
            return
        for output in outputs:
            self.mark(output, found if _broadcasts(found, output) else _total(found))

    def _follow_lists(self, args: tuple[object, ...], outputs: list[Tensor]) -> None:
        """A pointwise operator on each item of lists, as a tensordict calls it."""
        for place, output in enumerate(outputs):
            operands = [arg[place] if isinstance(arg, list | tuple) else arg for arg in args]
            labels = _joined([self.labels(tensor) for tensor in _tensors(operands)])
            if _stays_in_torch(output) and _broadcasts(labels, output):
                self.mark(output, labels)
            else:
                self.lose(labels, "a tensordict's arithmetic")


def _broadcasts(labels: ndarray, output: Tensor) -> bool:
    """False for an operator's side results, such as the statistics of a norm."""
    sizes = zip(reversed(labels.shape), reversed(output.shape), strict=False)
    return labels.ndim <= output.ndim and all(own in (1, size) for own, size in sizes)


def _is_view(operator: Operator, first: Tensor, outputs: list[Tensor]) -> bool:
    if works_in_place(operator):
        return torch.Tag.inplace_view in operator.tags
    if not outputs or any(tensor.layout is not torch.strided for tensor in (first, *outputs)):
        return False
    return all(output.untyped_storage() is first.untyped_storage() for output in outputs)


def _stays_in_torch(output: Tensor) -> bool:
    """A storage that is shared with a NumPy array cannot be resized."""
    return output.layout is torch.strided and output.untyped_storage().resizable()


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _merged(labels: ndarray, axes: Sequence[int]) -> ndarray:
    """The OR along these axes, which keep a size of 1."""
    return np.bitwise_or.reduce(labels, tuple(axes), keepdims=True) if labels.ndim else labels


def _total(labels: ndarray) -> ndarray:
    return np.asarray(np.bitwise_or.reduce(labels, None))


def _joined(labels: Sequence[ndarray]) -> ndarray:
    return reduce(np.bitwise_or, labels, _NO_LABEL)


# The calls that read values without an operator.

_EXITS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__complex__", "__index__"),
    *("numpy", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage"),
    *("__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "apply_", "map_", "map2_"),
    *("tensor_split", "_pack_padded_sequence"),
}
_READ_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "new", "__getitem__", "__setitem__"}


class _Exits(TorchFunctionMode):
    """Reports the values that leave torch."""

    def __init__(self, flow: DataFlow) -> None:
        super().__init__()
        self._flow = flow

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "one_hot":
            return _one_hot(*args, **kwargs)
        if name in _EXITS or name in _READ_LISTS:
            read = [*args, *kwargs.values()]
            if name.endswith("item__") and isinstance(args[1], tuple):
                read = [*args[1], *args[2:]]
            if name == "tensor_split" and args:
                read = read[1:]
            elif name in _READ_LISTS:
                read = [value for value in read if not isinstance(value, Tensor)]
            for tensor in _tensors(read):
                self._flow.lose(self._flow.labels(tensor), f"`{name}`")
        return func(*args, **kwargs)


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own reads all the values, to check their range."""
    count = num_classes if num_classes >= 0 else int(input.max()) + 1
    return (input.unsqueeze(-1) == torch.arange(count, device=input.device)).long()


# The rules. Each gives labels that broadcast to a call's outputs, or None if it cannot.


class _Call(NamedTuple):
    operator: Operator
    arguments: dict[str, Any]
    outputs: list[Tensor]
    flow: DataFlow

    def labels(self, name: str) -> ndarray:
        """Those of one argument, which may be a number."""
        value = self.arguments.get(name)
        return self.flow.labels(value) if isinstance(value, Tensor) else _NO_LABEL

    def each(self) -> list[ndarray]:
        """The labels of every tensor that it reads, in order."""
        read = [value for name, value in self.arguments.items() if name != "out"]
        return [self.flow.labels(tensor) for tensor in _tensors(read)]


def _shape_only(call: _Call) -> ndarray:
    return _NO_LABEL


def _pointwise(call: _Call) -> ndarray:
    return _joined(call.each())


def _along(axes_of: Callable[[dict[str, Any], int], Sequence[int]], call: _Call) -> ndarray:
    """The first argument is mixed along `axes_of(arguments, ndim)`, and any other wholly."""
    first, *others = call.each()
    axes = axes_of(call.arguments, first.ndim)
    labels = _merged(first, axes)
    if call.outputs[0].ndim < labels.ndim:
        labels = labels.squeeze(tuple(axes))
    return _joined([labels, *map(_total, others)])


def _dim(arguments: dict[str, Any], ndim: int) -> Sequence[int]:
    dim = arguments.get("dim")
    return [dim] if isinstance(dim, int) else dim or range(ndim)


def _batch_norm_axes(arguments: dict[str, Any], ndim: int) -> Sequence[int]:
    return [0, *range(2, ndim)] if arguments["training"] else []


def _moved(call: _Call) -> ndarray:
    """The operator itself, on the labels."""

    def as_labels(value: object) -> object:
        if isinstance(value, list | tuple):
            return [as_labels(item) for item in value]
        if isinstance(value, Tensor):
            return torch.from_numpy(call.flow.labels(value).copy())
        return value

    # A padding `value` has no label, which is the default of 0.
    given = [value for name, value in call.arguments.items() if name not in ("out", "value")]
    labels: ndarray = call.operator.overloadpacket(*map(as_labels, given)).numpy()
    return labels


def _product(call: _Call) -> ndarray:
    *bias, left, right = call.each()
    if right.ndim == 1:
        return _joined([*bias, _merged(left, [-1])[..., 0], _total(right)])
    return _joined([*bias, _merged(left, [-1]), _merged(right, [-2])])


def _distances(call: _Call) -> ndarray:
    left, right = call.each()
    return _merged(left, [-1]) | _merged(right, [-1]).swapaxes(-1, -2)


def _attention(call: _Call) -> ndarray:
    query, key, value, *masks = call.each()
    shares_heads = key.shape[1] != query.shape[1]
    by_head = [_merged(one, [1, 2, 3] if shares_heads else [2, 3]) for one in (key, value)]
    return _joined([*by_head, *(_merged(one, [-1]) for one in (query, *masks))])


def _lstm_layer(call: _Call) -> ndarray:
    """Of `[time, rows, features]`, four weights, and two `[rows, hidden]` states."""
    steps, *weights, hidden, cell = call.each()
    rows = [_merged(steps, [0, 2])[0], _merged(hidden, [-1]), _merged(cell, [-1])]
    return _joined([*rows, *map(_total, weights)])


def _gather(call: _Call) -> ndarray:
    source = torch.from_numpy(call.labels("self").copy())
    taken: ndarray = source.gather(call.arguments["dim"], call.arguments["index"].cpu()).numpy()
    return taken | call.labels("index")


def _scatter(call: _Call) -> ndarray | None:
    """A value may land anywhere along the axis."""
    labels = call.labels("self").copy()
    written = call.labels("index")
    if not (labels.ndim and written.ndim == labels.ndim):
        return None
    reach = [slice(size) for size in written.shape]
    source = call.labels("src")
    written = written | (source[tuple(reach)] if source.ndim else source)
    reach[call.arguments["dim"]] = slice(None)
    labels[tuple(reach)] |= _merged(written, [call.arguments["dim"]])
    return labels


def _index_write(call: _Call) -> ndarray:
    written = _merged(call.labels("source"), [call.arguments["dim"]])
    return _joined([call.labels("self"), written, _total(call.labels("index"))])


def _in_a_table(call: _Call) -> ndarray:
    table, *others = call.each()
    return _joined([_total(table), *others[:1], *map(_total, others[1:])])


def _embedding(call: _Call) -> ndarray | None:
    return _looked_up(call.labels("weight"), [call.arguments["indices"]], call.flow)


def _index_select(call: _Call) -> ndarray | None:
    source = np.atleast_1d(call.labels("self"))
    before = [None] * (call.arguments["dim"] % source.ndim)
    return _looked_up(source, [*before, call.arguments["index"].reshape(-1)], call.flow)


def _index(call: _Call) -> ndarray | None:
    return _looked_up(call.labels("self"), call.arguments["indices"], call.flow)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _looked_up(source: ndarray, indices: Sequence[Tensor | None], flow: DataFlow) -> ndarray | None:
    """The labels of `source[indices]`, with those of the indices. None stands for a whole axis."""
    given = [index for index in indices if index is not None]
    if any(_is_mask(index) and flow.labels(index).any() for index in given):
        return None  # The result's shape tells how many were True.
    taken = np.asarray(source[tuple(map(_numpy_index, indices))])
    chosen_by = _joined([flow.labels(index) for index in given if not _is_mask(index)])
    # The indices' axes stand where the indices do if those are adjacent, and else in front.
    places = [place for place, index in enumerate(indices) if index is not None]
    start = places[0] if places[-1] - places[0] < len(places) else 0
    own_axes = max(1 if _is_mask(index) else index.ndim for index in given)
    return taken | chosen_by.reshape(chosen_by.shape + (1,) * (taken.ndim - start - own_axes))


def _numpy_index(index: Tensor | None) -> ndarray | slice:
    if index is None:
        return slice(None)
    # On a copy, since `numpy` keeps a storage from being resized.
    return index.to("cpu", torch.bool if _is_mask(index) else torch.int64, copy=True).numpy()


def _index_put(call: _Call) -> ndarray | None:
    labels = call.labels("self")
    values = call.labels("values")
    indices = list(call.arguments["indices"])
    *before, last = indices
    if _is_mask(last) and all(index is None for index in before):
        after = labels.ndim - len(before) - last.ndim
        if values.ndim <= after or values.size == 1:  # Every chosen place gets the same.
            mask = call.flow.labels(last)
            written = _total(values) if values.size == 1 else values
            return labels | mask.reshape(mask.shape + (1,) * after) | written
    # Along the axis of an index that has labels, a value may land anywhere.
    shape = list(labels.shape)
    chosen_by = _looked_up(np.zeros(shape, np.int32), indices, call.flow)
    if chosen_by is None:
        return None
    places: list[Any] = list(map(_numpy_index, indices))
    axis = 0
    for place, index in enumerate(indices):
        if index is not None and call.flow.labels(index).any():
            shape[axis] = 1
            places[place] = np.zeros(index.shape, np.int64)
        axis += index.ndim if _is_mask(index) else 1
    landed = np.zeros(shape, np.int32)
    np.bitwise_or.at(landed, tuple(places), (chosen_by | values).reshape(chosen_by.shape))
    return labels | landed


_Rule = Callable[[_Call], ndarray | None]
# By the operator's name, without the `_` of a variant that works in place.
_RULES: dict[_Rule, str] = {
    _shape_only: """empty_like zeros_like ones_like full_like rand_like randn_like randint_like
        new_empty new_zeros new_ones new_full new_empty_strided""",
    _pointwise: """_to_copy copy fill zero where masked_fill floor_divide rsub tril triu bernoulli
        uniform normal exponential native_dropout relu gelu elu celu silu mish leaky_relu hardtanh
        hardswish hardsigmoid softplus threshold log_sigmoid_forward _prelu_kernel abs eq ne lt le
        gt ge""",
    partial(_along, _dim): """sum nansum mean prod var std var_mean std_mean max min amax amin
        aminmax argmax argmin any all count_nonzero median kthvalue mode logsumexp norm
        linalg_vector_norm _softmax _safe_softmax _log_softmax cumsum cumprod cummax cummin
        logcumsumexp sort topk glu index_fill""",
    partial(_along, lambda arguments, ndim: []): "isin bucketize",
    partial(_along, lambda arguments, ndim: [-1]): "multinomial reflection_pad1d replication_pad1d",
    partial(_along, lambda arguments, ndim: [-2, -1]): """max_pool2d_with_indices avg_pool2d
        _adaptive_avg_pool2d adaptive_max_pool2d upsample_nearest2d upsample_bilinear2d
        reflection_pad2d replication_pad2d""",
    partial(_along, lambda arguments, ndim: range(1, ndim)): "convolution native_group_norm im2col",
    partial(_along, lambda arguments, ndim: range(-len(arguments["normalized_shape"]), 0)): """
        native_layer_norm _fused_rms_norm""",
    partial(_along, _batch_norm_axes): "native_batch_norm cudnn_batch_norm",
    _moved: "cat stack flip roll rot90 repeat constant_pad_nd diag_embed pixel_shuffle",
    _product: "mm bmm mv dot addmm baddbmm addmv",
    _distances: "_cdist_forward _euclidean_dist",
    _attention: "_scaled_dot_product_flash_attention_for_cpu",
    _lstm_layer: "mkldnn_rnn_layer",
    _gather: "gather",
    _scatter: "scatter scatter_add scatter_reduce",
    _index_write: "index_add index_copy",
    _in_a_table: "searchsorted take",
    _embedding: "embedding",
    _index_select: "index_select",
    _index: "index",
    _index_put: "index_put _index_put_impl",
}


_ON_LISTS = {f"_foreach_{name}" for name in ("copy", "add", "sub", "mul", "div", "abs", "neg")}


@cache
def _name(operator: Operator) -> str:
    name: str = operator.overloadpacket.__name__
    return name.removesuffix("_") if operator.namespace == "aten" else ""


@cache
def _rule_for(operator: Operator) -> _Rule | None:
    name = _name(operator)
    if name == "isin" and operator is not torch.ops.aten.isin.Tensor_Tensor:
        return None
    for rule, names in _RULES.items():
        if name in names.split():
            return rule
    return _pointwise if torch.Tag.pointwise in operator.tags else None
