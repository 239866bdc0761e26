"""Replays a plain net's torch calls while steps are collected, which takes a third of the time."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchspecs._compat.torch_modules import is_unaltered, parts_of
from torchspecs.kernels.graph_cache import GraphCache
from torchspecs.networks.plain_forward import has_plain_forward
from torchspecs.networks.recurrent import RecurrentNetwork
from torchspecs.policy.group_net import GroupNet, PlainNet
from torchspecs.spec.batch import Batch

# torch's layers that make the same calls in every run, and in either mode.
_STATIC_LAYERS = {
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Identity, nn.Flatten),
    *(nn.Linear, nn.Embedding, nn.LayerNorm, nn.Conv2d, nn.MaxPool2d),
    *(nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Sigmoid),
}


def is_static(module: nn.Module) -> bool:
    """Whether all its parts make the same calls each time, without hooks, on the CPU."""
    parts = parts_of([module])
    # Of a user's modules, these alone are known to be used by nothing but a call on a tensor.
    called = set(map(id, parts_of(part.net for part in parts if type(part) is PlainNet)))
    for part in parts:
        is_ours = type(part).__module__.startswith("torchspecs.")
        is_known = is_ours or type(part) in _STATIC_LAYERS
        is_known = is_known or (id(part) in called and has_plain_forward(part))
        if not is_known or isinstance(part, RecurrentNetwork) or not is_unaltered(part):
            return False
    plain = all(type(weight) is nn.Parameter and weight.is_cpu for weight in module.parameters())
    return plain and not torch.is_autocast_enabled("cpu")


class RecordedNet:
    """A net's output, without gradients. Its weights may change in place, but nothing else may.

    The next call overwrites the result.
    """

    def __init__(self, net: GroupNet, graphs: GraphCache) -> None:
        self._net = net
        self._graphs = graphs

    @classmethod
    def of(cls, net: GroupNet) -> "RecordedNet | None":
        """None if the net's calls may differ from one step to the next."""
        graphs = GraphCache.of(net, is_static)
        return None if graphs is None else cls(net, graphs)

    def __call__(self, state: Batch, mask: Tensor | None) -> Tensor:
        net = self._net
        if net.scores_rows:
            return net.scores_of_the_active(state, mask, self._on_rows)
        inputs = [state[key] for key in net.in_keys if key in state]
        if len(inputs) < len(net.in_keys) or (net.reads_constraints and not net.shaped):
            return net(state, mask)[0]
        has_mask = mask is not None and net.reads_constraints
        if mask is not None and has_mask:
            inputs.append(mask)

        def scores(*given: Tensor) -> Tensor:
            seen = state.like(dict(zip(net.in_keys, given, strict=False)))
            return net(seen, given[-1] if has_mask else None)[0]

        return self._graphs.run(len(state.batch_size), scores, inputs)

    def _on_rows(self, inputs: Sequence[Tensor], mask: Tensor | None) -> Tensor:
        count = len(inputs)

        def scores(*given: Tensor) -> Tensor:
            return self._net.on_rows(given[:count], None if mask is None else given[count])

        return self._graphs.run("rows", scores, inputs if mask is None else [*inputs, mask])
