"""Warm-up frames that obey hooks and models too."""

from collections.abc import Callable, Iterable

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.data import Composite

from torchspecs.actions.branches import draw_allowed
from torchspecs.actions.groups import Group


class WarmUp(TensorDictModuleBase):
    """Follows a policy, and while `is_on()` redraws its actions uniformly from its masks.

    TorchRL's own warm-up skips the policy, and with it every mask that the policy would write.
    """

    def __init__(
        self, groups: Iterable[Group], action_spec: Composite, is_on: Callable[[], bool]
    ) -> None:
        super().__init__()
        self.groups, self.action_spec, self.is_on = list(groups), action_spec, is_on
        self.in_keys = [group.mask_key for group in self.groups if group.branches]
        self.out_keys = [group.key("action") for group in self.groups]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self.is_on():
            for group, key in zip(self.groups, self.out_keys, strict=True):
                if group.branches:
                    action = draw_allowed(tensordict.get(group.mask_key), group.branches)[..., 0]
                else:
                    action = self.action_spec[key].rand(tensordict.batch_size)
                tensordict.set(key, action.to(tensordict.get(key)))
        return tensordict
