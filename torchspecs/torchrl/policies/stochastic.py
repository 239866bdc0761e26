"""The stochastic policy."""

from functools import partial
from typing import cast

from tensordict import NestedKey, TensorDictBase
from torch.distributions import Distribution
from torchrl.envs import EnvBase

from torchspecs.masks.rules import Rules
from torchspecs.policy.group_net import Nets
from torchspecs.policy.stochastic_actor import StochasticActor
from torchspecs.spec.batch import as_path
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec
from torchspecs.spec.tensordicts import as_batch
from torchspecs.torchrl.policies.base import PolicyBase, actor_of


class MaskedPolicy(PolicyBase):
    """A stochastic actor for every group of an env, which never picks a forbidden action.

    It writes the action, `"action_log_prob"` and the mask that it acted under. It samples unless
    TorchRL's exploration type is a deterministic one; then it is greedy. The net runs in eval mode,
    so that a stored action gets its log-probability again.

    Args:
        env: The env, for its specs only.
        net: A module from the observation to logits, a tensordict module that writes `"logits"`
            beside the action, or `{group: net}`. By default an MLP that fits the specs. Continuous
            dimensions take two more outputs each, after the logits: locations, then spreads. A
            tensordict module that writes a mask or bounds counts as a hook.
        mask_hook: `fn(td) -> mask`, `{group: fn}` or a list of those, which narrow the env's mask.
        recurrent: "gru" or "lstm" gives the default network a memory, with one state per agent.
        validate_args: False skips the checks that force a GPU sync. An agent with no allowed
            action may then take any.
    """

    def __init__(
        self,
        env: EnvBase | Spec,
        net: Nets = None,
        *,
        mask_hook: Rules = None,
        recurrent: str | None = None,
        validate_args: bool = True,
    ) -> None:
        make_actor = partial(StochasticActor, validate=validate_args)
        super().__init__(env, net, mask_hook, recurrent, StochasticActor.output, make_actor)

    @property
    def log_prob_keys(self) -> list[NestedKey]:
        """Each group's log-probability key. TorchRL's losses read this."""
        return [actor.group.log_prob_key for actor in self._actors.values()]

    @property
    def dist_sample_keys(self) -> list[NestedKey | list[NestedKey]]:
        """Each group's action key, or its list of them. TorchRL's losses read this."""
        return [_sample_key(actor.group) for actor in self._actors.values()]

    def get_dist(self, tensordict: TensorDictBase, group: NestedKey | None = None) -> Distribution:
        """A group's distribution under the masks stored in `tensordict`, which stays as it is.

        No hook runs again, and a mask that the net writes again is discarded, so a stored action
        gets the log-probability that it was sampled with. Name `group` where there are several.
        On a demonstration, an action with no `"action_log_prob"`, the net stays in its own mode.
        """
        actor = cast(StochasticActor, actor_of(self, group))
        if self.env_missions is not None:
            tensordict = self.env_missions.seen(tensordict)
        return actor.distribution(as_batch(tensordict)).simplest()


def _sample_key(group: Group) -> NestedKey | list[NestedKey]:
    nested = all(as_path(key)[len(group.prefix)] == "action" for key in group.action_keys)
    if nested:
        return group.key("action")
    return group.action_keys[0] if len(group.action_keys) == 1 else list(group.action_keys)
