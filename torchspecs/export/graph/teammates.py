"""What an agent's choice takes from its teammates, found by following their data.

This cannot be left to the verification: an action shows a wrong mask only if the net wants it.
"""

import math
from functools import partial

import torch

from torchspecs.errors import ExportError
from torchspecs.export.graph.ports import Ports
from torchspecs.export.graph.random_states import random_states
from torchspecs.policy.inference.row_wise import (
    CHOICES,
    Reading,
    basis_of_choice,
    code_in_actor,
    in_every_seat,
    seats_agree,
)
from torchspecs.spec.batch import Batch

_ENVS = 128
_ADVICE = (
    'A row of this model is one agent. Export with target="generic" and agent_axis=True, or put'
    " what is needed into each agent's observation."
)


def reads_active_teammates(ports: Ports) -> bool:
    """Whether a hook or the net reads who else is alive, or to move. An agent itself always is."""
    group = ports.group
    has_flags = group.active_key in ports.actor.spec.observation_spec.keys(True, True)
    if not (has_flags and _may_read_teammates(ports)):
        return False
    outputs = partial(basis_of_choice, ports.actor)
    reading = Reading(group, outputs, _states(ports), None, [group.active_key])
    return reading.reads_others


def require_rows_of_agents(ports: Ports) -> None:
    """Raise if a row of the model is one agent, and that is not enough for a hook or the net."""
    if not (ports.by_agent and _may_read_teammates(ports)):
        return
    group = ports.group
    code = code_in_actor(ports.actor)
    states = in_every_seat(group, _states(ports))
    reading = Reading(group, partial(basis_of_choice, ports.actor), states, None)
    if reading.reads_others:
        raise ExportError(f"{reading.explain(code)} {_ADVICE}")
    if not seats_agree(group, reading.results, 1):
        raise ExportError(
            f"{' or '.join(code)} treats each agent of {group} differently. {_ADVICE}"
        )


def _may_read_teammates(ports: Ports) -> bool:
    has_teammates = math.prod(ports.group.agent_shape) > 1
    return has_teammates and not ports.policy.row_wise and bool(code_in_actor(ports.actor))


def _states(ports: Ports) -> Batch:
    group = ports.group
    states = random_states(ports, _ENVS)
    if group.branches:
        choices = [torch.randint(size, (_ENVS, *group.agent_shape)) for size in group.branches]
        states[group.key(CHOICES)] = torch.stack(choices, -1)
    return states
