"""Whether some agents of a group can be asked without the others.

Code is row-wise if it works out each agent's result from that agent's own row. Our networks are,
and so are torch's layers that work on the last axis. Of any other code, each call is followed, to
see whose rows its results came from.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy import ndarray
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import MLP

from torchspecs._compat.torch_modules import is_unaltered
from torchspecs.errors import SetupError
from torchspecs.masks.constraints import Constraints, read_constraints
from torchspecs.masks.dependent import NextBranchMask
from torchspecs.networks.shaped.base import ShapedNet
from torchspecs.observations.selection import is_under
from torchspecs.policy.actor import Actor
from torchspecs.policy.inference.data_flow import DataFlow, agent_labels
from torchspecs.policy.inference.observations import Tensors
from torchspecs.spec.batch import Batch, Key, next_key
from torchspecs.spec.groups import Group

# Gives tensors of shape `[*batch, *agents, ...]` under the group's keys, and any others outside.
Outputs = Callable[[Batch], Tensors]
# Runs a policy's own `forward` around an actor, on a state, greedily or not.
Forward = Callable[[Actor, Batch, bool], Batch]
# The group's entry with the `[*batch, *agents, branches]` choices for `Dependent` functions.
CHOICES = "_choices"

_CONTAINERS = {nn.Sequential, nn.ModuleList, TensorDictSequential, MLP}
# `Flatten` may merge the agent axis, but none of these can bring it back, as the output needs.
_LAYERS = {
    *(nn.Linear, nn.Embedding, nn.Identity, nn.Flatten, nn.Dropout),
    *(nn.Tanh, nn.Sigmoid, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish),
}


class NeedsGroupError(SetupError):
    """A call leaves out agents who may matter. `reason` is the message without the advice."""

    reason: str


def needs_the_group(reason: str, group: Group) -> NeedsGroupError:
    """That error, with the way to pass everyone."""
    error = NeedsGroupError(
        f"{reason} To pass the whole group, leave out `agent`, and give the observations with the"
        f" agent axis, {list(group.agent_shape)}, after any batch axes, or as"
        " {agent: observation}. For an agent that waits or is out, pass its last one."
    )
    error.reason = reason
    return error


def unnamed_agent(reason: str) -> SetupError:
    """The error for an observation that could be any agent's."""
    return SetupError(
        f"{reason}. Say whose observation this is with `agent=`, by name or by number, or pass"
        " those of the whole group."
    )


def code_in_actor(actor: Actor) -> list[str]:
    """Names for the hooks, the `Dependent` rules, and the net's parts that may not be row-wise."""
    functions = dict.fromkeys(rule.name for rule in (*actor.hooks, *actor.dependent))
    return [*(f"the function {name!r}" for name in functions), *_code_in_net(actor)]


def _code_in_net(actor: Actor) -> list[str]:
    return [] if actor.net.is_built_in else list(code_in_module(actor.net.net, "net"))


def code_in_module(module: nn.Module, role: str) -> Iterator[str]:
    """The same for a net or a critic."""
    kind = type(module)
    # Training, too, runs a `ShapedNet` on some agents' rows alone.
    if isinstance(module, ShapedNet) or kind.__module__.startswith("torchspecs.networks."):
        return
    is_known = kind in _LAYERS or kind in _CONTAINERS or kind.__module__.startswith("torchspecs.")
    if type(module) is nn.LayerNorm:
        is_known = len(module.normalized_shape) == 1
    elif kind is TensorDictModule:
        is_known = isinstance(module.module, nn.Module)
    if not (is_known and is_unaltered(module)):
        yield f"the {role}'s {kind.__name__}"
        return
    for child in module.children():
        yield from code_in_module(child, role)


def reads_outside(group: Group, in_keys: Sequence[Key]) -> bool:
    """Whether an entry outside the group is read, which may hold another row for each agent."""
    return not all(is_under(key, group.prefix) for key in in_keys)


def basis_of_choice(actor: Actor, state: Batch) -> Tensors:
    """The `Outputs` that the actor chooses from, less the scores of a net known to be row-wise."""
    group = actor.group
    net = actor.net
    choices = state.pop(group.key(CHOICES), None)
    given = actor.constraints_from_env(state)
    if not (_code_in_net(actor) or net.takes_tensordict or reads_outside(group, net.in_keys)):
        return _limits(actor, state, actor.apply_hooks(state, given), choices)
    scores, constraints = actor.scores_and_constraints(state, given)
    memories = {key: state[next_key(key)] for key in actor.memory_keys}
    return {group.key("scores"): scores, **memories, **_limits(actor, state, constraints, choices)}


def result_of_forward(actor: Actor, forward: Forward, greedy: bool, state: Batch) -> Tensors:
    """The `Outputs` of a policy's own `forward`, which may change the choice after it is made."""
    group = actor.group
    choices = state.pop(group.key(CHOICES), None)
    acted = forward(actor, state, greedy)
    written = acted.select([*group.action_keys, *actor.record_keys])
    memories = {key: acted[next_key(key)] for key in actor.memory_keys}
    return {**written, **memories, **_limits(actor, acted, read_constraints(group, acted), choices)}


def _limits(
    actor: Actor, state: Batch, constraints: Constraints, choices: Tensor | None
) -> Tensors:
    """`constraints`, and the masks on the way to `choices`: with None, the first branch's."""
    group = actor.group
    pairs = zip(group.limit_keys, constraints, strict=True)
    limits = {key: limit for key, limit in pairs if limit is not None}
    if actor.dependent:
        masks = NextBranchMask(group, state, constraints, actor.dependent)
        found = masks((), strict=False) if choices is None else masks.along(choices)
        limits[group.key("branch_masks")] = found
    return limits


class Reading:
    """Runs `outputs` once on a copy of `state`, and follows where some of its rows go.

    Args:
        seats: The agents whose results are wanted. With None, each agent is to stand alone.
        keys: The entries to follow; by default all of the group's.

    Attributes:
        results: What `outputs` gave.
        reads_others: Whether a wanted result may depend on an agent that it must do without.
    """

    def __init__(
        self,
        group: Group,
        outputs: Outputs,
        state: Batch,
        seats: Sequence[int] | None,
        keys: Sequence[Key] | None = None,
    ) -> None:
        self._group = group
        self._axes = len(state.batch_size) + len(group.agent_shape)
        self._flow = DataFlow()
        own = agent_labels(group.agent_shape)
        is_wanted = np.full(own.shape, seats is None)
        if seats is not None:
            is_wanted.flat[list(seats)] = True
            own[is_wanted] = 0
        state = state.map(torch.clone, state.batch_size)
        for key in state if keys is None else keys:
            if is_under(key, group.prefix):
                self._flow.mark(state[key], self._spread(own, state[key]))
        with self._flow.following():
            self.results = outputs(state)
        self.reads_others = False
        for key, result in self.results.items():
            foreign = self._flow.reads(result)
            if is_under(key, group.prefix):
                foreign = foreign & self._spread(np.where(is_wanted, ~own, 0), result)
            self.reads_others |= bool(foreign.any())

    def _spread(self, by_agent: ndarray, tensor: Tensor) -> ndarray:
        return by_agent.reshape(by_agent.shape + (1,) * (tensor.ndim - self._axes))

    def explain(self, code: Sequence[str]) -> str:
        """What was found, as a message. `code` names what ran."""
        subject = " or ".join(dict.fromkeys(code))
        if self._flow.lost_in is None:
            return f"{subject} reads the other agents of {self._group} too."
        return (
            f"{subject} reads the other agents of {self._group} too: their data goes into"
            f" {self._flow.lost_in}, where it cannot be followed. If each agent's result comes from"
            " its own row alone, use plain torch operations, or set `policy.row_wise = True`."
        )


def in_every_seat(group: Group, state: Batch) -> Batch:
    """`state` with the first agent's entries in each agent's row."""
    first = partial(_first_agent, group, len(state.batch_size))
    own = [key for key in state if is_under(key, group.prefix)]
    return state.like(state | {key: first(state[key]).contiguous() for key in own})


def seats_agree(group: Group, results: Tensors, batch_axes: int) -> bool:
    """Whether every agent has the same results."""
    for key, result in results.items():
        if not is_under(key, group.prefix) or not result.numel():
            continue
        first = _first_agent(group, batch_axes, result)
        rounding = 0.0
        if result.is_floating_point():  # Equal rows of one product may be rounded differently.
            scale = result.nan_to_num(0, 0, 0).abs().max().item()
            rounding = 100 * torch.finfo(result.dtype).eps * scale
        if not torch.allclose(result, first, rtol=0, atol=rounding, equal_nan=True):
            return False
    return True


def _first_agent(group: Group, batch_axes: int, value: Tensor) -> Tensor:
    index = (slice(None),) * batch_axes + (slice(1),) * len(group.agent_shape)
    return value[index].expand_as(value)
