"""Puts lookouts in the workers of a serial or parallel env, and joins what they see."""

import math
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from itertools import chain

from torchrl.data.utils import CloudpickleWrapper
from torchrl.envs import EnvBase, EnvCreator, SerialEnv

from torchspecs._random import random_states_kept
from torchspecs.envs.registry import simulation_of, to_torchrl
from torchspecs.errors import SetupError
from torchspecs.masks.discovery.guard import Lookout, Sightings, sightings_of
from torchspecs.masks.discovery.native import NativeMask
from torchspecs.masks.discovery.request import SILENCE, Found, MaskRequest
from torchspecs.masks.discovery.state import FirstState
from torchspecs.masks.discovery.watch import Watch
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group, groups_of
from torchspecs.torchrl.envs.wrapped import innermost
from torchspecs.torchrl.internals.envs import Workers
from torchspecs.torchrl.masking.action_spec import MaskedActionSpec
from torchspecs.torchrl.masking.lookouts import (
    among_members,
    box_lookouts,
    in_simulator,
    spec_lookouts,
)

# A worker's method, which its batch can call, and the mark of a batch whose workers have it.
_REPORT = "report_unadopted_masks"
_HAS_LOOKOUTS = "workers_report_unadopted_masks"

Creator = Callable[..., EnvBase]


def can_post_lookouts(batch: EnvBase) -> bool:
    """False where the workers are already running in other processes."""
    return batch.is_closed or isinstance(batch, SerialEnv)


def post_lookouts(batch: EnvBase, found: Mapping[str, Found]) -> None:
    """Have each worker follow what was `found` in one like it. The batch keeps its specs."""
    workers = simulation_of(batch).workers
    if not (workers and can_post_lookouts(batch)):
        return
    if isinstance(batch.full_action_spec, MaskedActionSpec):
        return  # Each worker has a guard of its own.
    creators = {id(one): _with_lookouts(one, found) for one in batch.create_env_fn}
    batch.create_env_fn = [creators[id(one)] for one in batch.create_env_fn]
    for worker in workers.running():
        _post(worker, found)
    vars(batch)[_HAS_LOOKOUTS] = True


def workers_lookouts(env: EnvBase, group: Group) -> list[Lookout]:
    """One that asks the workers, if they have lookouts and get the group's actions as they are."""
    batch = innermost(env)
    own = groups_of(batch).get(group.name) if vars(batch).get(_HAS_LOOKOUTS) else None
    if own is None or own.spec != group.spec or not (group.branches or batch is env):
        return []
    return [partial(_in_workers, batch, Workers(batch), group)]


def _in_workers(batch: EnvBase, workers: Workers, group: Group, state: Batch) -> Sightings:
    if batch.is_closed:
        return {}
    running = workers.running()
    if running:
        reports = [vars(worker)[_REPORT](group.name) for worker in running]
    else:
        reports = getattr(batch, _REPORT)(group.name)
    count = math.prod(group.leading_shape(state))
    blank = [None] * (count // len(reports))
    seen: Sightings = {}
    for suspect in dict.fromkeys(chain.from_iterable(reports)):
        shares = [report.get(suspect, blank) for report in reports]
        rows = [row for share in shares if share is not None for row in share]
        seen[suspect] = rows if len(rows) == count else None
    return seen


def _with_lookouts(create: Creator, found: Mapping[str, Found]) -> Creator:
    if not isinstance(create, EnvCreator):
        return partial(_created, create, found)
    # It stays outermost, or the tensors that it shares with the workers would be copied.
    creator = copy(create)
    creator.create_env_fn = CloudpickleWrapper(partial(_created, create.create_env_fn, found))
    return creator


def _created(create: Creator, found: Mapping[str, Found], /, **kwargs: object) -> EnvBase:
    worker = create(**kwargs)
    _post(worker, found)
    return worker


def _post(worker: EnvBase, found: Mapping[str, Found]) -> None:
    post_lookouts(innermost(worker), found)
    lookouts = {
        name: _lookouts_in(worker, group, found.get(name, Found()))
        for name, group in groups_of(worker).items()
    }
    # These lookouts read the simulator, and need only the shape of a state.
    vars(worker)[_REPORT] = partial(_report, lookouts, Batch({}, tuple(worker.batch_size), {}))


def _report(lookouts: Mapping[str, list[Lookout]], state: Batch, group: str) -> Sightings:
    return sightings_of(lookouts.get(group, ()), state)


def _lookouts_in(worker: EnvBase, group: Group, found: Found) -> list[Lookout]:
    base = innermost(worker)
    simulation = simulation_of(base)
    if simulation.workers:
        return workers_lookouts(worker, group)
    if not group.branches:
        return box_lookouts(worker, group)
    if simulation.gym_env is not None and not (found.source or base.batch_size):
        with random_states_kept(base):
            to_torchrl(worker)  # TorchRL's wrapper then shows each info to a watch.
    lookouts: list[Lookout] = []
    native = simulation.native_masks.get(group.name)
    if native:
        lookouts.append(partial(in_simulator, _workers_watch(native, found), group))
    elif simulation.is_opaque and not found.source:
        holder = simulation.mask_holder() or base
        watch = Watch(group.parts)
        watch.begin(FirstState(MaskRequest(), group.parts, None, None, holder), found.dormant)
        watch.follow(one for one in found.suspects if one.place and not one.place.is_entry)
        lookouts.append(partial(among_members, watch, holder, group))
    return lookouts if found.source else lookouts + spec_lookouts(worker, group)


def _workers_watch(native: NativeMask, found: Found) -> Watch:
    """That of a worker's own search, set to follow what was `found` in the first worker too."""
    if native.found.source and not found.source:
        raise SetupError(
            f"one worker has a mask in {native.found.source}, and the first has none. Give one"
            f" in each, all True where nothing is forbidden. {SILENCE}"
        )
    watch = native.watch
    watch.may_raise = False
    watch.seeks_masks = not found.source
    suspects = (*found.suspects, *native.found.suspects)
    watch.follow(one for one in suspects if one.place and one.place.kind != "td")
    return watch
