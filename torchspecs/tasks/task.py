"""What the registry knows of a task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchspecs.masks.discovery.request import MaskRequest
from torchspecs.masks.rules import Rules
from torchspecs.missions.file import Settings
from torchspecs.missions.wrapper import Apply

# From a step to figures by agent, `[*batch, n_agents]`, which evaluation sums over each episode.
StepFigures = Callable[[TensorDictBase], dict[str, Tensor]]
_SEARCH_FOR_A_MASK = MaskRequest()


@dataclass(frozen=True)
class Task:
    """How to build a task's env, its own rule, and the options that it trains well with.

    A BenchMARL folder pickles its task. So give it data, module-level functions and `partial`s of
    those, and give a new field that `build_env` reads a plain default, which older pickles fall
    back on.

    Attributes:
        build: `build(num_envs, **kwargs)` returns anything that `with_mask` takes.
        rule_for: Gives the task's rule for that env, once it is a TorchRL env.
        train_defaults: Options of `train`, for every algorithm.
        figures: What an evaluation reports beside the return.
        render_kwargs: With these, `build` gives an env that can render.
        mask: Where the env's own mask is, and how it is read.
        constructor: Gives the user's own factory, where `build` calls one.
        tuned: Options of `train`, by the algorithm that they are for.
        missions: Keyword arguments for `with_missions`.
        apply: Serves those missions and any others.
        takes_device: Whether `build` takes a `device`, on which the simulator then computes.
    """

    build: Callable[..., object]
    rule_for: Callable[[EnvBase], Rules] | None = None
    train_defaults: Mapping[str, object] = field(default_factory=dict)
    figures: StepFigures | None = None
    render_kwargs: Mapping[str, object] = field(
        default_factory=lambda: {"render_mode": "rgb_array"}
    )
    mask: MaskRequest = _SEARCH_FOR_A_MASK
    constructor: Callable[[], Callable[..., object]] | None = None
    tuned: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    missions: Settings | None = None
    apply: Apply | None = None
    takes_device: bool = False
