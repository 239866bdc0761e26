"""What the adapters of plain and vector Gymnasium envs share: specs, seeds and tensordicts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from torchspecs._arguments import checked_seed
from torchspecs._pickling import PickledWhole
from torchspecs.envs.codecs import ActionCodec, ObservationCodec
from torchspecs.envs.native_masks import MaskSource
from torchspecs.errors import SetupError

Arrays = dict[NestedKey, np.ndarray]


class GymAdapter(PickledWhole, EnvBase):
    """A TorchRL env over Gymnasium envs, which subclasses step into `[num_envs, ...]` arrays."""

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        batch_size: tuple[int, ...],
        mask_source: MaskSource | None,
    ) -> None:
        super().__init__(device="cpu", batch_size=batch_size)
        self._observations = ObservationCodec(observation_space)
        self._actions = ActionCodec(action_space)
        self._mask_source = mask_source if self._actions.action_spec.mask_size else None
        self._count = self.batch_size.numel()
        self._seeds_due: dict[int, int] = {}
        observations = self._observations.spec()
        if self._mask_source:
            size = self._actions.action_spec.mask_size
            observations["action_mask"] = Binary(size, dtype=torch.bool)
        flag = Categorical(2, torch.Size([1]), dtype=torch.bool)
        flags = Composite({name: flag.clone() for name in ("done", "terminated", "truncated")})
        self.observation_spec = observations.expand(batch_size)
        self.full_action_spec = self._actions.spec().expand(batch_size)
        self.full_reward_spec = Composite(
            reward=Unbounded(torch.Size([1]), dtype=torch.float32)
        ).expand(batch_size)
        self.full_done_spec = flags.expand(batch_size)
        self.is_closed = False

    def _set_seed(self, seed: int | None) -> None:
        if seed is None:
            return
        seed = checked_seed(seed)
        # Not seed + index: runs with neighbouring seeds would share all but one of their envs.
        others = np.random.SeedSequence(seed).generate_state(self._count - 1).tolist()
        self._seeds_due = dict(enumerate([seed, *others]))

    def _seeds_for(self, indices: list[int], seed: int | None) -> list[int | None]:
        """The seed that each of these envs is to reset with; each is handed out once."""
        self._set_seed(seed)
        return [self._seeds_due.pop(index, None) for index in indices]

    def _chosen(self, tensordict: TensorDictBase | None, key: str) -> list[int]:
        """The envs that `"_reset"` or `"_step"` marks; all of them if it is absent."""
        marks = None if tensordict is None else tensordict.get(key, None)
        if marks is None:
            return list(range(self._count))
        return marks.reshape(-1).nonzero().flatten().tolist()

    def _tensordict(
        self, state: Arrays, terminated: Any = None, truncated: Any = None, reward: Any = None
    ) -> TensorDictBase:
        """Wrap arrays, which the result then owns, with their done flags and reward."""
        ended, cut = (
            np.zeros((self._count, 1), bool)
            if flags is None
            else np.array(flags, bool).reshape(-1, 1)
            for flags in (terminated, truncated)
        )
        arrays = {**state, "terminated": ended, "truncated": cut, "done": ended | cut}
        if reward is not None:
            arrays["reward"] = np.array(reward, np.float32).reshape(-1, 1)
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        if not self.batch_size:
            tensors = {key: tensor[0] for key, tensor in tensors.items()}
        return TensorDict(tensors, batch_size=self.batch_size, device=self.device)


def with_rows(arrays: Arrays, indices: list[int], rows: Mapping[NestedKey, np.ndarray]) -> Arrays:
    """A copy of `arrays` in which `rows` replace those at `indices`."""
    merged = {key: array.copy() for key, array in arrays.items()}
    for key, array in merged.items():
        array[indices] = rows[key]
    return merged


def refuse_shared_simulators(envs: Sequence[Any]) -> None:
    """Raise if one simulator stands for several envs of a batch."""
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise SetupError(
            "the same simulator is in the batch twice. Make the factory build a new env each time"
            " that it is called."
        )
