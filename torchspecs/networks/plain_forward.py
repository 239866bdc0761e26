"""Tells a user's `forward` that can depend on nothing but its input and the module's weights."""

import builtins
import dis
from types import CodeType, FunctionType

import torch
from torch import nn

from torchspecs._compat.module_state import children, own_tensors
from torchspecs._compat.torch_modules import parts_of

# Methods that run without being named.
_SPECIAL = "__call__", "__getattr__", "__getattribute__", "__getitem__", "__iter__", "__len__"
_GLOBALS = (torch, nn, nn.functional, len, range, enumerate, zip)
# Each of these is a torch call that a graph sees, or reads only a tensor's layout.
_ATTRIBUTES = {
    *("nn", "functional", "linear", "matmul", "einsum", "layer_norm", "max_pool2d", "avg_pool2d"),
    *("relu", "leaky_relu", "elu", "gelu", "silu", "mish", "tanh", "sigmoid", "softplus"),
    *("softmax", "log_softmax", "abs", "exp", "log", "sqrt", "square", "clamp", "where"),
    *("sum", "mean", "amax", "amin", "cat", "stack", "chunk", "split", "unbind"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "contiguous"),
    *("permute", "transpose", "float", "long", "to", "shape", "size", "dim", "ndim", "dtype"),
}


def has_plain_forward(module: nn.Module) -> bool:
    """Whether `forward` names only the module's layers and tensors, and common torch functions.

    So it stores nothing, and reads no setting, mode or variable that could change between calls.
    The layers themselves are not looked into.
    """
    kind = type(module)
    if any(_overrides(kind, name) for name in _SPECIAL):
        return False
    forward = kind.forward
    if not isinstance(forward, FunctionType) or forward.__closure__ or forward.__kwdefaults__:
        return False
    code = forward.__code__
    has_defaults = any(value is not None for value in forward.__defaults__ or ())
    if has_defaults or any(isinstance(value, CodeType) for value in code.co_consts):
        return False
    named = (each for each in dis.get_instructions(code) if each.opcode in dis.hasname)
    return all(_is_plain(instruction, module, forward) for instruction in named)


def _is_plain(instruction: dis.Instruction, module: nn.Module, forward: FunctionType) -> bool:
    name = instruction.argval
    if instruction.opname == "LOAD_GLOBAL":
        value = forward.__globals__.get(name, vars(builtins).get(name))
        return any(value is allowed for allowed in _GLOBALS)
    if instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
        return False
    own = [entry[0] for entry in (*children(module), *own_tensors(module))]
    is_known = name in _ATTRIBUTES or name in own
    return is_known and not any(_is_users_attribute(part, name) for part in parts_of([module]))


def _is_users_attribute(part: nn.Module, name: str) -> bool:
    """Whether it is a value, a property or a method, and so no layer or registered tensor."""
    return name in vars(part) or _overrides(type(part), name)


def _overrides(kind: type, name: str) -> bool:
    return getattr(kind, name, None) is not getattr(nn.Module, name, None)
