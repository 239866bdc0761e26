"""What the registry knows of a task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchspecs.masks.discovery.request import MaskRequest
from torchspecs.masks.rules import Rules

# From a step to figures by agent, `[*batch, n_agents]`, which evaluation sums over each episode.
StepFigures = Callable[[TensorDictBase], dict[str, Tensor]]


@dataclass(frozen=True)
class Task:
    """How to build a task's env, its own rule, and the options that it trains well with.

    `build(num_envs, **kwargs)` returns anything that `with_mask` takes, and `rule_for(env)` the
    rule for that env once adapted. With `render_kwargs`, `build` gives an env that can render.
    `constructor()` gives the callable that `kwargs` reach, where that is the user's own.
    `train_defaults` hold for every algorithm, and `tuned` for the one that it names.
    `missions` are keyword arguments for `with_missions`, and `apply` serves those and any others.
    """

    build: Callable[..., Any]
    rule_for: Callable[[EnvBase], Rules] = lambda env: None
    train_defaults: Mapping[str, Any] = field(default_factory=dict)
    figures: StepFigures | None = None
    render_kwargs: Mapping[str, Any] = field(default_factory=lambda: {"render_mode": "rgb_array"})
    mask: MaskRequest = field(default_factory=MaskRequest)
    constructor: Callable[[], Any] | None = None
    tuned: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    missions: Mapping[str, Any] | None = None
    apply: Callable[[Any, Any], object] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A BenchMARL folder holds its task, and an older one lacks the newer fields.
        vars(self).update(vars(Task(state["build"])), **state)
