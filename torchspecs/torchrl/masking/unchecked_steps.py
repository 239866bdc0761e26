"""Refuses the layers below `with_mask` that would get an action past its check."""

from collections.abc import Iterator

from torchrl.envs import ActionMask, EnvBase

from torchspecs.envs.adapter import Adapter
from torchspecs.envs.registry import simulation_of
from torchspecs.envs.wrapper_guard import GuardSettings
from torchspecs.errors import SetupError
from torchspecs.simulators.gym.layers import (
    class_names,
    has_safe_repeats,
    layers_of,
    repeats_actions,
)
from torchspecs.simulators.gym.torchrl_wrapper import TorchRLGym
from torchspecs.simulators.gym.trial import try_out_repeats
from torchspecs.simulators.pettingzoo.guard import guard_torchrl_wrapper
from torchspecs.torchrl.envs.action_transforms import refuse_renumbering_transforms
from torchspecs.torchrl.envs.wrapped import each_transform, innermost, layers
from torchspecs.torchrl.internals.envs import WithActiveAgents
from torchspecs.torchrl.masking.action_spec import RULE, MaskedActionSpec
from torchspecs.torchrl.masking.transform import MaskTransform

# By name, since not every release of TorchRL has each of them.
_STEPPING = {"ConditionalPolicySwitch", "FrameSkipTransform", "MultiAction", "NoopResetEnv"}
_MOVE = (
    "Apply it above with_mask, which then sees each step: TransformedEnv(ts.with_mask(env), ...)"
)
_REMOVE = "Leave it out"


def refuse_unchecked_steps(env: EnvBase, above: MaskTransform) -> None:
    """Raise if a layer of `env` can take an action which the transform `above` forbids.

    What a wrapper does shows only as it runs, so this also puts the simulator's guard on or off.
    """
    source = above.mask_source if above.layer.checked else None
    if source:
        _refuse_layers(env, source, any(above.rules.values()), is_safe=False)
    if source or not _has_mask_below(env):
        own_mask = source not in (None, RULE)
        rule = source is not None and source.endswith(RULE)
        _guard(env, GuardSettings(own_mask, rule, _is_declared_safe(env)))


def _guard(env: EnvBase, settings: GuardSettings) -> None:
    base = innermost(env)
    simulation = simulation_of(base)
    if isinstance(simulation, Adapter | TorchRLGym):
        simulation.guard_wrappers(settings)
    elif isinstance(base, WithActiveAgents):
        guard_torchrl_wrapper(base, settings)


def _refuse_layers(env: EnvBase, source: str, has_rule: bool, *, is_safe: bool) -> None:
    is_safe = is_safe or _is_declared_safe(env)
    for name, fix in () if is_safe else _stepping_layers(env, has_rule):
        raise SetupError(
            f"{name} steps the env by itself below with_mask, so illegal actions can reach the"
            f" simulator unchecked. {fix}. If its steps are always legal, as when an allowed action"
            " stays allowed, say so before you pass the env or return it from a factory:"
            f" `layer.repeats_are_safe = True`, where `layer` is the {name.partition('(')[0]}."
        )
    if source != RULE:
        refuse_renumbering_transforms(env, source)
    base = innermost(env)
    workers = simulation_of(base).workers
    if not workers or (_has_mask_below(env) and not has_rule):
        return
    # Masked workers judge for themselves, and one more simulator may find its port taken by theirs.
    are_masked = isinstance(base.full_action_spec, MaskedActionSpec)
    if running := workers.running():
        _refuse_layers(running[0], source, has_rule, is_safe=is_safe)
        for worker in running if has_rule else ():
            _guard(worker, GuardSettings(True, True, is_safe or _is_declared_safe(worker)))
    elif not are_masked or (has_rule and base.is_closed):
        with workers.sample() as worker:
            _refuse_layers(worker, source, has_rule, is_safe=is_safe)
            if has_rule and not (is_safe or _is_declared_safe(worker)):
                try_out_repeats(simulation_of(worker).gym_env)


def _has_mask_below(env: EnvBase) -> bool:
    return any(isinstance(transform, MaskTransform) for transform in each_transform(env))


def _is_declared_safe(env: EnvBase) -> bool:
    """Whether the simulator, or any layer around it, has `repeats_are_safe`."""
    inside = (layer for one in simulation_of(env).simulators for layer in layers_of(one))
    return has_safe_repeats([*layers(env), *each_transform(env), *inside])


def _stepping_layers(env: EnvBase, has_rule: bool) -> Iterator[tuple[str, str]]:
    """The name of each layer that steps past the mask, and the fix."""
    transforms = each_transform(env)
    for index, transform in enumerate(transforms):
        if not has_rule and isinstance(transform, MaskTransform):
            return  # That with_mask has judged what is below it.
        kinds = class_names(transform) & _STEPPING
        # TorchRL's ActionMask makes random actions legal, and checks no others.
        guards = (MaskTransform, ActionMask) if kinds == {"NoopResetEnv"} else MaskTransform
        guarded = not has_rule and any(isinstance(below, guards) for below in transforms[index:])
        if kinds and not guarded and getattr(transform, "frame_skip", None) != 1:
            yield type(transform).__name__, _MOVE
    base = innermost(env)
    if vars(base).get("frame_skip", 1) > 1:
        yield f"{type(base).__name__}(frame_skip={base.frame_skip})", _REMOVE
    for simulator in simulation_of(base).simulators:
        for layer in filter(repeats_actions, layers_of(simulator)):
            yield type(layer).__name__, _REMOVE
