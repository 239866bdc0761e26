"""For `check`: what masks an env, and what looks like its own mask and is not at work."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from tensordict import NestedKey
from torchrl.envs import ActionMask, EnvBase

from torchspecs.diagnostics.report import Findings
from torchspecs.diagnostics.spec_checks import specified_keys
from torchspecs.envs.registry import simulation_of
from torchspecs.masks.discovery.places import entry_text
from torchspecs.masks.discovery.request import Doubt, Found, MaskRequest, Suspect
from torchspecs.masks.discovery.rows import first_row
from torchspecs.masks.discovery.search import search
from torchspecs.masks.discovery.state import FirstState
from torchspecs.simulators.gym.conversions import is_reset_result
from torchspecs.spec.batch import as_path
from torchspecs.spec.groups import Group
from torchspecs.torchrl.envs.wrapped import layers, transforms_in
from torchspecs.torchrl.masking.action_spec import mask_info
from torchspecs.torchrl.masking.adoption import own_masks
from torchspecs.torchrl.policies.base import Policy, hooked_groups, mask_source


def source_of(env: EnvBase, groups: Sequence[Group], policy: Policy | None) -> str | None:
    """`mask_source`, for an env that may not have been through `with_mask`."""
    if mask_info(env).mask_keys:
        return mask_source(env, policy)
    keys = specified_keys(env)
    masked = [group for group in groups if group.branches and group.mask_key in keys]
    texts = [entry_text(group.mask_key, group.prefix) for group in masked]
    sources = filter(None, [*texts, mask_source(env, policy)])
    return " and ".join(dict.fromkeys(sources)) or None


def gym_offer(simulator: Any, group: Group) -> Found:
    """What `with_mask` would find in a Gymnasium env or vector env."""
    result = simulator.reset()
    observation, info = result if is_reset_result(result) else (result, {})
    leading = (simulator.num_envs,) if hasattr(simulator, "single_action_space") else ()
    one_row = partial(first_row, leading=leading) if leading else lambda value: value
    state = FirstState(MaskRequest(), group.parts, observation, info, simulator, "obs", one_row)
    return search(state)[1]


def note_unadopted(env: EnvBase, group: Group, policy: Policy | None, found: Findings) -> None:
    """Report what looks like the mask of a group that has none."""
    if group.name in hooked_groups(policy):
        return
    suspect = next(iter(_suspects(env, group, policy)), None)
    if suspect is not None:
        note_suspect(suspect, group.name, found)


def note_suspect(suspect: Suspect, group: str, found: Findings) -> None:
    """Report something that looks like a group's mask."""
    note = found.fault if suspect.doubt >= Doubt.NAME else found.warn
    where = f"In group {group!r}: " if group else ""
    note("unadopted-mask", group, where + suspect.problem, suspect.fix)


def _suspects(env: EnvBase, group: Group, policy: Policy | None) -> Iterator[Suspect]:
    info = mask_info(env)
    if info.mask_keys:
        yield from info.suspects.get(group.name, ())
        return
    # A policy's use of a mask under another key is checked like that of any other.
    is_read = policy is not None or transforms_in(env, ActionMask)
    if group.mask_key in specified_keys(env) and (
        is_read or as_path(group.mask_key)[-1] == "action_mask"
    ):
        return
    offer = _offer(env, group)
    yield from offer.suspects
    if offer.source:
        problem = f"The env offers a mask in {offer.source}, where no policy looks for it."
        yield Suspect(Doubt.NAME, problem, "env = ts.with_mask(env)")


def _offer(env: EnvBase, group: Group) -> Found:
    simulation = simulation_of(env)
    if simulation.workers:
        with simulation.workers.sample() as worker:
            return _offer(worker, group)
    below = simulation.find_masks(None)
    if not below and simulation.gym_env is not None:
        below = {group.name: gym_offer(simulation.gym_env, group)}
    own = below.get(group.name, Found())
    if own.source or own.suspects:
        return own
    searched = own_masks(env, MaskRequest(), below).get(group.name)
    return searched.found if searched else Found()


def was_searched(env: EnvBase, key: NestedKey, groups: Sequence[Group]) -> bool:
    """Whether `with_mask` has looked at this entry, and so adopted it or judged it."""
    *_, base = layers(env)
    inside = any(as_path(key)[: len(group.prefix)] == group.prefix for group in groups)
    return bool(mask_info(env).mask_keys) and inside and key in specified_keys(base)
