"""A BenchMARL model as an actor, which narrows the mask, and as a critic, which cannot."""

from collections.abc import Callable

from benchmarl.models.common import Model, ModelConfig
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase

from torchspecs.benchmarl.dead_agents import Roster
from torchspecs.errors import SetupError
from torchspecs.masks.constraints import Constraints, all_allowed, resolve_empty_rows
from torchspecs.masks.dead_agents import without_emptied_inactive
from torchspecs.masks.values import read_mask
from torchspecs.policy.hook import MaskHooks
from torchspecs.spec.batch import as_path
from torchspecs.spec.groups import Group
from torchspecs.spec.tensordicts import as_batch


class WrappingConfig:
    """A model config whose models pass through `wrap` on their way to the algorithm."""

    def __init__(self, config: ModelConfig, wrap: Callable[[Model], TensorDictModuleBase]) -> None:
        self._config = config
        self._wrap = wrap

    def get_model(self, *args: object, **kwargs: object) -> TensorDictModuleBase:
        return self._wrap(self._config.get_model(*args, **kwargs))

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._config, name)


class MaskingActor(TensorDictModuleBase):
    """Runs a model and leaves the effective mask: the env's AND the hooks' AND the model's.

    BenchMARL's losses call the module that collects. On a transition that it has acted on, it
    keeps the stored mask; `"next"`, which it has not seen, is narrowed like any new state.
    """

    _narrowing: MaskHooks

    def __init__(self, model: Model, narrowing: MaskHooks) -> None:
        super().__init__()
        self.model = model
        self.group = narrowing.groups[model.agent_group]
        # Not a submodule: a loss would optimise a learned hook, and keep a lagging copy of it.
        self.__dict__["_narrowing"] = narrowing
        self.in_keys = list(dict.fromkeys([*model.in_keys, self.group.mask_key]))
        self.out_keys = list(dict.fromkeys([*model.out_keys, self.group.mask_key]))
        self._keys_checked = False

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        group = self.group
        state = as_batch(tensordict)
        replayed = ("next", "done") in state and self.model.out_key in state
        given = self._narrowing.constraints_from_env(group, state)
        if not replayed:
            given = self._narrowing.narrowed(group, state, given)
        mask = given.mask
        assert mask is not None
        # A copy, since the model may write its mask in place.
        tensordict = self._run(tensordict.set(group.mask_key, mask.clone()))
        if not replayed:
            subject = f"the model {type(self.model).__name__} wrote {group.mask_key!r} with"
            written = tensordict.get(group.mask_key, mask)
            mask = mask & read_mask(written, group.parts, group.axes(state), subject)
            constraints = without_emptied_inactive(group, state, Constraints(mask), given)
            mask = resolve_empty_rows(group, state, constraints).mask
        return tensordict.set(group.mask_key, mask)

    def _run(self, td: TensorDictBase) -> TensorDictBase:
        """Run the model. The first time, see that it writes no mask where nothing reads one."""
        if self._keys_checked:
            return self.model(td)
        before = set(td.keys(True, True))
        td = self.model(td)
        for key in set(td.keys(True, True)) - before:
            if as_path(key)[-1] == "action_mask":
                raise SetupError(
                    f"the model {type(self.model).__name__} wrote {key!r}, which nothing reads;"
                    f' expected {self.group.mask_key!r}. Write (self.agent_group, "action_mask").'
                )
        self._keys_checked = True
        return td


class Critic(TensorDictModuleBase):
    """Runs a model for its value alone: a mask that it writes is dropped.

    One model often serves as actor and critic, so it finds here what an actor would read.

    Args:
        roster: For a group whose agents may die. A central critic sees zeros for the dead.
    """

    def __init__(
        self, model: Model, group: Group, observation_keys: list[NestedKey], roster: Roster | None
    ) -> None:
        super().__init__()
        self.model = model
        self.group = group
        self._observation_keys = observation_keys
        self._roster = roster if model.centralised else None
        flags = self._roster.keys if self._roster else []
        self.in_keys = list(dict.fromkeys([*model.in_keys, *observation_keys, *flags]))
        self.out_keys = [key for key in model.out_keys if key != group.mask_key]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        mask = all_allowed(self.group, as_batch(tensordict))
        scratch = tensordict.copy().set(self.group.mask_key, mask)
        if self._roster:
            self._roster.hide_the_dead(scratch, self._observation_keys)
        try:
            scratch = self.model(scratch)
        except Exception as error:
            error.add_note(
                f"{type(self.model).__name__} failed as a critic, whose output is a value and not"
                " one entry per action. If it writes a mask, do that under"
                " `if not self.is_critic:`, or pass another `critic_model_config`."
            )
            raise
        return tensordict.update(scratch.select(*self.out_keys, strict=False))
