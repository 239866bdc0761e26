"""An experiment's hooks, on their way through BenchMARL's pickled settings and checkpoints."""

from collections.abc import Callable, Mapping

from benchmarl.experiment import Callback
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchspecs._pickling import PickledWhole
from torchspecs.benchmarl.layout import LONE_GROUP, GroupOfOne
from torchspecs.benchmarl.support import check_functions
from torchspecs.errors import SetupError
from torchspecs.masks.rules import Rule, Rules
from torchspecs.masks.values import as_tensor
from torchspecs.policy.hook import MaskHooks
from torchspecs.torchrl.envs.wrapped import transforms_in
from torchspecs.torchrl.spec import spec_of


class Hooks(PickledWhole, Callback):
    """A callback, since BenchMARL saves those with a run and hands them its checkpoints."""

    narrowing: MaskHooks

    def __init__(self, given: Rules) -> None:
        super().__init__()
        self.given = given

    def __getstate__(self) -> dict[str, Rules]:
        return {"given": self.given}

    def bind(self, env: EnvBase) -> MaskHooks:
        """Sort the hooks by `env`'s groups."""
        self.narrowing = MaskHooks(spec_of(env), self.given)
        hooks = self.narrowing.hooks
        check_functions(hooks)
        if transforms_in(env, GroupOfOne):
            hooks[LONE_GROUP] = [Rule(_with_agent_axis(hook)) for hook in hooks[LONE_GROUP]]
        return self.narrowing

    def on_setup(self) -> None:
        if not hasattr(self, "narrowing"):
            raise SetupError(
                "this run comes from a MaskedExperiment, and a plain Experiment would drop its"
                " masks. Reload it with torchspecs.benchmarl.MaskedExperiment.reload_from_file."
            )

    def on_state_dict(self, state_dict: dict[str, Mapping[str, Tensor]]) -> None:
        state_dict["mask_hooks"] = self.narrowing.state_dict()

    def on_load_state_dict(self, state_dict: dict[str, Mapping[str, Tensor]]) -> None:
        self.narrowing.load_state_dict(state_dict["mask_hooks"])


def _with_agent_axis(hook: Rule) -> Callable[[TensorDictBase], Tensor]:
    """Let a lone agent's hook return `[*batch, n]`, as it does outside BenchMARL."""

    def lifted(td: TensorDictBase) -> Tensor:
        mask = as_tensor(hook.fn(td), f"the hook {hook.name!r} returned")
        return mask.unsqueeze(-2) if mask.shape[:-1] == td.batch_size else mask

    lifted.__name__ = hook.name
    return lifted
