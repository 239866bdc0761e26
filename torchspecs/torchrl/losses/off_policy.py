"""What the off-policy `LossModule`s share: tensordicts in and out, and TorchRL's target weights."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import nn
from torchrl.objectives import LossModule, ValueEstimators

from torchspecs._arguments import real_number
from torchspecs._compat.torch_modules import using_weights
from torchspecs.algorithms.critics.stand_ins import StandIns
from torchspecs.algorithms.gradient import Figures
from torchspecs.algorithms.steps import GroupSteps, stand_ins_for
from torchspecs.algorithms.targets import materialise
from torchspecs.algorithms.td import DISTANCES, TDSettings
from torchspecs.errors import SetupError, unknown_name
from torchspecs.policy.actor import Actor
from torchspecs.spec.batch import Batch
from torchspecs.spec.tensordicts import as_batch
from torchspecs.torchrl.policies.base import PolicyBase, actor_of


class OffPolicyLoss(LossModule):
    """One of the losses that `train` minimises, for one group or team.

    TorchRL's own losses rerun the whole policy on stored steps, multiply forbidden values by zero
    and know nothing of waiting agents. These keep their interface: parameter names, target
    updaters, `"td_error"` out, and `"priority_weight"` and `"steps_to_next_obs"` in.
    """

    def __init__(
        self, policy: PolicyBase, group: NestedKey | None, gamma: float, loss_function: str
    ) -> None:
        super().__init__()
        if loss_function not in DISTANCES:
            raise SetupError(unknown_name("loss_function", loss_function, DISTANCES))
        self.loss_function = loss_function
        # An actor is no module, so the loss trains the group's net and never a hook.
        self._actor = actor_of(policy, group)
        self.make_value_estimator(gamma=gamma)
        self._env_missions = policy.env_missions
        self._team: list[tuple[Actor, StandIns | None]] = []
        self._networks: list[str] = []
        self._delayed: list[str] = []
        self.in_keys = [*self._actor.spec.observation_spec.keys(True, True), "next"]
        self._add_actor(self._actor)

    def _add_actor(self, actor: Actor) -> None:
        materialise(actor, actor.net, None)
        self._team.append((actor, stand_ins_for(actor)))
        self.in_keys = [*self.in_keys, *actor.group.action_keys]

    def _add_network(self, module: nn.Module, name: str, *, delayed: bool) -> None:
        """Hold its weights as `<name>_params`; if `delayed`, also as `target_<name>_params`."""
        self.convert_to_functional(module, name, create_target_params=delayed)
        self._networks.append(name)
        if delayed:
            self._delayed.append(name)

    def make_value_estimator(
        self, value_type: ValueEstimators | None = None, **hyperparams: object
    ) -> None:
        """Set `gamma` anew, as on TorchRL's losses. The target is always TD(0)."""
        if value_type not in (None, ValueEstimators.TD0) or set(hyperparams) - {"gamma", "device"}:
            raise SetupError(
                "this loss has a TD(0) target, whose one setting is `gamma`. For n-step targets,"
                " pass the batches through TorchRL's MultiStep."
            )
        gamma = hyperparams.get("gamma", getattr(self, "gamma", None))
        self.gamma = real_number("gamma", gamma, 0, 1)

    @abstractmethod
    def _figures(self, team: list[GroupSteps], settings: TDSettings) -> Figures:
        """An entry for each of `out_keys`, and "td_error"."""

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The `out_keys` for a batch of steps, into which it writes `"td_error"`."""
        batch = self._read(tensordict)
        team = [
            GroupSteps(actor, batch, stand_ins, in_sequences=True)
            for actor, stand_ins in self._team
        ]
        settings = TDSettings(
            self.gamma, self._target_weights, self.loss_function, checks_order=True
        )
        with self._using(self._networks, "{}_params"):
            figures = self._figures(team, settings)
        tensordict.set("td_error", figures["td_error"])
        return TensorDict({key: figures[key] for key in self.out_keys})

    def _read(self, steps: TensorDictBase) -> Batch:
        if not isinstance(steps, TensorDictBase) or steps.get("next", None) is None:
            raise SetupError(
                'the batch has no "next" entry. Pass steps as a rollout or a collector gives them.'
            )
        if not steps.ndim:
            raise SetupError("the batch is a single step; give it an axis: batch.unsqueeze(0).")
        if self._env_missions is not None:
            following = self._env_missions.seen(steps.get("next"))
            steps = self._env_missions.seen(steps).set("next", following)
        return as_batch(steps)

    @contextmanager
    def _target_weights(self) -> Iterator[None]:
        with self._using(self._delayed, "target_{}_params"):
            yield

    @contextmanager
    def _using(self, networks: list[str], pattern: str) -> Iterator[None]:
        """A context in which each network runs on the weights of the attribute so named."""
        with ExitStack() as stack:
            for name in networks:
                params = getattr(self, pattern.format(name))
                stack.enter_context(using_weights(getattr(self, name), params))
            yield
