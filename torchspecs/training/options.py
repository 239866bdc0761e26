"""The options of a run, as plain data that a checkpoint can hold."""

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from torchspecs._arguments import checked_device, real_number, whole_number
from torchspecs.errors import SetupError, unknown_name
from torchspecs.games.opponents.names import spelled
from torchspecs.masks.discovery.request import MaskRequest
from torchspecs.missions.file import read_mission_file
from torchspecs.networks.recurrent import CELLS
from torchspecs.networks.shaped.choice import NETWORKS

# The minimum and maximum of each number. The maximum catches a typo before it exhausts memory.
_WHOLE_NUMBERS = {
    "seed": (0, 2**32 - 1),
    "frames": (1, math.inf),
    "num_envs": (1, 100_000),
    "steps": (1, 100_000),
    "minibatch": (1, math.inf),
    "epochs": (1, 1_000),
    "eval_episodes": (1, 1_000_000),
    "workers": (0, 1_024),
    "threads": (1, 1_024),
    "eval_every": (1, math.inf),
    "buffer_size": (1, math.inf),
    "warmup": (0, math.inf),
}
_REAL_NUMBERS = {
    "gamma": (0, 1),
    "lmbda": (0, 1),
    "tau": (1e-9, 1),
    "target_kl": (1e-12, math.inf),
    "clip": (1e-6, 0.999),
    "target_return": (-math.inf, math.inf),
}
_NAMED = {"recurrent": ("recurrent cell", CELLS), "network": ("network", NETWORKS)}
_SCHEDULES = {"lr": (1e-12, 10), "entropy": (0, 100), "epsilon": (0, 1)}
# A number, `(start, end)`, or `(start, end, share of the run)`.
Schedule = float | tuple[float, ...]
# The arguments of `select_observations`.
SELECTION = ("mlp_keys", "cnn_keys", "frame_stack", "vector_stack", "grayscale", "screen_size")

_TYPES: dict[str, type] = {
    **dict.fromkeys(["anneal", "task_rule", "grayscale", "idle_branches"], bool),
    **dict.fromkeys(["normalize", "share_params"], bool),
    **dict.fromkeys(["mlp_keys", "cnn_keys"], Iterable),
    "env_kwargs": Mapping,
}
_TYPE_NAMES = {bool: "True or False", Iterable: "a key or a list of keys", Mapping: "a dict"}


@dataclass(frozen=True)
class Options:
    """See `train`, which documents them."""

    algorithm: str = "ppo"
    seed: int = 0
    frames: int = 200_000
    target_return: float | None = None
    num_envs: int = 16
    steps: int = 128
    minibatch: int = 256
    epochs: int = 4
    lr: Schedule = 1e-3
    anneal: bool = True
    gamma: float = 0.99
    lmbda: float = 0.95
    entropy: Schedule = 0.01
    clip: float = 0.2
    target_kl: float | None = None
    buffer_size: int | None = None
    warmup: int | None = None
    tau: float = 0.01
    epsilon: Schedule = (1.0, 0.05, 0.5)
    network: str = "auto"
    hidden: tuple[int, ...] = (64, 64)
    central_critic: bool | str = False
    normalize: bool | None = None
    share_params: bool = True
    recurrent: str | None = None
    opponent: str | None = None
    eval_episodes: int | None = None
    eval_every: int | None = None
    task_rule: bool = True
    mask: str | bool | None = None
    mask_form: str | None = None
    idle_branches: bool | None = None
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    missions: Mapping[str, Any] | None = None
    mlp_keys: tuple[str, ...] = ()
    cnn_keys: tuple[str, ...] = ()
    frame_stack: int = 1
    vector_stack: int = 1
    grayscale: bool = False
    screen_size: int = 64
    workers: int = 0
    threads: int = 1
    device: str = "cpu"

    @property
    def most_eval_episodes(self) -> int:
        """`eval_episodes`, or else the default, which a slow last evaluation may fall short of."""
        return self.eval_episodes or 300

    def scheduled(self, name: str, progress: float) -> float:
        """The value of "lr", "entropy" or "epsilon" at a `progress` from 0 to 1."""
        schedule = getattr(self, name)
        if not isinstance(schedule, tuple):
            return schedule * (1 - progress) if name == "lr" and self.anneal else schedule
        start, end, share = (*schedule, 1.0)[:3]
        return start + (end - start) * min(progress / share, 1)

    @classmethod
    def of(cls, *layers: Mapping[str, Any]) -> Self:
        """Merge and check options. Later layers win, and None stands for "not given"."""
        given = {name: v for layer in layers for name, v in layer.items() if v is not None}
        known = [option.name for option in dataclasses.fields(cls)]
        for name in given:
            if name not in known:
                raise SetupError(unknown_name("option", name, known))
        return cls(**{name: _checked(name, value) for name, value in given.items()})


def _checked(name: str, value: Any) -> Any:
    if name in _WHOLE_NUMBERS:
        return whole_number(name, value, *_WHOLE_NUMBERS[name])
    if name in _REAL_NUMBERS:
        return real_number(name, value, *_REAL_NUMBERS[name])
    if name in _SCHEDULES:
        return _schedule(name, value)
    if name == "central_critic" and not (isinstance(value, bool) or value == "agents"):
        raise SetupError(f'central_critic is {value!r:.60}; expected True or False, or "agents".')
    if name in _TYPES and not isinstance(value, _TYPES[name]):
        raise SetupError(f"{name} is {value!r:.60}; expected {_TYPE_NAMES[_TYPES[name]]}.")
    if name == "env_kwargs" and (taken := {"num_envs", "seed", "device", "rule"} & set(value)):
        raise SetupError(
            f"{taken.pop()!r} is an argument of `train` itself; take it out of env_kwargs."
        )
    if name == "hidden":
        sizes = value if isinstance(value, list | tuple) else [value]
        return tuple(whole_number("a size in hidden", size, 1, 65_536) for size in sizes or [0])
    if name in ("mask", "mask_form"):
        return getattr(MaskRequest(**{name: value}), name)
    if name == "opponent":
        return spelled(value)
    if name == "algorithm":
        return str(value).strip().lower()
    if name in _NAMED:
        what, known = _NAMED[name]
        if not isinstance(value, str) and name == "network":
            raise SetupError(
                f"network is a {type(value).__name__}; expected one of {list(known)}."
                " Pass a module as `net`."
            )
        if str(value).strip().lower() not in known:
            raise SetupError(unknown_name(what, value, known))
        return str(value).strip().lower()
    if name in ("mlp_keys", "cnn_keys"):
        return (value,) if isinstance(value, str) else tuple(value)
    if name == "missions" and isinstance(value, str | os.PathLike):
        value = read_mission_file(value)
    elif name == "missions" and isinstance(value, Mapping):
        value = value if {"missions", "scenarios"} & set(value) else {"missions": value}
    return checked_device(value) if name == "device" else _plain(name, value)


def _schedule(name: str, value: Any) -> Schedule:
    least, most = _SCHEDULES[name]
    numbers = value.tolist() if hasattr(value, "tolist") else value
    if not (callable(value) or isinstance(numbers, list | tuple)):
        return real_number(name, value, least, most)
    if callable(value) or len(numbers) not in (2, 3):
        raise SetupError(
            f"{name} is {value!r:.60}; expected a number, or a linear schedule that a run folder"
            " can store: (start, end), or (start, end, share of the run)."
        )
    ends = (real_number(f"an end of {name}", end, 0, most) for end in numbers[:2])
    return *ends, *(real_number(f"the share in {name}", n, 1e-9, 1) for n in numbers[2:])


def _plain(name: str, value: Any) -> Any:
    """`value` as the built-in types that load without running any code."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {_plain(name, key): _plain(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_plain(name, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    raise SetupError(
        f"{name} holds a {type(value).__name__}, which a run folder cannot store. Use numbers,"
        " strings, lists and dicts, or build the env yourself and pass it in."
    )
