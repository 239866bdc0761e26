"""Our tasks in BenchMARL's layout: every agent in a group, and one float vector to observe."""

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torchrl.data import Categorical, Composite, TensorSpec, Unbounded
from torchrl.envs import EnvBase, Transform

from torchspecs.actions.groups import Group, groups_of
from torchspecs.actions.spec import Actions
from torchspecs.envs.wrapped import transforms_in, wrap
from torchspecs.masking.wrapper import with_mask
from torchspecs.networks.inputs import VectorFeatures, input_specs

LONE_GROUP = "agents"
FEATURES = "features"


def in_benchmarl_layout(env: EnvBase) -> EnvBase:
    """`env`, which has its masks, with the entries that BenchMARL reads beside its own."""
    groups = groups_of(env)
    if "" in groups:
        # The inner wrapper checks; this one only makes random actions obey under the new keys.
        return with_mask(wrap(env, GroupOfOne(env, groups[""])), on_illegal="ignore")
    for group in groups.values():
        specs = list(input_specs(env, group, with_mission=True).values())
        if len(specs) > 1 or specs[0].ndim != 1 or specs[0].dtype != torch.float32:
            env = wrap(env, Features(env, group, group.key(FEATURES)))
    return env


def network_input(env: EnvBase, group: Group) -> NestedKey:
    """The one entry that a group's networks read, in an env from `in_benchmarl_layout`."""
    written = [each.key for each in transforms_in(env, Features)]
    features = group.key(FEATURES)
    return features if features in written else next(iter(input_specs(env, group)))


class Features(Transform):
    """Writes a group's observations as one vector, with categories one-hot."""

    def __init__(self, env: EnvBase, group: Group, key: NestedKey) -> None:
        super().__init__()
        inputs = input_specs(env, group, with_mission=True)
        self.group, self.key, self.sources = group, key, list(inputs)
        self.features = VectorFeatures(inputs).to(env.device)

    def _vector(self, td: TensorDictBase) -> torch.Tensor:
        return self.features(*(td.get(key) for key in self.sources))

    def _vector_spec(self, spec: Composite, agent_shape: tuple[int, ...]) -> Unbounded:
        return Unbounded((*spec.shape, *agent_shape, self.features.size), device=spec.device)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return next_tensordict.set(self.key, self._vector(next_tensordict))

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return self._call(tensordict_reset)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        observation_spec[self.key] = self._vector_spec(observation_spec, self.group.agent_shape)
        return observation_spec


class GroupOfOne(Features):
    """Puts a lone agent in a group. Its observations stay at the root too, for hooks to read."""

    def __init__(self, env: EnvBase, group: Group) -> None:
        super().__init__(env, group, (LONE_GROUP, "observation"))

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
            self.group.write_actions(tensordict, Actions(action[..., :0], action))
        return tensordict.exclude(LONE_GROUP)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        mask = observation_spec["action_mask"]
        del observation_spec["action_mask"]
        vector = self._vector_spec(observation_spec, ())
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
