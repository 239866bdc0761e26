"""Losses by name."""

import inspect
from collections.abc import Callable
from typing import Any

from tensordict import NestedKey
from torchrl.objectives import ClipPPOLoss, LossModule

from torchspecs.algorithms.taken_names import refuse_taken_names
from torchspecs.errors import SetupError, UnknownNameError, unknown_name
from torchspecs.torchrl.losses.dqn import MaskedDQNLoss
from torchspecs.torchrl.losses.ppo import make_ppo_loss
from torchspecs.torchrl.losses.sac import MaskedSACLoss
from torchspecs.torchrl.losses.team import MaskedQMixLoss, MaskedVDNLoss
from torchspecs.torchrl.policies.base import actors_of
from torchspecs.torchrl.policies.q_policy import MaskedQPolicy
from torchspecs.torchrl.policies.stochastic import MaskedPolicy

# Each loss's builder, then those that it passes options on to.
_BUILDERS: dict[str, tuple[Callable[..., LossModule], ...]] = {
    "ppo": (make_ppo_loss, ClipPPOLoss),
    "dqn": (MaskedDQNLoss,),
    "iql": (MaskedDQNLoss,),
    "vdn": (MaskedVDNLoss, MaskedDQNLoss),
    "qmix": (MaskedQMixLoss, MaskedDQNLoss),
    "sac": (MaskedSACLoss,),
}


def make_loss(
    name: str,
    policy: MaskedPolicy | MaskedQPolicy,
    *,
    group: NestedKey | None = None,
    **options: Any,
) -> LossModule:
    """A TorchRL loss for one group of a policy, with every key wired and the masks obeyed.

    Optimise `loss.parameters()` on the sum of the outputs whose names start with "loss". All but
    PPO have target networks, for TorchRL's `SoftUpdate` or `HardUpdate`.

    Args:
        name: "ppo" or "sac" for a `MaskedPolicy`. "dqn", "vdn" or "qmix" for a `MaskedQPolicy`. On
            a group, "dqn" is independent Q-learning, and "iql" is another name for it.
        policy: The policy to train.
        group: The group to train; needed where there are several.
        **options: `gamma` for all. "ppo": `critic`, `central_critic`, `lmbda`, and those of
            TorchRL's `ClipPPOLoss`. "dqn", "vdn" and "qmix": `double_dqn`, `delay_value`,
            `loss_function`; "qmix" also `mixer`. "sac": `critic`, `alpha_init`, `fixed_alpha`,
            `target_entropy_weight`, `loss_function`.
    """
    builders = _BUILDERS.get(str(name).lower())
    if builders is None:
        raise UnknownNameError(unknown_name("loss", f"{name!s:.40}", _BUILDERS))
    known = [
        parameter.name
        for builder in builders
        for parameter in inspect.signature(builder).parameters.values()
        if parameter.kind is parameter.KEYWORD_ONLY
    ]
    for option in options:
        if option not in known:
            raise SetupError(unknown_name(f"{name} option", option, known))
    loss = builders[0](policy, group, **options)
    refuse_taken_names(actors_of(policy), off_policy=not isinstance(loss, ClipPPOLoss))
    return loss
