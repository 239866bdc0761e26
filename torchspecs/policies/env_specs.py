"""What a policy remembers of its env."""

from typing import Any

from torchrl.envs import EnvBase

from torchspecs.masking.action_spec import plain_spec
from torchspecs.observations.selection import SelectedObservations, selection_of


class EnvSpecs(EnvBase):
    """An env's specs without its simulator, from which losses and exports build what they need."""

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

    def _reset(self, tensordict: Any = None, **kwargs: Any) -> Any:
        raise NotImplementedError("specs alone cannot be reset or stepped")

    _step = _reset

    def _set_seed(self, seed: int | None) -> None:
        """There is nothing random here."""
