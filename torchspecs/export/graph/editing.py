"""Edits an ONNX graph after the trace."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torchspecs._extras import require

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto


def element_types(model: "ModelProto") -> dict[str, int]:
    """The `TensorProto` type of each value for which it can be inferred."""
    graph = require("onnx", "onnx").shape_inference.infer_shapes(model).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def replace_nodes(
    graph: "GraphProto", rewritten: "Callable[[NodeProto], list[NodeProto] | None]"
) -> None:
    """Put `rewritten(node)` in the place of each node, unless it is None."""
    nodes = [new for node in graph.node for new in rewritten(node) or [node]]
    del graph.node[:]
    graph.node.extend(nodes)


def select_bools_as_integers(model: "ModelProto") -> None:
    """Rewrite each `Where` between bools, as in `mask[rows] = False`: onnxruntime has none."""
    onnx = require("onnx", "onnx")
    kinds = onnx.TensorProto
    make_node = onnx.helper.make_node
    types = element_types(model)

    def rewritten(node: "NodeProto") -> "list[NodeProto] | None":
        if node.op_type != "Where" or types.get(node.output[0]) != kinds.BOOL:
            return None
        yes, no, result = (f"{node.output[0]}_{part}" for part in ("yes", "no", "result"))
        return [
            make_node("Cast", [node.input[1]], [yes], to=kinds.INT32),
            make_node("Cast", [node.input[2]], [no], to=kinds.INT32),
            make_node("Where", [node.input[0], yes, no], [result]),
            make_node("Cast", [result], node.output, to=kinds.BOOL),
        ]

    replace_nodes(model.graph, rewritten)
