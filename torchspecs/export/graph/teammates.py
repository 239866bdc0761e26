"""Whether an agent's choice depends on which of its teammates are alive, or to move."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchspecs.export.graph.decision import Fallbacks, may_leave_nothing
from torchspecs.export.graph.ports import Ports
from torchspecs.export.graph.random_states import random_states

_ENVS = 128


def reads_active_teammates(ports: Ports) -> bool:
    """Whether a hook or the net gives an active agent something else once others are inactive.

    A trace cannot tell: our recurrent networks read the flags too, but each agent only its own.
    """
    actor = ports.actor
    group = ports.group
    has_flags = group.active_key in actor.spec.observation_spec.keys(True, True)
    if not (has_flags and group.agent_shape and may_leave_nothing(actor)):
        return False
    states = random_states(ports, _ENVS)
    active = torch.rand(_ENVS, *group.agent_shape) < 0.5
    choices = [torch.randint(size, active.shape) for size in group.branches]

    def seen(td: TensorDictBase) -> list[Tensor]:
        torch.default_generator.manual_seed(0)  # A random hook is refused for its own reason.
        fallbacks = Fallbacks(actor, td)
        masks = [fallbacks.mask(choices[:branch]) for branch in range(len(choices))]
        values = [fallbacks.output, *masks, *fallbacks.strictest]
        return [value[active].float().nan_to_num() for value in values if value is not None]

    among_all = seen(states.clone())
    among_some = seen(states.clone().set(group.active_key, active))
    return not all(map(torch.equal, among_all, among_some))
