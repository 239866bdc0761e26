"""A Gymnasium vector env that restarts its finished envs, and cannot be asked to reset some."""

from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torchrl.data import Categorical
from torchrl.envs import EnvBase

from torchspecs.envs.adapter import ByGroup
from torchspecs.envs.base import ResetOptions
from torchspecs.envs.registry import simulation_of
from torchspecs.errors import SetupError
from torchspecs.simulators.gym.vector import GymVector, autoreset_mode
from torchspecs.spec.batch import Batch


class SelfResetting(GymVector):
    """Leaves the resets to the env.

    In NEXT_STEP mode, a finished env spends the next step on its reset, while the others move on.
    That step opens its new episode with "active" False, so that no loss learns from it.
    """

    no_partial_reset = (
        "this vector env resets all or none. End episodes in the env, with `truncated`, and not"
        " with a step limit around it."
    )

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self._is_declared = autoreset_mode(env) is not None
        self._resetting = np.zeros(self.num_envs, bool)
        if not self._resets_in_step:
            self._agent.spec["active"] = Categorical(2, dtype=torch.bool)
            self._agent.arrays["active"] = np.ones(self.num_envs, bool)

    def _refuse_late_reading(self) -> None:
        """There is no other mode to ask for. The last mask may come in the last info."""

    def _reset(self, envs: list[int], seeds: list[int | None], options: ResetOptions) -> None:
        super()._reset(envs, seeds, options)
        self._resetting[:] = False
        if not self._resets_in_step:
            self._agent.arrays["active"] = np.ones(self.num_envs, bool)

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        super()._step(envs, actions)
        if self._resets_in_step:
            return
        arrays = self._agent.arrays
        done = (arrays["terminated"] | arrays["truncated"]).ravel()
        paid = arrays["reward"].ravel() != 0
        if (self._resetting & (done | (paid & (not self._is_declared)))).any():
            raise _other_mode()
        arrays["reward"][self._resetting] = 0  # A wrapper may have added to it.
        arrays["active"] = np.ones(self.num_envs, bool)
        self._resetting = done
        # If all are done, a reset of the batch takes the place of that step.
        if done.any() and not done.all():
            self.restarted = set(np.flatnonzero(done).tolist())
            self._after_restart = {"active": ~done}

    def _check_info(self, info: dict[str, Any]) -> None:
        if not self._resets_in_step and ("final_obs" in info or "final_observation" in info):
            raise _other_mode()


def real_steps(env: EnvBase, batch: Batch) -> int:
    """The env steps in a batch, less those that a vector env has spent on resets."""
    if "active" in batch and isinstance(simulation_of(env), SelfResetting):
        return int(batch["active"].sum())
    return batch.numel()


def _other_mode() -> SetupError:
    return SetupError(
        "the vector env is taken to reset a finished env on its next step, which is Gymnasium's"
        " default, and it does not. If it resets in the step that ends an episode, set"
        f' metadata = {{"autoreset_mode": gymnasium.vector.{AutoresetMode.SAME_STEP}}} on its'
        ' class, and give the last observations as info["final_obs"].'
    )
