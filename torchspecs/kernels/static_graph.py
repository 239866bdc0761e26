"""Records a function's torch calls once, and runs them again on memory that is laid out once.

It is to the CPU what a CUDA graph is to a GPU. On a small net, modules, autograd, views and
allocation cost several times as much as the arithmetic, and a recorded graph has none of them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, UntypedStorage

from torchspecs._compat.torch import is_eager
from torchspecs._compat.torch_calls import UNSAFE_VIEW, Operator, WatchedCalls, works_in_place
from torchspecs.kernels.branch_arrays import any_set, any_true
from torchspecs.kernels.steps.base import DTYPES, Step
from torchspecs.kernels.steps.table import may_overwrite, steps_for

aten = torch.ops.aten
# These read their argument's shape, and not its values.
_FILLS = {aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like}
_FILLS |= {aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty, aten.new_empty_strided}
# A constant is copied to the shape of a result of up to this many entries.
_MOST_SPREAD = 2**16
# Each with what stands in for it while it is recorded, which must not move torch's generator.
_DRAWS: dict[Operator, Callable[..., Tensor]] = {
    aten.rand.default: partial(aten.full.default, fill_value=0.5),
    aten.rand_like.default: partial(aten.full_like.default, fill_value=0.5),
}
_UNREPEATABLE = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
}


class NotStaticError(Exception):
    """A function's calls may differ from one run to the next, or it has a side effect."""


class UnexpectedValueError(Exception):
    """A graph met a flag that `expect_none` had ruled out. Run its function on these inputs."""


_recording: ContextVar["_Recording | None"] = ContextVar("recording", default=None)


def _current_recording() -> "_Recording | None":
    """`torch.compile` cannot trace a context variable."""
    return None if torch.compiler.is_compiling() else _recording.get()


def expect_none(flags: Tensor) -> bool:
    """Whether a formula may be used that holds only while none of these bools is set.

    False where they cannot be read at once, as on a GPU or under a tracer. A `StaticGraph` records
    the answer True, and checks it in each run.
    """
    if recording := _current_recording():
        recording.expect_none(flags)
        return True
    return flags.is_cpu and is_eager() and not any_set(flags)


def refuse_recording() -> None:
    """Call it before a user's function, whose answer a graph would repeat for ever."""
    if _current_recording():
        raise NotStaticError("a user's function is called")


@dataclass(eq=False, slots=True)
class _Block:
    """The memory under one or more tensors.

    Attributes:
        size: In bytes.
        kept: The storage that the graph goes on reading; None if the graph computes the block.
        is_constant: Whether it holds the same values in every run.
    """

    size: int
    kept: UntypedStorage | None
    is_constant: bool = False


class _View(NamedTuple):
    """Where a tensor lay when a call saw it. Strides and the offset count entries."""

    block: _Block
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    def on(self, memory: ndarray) -> ndarray:
        """The same view of these bytes."""
        if 0 in self.shape:  # Its offset may lie past the end.
            return np.empty(self.shape, DTYPES[self.dtype])
        size = self.dtype.itemsize
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, DTYPES[self.dtype], memory, self.offset * size, strides)


class _Call(NamedTuple):
    """One call, with a `_View` in the place of each tensor. `expect_none` has no operator."""

    operator: Operator | None
    args: list[object]
    kwargs: dict[str, object]
    results: list[_View | None]
    reads: list[_View]
    writes: list[_Block]


class StaticGraph:
    """`function`, for inputs of the shapes and dtypes of `examples`, on the CPU.

    Other tensors that it reads, such as weights, are read again in each run, so they may change in
    place. All else is fixed when it is recorded: Python numbers, branches, and tensors made from
    lists or arrays. Results may differ from torch's by rounding.

    Attributes:
        size: The bytes that its intermediate results take.

    Raises:
        NotStaticError: `function` reads a value into Python, draws random numbers other than by
            `torch.rand`, makes a shape that depends on values, or changes a tensor that it did not
            make.
    """

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], examples: Iterable[Tensor]
    ) -> None:
        inputs = [each.detach().clone(memory_format=torch.contiguous_format) for each in examples]
        recording = _Recording()
        results = recording.of(function, inputs)
        outputs = [recording.view_of(result) for result in results]
        calls = _needed(recording.calls, outputs)
        memory = _laid_out(calls, outputs)
        computed = {id(array): array for block, array in memory.items() if block.kept is None}
        self.size = sum(array.nbytes for array in computed.values())
        self._steps = [step for call in calls for step in _steps_of(call, memory)]
        self._outputs = [torch.from_numpy(view.on(memory[view.block])) for view in outputs]
        self._addresses = [output.data_ptr() for output in self._outputs]
        read = {block.kept for block in memory}
        self._inputs = [
            (at, each.detach()) for at, each in enumerate(inputs) if each.untyped_storage() in read
        ]

    def is_intact(self) -> bool:
        """False once a result has been moved, as by `share_memory_`: no run reaches it there."""
        return [output.data_ptr() for output in self._outputs] == self._addresses

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """The results for `inputs`, without gradients. The next run overwrites them.

        Raises:
            UnexpectedValueError: Only if the function calls `expect_none`.
        """
        for at, tensor in self._inputs:
            tensor.copy_(inputs[at].detach() if inputs[at].requires_grad else inputs[at])
        return self._run()

    def on_rows_of(self, *inputs: Tensor) -> Callable[[Tensor], list[Tensor]]:
        """A function from indices along the first axis of `inputs` to the results for those."""
        pairs = [
            (inputs[at].detach().contiguous().numpy(), tensor.numpy())
            for at, tensor in self._inputs
        ]

        def run(rows: Tensor) -> list[Tensor]:
            indices = rows.numpy()
            for source, target in pairs:
                source.take(indices, 0, target, "clip")  # Its other modes copy the result.
            return self._run()

        return run

    @np.errstate(all="ignore")
    def _run(self) -> list[Tensor]:
        for step in self._steps:
            step()
        return self._outputs


class _Recording:
    """The calls that compute something. A view needs none, as it shares its base's block."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self._blocks: WeakKeyDictionary[UntypedStorage, _Block] = WeakKeyDictionary()
        self._has_drawn = False

    def of(
        self, function: Callable[..., Sequence[Tensor]], inputs: list[Tensor]
    ) -> Sequence[Tensor]:
        """Record a call of `function`."""
        token = _recording.set(self)
        try:
            with WatchedCalls(self.add, _DRAWS):
                return function(*inputs)
        finally:
            _recording.reset(token)

    def expect_none(self, flags: Tensor) -> None:
        if self._has_drawn:  # To draw again upon some outcomes would skew the distribution.
            raise NotStaticError("a formula is chosen after a random draw")
        view = self.view_of(flags)
        self.calls.append(_Call(None, [view], {}, [], [view], []))

    def view_of(self, tensor: Tensor) -> _View:
        """A tensor that no call has made comes from outside, and is kept."""
        if tensor.dtype not in DTYPES or tensor.layout != torch.strided or not tensor.is_cpu:
            raise NotStaticError(f"NumPy has no array for a {tensor.type()}")
        storage = tensor.untyped_storage()
        block = self._blocks.get(storage)
        if block is None:
            block = self._blocks[storage] = _Block(storage.nbytes(), storage)
        offset = int(tensor.storage_offset())
        return _View(block, tensor.dtype, tensor.shape, tensor.stride(), offset)

    def add(
        self,
        operator: Operator,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        result: object,
    ) -> None:
        if operator is aten.lift_fresh.default and isinstance(result, Tensor):
            self.view_of(result).block.is_constant = True
        if _is_view(operator, args, result) or operator is aten.promote_types.default:
            return
        reads: list[_View] = []
        viewed_args = [self._with_views(value, reads) for value in args]
        viewed_kwargs = {name: self._with_views(value, reads) for name, value in kwargs.items()}
        if operator.overloadpacket in _FILLS or operator in _DRAWS:
            reads = []
        values = result if isinstance(result, tuple | list) else [result]
        results = [self.view_of(each) if isinstance(each, Tensor) else None for each in values]
        writes = [view.block for view in results if view is not None]
        call = _Call(operator, viewed_args, viewed_kwargs, results, reads, writes)
        _require_repeatable(operator, call)
        is_draw = operator in _DRAWS
        self._has_drawn |= is_draw
        if works_in_place(operator):
            self._note_change(call)
        else:
            is_constant = not is_draw and all(view.block.is_constant for view in reads)
            for block in writes:
                block.is_constant = is_constant
                block.kept = block.kept if is_constant else None
        self.calls.append(call)

    def _note_change(self, call: _Call) -> None:
        """A block that is changed must be made anew in each run, even if it began as a constant."""
        for block in call.writes:
            if not any(block in earlier.writes for earlier in reversed(self.calls)):
                raise NotStaticError(f"{call.operator} changes a tensor from outside")
            block.is_constant = False
            block.kept = None

    def _with_views(self, value: object, found: list[_View]) -> object:
        """An argument with views for its tensors, which are also added to `found`."""
        if isinstance(value, Tensor):
            found.append(self.view_of(value))
            return found[-1]
        if isinstance(value, list | tuple):
            return [self._with_views(each, found) for each in value]
        return value


def _is_view(operator: Operator, args: tuple[object, ...], result: object) -> bool:
    """On a tensor of inference mode, `to` and `reshape` arrive whole, and may copy."""
    if not _may_be_view(operator):
        return False
    base = args[0]
    if isinstance(base, Tensor) and isinstance(result, Tensor) and base.is_inference():
        return result.untyped_storage() is base.untyped_storage()
    return True


@cache
def _may_be_view(operator: Operator) -> bool:
    is_reshape = operator is UNSAFE_VIEW.default or torch.Tag.inplace_view in operator.tags
    return is_reshape or bool(operator.is_view)


def _require_repeatable(operator: Operator, call: _Call) -> None:
    is_repeatable = operator in _DRAWS or _UNREPEATABLE.isdisjoint(operator.tags)
    if operator is aten.index.Tensor:  # Its shape depends on values only if they are flags.
        is_repeatable = all(view.dtype not in (torch.bool, torch.uint8) for view in call.reads[1:])
    if not (is_repeatable and call.writes):
        raise NotStaticError(f"{operator} cannot be repeated on fixed memory")


def _needed(calls: list[_Call], outputs: list[_View]) -> list[_Call]:
    """The calls that an output depends on, and whose results can change."""
    needed = {view.block for view in outputs}
    found = []
    for call in reversed(calls):
        is_read = any(block in needed and block.kept is None for block in call.writes)
        if is_read or call.operator is None:
            needed.update(view.block for view in call.reads)
            found.append(call)
    return found[::-1]


def _laid_out(calls: list[_Call], outputs: list[_View]) -> dict[_Block, ndarray]:
    """Each block's bytes. Those that are done with serve again, while they are in the cache."""
    last_use: dict[_Block, int] = {}
    for number, call in enumerate(calls):
        for block in [view.block for view in call.reads] + call.writes:
            last_use[block] = number
    for view in outputs:
        last_use[view.block] = len(calls)
    memory: dict[_Block, ndarray] = {}
    ending: dict[int, list[_Block]] = defaultdict(list)
    for block, number in last_use.items():
        if block.kept is None:
            ending[number].append(block)
        else:
            memory[block] = torch.empty(0, dtype=torch.uint8).set_(block.kept).numpy()
    spare: dict[int, list[ndarray]] = defaultdict(list)
    for number, call in enumerate(calls):
        for block in call.writes:
            if block in memory:
                continue
            if spent := [each for each in ending[number] if _can_overwrite(call, each)]:
                ending[number].remove(spent[0])
                memory[block] = memory[spent[0]]
            elif spare[block.size]:
                memory[block] = spare[block.size].pop()
            else:
                # torch aligns its memory for vector instructions, and NumPy does not.
                memory[block] = torch.empty(block.size, dtype=torch.uint8).numpy()
        for block in ending[number]:
            spare[block.size].append(memory[block])
    return memory


def _can_overwrite(call: _Call, block: _Block) -> bool:
    """Whether the call can compute its result entry by entry, over this argument."""
    result = call.results[0]
    if result is None or block.size != result.block.size or not may_overwrite(call.operator):
        return False
    return {view[1:] for view in call.reads if view.block is block} == {result[1:]}


def _steps_of(call: _Call, memory: dict[_Block, ndarray]) -> list[Step]:
    """The steps that repeat a call on this memory."""
    if call.operator is None:
        (flags,) = call.reads
        return [partial(_require_none, flags.on(memory[flags.block]))]
    outs = [None if view is None else view.on(memory[view.block]) for view in call.results]

    def placed(value: object) -> object:
        if not isinstance(value, _View):
            return [placed(each) for each in value] if isinstance(value, list) else value
        if value.block not in memory:
            return value.on(np.empty(value.block.size, np.uint8))  # Only its shape is read.
        array = value.on(memory[value.block])
        is_repeated = value.block.is_constant and array.size > 1 and may_overwrite(call.operator)
        if is_repeated and outs[0] is not None and outs[0].size <= _MOST_SPREAD:
            # NumPy starts a loop for each row that it broadcasts.
            return np.broadcast_to(array, outs[0].shape).copy()
        return array

    args = [placed(value) for value in call.args]
    kwargs = {name: placed(value) for name, value in call.kwargs.items()}
    return steps_for(call.operator, args, kwargs, outs)


def _require_none(flags: ndarray) -> None:
    if any_true(flags):
        raise UnexpectedValueError
