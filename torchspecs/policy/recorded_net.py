"""Replays a plain net's torch calls while steps are collected, which takes a third of the time."""

import threading
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from torchspecs._compat.torch_modules import Fingerprint, is_unaltered, parts_of
from torchspecs.kernels.static_graph import NotStaticError, StaticGraph
from torchspecs.networks.plain_forward import has_plain_forward
from torchspecs.networks.recurrent import RecurrentNetwork
from torchspecs.networks.shaped.base import ShapedNet
from torchspecs.policy.group_net import GroupNet, PlainNet
from torchspecs.spec.batch import Batch

# torch's layers that make the same calls in every run, and in either mode.
_STATIC_LAYERS = {
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Identity, nn.Flatten),
    *(nn.Linear, nn.Embedding, nn.LayerNorm, nn.Conv2d, nn.MaxPool2d),
    *(nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Sigmoid),
}
# Our networks whose calls follow their inputs' values.
_DYNAMIC_NETWORKS = ShapedNet, RecurrentNetwork
_MOST_GRAPHS = 8


def is_static(module: nn.Module) -> bool:
    """Whether all its parts make the same calls each time, without hooks, on the CPU."""
    parts = parts_of([module])
    # Of a user's modules, these alone are known to be used by nothing but a call on a tensor.
    called = set(map(id, parts_of(part.net for part in parts if type(part) is PlainNet)))
    for part in parts:
        is_ours = type(part).__module__.startswith("torchspecs.")
        is_known = is_ours or type(part) in _STATIC_LAYERS
        is_known = is_known or (id(part) in called and has_plain_forward(part))
        if not is_known or isinstance(part, _DYNAMIC_NETWORKS) or not is_unaltered(part):
            return False
    plain = all(type(weight) is nn.Parameter and weight.is_cpu for weight in module.parameters())
    return plain and not torch.is_autocast_enabled("cpu")


# By thread, batch size, and each input's shape and dtype. None for what cannot be recorded.
_Graphs = dict[tuple[object, ...], StaticGraph | None]
# Kept apart from the net: in a copy of it, the graphs would not follow the copied weights.
_recordings: WeakKeyDictionary[nn.Module, tuple[Fingerprint, _Graphs | None]] = WeakKeyDictionary()


class RecordedNet:
    """A net's output, without gradients. Its weights may change in place, but nothing else may.

    The next call overwrites the result.
    """

    def __init__(self, net: GroupNet, graphs: _Graphs) -> None:
        self._net = net
        self._keys = net.in_keys
        self._graphs = graphs

    @classmethod
    def of(cls, net: GroupNet) -> "RecordedNet | None":
        """None if the net's calls may differ from one step to the next."""
        known = _recordings.get(net)
        if known is None or not known[0].holds():
            known = _recordings[net] = Fingerprint(net), ({} if is_static(net) else None)
        return None if known[1] is None else cls(net, known[1])

    def __call__(self, state: Batch, mask: Tensor | None) -> Tensor:
        inputs = []
        signature: tuple[object, ...] = (threading.get_ident(), state.batch_size)
        for key in self._keys:
            value = state.get(key)
            if type(value) is not Tensor:
                return self._net(state, mask)[0]
            inputs.append(value)
            signature += (value.shape, value.dtype)
        graph = self._graphs.get(signature)
        if graph is None:
            scores, _ = self._net(state, mask)  # It raises for inputs that do not fit.
            if signature in self._graphs or len(self._graphs) == _MOST_GRAPHS:
                return scores
            graph = self._graphs[signature] = self._record(state, inputs)
            if graph is None:
                return scores
        return graph(*inputs)[0]

    def _record(self, state: Batch, examples: list[Tensor]) -> StaticGraph | None:
        def scores(*inputs: Tensor) -> list[Tensor]:
            seen = state.like(dict(zip(self._keys, inputs, strict=True)))
            return [self._net(seen, None)[0]]

        try:
            with torch.inference_mode(False), torch.no_grad():
                return StaticGraph(scores, examples)
        except NotStaticError:
            return None
