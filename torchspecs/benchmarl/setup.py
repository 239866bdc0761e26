"""Puts the masks into an experiment's models, collector and replay buffers."""

from collections.abc import Callable, Iterable
from functools import partial

from benchmarl.experiment import Experiment
from benchmarl.models.common import Model
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import Composite
from torchrl.objectives import LossModule

from torchspecs.benchmarl.dead_agents import Roster, leave_out_the_dead
from torchspecs.benchmarl.hooks import Hooks
from torchspecs.benchmarl.losses import configure_for_masks
from torchspecs.benchmarl.models import Critic, MaskingActor, WrappingConfig
from torchspecs.benchmarl.paid_dead import PaidDead
from torchspecs.benchmarl.support import check_statistics
from torchspecs.benchmarl.teams import join_team
from torchspecs.benchmarl.turns import credit_turns
from torchspecs.spec.batch import as_path
from torchspecs.spec.branches import draw_allowed
from torchspecs.spec.groups import Group
from torchspecs.torchrl.spec import tensor_spec_of

Credit = Callable[[TensorDictBase], TensorDictBase]


class MaskedSetup:
    """The steps of BenchMARL's set-up that differ under masks."""

    def __init__(self, hooks: Hooks, *, joins_teams: bool) -> None:
        self._hooks = hooks
        self._joins_teams = joins_teams
        self._teammates: dict[str, list[str]] = {}

    def algorithm(self, experiment: Experiment, original: Callable[[], None]) -> None:
        env = experiment.test_env
        if experiment.config.restore_file is None:
            check_statistics(env)
        narrowing = self._hooks.bind(env)
        groups = [narrowing.groups[name] for name in experiment.group_map]
        paid = {name for name, form in tensor_spec_of(env).native.items() if form.pays_the_dead}
        rosters = {
            group.name: Roster(group, pays_the_dead=group.name in paid)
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
        actor_config = experiment.model_config
        critic_config = experiment.critic_model_config
        experiment.model_config = WrappingConfig(actor_config, actor)
        experiment.critic_model_config = WrappingConfig(critic_config, critic)
        original()
        experiment.model_config = actor_config
        experiment.critic_model_config = critic_config
        algorithm = experiment.algorithm
        for group in groups:
            if group.branches:
                configure_for_masks(algorithm, group)
            if self._joins_teams:
                self._teammates[group.name] = join_team(algorithm, env, group)
        credits = {
            name: _account_for_inactive(experiment.losses[name], roster)
            for name, roster in rosters.items()
        }
        algorithm.process_batch = partial(_process_batch, algorithm.process_batch, credits)

    def collector(self, experiment: Experiment, original: Callable[[], None]) -> None:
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
        self, experiment: Experiment, group: str, original: list[NestedKey]
    ) -> list[NestedKey]:
        teammates = self._teammates.get(group, [])
        read = [group, *teammates]
        has_hook = any(self._hooks.narrowing.hooks[name] for name in read)
        if has_hook and not experiment.on_policy:
            # A target runs the hook on stored states, and it may read infos and other groups.
            return [("next", name, "reward") for name in experiment.group_map if name not in read]
        kept = [*teammates, *(("next", name) for name in teammates)]
        return [key for key in original if key not in kept]


def _account_for_inactive(loss: LossModule, roster: Roster) -> Credit:
    """Adjust a group's loss, and return what corrects its batches."""
    if roster.pays_the_dead:
        dead = PaidDead(roster.group, loss)
        leave_out_the_dead(loss, roster, dead.valued)
        return dead.credit
    leave_out_the_dead(loss, roster, roster.active)
    return partial(credit_turns, roster.group, loss)


def _process_batch(
    original: Callable[[str, TensorDictBase], TensorDictBase],
    credits: dict[str, Credit],
    group: str,
    batch: TensorDictBase,
) -> TensorDictBase:
    batch = original(group, batch)
    return credits[group](batch) if group in credits else batch


class WarmUp(TensorDictModuleBase):
    """Follows a policy, and while `is_on()` redraws its actions uniformly from its masks.

    TorchRL's own warm-up skips the policy, and with it every mask that the policy would write.
    """

    def __init__(
        self, groups: Iterable[Group], action_spec: Composite, is_on: Callable[[], bool]
    ) -> None:
        super().__init__()
        self.groups = list(groups)
        self.action_spec = action_spec
        self.is_on = is_on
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
