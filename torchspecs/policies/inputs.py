"""Which observations a network sees, and how they become one vector."""

import math
from collections.abc import Mapping

import torch
from tensordict import NestedKey
from torch import Tensor, nn
from torchrl import data as specs
from torchrl.envs import EnvBase

from torchspecs.actions.branches import branch_layout
from torchspecs.actions.groups import Group, as_path, groups_of
from torchspecs.errors import SpecError

# Entries of an observation spec that are bookkeeping, not something to act on.
_NOT_INPUTS = {
    "action_mask",
    "joint_mask",
    "action_bounds",
    "active",
    "mission",
    "info",
    "is_init",
    "step_count",
    "episode_reward",
    "recurrent_state",
    "recurrent_state_h",
    "recurrent_state_c",
}


def input_specs(
    env: EnvBase, group: Group, *, with_mission: bool = False
) -> dict[NestedKey, specs.TensorSpec]:
    """The observations that a group's network sees, each with one agent's spec."""
    skipped = _NOT_INPUTS - {"mission"} if with_mission else _NOT_INPUTS
    others = [other.prefix for other in groups_of(env).values() if other.prefix != group.prefix]
    depth, leading = len(group.prefix), len(env.batch_size) + len(group.agent_shape)
    found = {}
    for key, spec in env.observation_spec.items(True, True):
        path = as_path(key)
        elsewhere = any(len(other) > depth and path[: len(other)] == other for other in others)
        ours = path[:depth] == group.prefix and not elsewhere and path[depth] not in skipped
        if ours and not isinstance(spec, specs.NonTensor):
            if -1 in spec.shape:
                raise SpecError(
                    f"the observation {key!r} differs in size between agents. Split the group, so"
                    " that agents with different observations are in different groups."
                )
            found[key] = spec[(0,) * leading] if leading else spec
    if not found:
        raise SpecError(
            f"group {group.name!r} has no observation of its own. Pass a tensordict module as"
            " `net`, which names the keys it reads."
        )
    return found


def _category_sizes(spec: specs.TensorSpec) -> tuple[int, ...]:
    """The number of values of each entry of an integer-coded spec; `()` for any other."""
    if isinstance(spec, specs.MultiCategorical):
        return tuple(spec.nvec.expand(spec.shape).flatten().tolist())
    if isinstance(spec, specs.Categorical) and not isinstance(spec, specs.Binary):
        return () if spec.dtype == torch.bool else (int(spec.n),) * math.prod(spec.shape)
    return ()


class VectorFeatures(nn.Module):
    """Joins observations into `[..., size]` floats, with categories as one-hot vectors."""

    _like: Tensor

    def __init__(self, inputs: Mapping[NestedKey, specs.TensorSpec]) -> None:
        super().__init__()
        self._shapes = [tuple(spec.shape) for spec in inputs.values()]
        self._categories = [_category_sizes(spec) for spec in inputs.values()]
        pairs = zip(self._shapes, self._categories, strict=True)
        self.size = sum(sum(sizes) or math.prod(shape) for shape, sizes in pairs)
        # Follows `.to(dtype)`, so that the features match the layers after them.
        self.register_buffer("_like", torch.empty(0), persistent=False)

    def forward(self, *observations: Tensor) -> Tensor:
        """Take one tensor a key, in the order of `inputs`."""
        features = []
        for value, shape, sizes in zip(observations, self._shapes, self._categories, strict=True):
            flat = value.flatten(-len(shape)) if shape else value.unsqueeze(-1)
            if sizes:
                columns = flat.long() + branch_layout(sizes, flat.device)[1]
                flat = self._like.new_zeros(*flat.shape[:-1], sum(sizes)).scatter(-1, columns, 1.0)
            features.append(flat.to(self._like.dtype))
        return features[0] if len(features) == 1 else torch.cat(features, dim=-1)
