"""What a policy remembers of its env."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torchrl.envs import EnvBase

from torchspecs.envs.preprocessing import Preprocessing, find_preprocessing
from torchspecs.missions.env import mission_names
from torchspecs.missions.numbering import MissionNames, numbers_by_name
from torchspecs.observations.selection import SelectedObservations, selection_of
from torchspecs.spec.native_form import NativeForm, simulator_forms
from torchspecs.torchrl.masking.action_spec import mask_info, plain_spec


class LostLimit(NamedTuple):
    """A limit that a run was trained under, and that the env it was loaded on lacks."""

    text: str
    is_mask: bool
    maybe_hooked: bool


class EnvSpecs(EnvBase):
    """An env's specs without its simulator, from which losses and exports build what they need.

    Attributes:
        native: By group, the simulator's own forms.
        mission_names: Each scenario's mission names, in the order of their numbers.
        hook_batch_dims: Of the tensordicts that hooks got. A run's specs are those of one env.
        preprocessing: The env's, and that of the env in which the policy was trained.
        lost_limits: By group, for a policy from `load`.
    """

    # For policies that were saved without these.
    native: Mapping[str, NativeForm] = {}
    mission_names: Mapping[str, Sequence[str]] = {}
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
        self.native, self.mission_names = native_forms(env), missions_of(env)
        self.preprocessing = preprocessing_of(env)
        self.hook_batch_dims = (
            env.hook_batch_dims if isinstance(env, EnvSpecs) else len(env.batch_size)
        )

    @property
    def missions(self) -> dict[str, tuple[int, int]]:
        """Each mission's number and its scenario's, by name."""
        return numbers_by_name(self.mission_names)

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


def missions_of(env: EnvBase) -> MissionNames:
    """`mission_names`, for specs too."""
    if isinstance(env, EnvSpecs) or not isinstance(env, EnvBase):
        return getattr(env, "mission_names", {})
    return mission_names(env)
