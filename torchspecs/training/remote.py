"""Runs each `Worker` in a process of its own, or as a Ray actor."""

import multiprocessing
import pickle
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from torchspecs import errors
from torchspecs._compat.ray import connected_to_ray
from torchspecs._extras import require
from torchspecs._pickling import dumps_for_cpu
from torchspecs.envs.collect import concatenated
from torchspecs.errors import SetupError, SimulatorError, TorchSpecsError
from torchspecs.games.opponents.config import OpponentConfig
from torchspecs.games.opponents.pool import Weights
from torchspecs.torchrl.policies.base import PolicyBase
from torchspecs.training.curriculum import MissionWeights
from torchspecs.training.env_config import EnvConfig
from torchspecs.training.generators import seed_generators
from torchspecs.training.worker import Collected, Worker

_SECONDS_TO_SHUT_DOWN = 10.0
_SECONDS_BETWEEN_CHECKS = 1.0
_HOW_TO_GO_ON = "A run that had begun keeps its checkpoint: continue it with --resume."


@dataclass(frozen=True)
class _Share:
    """All that one worker is built from."""

    env_config: EnvConfig
    policy: PolicyBase
    opponent: OpponentConfig | None
    num_envs: int
    first_env: int
    seed: int
    threads: int


class _Failure(NamedTuple):
    """An error as text, since a user's own may not pickle. `kind` is None unless it is ours."""

    kind: type[TorchSpecsError] | None
    message: str
    traceback: str

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        text = "".join(traceback.format_exception(error))
        if isinstance(error, TorchSpecsError):
            kind = next(one for one in type(error).__mro__ if one.__module__ == errors.__name__)
            return cls(kind, str(error), text)
        return cls(None, f"{type(error).__name__}: {error}", text)

    def as_error(self) -> TorchSpecsError:
        if self.kind is None:
            error: TorchSpecsError = SimulatorError(
                f"a worker failed with {self.message.rstrip('.'):.300}. {_HOW_TO_GO_ON}"
            )
        else:
            error = self.kind(self.message)
        error.add_note(f"In the worker:\n{self.traceback}")
        return error


class _Server:
    """The far end: builds a worker, and answers pickled calls of its own methods."""

    def __init__(self) -> None:
        self._stack = ExitStack()

    def answer(self, request: bytes) -> bytes:
        try:
            method, arguments = pickle.loads(request)
            return cloudpickle.dumps(getattr(self, method)(*arguments))
        except Exception as error:
            return pickle.dumps(_Failure.of(error))

    def start(self, share: _Share) -> None:
        torch.set_num_threads(share.threads)
        seed_generators(share.seed)
        env = share.env_config.build(share.num_envs, share.seed)
        self._stack.callback(env.close, raise_if_closed=False)
        size = env.batch_size.numel()
        if size != share.num_envs:
            raise SetupError(
                f"the factory builds a batch of {size} envs, and each worker is to have"
                f" {share.num_envs}. Set `num_envs` to {size} times `workers`, or give the factory"
                " a `num_envs` parameter."
            )
        steps = share.env_config.options.steps
        self._worker = Worker(env, share.policy, share.opponent, steps, share.first_env)

    def restart(self) -> None:
        self._worker.restart()

    def collect(self, weights: list[Tensor], pool_weights: list[Weights] | None) -> Collected:
        with torch.no_grad():
            for own, new in zip(_tensors_of(self._worker.policy), weights, strict=True):
                own.copy_(new)
        return self._worker.collect(pool_weights)

    def set_mission_weights(self, weights: MissionWeights | None) -> dict[str, float]:
        return self._worker.set_mission_weights(weights)

    def close(self) -> None:
        self._stack.close()


def _tensors_of(policy: PolicyBase) -> list[Tensor]:
    return [*policy.parameters(), *policy.buffers()]


class _Link(Protocol):
    """The way to one `_Server`. A call raises `ConnectionError` or `EOFError` once that is lost."""

    def send(self, request: bytes) -> None: ...

    def receive(self) -> bytes:
        """Wait for the answer to the last request."""

    def stop(self) -> None:
        """Tell the server to close its env and end."""

    def join(self) -> None:
        """Give it some time for that, and then kill it."""


class _ProcessLink:
    def __init__(self) -> None:
        # A forked process would inherit torch's threads and a GPU's state, and could hang on them.
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        # No daemon, since its envs may start processes too.
        self._process = context.Process(target=_serve, args=(far_end,), name="torchspecs worker")
        self._process.start()
        far_end.close()
        self._is_busy = False

    def send(self, request: bytes) -> None:
        self._is_busy = True
        self._pipe.send_bytes(request)

    def receive(self) -> bytes:
        # Its own children may hold the pipe open after its death.
        while not self._pipe.poll(_SECONDS_BETWEEN_CHECKS):
            if not self._process.is_alive():
                raise EOFError
        answer = self._pipe.recv_bytes()
        self._is_busy = False
        return answer

    def stop(self) -> None:
        if self._is_busy:
            self._process.terminate()
        else:
            # Closing alone may not reach it: a process that was forked since holds the pipe too.
            with suppress(OSError):
                self._pipe.send_bytes(b"")
        self._pipe.close()

    def join(self) -> None:
        try:
            self._process.join(_SECONDS_TO_SHUT_DOWN)
        finally:
            self._process.kill()
            self._process.join()


def _serve(pipe: Connection) -> None:
    """A worker's process. It ends on an empty request, or when the learner's is gone."""
    # Ctrl-C reaches every process of the terminal, and it is for the learner to stop the workers.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    server = _Server()
    try:
        with suppress(EOFError, ConnectionError):
            for request in iter(pipe.recv_bytes, b""):
                pipe.send_bytes(server.answer(request))
    finally:
        signal.signal(signal.SIGTERM, lambda *_: None)
        server.close()


class _RayLink:
    def __init__(self) -> None:
        self._ray = require("ray", "ray")
        self._actor = self._ray.remote(num_cpus=1)(_Server).remote()
        self._pending: object = None

    def send(self, request: bytes) -> None:
        self._pending = self._actor.answer.remote(request)

    def receive(self) -> bytes:
        try:
            answer: bytes = self._ray.get(self._pending)
        except self._ray.exceptions.RayError as error:
            raise ConnectionError from error
        self._pending = None
        return answer

    def stop(self) -> None:
        is_busy = self._pending is not None
        self._pending = None if is_busy else self._actor.close.remote()

    def join(self) -> None:
        try:
            if self._pending is not None:
                self._ray.wait([self._pending], timeout=_SECONDS_TO_SHUT_DOWN)
        finally:
            self._ray.kill(self._actor)


class RemoteWorkers:
    """Several workers elsewhere, as one. They act with the weights that `policy` has here."""

    def __init__(self, links: Sequence[_Link], policy: PolicyBase) -> None:
        self._links = links
        self._policy = policy

    def restart(self) -> None:
        """As `Worker.restart`."""
        self._call("restart")

    def collect(self, pool_weights: list[Weights] | None) -> Collected:
        """As `Worker.collect`, with the envs in the order of the workers."""
        # Copies, since a view pickles all the memory that it looks into.
        weights = [tensor.detach().to("cpu", copy=True) for tensor in _tensors_of(self._policy)]
        parts: list[Collected] = self._call("collect", weights, pool_weights)
        endings = [ending for part in parts for ending in part.endings]
        return Collected(concatenated([part.batch for part in parts], 0), endings)

    def set_mission_weights(self, weights: MissionWeights | None) -> dict[str, float]:
        """As `Worker.set_mission_weights`."""
        checked: dict[str, float] = self._call("set_mission_weights", weights)[0]
        return checked

    def _call(self, method: str, *arguments: object) -> list[Any]:
        return _exchange(self._links, [_request(method, *arguments)] * len(self._links))


@contextmanager
def remote_workers(
    env_config: EnvConfig,
    policy: PolicyBase,
    opponent: OpponentConfig | None,
    seed: int,
    ray_address: str | None,
) -> Iterator[RemoteWorkers]:
    """Start the workers that the options ask for. However the block ends, none outlives it."""
    options = env_config.options.replace(device="cpu")
    env_config = replace(env_config, options=options)
    count = options.workers or 1
    num_envs, left_over = divmod(options.num_envs, count)
    if left_over:
        raise SetupError(
            f"{options.num_envs} envs cannot be shared evenly among {count} workers. Set num_envs"
            f" to a multiple of {count}."
        )
    seeds = (np.random.SeedSequence(seed).generate_state(count) // 2).tolist()
    threads = options.threads if ray_address is None else 1
    shares = [
        _Share(env_config, policy, opponent, num_envs, index * num_envs, own_seed, threads)
        for index, own_seed in enumerate(seeds)
    ]
    requests = [_request("start", share) for share in shares]
    with ExitStack() as stack:
        if ray_address is not None:
            require("ray", "ray")
            stack.enter_context(connected_to_ray(ray_address))
            _require_cpus(count)
        # All are told to stop before any is waited for.
        joining = stack.enter_context(ExitStack())
        links: list[_Link] = []
        for _ in shares:
            link = _ProcessLink() if ray_address is None else _RayLink()
            joining.callback(link.join)
            stack.callback(link.stop)
            links.append(link)
        _exchange(links, requests)
        yield RemoteWorkers(links, policy)


def _require_cpus(count: int) -> None:
    """Ray would wait forever for the missing ones."""
    cpus = require("ray", "ray").cluster_resources().get("CPU", 0)
    if cpus < count:
        raise SetupError(
            f"{count} workers need as many CPUs, and the Ray cluster has {cpus:g}. Add"
            " nodes or lower `workers`."
        )


def _request(method: str, *arguments: object) -> bytes:
    """A worker collects on the CPU, so its machine needs no GPU."""
    return dumps_for_cpu((method, arguments))


def _exchange(links: Sequence[_Link], requests: Sequence[bytes]) -> list[Any]:
    """Have each server work on its request, all at once, and return their results."""
    try:
        for link, request in zip(links, requests, strict=True):
            link.send(request)
        answers = [link.receive() for link in links]
    except (OSError, EOFError) as error:
        raise SimulatorError(
            "a worker died. Its own error, if it had time to print one, is above. The system may"
            f" have killed it for lack of memory. {_HOW_TO_GO_ON}"
        ) from error
    results = [pickle.loads(answer) for answer in answers]
    for result in results:
        if isinstance(result, _Failure):
            raise result.as_error()
    return results
