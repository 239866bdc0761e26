"""The masks that the layers inside an env offer, which its outer layers may lose."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

import gymnasium
from torch import Tensor
from torchrl.envs import EnvBase, TransformedEnv

from torchspecs.diagnostics.own_masks import gym_offer
from torchspecs.diagnostics.spec_checks import specified_keys
from torchspecs.envs.registry import simulation_of
from torchspecs.errors import TorchSpecsError
from torchspecs.masks.discovery.places import member, wrappers_of
from torchspecs.masks.discovery.search import STANDARD
from torchspecs.masks.values import read_mask
from torchspecs.spec.batch import as_path
from torchspecs.spec.groups import Group
from torchspecs.torchrl.envs.wrapped import layers, transforms_in
from torchspecs.torchrl.masking.action_spec import mask_info
from torchspecs.torchrl.masking.lost_mask import transform_that_loses
from torchspecs.torchrl.masking.transform import MaskTransform


def mask_transforms(env: EnvBase) -> list[MaskTransform]:
    """What `with_mask` has put on `env`, as far as it lives in this process."""
    found = transforms_in(env, MaskTransform)
    workers = simulation_of(env).workers
    if workers:
        found += [part for worker in workers.running() for part in mask_transforms(worker)]
    return found


def dropped_mask(env: EnvBase, group: Group) -> tuple[str, str] | None:
    """The problem and the fix, if a layer of `env` loses a mask that is offered below it."""
    info = mask_info(env)
    if info.search[0] is False:
        return None
    *outer, base = layers(env)
    for layer in outer:
        ours = any(isinstance(part, MaskTransform) for part in layer.transform.modules())
        offered = ours or group.mask_key in specified_keys(layer.base_env)
        if offered and group.mask_key not in specified_keys(layer):
            return _lost_in(layer, group)
    if any(as_path(key)[-1] == "action_mask" for key in specified_keys(base)):
        return None
    workers = simulation_of(base).workers
    if not workers:
        return _lost_by_gym(base, group, has_rule=bool(info.sources.get(group.name)))
    running = workers.running()
    if running:
        return dropped_mask(running[0], group)
    with workers.sample() as worker:
        return dropped_mask(worker, group)


def _lost_in(layer: TransformedEnv, group: Group) -> tuple[str, str]:
    names = [type(part).__name__ for part in layer.transform.modules()]
    suspects = [name for name in names if name not in ("Compose", "MaskTransform", "ModuleList")]
    return (
        f"The inner env has the mask {group.mask_key!r}, and a transform drops it"
        f" ({transform_that_loses(layer, group) or ', '.join(suspects)}).",
        f"Keep {group.mask_key!r} in that transform's keys, or choose observations with"
        " ts.select_observations(env, mlp_keys=[...]), which keeps the mask.",
    )


def _lost_by_gym(base: EnvBase, group: Group, *, has_rule: bool) -> tuple[str, str] | None:
    simulation = simulation_of(base)
    simulator = simulation.gym_env
    if simulator is None:
        return None
    offer = gym_offer(simulator, group).source
    if offer:
        return (
            f"The simulator offers a mask as {offer}, and {simulation.name} drops it.",
            "env = ts.with_mask(env)"
            + (", on the Gymnasium vector env" if base.batch_size else ""),
        )
    kinds = gymnasium.Env | gymnasium.vector.VectorEnv
    inner = [layer for layer in wrappers_of(simulator) if isinstance(layer, kinds)]
    offer = gym_offer(inner[-1] if inner else simulator, group).source
    if offer and (offer in STANDARD or not has_rule):
        return (
            f"The simulator offers a mask as {offer}, and one of its Gymnasium wrappers drops it:"
            f" {simulator}.",
            "Leave that wrapper out, or have it pass the mask on; then env = ts.with_mask(env).",
        )
    return None


class _MaskRecorder(gymnasium.Wrapper):
    """Remembers the mask that a simulator last offered."""

    mask: object = None

    def _record(self, result: Any) -> Any:
        offers = (each for each in (result[0], result[-1]) if isinstance(each, Mapping))
        self.mask = next((each["action_mask"] for each in offers if "action_mask" in each), None)
        if self.mask is None:
            method = member(self.env, "action_masks")
            self.mask = method() if callable(method) else None
        return result

    def reset(self, **kwargs: Any) -> Any:
        return self._record(self.env.reset(**kwargs))

    def step(self, action: object) -> Any:
        return self._record(self.env.step(action))

    def __getattr__(self, name: str) -> object:
        return getattr(self.env, name)


def recording_inner_masks(env: EnvBase) -> AbstractContextManager[None]:
    """Record the masks of a simulator in TorchRL's Gym wrapper, for `current_inner_masks`."""
    return simulation_of(env).wrapping_gym_env(_MaskRecorder)


def current_inner_masks(env: EnvBase, group: Group) -> Iterator[Tensor]:
    """The masks that layers inside `env` give for its present state."""
    for part in transforms_in(env, MaskTransform):
        state = part.layer.current.state
        if state is not None and group.mask_key in state:
            yield state[group.mask_key]
    recorder = simulation_of(env).gym_env
    if isinstance(recorder, _MaskRecorder):
        # One that does not fit is for other actions than those that the outer layers take.
        with suppress(TorchSpecsError):
            yield read_mask(recorder.mask, group.parts, {}, "the simulator gave")
