"""What a policy remembers of its env."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from torchrl.envs import EnvBase

from torchspecs.envs.preprocessing import Preprocessing, find_preprocessing
from torchspecs.envs.wrapped import layers
from torchspecs.errors import UnknownNameError
from torchspecs.masking.action_spec import mask_info, plain_spec
from torchspecs.masking.native_form import NativeForm, simulator_forms
from torchspecs.missions.env import MissionEnv
from torchspecs.observations.selection import SelectedObservations, selection_of


class LostLimit(NamedTuple):
    """A limit that a run was trained under, and that the env it was loaded on lacks."""

    text: str
    is_mask: bool
    maybe_hooked: bool


class EnvSpecs(EnvBase):
    """An env's specs without its simulator, from which losses and exports build what they need.

    Attributes:
        native: By group, the simulator's own forms.
        missions: Each mission's number and its scenario's, by name.
        hook_batch_dims: Of the tensordicts that hooks got. A run's specs are those of one env.
        preprocessing: The env's, and that of the env in which the policy was trained.
        lost_limits: By group, for a policy from `load`.
    """

    # For policies that were saved without these.
    native: Mapping[str, NativeForm] = {}
    missions: Mapping[str, tuple[int, int]] = {}
    hook_batch_dims: int | None = None
    preprocessing = Preprocessing()
    lost_limits: Mapping[str, list[LostLimit]] = {}

    def __init__(self, env: EnvBase) -> None:
        super().__init__(device=env.device, batch_size=env.batch_size)
        observations, selection = env.observation_spec.clone(), selection_of(env)
        if any(selection):
            observations = SelectedObservations.of(observations, selection)
        self.observation_spec = observations
        self.state_spec = env.full_state_spec.clone()
        self.full_action_spec = plain_spec(env.full_action_spec)
        self.full_reward_spec = env.full_reward_spec.clone()
        self.full_done_spec = env.full_done_spec.clone()
        self.native, self.missions = native_forms(env), mission_numbers(env)
        self.preprocessing = preprocessing_of(env)
        self.hook_batch_dims = (
            env.hook_batch_dims if isinstance(env, EnvSpecs) else len(env.batch_size)
        )

    def _reset(self, tensordict: Any = None, **kwargs: Any) -> Any:
        raise NotImplementedError("specs alone cannot be reset or stepped")

    _step = _reset

    def _set_seed(self, seed: int | None) -> None:
        """There is nothing random here."""


def native_forms(env: EnvBase) -> Mapping[str, NativeForm]:
    """The forms in which the simulator of each group gives and takes its values."""
    if isinstance(env, EnvSpecs) or not isinstance(env, EnvBase):
        return getattr(env, "native", {})
    return mask_info(env).native or simulator_forms(env)


def preprocessing_of(env: EnvBase) -> Preprocessing:
    """The layers between the simulator and the policy."""
    if isinstance(env, EnvSpecs) or not isinstance(env, EnvBase):
        return getattr(env, "preprocessing", Preprocessing())
    return find_preprocessing(env)


def mission_numbers(env: EnvBase) -> Mapping[str, tuple[int, int]]:
    """The entries "mission" and "scenario" for each name that `env.mission_name` gives."""
    if isinstance(env, EnvSpecs):
        return env.missions
    numbers: dict[str, tuple[int, int]] = {}
    for layer in (one for one in layers(env) if isinstance(one, MissionEnv)):
        for place, scenario in enumerate(layer.scenarios):
            prefix = f"{scenario.name}/" if len(layer.scenarios) > 1 else ""
            if not callable(scenario.missions):
                numbers |= {prefix + name: (i, place) for i, name in enumerate(scenario.missions)}
                continue
            with suppress(UnknownNameError):  # Which ends a generated scenario's missions.
                for mission in count():
                    numbers[layer.mission_name(mission, place)] = mission, place
    return numbers
