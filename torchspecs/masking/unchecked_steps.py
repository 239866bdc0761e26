"""Warns of layers below `with_mask` that step the simulator by themselves, past its check."""

from collections.abc import Iterator

import gymnasium
from gymnasium.vector import SyncVectorEnv, VectorEnv
from torchrl.envs import ActionMask, EnvBase

from torchspecs._compat.python import warn_caller
from torchspecs.envs.registry import simulation_of
from torchspecs.envs.wrapped import each_transform, layers
from torchspecs.errors import MaskWarning
from torchspecs.masking.action_spec import MaskedActionSpec
from torchspecs.masking.transform import MaskTransform

# By name, since not every release of TorchRL or Gymnasium has each of them.
_TRANSFORMS = {"ConditionalPolicySwitch", "FrameSkipTransform", "NoopResetEnv"}
_GYM_WRAPPERS = {"AtariPreprocessing", "MaxAndSkipObservation", "RepeatAction", "StickyAction"}
_MOVE = (
    "Apply it above with_mask, which then sees each step: TransformedEnv(ts.with_mask(env), ...)"
)
_REMOVE = "Leave it out, unless an allowed action always stays allowed"


def warn_of_unchecked_steps(env: EnvBase, above: MaskTransform) -> None:
    """Warn of each layer of `env` that can take an action which the transform `above` forbids."""
    if not (above.checked and above.mask_source):
        return
    for name, fix in dict(_stepping_layers(env, any(above.rules.values()))).items():
        warn_caller(
            f"{name} steps the env by itself below with_mask, so illegal actions can reach the"
            f" simulator unchecked. {fix}.",
            MaskWarning,
        )


def _stepping_layers(env: EnvBase, has_rule: bool) -> Iterator[tuple[str, str]]:
    """The name of each layer that steps past the mask, and the fix."""
    transforms = each_transform(env)
    for index, transform in enumerate(transforms):
        if not has_rule and isinstance(transform, MaskTransform):
            return  # That with_mask has warned of what is below it.
        kinds = _kinds(transform) & _TRANSFORMS
        # TorchRL's ActionMask makes random actions legal, and checks no others.
        guards = (MaskTransform, ActionMask) if kinds == {"NoopResetEnv"} else MaskTransform
        guarded = not has_rule and any(isinstance(below, guards) for below in transforms[index:])
        if kinds and not guarded and getattr(transform, "frame_skip", None) != 1:
            yield type(transform).__name__, _MOVE
    *_, base = layers(env)
    if vars(base).get("frame_skip", 1) > 1:
        yield f"{type(base).__name__}(frame_skip={base.frame_skip})", _REMOVE
    simulation = simulation_of(base)
    vector = simulation.simulator
    is_sync = isinstance(vector, VectorEnv) and isinstance(vector.unwrapped, SyncVectorEnv)
    wrapper = vector.unwrapped.envs[0] if is_sync else simulation.gym_env
    while isinstance(wrapper, gymnasium.Wrapper):
        if _kinds(wrapper) & _GYM_WRAPPERS:
            yield type(wrapper).__name__, _REMOVE
        wrapper = wrapper.env
    yield from _in_workers(base, has_rule)


def _in_workers(batch: EnvBase, has_rule: bool) -> Iterator[tuple[str, str]]:
    if not (workers := simulation_of(batch).workers):
        return
    # Masked workers warn for themselves, and one more simulator may find its port taken by theirs.
    are_masked = isinstance(batch.full_action_spec, MaskedActionSpec)
    if running := workers.running():
        yield from _stepping_layers(running[0], has_rule)
    elif not are_masked or (has_rule and batch.is_closed):
        with workers.sample() as worker:
            yield from _stepping_layers(worker, has_rule)


def _kinds(layer: object) -> set[str]:
    return {cls.__name__ for cls in type(layer).__mro__}
