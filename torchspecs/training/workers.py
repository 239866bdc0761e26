"""Collects batches in worker processes, or on Ray."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.collectors import MultiSyncCollector
from torchrl.envs import EnvBase, ExplorationType

from torchspecs._compat.ray import connected_to_ray
from torchspecs._extras import require
from torchspecs._pickling import PickledWhole
from torchspecs.envs.registry import simulation_of
from torchspecs.errors import SetupError, SimulatorError
from torchspecs.evaluation.figures import Figures, FileMailbox, Mailbox
from torchspecs.games.opponents.sparring import Corner, Outbox, Sparring
from torchspecs.policy.base import PolicyBase
from torchspecs.torchrl.internals.core import collector_options
from torchspecs.training.curriculum import (
    Curriculum,
    SetWeights,
    WeightsFromFile,
    send_mission_weights,
    set_weights,
)
from torchspecs.training.env_config import EnvConfig
from torchspecs.training.generators import seed_generators

_SECONDS_TO_SHUT_DOWN = 10.0
COLLECTOR_SETTINGS = {"exploration_type": ExplorationType.RANDOM, "trust_policy": True}


class _WorkerEnv(PickledWhole):
    """Builds one worker's share of the envs, and seeds that worker's random generators."""

    def __init__(
        self,
        recipe: EnvConfig,
        weights: Path | None,
        first_weights: dict[str, float] | None,
        num_envs: int,
        seed: int,
        mailbox: Mailbox,
        corner: Corner,
    ) -> None:
        self._weights = weights if recipe.trained_names else None
        self._first_weights = first_weights
        self._recipe, self._num_envs, self._seed = recipe, num_envs, seed
        self._main_process, self._mailbox, self._corner = os.getpid(), mailbox, corner

    def __call__(self) -> EnvBase:
        if os.getpid() != self._main_process:
            seed_generators(self._seed)
        env: Any = self._corner.around(self._recipe.build(self._num_envs, self._seed))
        if (size := env.batch_size.numel()) != self._num_envs:
            raise SetupError(
                f"the factory builds a batch of {size} envs, and each worker is to have"
                f" {self._num_envs}. Set `num_envs` to {size} times `workers`, or give the factory"
                " a `num_envs` parameter."
            )
        if self._first_weights is not None:
            env.set_mission_weights(self._first_weights)
        if self._weights:
            env = WeightsFromFile(env, self._weights)
        reading = ExitStack()  # It lasts as long as the env.
        reading.enter_context(simulation_of(env).reading_infos(self._mailbox.put))
        vars(env).update(figure_mailbox=self._mailbox, figure_reading=reading, corner=self._corner)
        return env


@contextmanager
def _worker_failures() -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # A lost worker shows as a pipe, queue, TorchRL or Ray error.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        raise SimulatorError(
            f"a worker died or failed: {cause:.300} Its own error, if it had time to print one, is"
            " above. A run that had begun keeps its checkpoint: continue it with --resume."
        ) from error


@contextmanager
def in_workers(
    recipe: EnvConfig,
    policy: PolicyBase,
    sparring: Sparring,
    seed: int,
    ray_address: str | None,
    curriculum: Curriculum,
) -> Iterator[tuple[Callable[[], TensorDictBase], Callable[[], list[Figures]], SetWeights]]:
    """Start the workers, and yield functions for their next batch, its figures and new weights."""
    options = recipe.options
    count = options.workers or 1
    if options.num_envs % count:
        raise SetupError(
            f"{options.num_envs} envs cannot be shared evenly among {count} workers. Set num_envs"
            f" to a multiple of {count}."
        )
    seeds = (np.random.SeedSequence(seed).generate_state(count) // 2).tolist()
    common = {**COLLECTOR_SETTINGS, "frames_per_batch": options.num_envs * options.steps}
    with ExitStack() as stack:
        mailboxes, inbox, pool = [Mailbox() for _ in seeds], None, sparring.pool
        weights_file = None
        if ray_address is None:
            folder = Path(stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)))
            mailboxes = [FileMailbox(folder / str(index)) for index in range(count)]
            inbox, weights_file = folder if pool else None, folder / "mission weights.json"
            send_pool: Callable[[Any], Any] = Outbox(folder).send
        else:
            require("ray", "ray")
            stack.enter_context(connected_to_ray(ray_address))
        share = options.num_envs // count
        corners = [Corner(sparring.rival, index * share, inbox) for index in range(count)]
        shares = zip(seeds, mailboxes, corners, strict=True)
        builders = [
            _WorkerEnv(recipe, weights_file, curriculum.weights, share, *own) for own in shares
        ]
        with _worker_failures(), warnings.catch_warnings():
            # Workers read the weights in place, which is safe: they never run during an update.
            warnings.filterwarnings("ignore", "SharedMemWeightSyncScheme", FutureWarning)
            if ray_address is None:
                local = {"num_threads": torch.get_num_threads(), **collector_options()}
                collector = MultiSyncCollector(builders, policy, **local, **common)
                send_weights = collector.update_policy_weights_
            else:
                collector = _ray_collector(builders, policy, common)
                send_weights = partial(_send_over_ray, collector, policy)
                send_pool = partial(_call_over_ray, collector, "env.corner.load")
        batches = iter(collector)

        def collect() -> TensorDictBase:
            with _worker_failures():
                send_weights()
                if pool:
                    send_pool(pool.draw())
                return next(batches)

        def take() -> list[Figures]:
            if ray_address is None:
                return [figures for mailbox in mailboxes for figures in mailbox.take()]
            with _worker_failures():
                each = _call_over_ray(collector, "env.figure_mailbox.take")
            return [figures for some in each for figures in some]

        @cache
        def trial_env() -> EnvBase:
            """A worker would die of weights that do not fit."""
            stack.callback((env := recipe.build(None, None)).close, raise_if_closed=False)
            return env

        def set_mission_weights(weights: Any) -> None:
            checked = set_weights(trial_env(), weights)
            curriculum.weights = checked
            if weights_file:
                send_mission_weights(weights_file, checked)
                return
            with _worker_failures():
                _call_over_ray(collector, "env.set_mission_weights", checked)

        try:
            yield collect, take, set_mission_weights
        finally:
            with suppress(Exception):  # A worker that died has been reported already.
                collector.shutdown(timeout=_SECONDS_TO_SHUT_DOWN)


def _ray_collector(builders: list[_WorkerEnv], policy: PolicyBase, common: dict[str, Any]) -> Any:
    from torchrl.collectors.distributed import RayCollector

    cpus = require("ray", "ray").cluster_resources().get("CPU", 0)
    if cpus < len(builders):
        # Ray would wait forever for the missing ones.
        raise SetupError(
            f"{len(builders)} workers need as many CPUs, and the Ray cluster has {cpus:g}. Add"
            " nodes or lower `workers`."
        )
    return RayCollector(
        builders,
        policy,
        total_frames=sys.maxsize,
        sync=True,
        weight_sync_schemes={},
        remote_configs={"num_cpus": 1},
        collector_kwargs=collector_options(),
        **common,
    )


def _call_over_ray(collector: Any, method: str, *arguments: Any) -> list[Any]:
    calls = [
        each.cascade_execute.remote(method, *arguments) for each in collector.remote_collectors
    ]
    return require("ray", "ray").get(calls)


def _send_over_ray(collector: Any, policy: PolicyBase) -> None:
    """TorchRL's own scheme opens a second network channel, and waits on it for a dead worker."""
    ray = require("ray", "ray")
    weights = ray.put(TensorDict.from_module(policy).data.cpu())
    ray.get([each.update_policy_weights_.remote(weights) for each in collector.remote_collectors])
