"""What our PPO loss takes from the private parts of TorchRL's `ClipPPOLoss`."""

from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.distributions import Distribution
from torchrl.objectives import ClipPPOLoss


class Scored(NamedTuple):
    """The stored actions under the policy as it is now. The tensors are `[*batch, *agents]`.

    Attributes:
        log_ratio: Against the policy that acted, or with `delay_actor` the delayed one.
        log_correction: What `delay_actor` and `max_importance_ratio` multiply a move's weight by.
    """

    distribution: Distribution
    log_ratio: Tensor
    log_correction: Tensor


def scored(loss: ClipPPOLoss, td: TensorDictBase, shape: torch.Size) -> Scored:
    """Run the actor on the weights that the loss's options ask for."""
    log_ratio, distribution, _, *corrections = loss._log_weight(td, adv_shape=shape)
    has_correction = bool(corrections) and corrections[0] is not None  # Never in TorchRL 0.11.
    correction = corrections[0] if has_correction else torch.zeros_like(log_ratio)
    return Scored(distribution, log_ratio.reshape(shape), correction.reshape(shape))


def clip_sides(loss: ClipPPOLoss) -> tuple[float, float]:
    """How far below and above 1 a ratio is clipped. They stay on the device, as scalar tensors."""
    low, high = loss._clip_bounds
    return -low.expm1(), high.expm1()


def scaled_advantage(loss: ClipPPOLoss, td: TensorDictBase, *, is_new: bool) -> Tensor:
    """The advantage after the option `advantage_norm`, which TorchRL 0.11 lacks."""
    advantage: Tensor = td.get(loss.tensor_keys.advantage)
    if getattr(loss, "advantage_norm", None) is None:
        return advantage
    return loss._scale_advantage(advantage, td, update=is_new)


def has_critic(loss: ClipPPOLoss) -> bool:
    """False if `critic_coeff` is 0."""
    return bool(loss._has_critic)
