"""Puts the masks into an experiment's models, collector and replay buffers."""

from collections.abc import Callable, Iterable
from typing import Any

from benchmarl.models.common import Model
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import Composite

from torchspecs.actions.branches import draw_allowed
from torchspecs.actions.groups import Group, as_path
from torchspecs.benchmarl.dead_agents import Roster, leave_out_the_dead
from torchspecs.benchmarl.hooks import Hooks
from torchspecs.benchmarl.losses import configure_for_masks
from torchspecs.benchmarl.models import Critic, MaskingActor, WrappingConfig
from torchspecs.benchmarl.support import check_statistics
from torchspecs.benchmarl.turns import TurnCredit
from torchspecs.envs.registry import simulation_of


class MaskedSetup:
    """The steps of BenchMARL's set-up that differ under masks."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks

    def algorithm(self, experiment: Any, original: Callable[[], None]) -> None:
        env = experiment.test_env
        if experiment.config.restore_file is None:
            check_statistics(env)
        narrowing = self._hooks.bind(env)
        groups = [narrowing.groups[name] for name in experiment.group_map]
        pays_the_dead = simulation_of(env).pays_the_dead
        rosters = {
            group.name: Roster(group, pays_the_dead)
            for group in groups
            if group.active_key in env.observation_spec.keys(True, True)
        }

        def actor(model: Model) -> TensorDictModuleBase:
            group = narrowing.groups[model.agent_group]
            return MaskingActor(model, narrowing) if group.branches else model

        def critic(model: Model) -> TensorDictModuleBase:
            group = narrowing.groups[model.agent_group]
            observed = experiment.observation_spec[group.name].keys(True, True)
            keys = [group.key(*as_path(key)) for key in observed]
            if not group.branches:
                return model
            return Critic(model, group, keys, rosters.get(group.name))

        # The algorithm keeps these two; logs and callbacks go on seeing the user's own.
        own = experiment.model_config, experiment.critic_model_config
        experiment.model_config = WrappingConfig(own[0], actor)
        experiment.critic_model_config = WrappingConfig(own[1], critic)
        original()
        experiment.model_config, experiment.critic_model_config = own
        algorithm = experiment.algorithm
        for group in groups:
            if group.branches:
                configure_for_masks(algorithm, group)
        for roster in rosters.values():
            leave_out_the_dead(algorithm, roster)
        if rosters and not pays_the_dead:
            may_wait = {name: roster.group for name, roster in rosters.items()}
            algorithm.process_batch = TurnCredit(algorithm, may_wait)

    def collector(self, experiment: Any, original: Callable[[], None]) -> None:
        config = experiment.config
        if config.collect_with_grad:  # It has no collector, and refuses warm-up frames.
            original()
            return
        experiment.policy = experiment.algorithm.get_policy_for_collection()
        experiment.group_policies = dict(zip(experiment.group_map, experiment.policy, strict=True))
        frames = 0 if experiment.on_policy else config.off_policy_init_random_frames
        groups = [self._hooks.narrowing.groups[name] for name in experiment.group_map]
        warm_up = WarmUp(groups, experiment.action_spec, lambda: experiment.total_frames < frames)
        experiment.collector = Collector(
            experiment.env_func,
            TensorDictSequential(experiment.policy, warm_up),
            device=config.sampling_device,
            storing_device=config.sampling_device,
            frames_per_batch=config.collected_frames_per_batch(experiment.on_policy),
            total_frames=config.get_max_n_frames(experiment.on_policy),
        )

    def keys_not_stored(
        self, experiment: Any, group: str, original: list[NestedKey]
    ) -> list[NestedKey]:
        if experiment.on_policy or not self._hooks.narrowing.hooks[group]:
            return original
        # A target runs the hook on stored states, and it may read infos and other groups.
        return [("next", other, "reward") for other in experiment.group_map if other != group]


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
