"""VDN and QMIX as `LossModule`s, and the mixers that users give them."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictParams
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from torchspecs.algorithms.gradient import Figures
from torchspecs.algorithms.off_policy import moved_to_policy
from torchspecs.algorithms.qmix import DefaultMixing, qmix_loss, team_size
from torchspecs.algorithms.steps import GroupSteps
from torchspecs.algorithms.targets import materialise
from torchspecs.algorithms.td import TDSettings
from torchspecs.algorithms.vdn import team_loss
from torchspecs.errors import SetupError, SpecError
from torchspecs.spec.batch import Batch, Key
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec
from torchspecs.spec.tensordicts import as_tensordict
from torchspecs.torchrl.losses.dqn import MaskedDQNLoss
from torchspecs.torchrl.policies.base import actor_of, actors_of
from torchspecs.torchrl.policies.q_policy import MaskedQPolicy


class MaskedVDNLoss(MaskedDQNLoss):
    """The team's value is the sum over acting agents, and its reward the mean over all agents.

    An agent that has left earns 0. A team is one group, or several if its agents' spaces differ.
    """

    teammate_networks: nn.ModuleList
    teammate_networks_params: TensorDictParams
    target_teammate_networks_params: TensorDictParams

    def __init__(
        self, policy: MaskedQPolicy, group: NestedKey | None = None, **options: Any
    ) -> None:
        if group is None and isinstance(policy, MaskedQPolicy):
            first, *others = actors_of(policy)
            if others and len(first.spec.team(first.group)) == 1 + len(others):
                group = first.group.name
        super().__init__(policy, group, **options)
        named = self._actor.group
        if len(named.agent_shape) != 1:
            raise SpecError(
                "VDN and QMIX mix the values of a group's agents, and this env's actions have no"
                ' agent axis. For a single agent use make_loss("dqn", policy).'
            )
        names = [member.name for member in self._actor.spec.team(named)]
        teammates = [actor_of(policy, name) for name in names if name != named.name]
        for actor in teammates:
            self._add_actor(actor)
        if teammates:
            nets = nn.ModuleList(actor.net for actor in teammates)
            self._add_network(nets, "teammate_networks", delayed=self.delay_value)

    def _q_loss(self, team: list[GroupSteps], settings: TDSettings) -> Figures:
        return team_loss(team, settings)


class MaskedQMixLoss(MaskedVDNLoss):
    """As VDN, with a learned monotonic mixer in place of the sum."""

    mixer_network: nn.Module
    mixer_network_params: TensorDictParams
    target_mixer_network_params: TensorDictParams

    def __init__(
        self,
        policy: MaskedQPolicy,
        group: NestedKey | None = None,
        *,
        mixer: nn.Module | None = None,
        **options: Any,
    ) -> None:
        super().__init__(policy, group, **options)
        spec = self._actor.spec
        groups = [actor.group for actor, _ in self._team]
        mixing: nn.Module
        if mixer is None:
            mixing = moved_to_policy(self._actor, DefaultMixing(spec, groups))
        else:
            mixing = GivenMixing(spec, groups, mixer)
        values = torch.zeros(*spec.example_batch, team_size(groups), device=spec.device)
        materialise(self._actor, mixing, values, torch.ones_like(values, dtype=torch.bool))
        has_weights = bool(list(mixing.parameters()))
        self._add_network(mixing, "mixer_network", delayed=self.delay_value and has_weights)

    def _q_loss(self, team: list[GroupSteps], settings: TDSettings) -> Figures:
        return qmix_loss(team, self.mixer_network, settings)


class GivenMixing(nn.Module):
    """A user's mixer: a tensordict module, or a module of the values and the raw state."""

    def __init__(self, spec: Spec, team: Sequence[Group], mixer: nn.Module) -> None:
        super().__init__()
        if not isinstance(mixer, nn.Module):
            raise SetupError(f"mixer is a {type(mixer).__name__}; expected a torch.nn.Module.")
        if len(team) > 1:
            _require_fit_for_several_groups(spec, team, mixer)
        self.mixer = mixer
        self._value_key = team[0].key("chosen_action_value")
        self._state_keys: list[Key] = []
        if isinstance(mixer, TensorDictModuleBase):
            if self._value_key not in mixer.in_keys or "chosen_action_value" not in mixer.out_keys:
                raise SetupError(
                    f"the mixer reads {mixer.in_keys} and writes {mixer.out_keys}; expected it to"
                    f" read {self._value_key!r} and write 'chosen_action_value'."
                )
        elif getattr(mixer, "needs_state", True):
            self._state_keys = [_state_key(spec, team[0])]

    def forward(self, states: Batch, values: Tensor, acting: Tensor) -> Tensor:
        """The team's `[*batch]` value, from `[*batch, n_agents]` values."""
        values = values.unsqueeze(-1).contiguous()
        mixed: Tensor
        if isinstance(self.mixer, TensorDictModuleBase):
            shown = as_tensordict(states).set(self._value_key, values)
            mixed = self.mixer(shown).get("chosen_action_value")
        else:
            mixed = self.mixer(values, *[states[key].contiguous() for key in self._state_keys])
        expected = [*states.batch_size, 1]
        if list(mixed.shape) != expected:
            raise SetupError(
                f"the mixer gave shape {list(mixed.shape)}; expected {expected}: one value per"
                " team."
            )
        return mixed.squeeze(-1)


def _state_key(spec: Spec, group: Group) -> Key:
    for key in ("state", group.key("observation")):
        if key in spec.observation_spec.keys(True, True):
            return key
    raise SetupError(
        f"the env has neither 'state' nor {group.key('observation')!r} for the mixer. Wrap it in a"
        " TensorDictModule, which names the keys it reads."
    )


def _require_fit_for_several_groups(spec: Spec, team: Sequence[Group], mixer: nn.Module) -> None:
    needs_state = getattr(mixer, "needs_state", True)
    has_state = "state" in spec.observation_spec.keys()
    if isinstance(mixer, TensorDictModuleBase) or (needs_state and not has_state):
        raise SetupError(
            f"the groups {[group.name for group in team]} are one team, so no one entry holds its"
            " values or its observations. Leave `mixer` out, or give the env a global state and"
            f" pass a module of (values, state) for {team_size(team)} agents."
        )
