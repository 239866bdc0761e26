"""Any `Layer` as a TorchRL transform."""

from typing import Self

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite
from torchrl.envs import EnvBase, Transform

from torchspecs.envs.base import Layer
from torchspecs.spec.batch import Batch
from torchspecs.spec.tensordicts import as_batch, as_tensordict


class LayerTransform(Transform):
    """Runs `layer` on the tensordicts of `env`."""

    mask_source: str | None = None

    def __init__(self, layer: Layer, env: EnvBase) -> None:
        super().__init__()
        self.layer = layer
        self._reset_keys = list(env.reset_keys)
        self._batch_locked = env.batch_locked

    def clone(self) -> Self:
        cloned: Self = super().clone()
        cloned.layer = self.layer.copy()
        return cloned

    def envs_to_reset(self, tensordict: TensorDictBase | None) -> Tensor | None:
        """One bool per env, from the "_reset" that a reset was given; None if it is for all."""
        if tensordict is None:
            return None
        marks = (tensordict.get(key, None) for key in self._reset_keys)
        return _by_env(next((one for one in marks if one is not None), None), tensordict)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return self.layer.transform_observation_spec(observation_spec)

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        return self.layer.transform_action_spec(action_spec)

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        self.layer.attach(self.container)
        before = as_batch(tensordict_reset)
        after = self.layer.after_reset(before.copy(), self.envs_to_reset(tensordict))
        return _updated(tensordict_reset, before, after)

    _reset_on_native_autoreset = _reset

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        marks = tensordict.get("_step", None) if self._batch_locked else None
        before = as_batch(next_tensordict)
        after = self.layer.after_step(before.copy(), _by_env(marks, next_tensordict))
        return _updated(next_tensordict, before, after)

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._inv_call(tensordict)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = as_batch(tensordict)
        passed_on = self.layer.before_step(actions)
        return tensordict if passed_on is actions else as_tensordict(passed_on)


def _by_env(marks: Tensor | None, td: TensorDictBase) -> Tensor | None:
    """TorchRL's "_reset" or "_step" as one bool per env; None if it marks them all."""
    if marks is None:
        return None
    which = marks.reshape(*td.batch_size, -1).any(-1)
    return None if which.all() else which


def _updated(td: TensorDictBase, before: Batch, after: Batch) -> TensorDictBase:
    """A copy of `td`, which the env below may keep, with the changes that a layer made."""
    td = td.copy()
    removed = before.keys() - after.keys()
    if removed:
        td.exclude(*removed, inplace=True).filter_empty_()
    for key, value in after.items():
        if value is not before.get(key):
            td.set(key, value)
    return td
