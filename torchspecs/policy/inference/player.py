"""One group's `act` and `value`, on rows that have been read."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from functools import partial
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy import ndarray
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type

from torchspecs._compat.torch_modules import Fingerprint
from torchspecs.errors import SetupError, SpecError
from torchspecs.kernels.dense import DenseNet
from torchspecs.kernels.gumbel import softmax_choices
from torchspecs.masks.constraints import read_constraints
from torchspecs.networks.modes import eval_mode
from torchspecs.observations.selection import dotted
from torchspecs.policy.actor import Actor
from torchspecs.policy.group_net import OUR_NETWORKS
from torchspecs.policy.inference.actions import ActionWriter
from torchspecs.policy.inference.company import require_independence, unnamed_agent
from torchspecs.policy.inference.entries import Entry
from torchspecs.policy.inference.rows import Given, RowReader, Rows
from torchspecs.policy.inference.scene import Scene
from torchspecs.spec.batch import as_path
from torchspecs.spec.tensordicts import as_batch


class Chooser(NamedTuple):
    """How a policy chooses.

    Attributes:
        run: Writes a group's action into a tensordict.
        is_plain: Whether `run` is our own code, with no module hook on it.
        samples: Whether it explores by a softmax of the scores.
    """

    run: Callable[[Actor, TensorDictBase], Any]
    is_plain: bool
    samples: bool


class Player:
    """It takes a fast path for an MLP and independent branches, and else builds a tensordict."""

    def __init__(self, actor: Actor) -> None:
        self._actor, group = actor.for_given_limits(), actor.group
        self.reader, self.writer = RowReader(actor), ActionWriter(actor)
        # These may read any entry of the observation.
        self.has_functions = bool(actor.hooks or actor.dependent)
        self.needed = [*actor.net.in_keys, *actor.memory_keys, group.mask_key, group.bounds_key]
        own = self.reader.observations.own
        self._may_be_quick = not (self.has_functions or group.spec.continuous_size) and all(
            isinstance(entry := own.get(key), Entry) and entry.stacking.size == 1
            for key in actor.net.in_keys
        )
        self._fingerprint: Fingerprint | None = None
        self._dense: DenseNet | None = None

    def _dense_net(self) -> DenseNet | None:
        if not (self._fingerprint and self._fingerprint.holds()):
            actor = self._actor
            self._dense, self._fingerprint = actor.net.on_arrays(actor.spec), Fingerprint(actor.net)
        return self._dense

    def act(
        self, chooser: Chooser, rows: Rows, given: Given, *, greedy: bool
    ) -> tuple[ndarray | None, ndarray]:
        """The continuous and the discrete actions, each `[rows, ...]`."""
        spec = self._actor.group.spec
        if 0 in rows.leading:
            return np.zeros((0, spec.continuous_size)), np.zeros((0, spec.discrete_size), np.int64)
        with torch.no_grad():
            is_quick = self._may_be_quick and chooser.is_plain and (greedy or chooser.samples)
            if is_quick and (choices := self._quick_choices(rows, greedy=greedy)) is not None:
                return None, choices
            with _naming_missing_entries(self._actor), _in_eval_mode(self._actor):
                return self._act_in_scene(chooser, rows, given, greedy=greedy)

    def _quick_choices(self, rows: Rows, *, greedy: bool) -> ndarray | None:
        actor = self._actor
        group, arrays, count = actor.group, rows.arrays, math.prod(rows.leading)
        if group.joint_key in arrays or not (dense := self._dense_net()):
            return None
        scores = dense.forward([arrays[key] for key in actor.net.in_keys])
        mask = torch.tensor(arrays[group.mask_key])
        chosen = softmax_choices(torch.from_numpy(scores), mask, group.branches, greedy=greedy)
        if chosen is not None:
            return chosen[0].numpy().reshape(count, -1)
        for key in actor.net.in_keys if np.isnan(scores).any() else ():
            if np.isinf(arrays[key]).any():
                raise SpecError(
                    f"the observation {dotted(key)!r} holds inf, and the net makes NaN of it. Give"
                    " finite numbers that fit the observation's dtype."
                )
        return None

    def scores(self, rows: Rows, given: Given) -> tuple[ndarray, ndarray]:
        """The net's output and the mask after the hooks, each `[rows, sum(branches)]`."""
        actor, arrays = self._actor, rows.arrays
        mask, keys = arrays[actor.group.mask_key], actor.net.in_keys
        with torch.no_grad(), _naming_missing_entries(actor):
            if self._may_be_quick and (dense := self._dense_net()):
                return dense.forward([arrays[key] for key in keys]), mask
            if self._may_be_quick and actor.net.scores_rows:
                *inputs, allowed = self._tensors(rows, [*keys, actor.group.mask_key])
                return actor.net.on_rows(inputs, allowed).float().numpy(force=True), mask
            with _in_eval_mode(actor):
                scene, run = self._scene(actor, rows, given, self.needed), _scores_and_masks
                both = self._by_env(actor, partial(run, actor), scene.tensordict())[:2]
        scores, allowed = (scene.given_rows(each).flatten(0, 1) for each in both)
        return scores.float().numpy(force=True), allowed.numpy(force=True)

    def _tensors(self, rows: Rows, keys: list[Any]) -> list[Tensor]:
        device, own = next(self._actor.net.parameters()).device, self.reader.observations.own
        return [
            torch.as_tensor(rows.arrays[key]).to(
                device, own[key].spec.dtype if key in own else None
            )
            for key in keys
        ]

    def _act_in_scene(
        self, chooser: Chooser, rows: Rows, given: Given, *, greedy: bool
    ) -> tuple[ndarray, ndarray]:
        actor = self._actor
        group, scene = actor.group, self._scene(actor, rows, given, self.needed)
        is_rowwise = isinstance(actor.net.net, OUR_NETWORKS)
        if scene.is_partial and (self.has_functions or not is_rowwise):
            outputs = partial(self._by_env, actor, partial(_scores_and_masks, actor))
            subject = "the policy's net or a hook"
            require_independence(scene, group, outputs, subject, named=bool(rows.seats))

        def run(td: TensorDictBase) -> list[Any]:
            chooser.run(actor, td)
            return [td.select(*group.action_keys, "next", strict=False)]

        exploration = ExplorationType.DETERMINISTIC if greedy else ExplorationType.RANDOM
        with set_exploration_type(exploration):
            (td,) = self._by_env(actor, run, scene.tensordict())
        scene.remember(td)
        continuous, discrete = (scene.given_rows(each) for each in group.read_actions(td))
        return continuous.flatten(0, 1).double().numpy(force=True), discrete.flatten(0, 1).numpy(
            force=True
        )

    def _scene(self, actor: Actor, rows: Rows, given: Given, needed: list[Any]) -> Scene:
        scene = Scene(actor, self.reader.observations, rows, given, needed)
        if scene.is_partial and actor.net.per_agent and not rows.seats:
            raise unnamed_agent(f"each agent of {actor.group} has weights of its own")
        return scene

    def _by_env(
        self, actor: Actor, run: Callable[[TensorDictBase], list[Any]], td: TensorDictBase
    ) -> list[Any]:
        """`run` on `[envs]`, with as many batch axes as the user's code is written for."""
        dims = actor.spec.hook_batch_dims
        if dims is None:  # Stored without it. A run's specs leave out the batch that it had.
            dims = int(bool(actor.spec.native))
        if dims == 0 and (self.has_functions or len(td) == 1):
            results = [run(one) for one in td.unbind(0)]
            return [torch.stack(list(each)) for each in zip(*results, strict=True)]
        if dims < 2:
            return run(td)
        return [each[(0,) * (dims - 1)] for each in run(td[(None,) * (dims - 1)])]

    def value_keys(self, actor: Actor, *, constraints: bool) -> list[Any]:
        """What `value` needs. An observation says how many rows there are, so there is one."""
        if actor.critic is None:
            raise SetupError(
                "this policy has no critic. `value` needs a policy from ts.train or ts.load; if the"
                " run had a critic of your own, pass it again: ts.load(run, critic=...)."
            )
        if actor.critic.is_stale:
            raise SetupError(
                "other weights were loaded into this policy, and a state dict holds no critic. For"
                " `value`, open them with ts.load(run) or ts.load(run, best=True), or keep a"
                " copy.deepcopy of the whole policy."
            )
        keys, own = list(actor.critic.in_keys), self.reader.observations.own
        keys += [] if own.keys() & keys else [key for key in actor.net.in_keys if key in own]
        return [*keys, actor.group.mask_key] if constraints else keys

    def value(self, critic: Any, rows: Rows, given: Given, keys: list[Any]) -> ndarray:
        """The critic's values, as `[rows]`."""
        if 0 in rows.leading:
            return np.zeros(0, np.float32)
        actor = self._actor
        if self._may_be_quick and critic.scores_rows:
            with torch.no_grad():
                return critic.on_rows(self._tensors(rows, critic.in_keys)).numpy(force=True)
        if actor.group.mask_key not in keys:
            actor = copy(actor)
            vars(actor)["constraints_from_env"] = _ask_for_limits
        with torch.no_grad(), _naming_missing_entries(actor), _in_eval_mode(actor):
            scene = self._scene(actor, rows, given, keys)
            outputs = partial(self._by_env, actor, lambda td: [critic(actor, as_batch(td))])
            if scene.is_partial:
                named = bool(rows.seats)
                require_independence(scene, actor.group, outputs, "the critic", named=named)
            return scene.given_rows(*outputs(scene.tensordict())).flatten().numpy(force=True)


class LimitsNeededError(Exception):
    """The critic values the allowed actions, so `value` has to read the mask as well."""


def _ask_for_limits(td: TensorDictBase) -> NoReturn:
    raise LimitsNeededError


def _scores_and_masks(actor: Actor, td: TensorDictBase) -> list[Tensor]:
    """All that a choice follows from. Dependent functions are asked along the first actions."""
    scores, constraints = actor.scores_and_constraints(td, read_constraints(actor.group, td))
    outputs = [scores, *(each for each in constraints if each is not None)]
    if masks := actor.branch_masks(td, constraints):
        chosen: list[Tensor] = []
        for _ in actor.group.branches:
            outputs.append(masks(chosen, strict=False))
            chosen.append(outputs[-1].byte().argmax(-1))
    return outputs


def _in_eval_mode(actor: Actor) -> AbstractContextManager[None]:
    return eval_mode(actor.net, actor.narrowing)


@contextmanager
def _naming_missing_entries(actor: Actor) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        keys = actor.spec.observation_spec.keys(True)
        missing = (key for key in keys if f'key "{as_path(key)[-1]}"' in str(error))
        if (key := next(missing, None)) is None:
            raise
        raise SetupError(
            f"a hook, a rule or a net reads {key!r}, which was not given. Pass the observation as a"
            " dict that has it too; an entry from outside the agent's group goes into `state`."
        ) from error


# Kept apart from the policy: in a copy of it, the arrays would not follow the copied weights.
_players: WeakKeyDictionary[Actor, Player] = WeakKeyDictionary()


def player_of(actor: Actor) -> Player:
    """The actor's `Player`, made on first use."""
    return _players.get(actor) or _players.setdefault(actor, Player(actor))
