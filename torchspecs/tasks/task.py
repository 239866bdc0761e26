"""What the registry knows of a task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchrl.envs import EnvBase

from torchspecs.actions.rules import Rules


@dataclass(frozen=True)
class Task:
    """How to build a task's env, its own rule, and the options that it trains well with.

    `build(num_envs, **kwargs)` returns anything that `with_mask` takes, and `rule_for(env)` the
    rule for that env once adapted.
    """

    build: Callable[..., Any]
    rule_for: Callable[[EnvBase], Rules] = lambda env: None
    train_defaults: Mapping[str, Any] = field(default_factory=dict)
