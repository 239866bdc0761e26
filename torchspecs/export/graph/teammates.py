"""Whether an agent's choice depends on which of its teammates are alive, or to move."""

import torch
from torch import Tensor

from torchspecs.export.graph.fallbacks import Fallbacks, may_leave_nothing
from torchspecs.export.graph.ports import Ports
from torchspecs.export.graph.random_states import random_states
from torchspecs.policy.group_net import EncoderNet

_ENVS = 128


def reads_active_teammates(ports: Ports) -> bool:
    """Whether a hook or the net gives an active agent something else once others are inactive.

    A trace shows that the flags are read, but not whose, and an agent's own needs no input. Nor
    can this be left to the verification: an action shows a wrong mask only if the net wants it.
    """
    actor = ports.actor
    group = ports.group
    has_flags = group.active_key in actor.spec.observation_spec.keys(True, True)
    sees_tensordict = may_leave_nothing(actor) or isinstance(actor.net, EncoderNet)
    if not (group.agent_shape and has_flags and sees_tensordict):
        return False
    states = random_states(ports, _ENVS)
    some = torch.rand(_ENVS, *group.agent_shape) < 0.5
    choices = [torch.randint(size, some.shape) for size in group.branches]

    def results(active: Tensor) -> list[Tensor]:
        torch.default_generator.manual_seed(0)  # A random hook is refused for its own reason.
        state = states.map(torch.clone, states.batch_size)
        state[group.active_key] = active
        fallbacks = Fallbacks(actor, state)
        strictest = fallbacks.strictest
        masks = [strictest(choices[:branch], strict=False) for branch in range(len(choices))]
        values = [fallbacks.scores, *masks, *strictest.constraints]
        return [value[some].float().nan_to_num() for value in values if value is not None]

    return not all(map(torch.equal, results(torch.ones_like(some)), results(some.clone())))
