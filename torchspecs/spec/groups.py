"""Groups of agents that share an action space, and their keys in a tensordict."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TypeAlias

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import one_hot
from torchrl.data import Binary, Composite, TensorSpec
from torchrl.envs import EnvBase

from torchspecs.errors import IllegalActionError, SetupError, UnknownNameError, unknown_name
from torchspecs.spec.actions import Actions, ActionSpec, parts_of, spec_of_parts
from torchspecs.spec.batch import Batch, Key, as_key, as_path, joined
from torchspecs.spec.branches import branch_layout
from torchspecs.spec.parts import ActionPart
from torchspecs.spec.read_spaces import torchrl_part

# Observations, or their spec. Either shows a group's agent axis by its shape.
Observed: TypeAlias = Composite | TensorDictBase | None


class Group:
    """Agents that share an action space. A single-agent env is one group, at the root, named "".

    Attributes:
        agent_shape: `(n_agents,)`, or `()` where there is no agent axis.
        action_keys: The key of each of the spec's parts.
        scales_to_huge_bounds: Whether a net's outputs span a range such as -1e10 to 1e10, as they
            do for the weights of the first release.
        needs_names: Whether the parts may be in another order than the user wrote them in.
    """

    def __init__(
        self,
        prefix: tuple[str, ...],
        agent_shape: tuple[int, ...],
        spec: ActionSpec,
        action_keys: Sequence[Key],
    ) -> None:
        self.prefix = prefix
        self.agent_shape = agent_shape
        self.spec = spec
        self.name = ".".join(prefix)
        self.parts = parts_of(spec)
        self.branches = spec.discrete_branches
        self.action_keys = list(action_keys)
        self.mask_key = self.key("action_mask")
        self.joint_key = self.key("joint_mask")
        self.bounds_key = self.key("action_bounds")
        self.active_key = self.key("active")
        self.log_prob_key = self.key("action_log_prob")
        self.scales_to_huge_bounds = False
        self.needs_names = False

    def __str__(self) -> str:
        return f"group {self.name!r}" if self.name else "this env"

    @cached_property
    def stores_indices(self) -> bool:
        """Whether every action is discrete, and stored as an index of an integer type."""
        indices = ("discrete", "multi_discrete", "binary")
        return all(part.form in indices and "float" not in part.dtype for part in self.parts)

    @property
    def limit_keys(self) -> tuple[Key, Key, Key]:
        """The key of each field of `Constraints`."""
        return self.mask_key, self.joint_key, self.bounds_key

    def key(self, *names: str) -> Key:
        """The key of an entry that sits beside the group's action."""
        return as_key((*self.prefix, *names))

    def axes(self, state: Batch) -> dict[str, tuple[int, ...]]:
        """The leading axes of the group's entries in a state, by what they count."""
        return {"envs": tuple(state.batch_size), "agents": self.agent_shape}

    def leading_shape(self, state: Batch) -> tuple[int, ...]:
        """`[*batch, n_agents]` in a state."""
        return (*state.batch_size, *self.agent_shape)

    def mask_shape(self, state: Batch | EnvBase) -> tuple[int, ...]:
        """`[*batch, n_agents, sum(branches)]` in a state or an env."""
        return (*state.batch_size, *self.agent_shape, sum(self.branches))

    def add_spec(self, spec: Composite, key: Key, leaf: TensorSpec) -> None:
        """Put one agent's `leaf` into an env's `spec`, which may lack the group as yet."""
        shape = (*spec.shape, *self.agent_shape)
        if self.prefix and self.key() not in spec.keys(True):
            spec[self.prefix] = Composite(shape=shape, device=spec.device)
        spec[key] = leaf.expand((*shape, *leaf.shape)).to(spec.device)

    def locate(self, index: Sequence[int]) -> str:
        """Describe an index into `[*batch, n_agents]`: "env 3, group 'agents', agent 1"."""
        split = len(index) - len(self.agent_shape)
        env = ", ".join(map(str, index[:split]))
        agent = ", ".join(map(str, index[split:]))
        words = [
            f"env {env}" if env else "",
            f"group {self.name!r}" if self.name else "",
            f"agent {agent}" if agent else "",
        ]
        return ", ".join(filter(None, words)) or "the agent"

    def describe_branch(self, branch: int) -> str:
        """Describe a branch as " in branch 1 ('target')", or as "" if it is the only one."""
        if len(self.branches) == 1:
            return ""
        owner = [part for part in self.parts for _ in part.branches][branch]
        return f" in branch {branch}" + (f" ({owner.name!r})" if owner.path else "")

    def read_actions(self, state: Batch) -> Actions:
        """The group's actions in a state, flat and with discrete ones as indices."""
        values = []
        for key, part in zip(self.action_keys, self.parts, strict=True):
            value = state.get(key, None)
            expected = (*self.leading_shape(state), *_stored_shape(part))
            if value is None or value.shape != expected:
                found = "missing" if value is None else f"of shape {list(value.shape)}"
                encoding = " (one-hot)" if "one_hot" in part.form else ""
                raise IllegalActionError(
                    f"the action {key!r} is {found}; expected shape {list(expected)}{encoding}."
                    " Write it with ts.MaskedPolicy or env.rand_action()."
                )
            values.append(value)
        return self.flatten(values)

    def flatten(self, values: Sequence[Tensor]) -> Actions:
        """Concatenate the per-part tensors. A value that is not a valid choice becomes -1."""
        continuous: list[Tensor] = []
        discrete: list[Tensor] = []
        for part, value in zip(self.parts, values, strict=True):
            flat = _flattened(part, value)
            (continuous if part.is_continuous else discrete).append(flat)
        nothing = flat[..., :0]
        return Actions(
            joined(continuous or [nothing], -1), joined(discrete or [nothing], -1).long()
        )

    def unflatten(self, actions: Actions) -> list[Tensor]:
        """Split flat actions into one tensor per part, as the env's specs describe it."""
        values = []
        dimension = 0
        branch = 0
        for part in self.parts:
            if part.is_continuous:
                flat = actions.continuous.narrow(-1, dimension, part.size)
                dimension += part.size
            else:
                flat = actions.discrete.narrow(-1, branch, part.size)
                branch += part.size
            values.append(_unflattened(part, flat))
        return values

    def write_actions(self, state: Batch, actions: Actions) -> None:
        """Store flat actions under the env's own keys."""
        for key, value in zip(self.action_keys, self.unflatten(actions), strict=True):
            state[key] = value


def _stored_shape(part: ActionPart) -> tuple[int, ...]:
    if part.form == "one_hot":
        return (*part.shape, part.branches[0])
    if part.form == "multi_one_hot":
        return (*part.shape[:-1], sum(part.branches[: part.shape[-1]]))
    return part.shape


def _flattened(part: ActionPart, value: Tensor) -> Tensor:
    leading = value.shape[: value.ndim - len(_stored_shape(part))]
    if part.form == "one_hot":
        hot = value != 0
        value = torch.where(hot.sum(-1) == 1, hot.byte().argmax(-1), -1)
    elif part.form == "multi_one_hot":
        hot = (value != 0).reshape(*leading, -1).long()
        _, first, owner = branch_layout(part.branches, value.device)
        position = torch.arange(len(owner), device=value.device) - first[owner]
        zeros = hot.new_zeros(*leading, part.size)
        count = zeros.index_add(-1, owner, hot)
        index = zeros.index_add(-1, owner, hot * position)
        value = torch.where(count == 1, index, -1)
    elif not part.is_continuous and value.is_floating_point():
        value = torch.where(value == value.round(), value, -1)
    return (value if part.is_continuous else value.long()).reshape(*leading, part.size)


def _unflattened(part: ActionPart, flat: Tensor) -> Tensor:
    leading = flat.shape[:-1]
    if part.form == "one_hot":
        flat = one_hot(flat, part.branches[0])
    elif part.form == "multi_one_hot":
        columns = flat + branch_layout(part.branches, flat.device)[1]
        flat = flat.new_zeros(*leading, sum(part.branches)).scatter(-1, columns, 1)
    return flat.reshape((*leading, *_stored_shape(part))).to(getattr(torch, part.dtype))


def groups_of(env: EnvBase) -> dict[str, Group]:
    """An env's groups by name, in the order of its action spec."""
    if not isinstance(env, EnvBase):
        raise SetupError(
            f"expected a TorchRL env, got a {type(env).__name__}. Wrap it: ts.with_mask(env)."
        )
    return groups_in(env.full_action_spec, env.observation_spec)


def groups_in(actions: Composite, observations: Observed = None) -> dict[str, Group]:
    """The groups of a full action spec. Observations, or their spec, may show an agent axis."""
    members: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for key in actions.keys(include_nested=True, leaves_only=True):
        members.setdefault(_group_prefix(actions, as_path(key)), []).append(as_path(key))
    groups = [_group(prefix, paths, actions, observations) for prefix, paths in members.items()]
    return {group.name: group for group in groups}


def _group_prefix(actions: Composite, path: tuple[str, ...]) -> tuple[str, ...]:
    if "action" in path:
        return path[: path.index("action")]
    parents = (path[:depth] for depth in range(1, len(path)))
    return next((parent for parent in parents if actions[parent].ndim > actions.ndim), ())


def _group(
    prefix: tuple[str, ...],
    paths: list[tuple[str, ...]],
    actions: Composite,
    observations: Observed,
) -> Group:
    shape = actions[prefix].shape if prefix else actions.shape
    if prefix and observations is not None and as_key(prefix) in observations.keys(True):
        shape = max(shape, observations[prefix].shape, key=len)
    parts = []
    for path in paths:
        inner = path[len(prefix) :]
        name = inner[1:] if inner[0] == "action" else inner
        parts.append(torchrl_part(actions[path], name, leading=len(shape)))
    agent_shape = tuple(shape[actions.ndim :])
    return Group(prefix, agent_shape, spec_of_parts(parts), [as_key(p) for p in paths])


def pick_group(groups: Mapping[str, Group], name: Key | None) -> Group:
    """The group of this name; with None, the only one."""
    if name is None:
        if len(groups) == 1:
            return next(iter(groups.values()))
        raise SetupError(f"this env has several groups, {list(groups)}. Name one with `group`.")
    text = ".".join(name) if isinstance(name, tuple) else name
    if text in groups:
        return groups[text]
    if list(groups) == [""]:
        raise UnknownNameError(
            f"unknown group {name!r}: this env has one agent and no groups. Leave the name out."
        )
    raise UnknownNameError(unknown_name("group", text, groups))


def mask_spec(groups: Iterable[Group], device: torch.device | None = None) -> Composite:
    """The masks' specs without batch dimensions."""
    spec = Composite(device=device)
    for group in groups:
        if group.branches:
            group.add_spec(spec, group.mask_key, Binary(group.spec.mask_size, dtype=torch.bool))
    return spec
