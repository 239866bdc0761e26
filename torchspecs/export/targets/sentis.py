"""Fits an ONNX graph to Sentis, since renamed Inference Engine, which runs models in Unity.

The facts are from "Supported ONNX operators" in the manuals of com.unity.sentis 2.1.0 (ML-Agents
3.0) and com.unity.ai.inference 2.2.1 (ML-Agents 4.0). The second adds only Mish, of opset 18.
"""

from typing import TYPE_CHECKING

from torchspecs._extras import require
from torchspecs.errors import ExportError
from torchspecs.export.graph.editing import element_types, replace_nodes

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto

_LISTED = """
Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization
Bernoulli Cast CastLike Ceil Celu Clip Compress Concat Constant ConstantOfShape Conv
ConvTranspose Cos Cosh CumSum DepthToSpace Div Dropout Einsum Elu Equal Erf Exp Expand Flatten
Floor Gather GatherElements GatherND Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual
GridSample Hardmax HardSigmoid HardSwish Identity InstanceNormalization IsInf IsNaN
LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax LRN LSTM MatMul Max MaxPool Mean
Min Mod Mul Multinomial Neg NonMaxSuppression NonZero Not OneHot Or Pad Pow PRelu RandomNormal
RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum
ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape
Resize RoiAlign Round Scatter ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh
Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh
ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Upsample Where Xor
"""
OPERATORS = frozenset(_LISTED.split())
# ONNX has these for integers too.
_FLOATS_ONLY = {"Einsum", "Gemm", "MatMul", "Relu"}
# The importer takes these attributes, and runs as if they had their defaults.
_IGNORED = {
    "AveragePool": {"ceil_mode": 0, "count_include_pad": 0},
    "MaxPool": {"ceil_mode": 0, "dilations": 1},
    "ConvTranspose": {"dilations": 1, "group": 1},
}


def refuse_other_operators(graph: "GraphProto") -> None:
    """Raise if Sentis cannot import the graph."""
    missing = {node.op_type for node in graph.node if node.domain or node.op_type not in OPERATORS}
    if missing:
        raise ExportError(
            f"the net or a hook needs the ONNX operator {', '.join(sorted(missing))}, which Unity"
            " does not import (Sentis 2.1, Inference Engine 2.2). Write that step with plain tensor"
            ' operations, or use target="generic".'
        )


def drop_ignored_attributes(graph: "GraphProto") -> list[str]:
    """Remove and name the attributes that Sentis ignores, so that what it runs is verified."""
    helper = require("onnx", "onnx").helper
    dropped = []
    for node in graph.node:
        defaults = _IGNORED.get(node.op_type, {})
        for attribute in [one for one in node.attribute if one.name in defaults]:
            value = helper.get_attribute_value(attribute)
            if set(value if isinstance(value, list) else [value]) != {defaults[attribute.name]}:
                node.attribute.remove(attribute)
                dropped.append(f"{attribute.name} of {node.op_type}")
    return list(dict.fromkeys(dropped))


def rewrite_types(model: "ModelProto") -> None:
    """Rewrite the nodes that Sentis, which has only float32 and int32, would run in another way."""
    onnx = require("onnx", "onnx")
    kinds = onnx.TensorProto
    make_node = onnx.helper.make_node
    types = element_types(model)

    def rewritten(node: "NodeProto") -> "list[NodeProto] | None":
        result = node.output[0]
        source = types.get(node.input[0]) if node.input else None
        floats = [f"{result}_float_{at}" for at in range(len(node.input))]
        pairs = zip(node.input, floats, strict=True)
        casts = [make_node("Cast", [old], [new], to=kinds.FLOAT) for old, new in pairs]
        to = next((one.i for one in node.attribute if one.name == "to"), None)
        if node.op_type == "Cast" and to == kinds.BOOL and source != kinds.BOOL:
            # To Sentis this is a cast to int, which makes 0.5 false and leaves 2 as it is.
            zero = f"{result}_zero"
            is_zero = f"{result}_is_zero"
            value = onnx.helper.make_tensor(zero, kinds.FLOAT, [], [0.0])
            return [
                *casts,
                make_node("Constant", [], [zero], value=value),
                make_node("Equal", [floats[0], zero], [is_zero]),
                make_node("Not", [is_zero], [result]),
            ]
        if node.op_type in _FLOATS_ONLY and source in (kinds.INT32, kinds.INT64):
            node.input[:] = floats
            node.output[0] = f"{result}_float"
            return [*casts, node, make_node("Cast", node.output, [result], to=source)]
        return None

    replace_nodes(model.graph, rewritten)
