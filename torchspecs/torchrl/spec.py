"""Reads the `Spec` of a TorchRL env."""

from dataclasses import replace

from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, ParallelEnv

from torchspecs.envs.preprocessing import find_preprocessing
from torchspecs.errors import SetupError
from torchspecs.missions.env import mission_names
from torchspecs.observations.selection import selection_of
from torchspecs.spec.groups import groups_of
from torchspecs.spec.spec import Masking, Spec
from torchspecs.torchrl.envs.native_forms import simulator_forms
from torchspecs.torchrl.masking.action_spec import MaskedActionSpec, mask_info, plain_spec
from torchspecs.torchrl.masking.key_order import groups_for_rules
from torchspecs.torchrl.masking.lost_mask import lost_mask


def spec_of(env: EnvBase | Spec) -> Spec:
    """The description of one env of `env`'s batch. A `Spec` is returned as it is."""
    if isinstance(env, Spec):
        return env
    return replace(
        tensor_spec_of(env),
        mission_names=mission_names(env),
        preprocessing=find_preprocessing(env),
        masking=_masking(env),
    )


def tensor_spec_of(env: EnvBase | Spec) -> Spec:
    """As much of `spec_of` as a network needs: the tensors, their native forms and the selection.

    The rest may start one more simulator, where the env's own are in other processes.
    """
    if isinstance(env, Spec):
        return env
    if not isinstance(env, EnvBase):
        raise SetupError(
            f"expected a TorchRL env, got a {type(env).__name__}. Wrap it: ts.with_mask(env)."
        )
    axes = len(env.batch_size)
    return Spec(
        observation_spec=unbatched(env.observation_spec, axes),
        state_spec=unbatched(env.full_state_spec, axes),
        action_spec=unbatched(plain_spec(env.full_action_spec), axes),
        reward_spec=unbatched(env.full_reward_spec, axes),
        done_spec=unbatched(env.full_done_spec, axes),
        device=env.device,
        native=mask_info(env).native or simulator_forms(env),
        selection=selection_of(env),
        hook_batch_dims=axes,
    )


def unbatched(batched: Composite, axes: int) -> Composite:
    """A copy of the first env's entries, where the first `axes` axes count envs."""
    first = (batched[(0,) * axes] if axes else batched).clone()
    one = Composite(dict(first.items()), shape=first.shape, device=first.device)
    for key, leaf in batched.items(True, True) if axes else ():
        if leaf is not None and -1 in leaf.shape and -1 not in one[key].shape:
            # Its size differs between the envs, so it is still no single tensor.
            one[key] = Unbounded(leaf.shape[axes:], device=one.device, dtype=leaf.dtype)
    return one


def _masking(env: EnvBase) -> Masking:
    info = mask_info(env)
    place = info.search[0]
    causes = {name: lost_mask([env], group) for name, group in groups_of(env).items()}
    rule_groups = groups_for_rules(env).items()
    return Masking(
        is_wrapped=isinstance(env.full_action_spec, MaskedActionSpec),
        source=info.source_text,
        unmasked=info.unmasked,
        idle=info.idle,
        reads_history=info.stateless and not isinstance(env, ParallelEnv),
        set_aside=place is False,
        by_function=type(place) is int,
        dependent=info.dependent,
        dependent_names={name: [r.name for r in rules] for name, rules in info.dependent.items()},
        sorted_actions=frozenset(name for name, group in rule_groups if group.needs_names),
        removed={name: cause for name, cause in causes.items() if cause},
    )
