"""Settings of an experiment's own actors and losses that make them exact under a mask."""

import math
from functools import partial

import torch
from benchmarl.algorithms.common import Algorithm
from tensordict import TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule
from torch import Tensor, nn
from torchrl import modules
from torchrl.objectives import DiscreteSACLoss, PPOLoss

from torchspecs.benchmarl.dead_agents import mean_of_the_living
from torchspecs.distributions.categorical import MaskedCategorical
from torchspecs.spec.groups import Group
from torchspecs.torchrl.internals.core import run_without_vmap


class FiniteCategorical(MaskedCategorical):
    """For TorchRL's SAC, which multiplies `probs` by `logits`: 0 times -inf would be NaN."""

    @property
    def logits(self) -> Tensor:
        probs = self.probs
        return probs.clamp(min=torch.finfo(probs.dtype).tiny).log()


def configure_for_masks(algorithm: Algorithm, group: Group) -> None:
    """Adjust the objects that `algorithm` built for a discrete group; no class is touched."""
    loss = algorithm.get_loss_and_updater(group.name)[0]
    is_sac = isinstance(loss, DiscreteSACLoss)
    # BenchMARL's SAC fills forbidden logits with -18, which leaves them a chance.
    for module in algorithm.get_policy_for_loss(group.name).modules():
        if (
            isinstance(module, ProbabilisticTensorDictModule)
            and module.distribution_class is modules.MaskedCategorical
        ):
            module.distribution_class = FiniteCategorical if is_sac else MaskedCategorical
            module.distribution_kwargs = {}
    # Code that fills in a mask does not run under vmap, and a critic may share it with the actor.
    if isinstance(loss, PPOLoss):
        loss.value_estimator.deactivate_vmap = True
    if is_sac:
        run_without_vmap(loss)
        own = getattr(algorithm, "algorithms_map", {}).get(group.name, algorithm)
        if getattr(own, "target_entropy", None) == "auto":
            weight = loss.target_entropy.item() / (math.log(group.branches[0]) or 1)
            loss.register_forward_pre_hook(partial(_set_target_entropy, group, weight))


def _set_target_entropy(
    group: Group, weight: float, loss: nn.Module, args: tuple[TensorDictBase]
) -> None:
    """Target a share of the entropy that the batch's masks permit, or alpha grows without end."""
    most = args[0].get(group.mask_key).sum(-1).log()
    if loss.reduction == "none":  # The dead are left out.
        loss.target_entropy = weight * mean_of_the_living(most, args[0].get(group.active_key))
    else:
        loss.target_entropy = weight * most.mean()
