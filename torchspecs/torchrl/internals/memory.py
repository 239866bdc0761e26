"""Clears a recurrent state that the env has no spec for, when the env is reset."""

from collections.abc import Iterable
from functools import wraps
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.envs import EnvBase

_keys: set[NestedKey] = set()


def zero_on_reset(keys: Iterable[NestedKey]) -> None:
    """From now on, a reset sets these entries to zero unless the env itself writes them.

    TorchRL does so where part of a batch is reset, but keeps them where all of it is. It tells a
    policy nothing of a reset, so `EnvBase.reset` is wrapped, on first use.
    """
    if not _keys:
        EnvBase.reset = _clearing(EnvBase.reset)
    _keys.update(keys)


def _clearing(original: Any) -> Any:
    @wraps(original)
    def reset(self: EnvBase, tensordict: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tensordict, TensorDictBase):
            for key in _keys:
                state = tensordict.get(key, None)
                if state is None or key in self.observation_spec.keys(True, True):
                    continue
                marks = tensordict.get(self.reset_keys[0], None)
                if marks is None or marks.all():
                    tensordict.set(key, torch.zeros_like(state))
        return original(self, tensordict, *args, **kwargs)

    return reset
