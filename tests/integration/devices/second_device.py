"""A stand-in for a GPU: the torch device "npu:0", which computes in main memory.

It has CUDA's rules. Its tensors do not mix with the CPU's, but for scalars and indices. It takes no
CPU generator, and gives no `.numpy()`. It notes each operation for which CUDA would make the host
wait, and each transfer. It has no streams, kernels or timing, so it says nothing of speed.

`install` changes torch for the whole process, and leans on the internals of torch 2.13.
"""

import ctypes
import traceback
from functools import partial

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten

# DLPack's numbers for the two devices, and where its struct has that number.
CPU, EXTENSION = 1, 12
DEVICE_OFFSET = 8
CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# Their result is a Python value, or has a shape that depends on values.
READS = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"),
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# They change only a tensor's shape and place in its storage, on any device alike.
VIEWS = ["as_strided", "view", "_reshape_alias", "unfold"]
SETTERS = ["source_Storage", "source_Storage_storage_offset"]

has_float64 = True  # Set it to False for the rule of Apple's MPS.
listeners = []  # Each is called with "wait", "upload" or "download", and the caller's stack.
_libraries = []


def note(event):
    if listeners:
        stack = [frame.f_code for frame, _ in traceback.walk_stack(None)]
        for listener in listeners:
            listener(event, stack)


# The same memory, as a tensor of either device.


def relabelled(tensor, device_type):
    pointer_of = ctypes.pythonapi.PyCapsule_GetPointer
    pointer_of.restype = ctypes.c_void_p
    pointer_of.argtypes = [ctypes.py_object, ctypes.c_char_p]
    capsule = torch._C._to_dlpack(tensor)
    address = pointer_of(capsule, b"dltensor") + DEVICE_OFFSET
    ctypes.c_int32.from_address(address).value = device_type
    return torch._C._from_dlpack(capsule)


def as_device(tensor):
    if tensor.dtype == torch.float64 and not has_float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype.")
    if tensor.numel():
        return relabelled(tensor, EXTENSION)
    # An empty tensor has no memory to share.
    one = relabelled(torch.empty(1, dtype=tensor.dtype), EXTENSION)
    return aten.as_strided.default.redispatch(CPU_KERNELS, one, tensor.shape, tensor.stride(), 0)


def as_cpu(tensor):
    if not is_on_device(tensor):
        return tensor.detach()
    if tensor.numel():
        return relabelled(tensor, CPU)
    return torch.empty(tensor.shape, dtype=tensor.dtype)


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def is_cpu_array(value):
    return isinstance(value, torch.Tensor) and value.is_cpu and value.ndim > 0


def take_memory(tensor, source):
    setter = aten.set_.source_Storage_storage_offset
    setter.redispatch(
        CPU_KERNELS, tensor, source.untyped_storage(), 0, source.shape, source.stride()
    )


# Any operation: CUDA's rules, and then the CPU's kernel.


def apply_rules(operation, args, kwargs):
    name = operation._schema.name.removeprefix("aten::")
    if name in READS and kwargs.get("output_size") is None:
        note("wait")
    if name in INDEXING and is_on_device(args[0]):
        indices = [index for index in args[1] if index is not None]
        # CUDA first copies the CPU's indices, and counts the flags of a mask. For "index", torch
        # has done that already.
        needs_host = any(is_cpu_array(index) or index.dtype == torch.bool for index in indices)
        if needs_host and name != "index":
            note("wait")
        args = args[:1], args[2:]
    operands = tree_leaves((args, kwargs))
    if any(map(is_cpu_array, operands)):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
    if any(isinstance(operand, torch.Generator) for operand in operands):
        raise RuntimeError("Expected a 'npu' device type for generator but found 'cpu'")


def as_declared(value, parameter):
    """Python gets a number where the operation was given a scalar tensor that stood for one."""
    if type(value) in (bool, int, float) and str(parameter.type) == "Tensor":
        return torch.tensor(value, dtype=torch.float64 if type(value) is float else None)
    return value


def run_on_cpu(operation, *args, **kwargs):
    apply_rules(operation, args, kwargs)
    originals = {}

    def argument(value):
        if is_on_device(value):
            twin = as_cpu(value)
            originals[id(twin)] = twin, value
            return twin
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def result(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in originals:
            return as_device(value)
        _, original = originals[id(value)]
        if original.shape != value.shape:  # An `out` that the kernel has resized.
            take_memory(original, as_device(value))
        return original

    args = list(map(as_declared, args, operation._schema.arguments))
    return tree_map(result, operation(*tree_map(argument, args), **tree_map(argument, kwargs)))


# The operations that a device must have of its own.


def empty(size, dtype=None, memory_format=None, **_):
    layout = memory_format or torch.contiguous_format
    return as_device(torch.empty(size, dtype=dtype, memory_format=layout, device="cpu"))


def empty_strided(size, stride, dtype=None, **_):
    return as_device(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


def copy(source, target, non_blocking=False):
    if source.device != target.device and target.numel():
        note("upload" if source.is_cpu else "download")
        # The host cannot use a download before it has waited for it.
        if target.is_cpu or not non_blocking:
            note("wait")
    as_cpu(target).copy_(as_cpu(source))
    return target


def converted(tensor, non_blocking=False, **options):
    """A download that does not block would need pinned memory, which this device lacks."""
    non_blocking = non_blocking and tensor.is_cpu
    return aten._to_copy.default.redispatch(
        CPU_KERNELS, tensor, non_blocking=non_blocking, **options
    )


def resize(tensor, size, memory_format=None):
    if tuple(tensor.shape) != tuple(size):
        resized = as_cpu(tensor).flatten().clone().resize_(size)
        take_memory(tensor, as_device(resized))
    return tensor


def convolution_backward(gradient, inputs, weight, *options):
    operation = aten.convolution_backward.default
    return run_on_cpu(operation, gradient, inputs, weight, [len(weight)], *options)


def gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    input_reset, input_keep, input_new = (input_gates + input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = (hidden_gates + hidden_bias).chunk(3, 1)
    reset = (input_reset + hidden_reset).sigmoid()
    keep = (input_keep + hidden_keep).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return new + keep * (hidden - new), hidden


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + input_bias + hidden_gates + hidden_bias
    write, keep, new, read = gates.chunk(4, 1)
    after = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
    return read.sigmoid() * after.tanh(), after, cell


def cloned_storage(clone, storage):
    """The device has no allocator in C++, which `clone` would ask."""
    if storage.device.type != "npu":
        return clone(storage)
    tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return tensor.clone().untyped_storage()


class Backend(backend_registration._DummyBackendModule):
    """`torch.npu`. The device draws from the CPU's generator."""

    def synchronize(self, device=None):
        note("wait")

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass

    def get_amp_supported_dtype(self):
        return [torch.float16]


def install():
    """Give torch the device, and return it."""
    backend_registration._setup_privateuseone_for_python_backend("npu", Backend())
    everything = torch.library.Library("_", "IMPL")
    everything.fallback(run_on_cpu, "PrivateUse1")
    library = torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, library])  # Their kernels last as long as they do.

    kernels = {
        "empty.memory_format": empty,
        "empty_strided": empty_strided,
        "_copy_from": copy,
        "_to_copy": converted,
        "resize_": resize,
        "convolution_overrideable": partial(run_on_cpu, aten.convolution.default),
        "convolution_backward_overrideable": convolution_backward,
    }
    for name in VIEWS:
        kernels[name] = partial(getattr(aten, name).default.redispatch, CPU_KERNELS)
    for name in SETTERS:
        kernels[f"set_.{name}"] = partial(getattr(aten.set_, name).redispatch, CPU_KERNELS)
    for name, kernel in kernels.items():
        library.impl(name, kernel, "PrivateUse1")
    library.impl("_thnn_fused_gru_cell", gru_cell, "AutogradPrivateUse1")
    library.impl("_thnn_fused_lstm_cell", lstm_cell, "AutogradPrivateUse1")

    torch.autograd.set_multithreading_enabled(False)
    torch.serialization.register_package(
        5, lambda storage: "npu:0" if storage.device.type == "npu" else None, lambda *_: None
    )
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda storage: cloned_storage(clone, storage)
    return torch.device("npu", 0)
