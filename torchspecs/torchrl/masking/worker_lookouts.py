"""Puts lookouts in the workers of a serial or parallel env, and joins what they see."""

import math
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial

from torchrl.data.utils import CloudpickleWrapper
from torchrl.envs import EnvBase, EnvCreator, SerialEnv

from torchspecs._random import random_states_kept
from torchspecs.envs.registry import simulation_of, to_torchrl
from torchspecs.errors import SetupError
from torchspecs.masks.discovery.request import SILENCE, Doubt, Found, MaskRequest
from torchspecs.masks.discovery.state import FirstState
from torchspecs.masks.discovery.watch import Watch
from torchspecs.spec.groups import Group, groups_of
from torchspecs.torchrl.envs.wrapped import layers
from torchspecs.torchrl.masking.action_spec import MaskedActionSpec
from torchspecs.torchrl.masking.lookouts import BoxLookout, Lookout, MaskLookout, Sightings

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


class WorkersLookout:
    """The `Lookout` of a batch."""

    def __init__(self, batch: EnvBase, group: Group) -> None:
        self._batch = batch
        self._name = group.name
        self._workers = simulation_of(batch).workers
        self._reports: list[Sightings] = []

    @classmethod
    def of(cls, env: EnvBase, group: Group) -> "WorkersLookout | None":
        """None unless `env` is a batch with lookouts, and gives its workers the group's actions."""
        *_, base = layers(env)
        own = groups_of(base).get(group.name) if vars(base).get(_HAS_LOOKOUTS) else None
        if own is None or own.spec != group.spec:
            return None
        return cls(base, group) if group.branches or base is env else None

    def look(self) -> bool:
        if self._workers and (running := self._workers.running()):
            self._reports = [vars(worker)[_REPORT](self._name) for worker in running]
        elif not self._batch.is_closed:
            self._reports = getattr(self._batch, _REPORT)(self._name)
        else:
            return False
        return any(self._reports)

    def sightings(self, leading: tuple[int, ...]) -> Sightings:
        blank = [None] * (math.prod(leading) // len(self._reports))
        seen: Sightings = {}
        for suspect in dict.fromkeys(one for report in self._reports for one in report):
            shares = [report.get(suspect, blank) for report in self._reports]
            rows = [row for share in shares if share is not None for row in share]
            seen[suspect] = rows if len(rows) == math.prod(leading) else None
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
    *_, base = layers(worker)
    post_lookouts(base, found)
    lookouts = {}
    for name, group in groups_of(worker).items():
        if lookout := _lookout_in(worker, group, found.get(name, Found())):
            lookouts[name] = lookout, (*worker.batch_size, *group.agent_shape)
    vars(worker)[_REPORT] = partial(_report, lookouts)


def _report(lookouts: Mapping[str, tuple[Lookout, tuple[int, ...]]], name: str) -> Sightings:
    if name not in lookouts:
        return {}
    lookout, leading = lookouts[name]
    return lookout.sightings(leading) if lookout.look() else {}


def _lookout_in(worker: EnvBase, group: Group, found: Found) -> Lookout | None:
    *_, base = layers(worker)
    simulation = simulation_of(base)
    if simulation.workers:
        return WorkersLookout.of(worker, group)
    if not group.branches:
        return BoxLookout.of(worker, group)
    if simulation.gym_env is not None and not (found.source or base.batch_size):
        with random_states_kept(base):
            to_torchrl(worker)  # TorchRL's wrapper then shows each info to a watch.
    watch = None
    members = None
    if native := simulation.native_masks.get(group.name):
        if native.found.source and not found.source:
            raise SetupError(
                f"one worker has a mask in {native.found.source}, and the first has none. Give one"
                f" in each, all True where nothing is forbidden. {SILENCE}"
            )
        watch = native.watch
        watch.may_raise = False
        watch.seeks_masks = not found.source
        for suspect in (*found.suspects, *native.found.suspects):
            if suspect.doubt >= Doubt.NAME and suspect.place and suspect.place.kind != "td":
                watch.add(suspect)
    elif simulation.is_opaque and not found.source:
        members = _watched_members(simulation.mask_holder() or base, group, found)
    return MaskLookout(worker, group, watch, members, follows_spec=not found.source)


def _watched_members(holder: object, group: Group, found: Found) -> tuple[Watch, object]:
    watch = Watch(group.parts)
    watch.begin(FirstState(MaskRequest(), group.parts, None, None, holder), found.dormant)
    for suspect in found.suspects:
        if suspect.doubt >= Doubt.NAME and suspect.place and not suspect.place.is_entry:
            watch.add(suspect)
    return watch, holder
