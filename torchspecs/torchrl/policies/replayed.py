"""Has a policy's net replayed where TorchRL calls it for a step, as the engine's `collect` does."""

import torch

from torchspecs._attached import Attached
from torchspecs._compat.torch import is_eager
from torchspecs.kernels.graph_cache import GraphCache
from torchspecs.policy.actor import Actor
from torchspecs.policy.recorded_net import is_static
from torchspecs.policy.stochastic_actor import StochasticActor
from torchspecs.spec.batch import Batch

# More states than this are stored steps, whose graph would hold much memory for a single use.
_MOST_STATES = 1024

_views = Attached[tuple[GraphCache, Actor]]("_replaying_view")


def cheapest_actor(actor: Actor, state: Batch) -> Actor:
    """`actor`, or a view of it that does the same in this state, up to rounding."""
    if not is_eager() or torch.is_grad_enabled() or state.numel() > _MOST_STATES:
        return actor
    if not isinstance(actor, StochasticActor):  # A view of the others would keep the policy alive.
        return actor
    net = actor.net
    if net.scores_rows and actor.group.active_key in state:  # The view skips who does not act.
        return actor
    graphs = GraphCache.of(net, is_static)
    if graphs is None:
        return actor
    slot = _views.of(actor)
    if slot.value is None or slot.value[0] is not graphs:
        slot.value = graphs, actor.for_single_calls()
    return slot.value[1]
