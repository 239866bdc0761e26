"""Traces a policy's decision into an ONNX graph with a dynamic batch."""

from itertools import count
from typing import TYPE_CHECKING

from torch import Tensor

from torchspecs._compat.torch_modules import silence_onnx_log
from torchspecs._extras import require
from torchspecs.errors import ExportError
from torchspecs.export.graph.decision import Decision
from torchspecs.export.graph.editing import select_bools_as_integers
from torchspecs.export.graph.ports import Named
from torchspecs.export.graph.random_states import random_states
from torchspecs.export.targets.base import Target
from torchspecs.export.tracing.exporter import exported
from torchspecs.export.tracing.guard import TraceGuard
from torchspecs.export.tracing.hook_audit import refuse_randomness
from torchspecs.export.tracing.rewrites import agents_in_turn

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto

# The newest that onnxruntime 1.15, which Godot's plugin ships, can load.
_IR_VERSION = 8
_MIN_BATCH = 53


def trace(target: Target) -> "ModelProto":
    """The model of a target from `prepared_target`."""
    ports = target.ports
    batch = _example_batch(target)
    rows = ports.rows_of(random_states(ports, batch))
    rows = {name: value[:batch] for name, value in rows.items()}
    fed = target.feed(rows)
    # Whatever else the env offers is an input too, until the trace shows that nothing reads it.
    spare = [port for port in ports if port not in target.inputs and port.role != "mask"]
    example = fed | {port.name: rows[port.name] for port in spare if port.name not in fed}
    example = {name: value.clone() for name, value in example.items()}
    agent_shape = _agent_shape(target, rows)

    def decide(feed: Named) -> Decision:
        offered = {port.name: feed[port.name] for port in spare}
        return Decision(ports, offered | target.rows(feed), agent_shape)

    def greedy() -> object:
        decision = decide(example)
        return decision.discrete(sample=False) if target.spec.discrete_branches else None

    def traced(*inputs: Tensor) -> tuple[Tensor, ...]:
        silence_onnx_log()
        feed = dict(zip(example, inputs, strict=True))
        with agents_in_turn(ports.policy), TraceGuard(inputs, batch, inputs[0].shape[0]) as guard:
            outputs = target.outputs(decide(feed), feed)
        if guard.leak is not None:
            raise guard.leak
        return tuple(outputs.values())

    refuse_randomness(greedy)
    outputs = target.outputs(decide(example), example)
    clash = sorted(outputs.keys() & example.keys())
    if clash:
        raise ExportError(f"the observation {clash[0]!r} has the name of an output. Rename it.")
    model = exported(traced, example, list(outputs), target.constants, target.opset)
    graph = model.graph
    read = {value.name for value in graph.input}
    also_read = [port for port in spare if port.name in read and port.name not in fed]
    target.check(also_read)
    # The exporter drops inputs that nothing reads, which the consumer feeds all the same.
    names = [*fed, *(port.name for port in also_read)]
    del graph.input[:]
    del graph.output[:]
    graph.input.extend(_declared(name, example[name], target) for name in names)
    graph.output.extend(_declared(name, value, target) for name, value in outputs.items())
    model.ir_version = _IR_VERSION
    select_bools_as_integers(model)
    return model


def _example_batch(target: Target) -> int:
    """A prime that divides no size in the specs or the weights, which identifies the batch axis."""
    shapes = [value.shape for value in (*target.ports, *target.ports.policy.parameters())]
    shapes += [target.spec.discrete_branches, target.ports.group.agent_shape]
    sizes = {size for shape in shapes for size in shape if size}
    primes = (n for n in count(_MIN_BATCH) if all(n % k for k in range(2, n)))
    return next(prime for prime in primes if all(size % prime for size in sizes))


def _agent_shape(target: Target, rows: Named) -> tuple[int, ...]:
    """An agent axis of size 1, unless the net or a hook fails without the full axis."""
    full = target.ports.group.agent_shape
    if not target.ports.by_agent:
        return full
    try:
        decision = Decision(target.ports, rows, (1,) * len(full))
        if target.spec.discrete_branches:
            decision.discrete(sample=False)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return full
    return (1,) * len(full)


def _declared(name: str, example: Tensor, target: Target) -> "ValueInfoProto":
    """An input or output with its full shape, from which the engines read sizes."""
    helper = require("onnx", "onnx").helper
    shape = list(example.shape) if name in target.constants else ["batch", *example.shape[1:]]
    kind = helper.np_dtype_to_tensor_dtype(example.numpy().dtype)
    return helper.make_tensor_value_info(name, kind, shape)
