"""Our tasks in BenchMARL's layout: every agent in a group, and one float vector to observe."""

from collections.abc import Mapping

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torchrl.data import Categorical, Composite, TensorSpec, Unbounded
from torchrl.envs import EnvBase, Transform

from torchspecs.networks.inputs import VectorFeatures, input_specs
from torchspecs.observations.selection import MISSIONS
from torchspecs.spec.actions import Actions
from torchspecs.spec.batch import as_path
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec
from torchspecs.spec.tensordicts import as_batch
from torchspecs.torchrl.envs.wrapped import transforms_in, wrap
from torchspecs.torchrl.masking.wrapper import with_mask
from torchspecs.torchrl.spec import tensor_spec_of

LONE_GROUP = "agents"
FEATURES = "features"
_STATE = "state"
_STATE_FEATURES = "state_features"


def in_benchmarl_layout(env: EnvBase, spec: Spec, *, with_state: bool) -> EnvBase:
    """`env`, which has its masks, with the entries that BenchMARL reads beside its own."""
    groups = spec.groups
    if "" in groups:
        # The inner wrapper checks; this one only makes random actions obey under the new keys.
        return with_mask(wrap(env, GroupOfOne(env, spec, groups[""])), on_illegal="ignore")
    for group in groups.values():
        inputs = input_specs(spec, group, with_mission=True)
        if not _is_one_vector(inputs):
            env = wrap(env, Features(env, inputs, group.key(FEATURES), group.agent_shape))
    keys = list(env.observation_spec.keys(True, True))
    if with_state and _STATE in keys:
        # The simulator's state does not tell what the agents are asked to do.
        missions = [key for key in keys if as_path(key)[-1] in MISSIONS]
        inputs = {key: spec.observation(key, None) for key in (_STATE, *missions)}
        if not _is_one_vector(inputs):
            env = wrap(env, Features(env, inputs, _STATE_FEATURES, ()))
    return env


def _is_one_vector(inputs: Mapping[NestedKey, TensorSpec]) -> bool:
    first, *others = inputs.values()
    return not others and first.ndim == 1 and first.dtype == torch.float32


def state_input(env: EnvBase) -> str | None:
    """The one entry that holds the global state, in an env from `in_benchmarl_layout`."""
    if transforms_in(env, GroupOfOne):  # A lone agent's "state" is one of its observations.
        return None
    keys = env.observation_spec.keys(True, True)
    return next((key for key in (_STATE_FEATURES, _STATE) if key in keys), None)


def network_input(env: EnvBase, group: Group) -> NestedKey:
    """The one entry that a group's networks read, in an env from `in_benchmarl_layout`."""
    written = [each.key for each in transforms_in(env, Features)]
    features = group.key(FEATURES)
    if features in written:
        return features
    spec = tensor_spec_of(env)
    if len(input_specs(spec, group)) > 1:  # The run was begun without the env's "step_count".
        spec = spec.with_own_names({})
    return next(iter(input_specs(spec, group)))


class Features(Transform):
    """Writes `inputs` as one vector for each place in `agent_shape`, with categories one-hot."""

    def __init__(
        self,
        env: EnvBase,
        inputs: Mapping[NestedKey, TensorSpec],
        key: NestedKey,
        agent_shape: tuple[int, ...],
    ) -> None:
        super().__init__()
        self.sources = list(inputs)
        self.key = key
        self.agent_shape = agent_shape
        self.features = VectorFeatures(inputs).to(env.device)

    def _vector(self, td: TensorDictBase) -> torch.Tensor:
        return self.features(*(td.get(key) for key in self.sources))

    def _vector_spec(self, spec: Composite) -> Unbounded:
        return Unbounded((*spec.shape, *self.agent_shape, self.features.size), device=spec.device)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return next_tensordict.set(self.key, self._vector(next_tensordict))

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return self._call(tensordict_reset)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        observation_spec[self.key] = self._vector_spec(observation_spec)
        return observation_spec


class GroupOfOne(Features):
    """Puts a lone agent in a group. Its observations stay at the root too, for hooks to read."""

    def __init__(self, env: EnvBase, spec: Spec, group: Group) -> None:
        inputs = input_specs(spec, group, with_mission=True)
        super().__init__(env, inputs, (LONE_GROUP, "observation"), ())
        self.group = group

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        td = next_tensordict
        entries = {"observation": self._vector(td), "action_mask": td.pop("action_mask")}
        if "reward" in td.keys():
            entries["reward"] = td.pop("reward")
        return td.set(LONE_GROUP, TensorDict(entries, td.batch_size, td.device).unsqueeze(-1))

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._inv_call(tensordict.copy())

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        action = tensordict.get((LONE_GROUP, "action"), None)
        if action is not None:
            actions = as_batch(tensordict)
            self.group.write_actions(actions, Actions(action[..., :0], action))
            tensordict.update(actions.select(self.group.action_keys))
        return tensordict.exclude(LONE_GROUP)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        mask = observation_spec["action_mask"]
        del observation_spec["action_mask"]
        vector = self._vector_spec(observation_spec)
        return _with_group(observation_spec, observation=vector, action_mask=mask)

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        action = Categorical(self.group.branches[0], action_spec.shape, action_spec.device)
        return _with_group(_emptied(action_spec), action=action)

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        return _with_group(_emptied(reward_spec), reward=reward_spec["reward"])


def _emptied(spec: Composite) -> Composite:
    return Composite(shape=spec.shape, device=spec.device)


def _with_group(spec: Composite, **leaves: TensorSpec) -> Composite:
    spec[LONE_GROUP] = Composite(leaves, shape=spec.shape, device=spec.device).unsqueeze(spec.ndim)
    return spec
