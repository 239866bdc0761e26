"""Q-learning for a team that shares one return: VDN and QMIX."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, TensorDictParams
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.modules import QMixer

from torchspecs._compat.torch_modules import using_weights
from torchspecs._memory import require_memory
from torchspecs.algorithms.returns.advantage import active_agents, agent_flags
from torchspecs.algorithms.returns.sequences import Outcome, after_waiting, continued, spread
from torchspecs.algorithms.steps import GroupSteps
from torchspecs.errors import SetupError, SpecError
from torchspecs.networks.mlp import default_encoder
from torchspecs.policy.base import actor_of, actors_of
from torchspecs.policy.q_policy import MaskedQPolicy
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.losses.dqn import MaskedDQNLoss
from torchspecs.torchrl.losses.off_policy import materialise, moved_to_policy

_EMBEDDING = 32
# A float32 weight, its gradient, Adam's two moments and its target.
_BYTES_PER_WEIGHT = 5 * 4
_MOST_WEIGHTS = 10**9


class _Agents(NamedTuple):
    """One step of each agent, as `[*batch, n_agents]`.

    Attributes:
        live: Whether its episode had not ended before the step.
        acted: Whether it chose an action.
        valued: Whether it acted, or is dead and still paid.
        stops: Whether a sum of rewards must stop at the step.
    """

    value: Tensor
    next_value: Tensor
    reward: Tensor
    terminated: Tensor
    done: Tensor
    live: Tensor
    acted: Tensor
    acts_next: Tensor
    valued: Tensor
    stops: Tensor


class MaskedVDNLoss(MaskedDQNLoss):
    """The team's value is the sum over acting agents, and its reward the mean over all agents.

    An agent that has left earns 0. A team is one group, or several if its agents' spaces differ.

    Attributes:
        plays_one_seat: The other agents are opponents, so each learns from its own rewards.
    """

    plays_one_seat = False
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
        if len(self._group.agent_shape) != 1:
            raise SpecError(
                "VDN and QMIX mix the values of a group's agents, and this env's actions have no"
                ' agent axis. For a single agent use make_loss("dqn", policy).'
            )
        names = [member.name for member in self._actor.spec.team(self._group)]
        teammates = [actor_of(policy, name) for name in names if name != self._group.name]
        self._members = [self._steps, *(GroupSteps(one, policy.env_missions) for one in teammates)]
        for actor in teammates:
            materialise(actor, actor.net, None)
        if teammates:
            nets = nn.ModuleList(actor.net for actor in teammates)
            self.convert_to_functional(
                nets, "teammate_networks", create_target_params=self.delay_value
            )
            actions = chain(*(actor.group.action_keys for actor in teammates))
            self.in_keys = [*self.in_keys, *actions]

    def _weights(self, steps: GroupSteps, *, target: bool) -> AbstractContextManager[object]:
        if steps is self._steps:
            return super()._weights(steps, target=target)
        params = self.target_teammate_networks_params if target else self.teammate_networks_params
        return using_weights(self.teammate_networks, params)

    def _mix(self, td: TensorDictBase, values: Tensor, acting: Tensor, *, target: bool) -> Tensor:
        return torch.where(acting, values, 0).sum(-1)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The `"loss"` of a batch of steps."""
        if self.plays_one_seat:
            losses = [self._independent_loss(steps, tensordict) for steps in self._members]
            return TensorDict(loss=torch.stack(losses).sum())
        states = [steps.states(tensordict) for steps in self._members]
        pairs = zip(self._members, states, strict=True)
        groups = [self._agents_of(steps, *own) for steps, own in pairs]
        agents = _Agents(*(torch.cat(column, -1) for column in zip(*groups, strict=True)))
        acted = agents.acted
        acts_next = agents.acts_next & ~agents.terminated
        goes_on = acts_next.any(-1)
        if self._steps.pays_the_dead:
            # Once all are dead, their no-ops hold the value of what the team is still to get.
            acted = acted | (agents.valued & ~acted.any(-1, keepdim=True))
            acts_next = acts_next | (~agents.terminated & ~acts_next.any(-1, keepdim=True))
        now, following = states[0]
        with torch.no_grad():
            team = Outcome(
                reward=torch.where(agents.live, agents.reward, 0).mean(-1),
                terminated=(agents.terminated | ~agents.live).all(-1),
                next_value=self._mix(following, agents.next_value, acts_next, target=True),
                known=acted.any(-1),
            )
        over = agents.done.all(-1)
        if self._steps.pays_the_dead:
            target = self._summed_until(tensordict, team, over | (goes_on & agents.stops.any(-1)))
        else:
            self._refuse_an_unclear_end(tensordict, agents, goes_on)
            keys = self._steps.state_keys
            team = after_waiting(tensordict, keys, team, goes_on, over, checks=self.checks_order)
            target = self._discounted(tensordict, team)
        value = self._mix(now, agents.value, acted, target=False)
        return TensorDict(loss=self._value_loss(tensordict, [value], target, team.known))

    def _agents_of(
        self, steps: GroupSteps, now: TensorDictBase, following: TensorDictBase
    ) -> _Agents:
        acting = steps.acting(now)
        value, next_value, stops = self._agent_values(steps, now, following, acting)
        step = steps.outcome(following, next_value, acting)
        live = steps.live(now)
        live = torch.ones_like(step.known) if live is None else live
        acts_next = active_agents(steps.group, following)
        valued = steps.valued(now)
        return _Agents(
            value=value,
            next_value=next_value,
            reward=step.reward,
            terminated=step.terminated,
            done=agent_flags(steps.group, following, "done"),
            live=live,
            acted=step.known,
            acts_next=live if acts_next is None else acts_next,
            stops=spread(stops, live),
            valued=live if valued is None else valued,
        )

    def _refuse_an_unclear_end(
        self, batch: TensorDictBase, agents: _Agents, goes_on: Tensor
    ) -> None:
        """Where an agent's "done" stays set, the team only waits. Game engines clear it again."""
        pauses = ~goes_on & ~agents.done.all(-1)
        ends = agents.done & agents.live & pauses.unsqueeze(-1)
        if not ends.any():
            return
        is_cleared = (ends & ~agents.done.roll(-1, batch.ndim - 1)).any(-1)
        if (is_cleared & continued(batch, self._steps.state_keys)).any():
            raise SetupError(
                f"an agent of group {self._group.name!r} ends on a step after which none acts, and"
                ' its "done" is then cleared. So it is unclear whether the team\'s episode is over.'
                ' Keep the "done" of dead agents set, or train each on its own with "iql".'
            )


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
        team = [steps.group for steps in self._members]
        if mixer is None:
            mixing: nn.Module = moved_to_policy(self._actor, DefaultMixing(spec, team))
        else:
            mixing = mixer if isinstance(mixer, DefaultMixing) else GivenMixing(spec, team, mixer)
        values = torch.zeros(*spec.example_batch, _size(team), device=spec.device)
        materialise(self._actor, mixing, values.unsqueeze(-1), values == 0)
        delayed = self.delay_value and any(True for _ in mixing.parameters())
        self.convert_to_functional(mixing, "mixer_network", create_target_params=delayed)

    def _mix(self, td: TensorDictBase, values: Tensor, acting: Tensor, *, target: bool) -> Tensor:
        params = self.target_mixer_network_params if target else self.mixer_network_params
        values = torch.where(acting, values, 0).unsqueeze(-1)
        normalizer = self._actor.net.normalizer
        if normalizer is not None and isinstance(self.mixer_network, DefaultMixing):
            td = normalizer(td)
        with using_weights(self.mixer_network, params):
            return self.mixer_network(td, values, acting).squeeze(-1)


class DefaultMixing(nn.Module):
    """TorchRL's QMIX mixer, on the env's root "state" or else on what the acting agents observe."""

    state_scale = value_scale = 1.0
    _teammate_keys: Sequence[list[NestedKey]] = ()

    def __init__(self, spec: Spec, team: Sequence[Group], size: int = _EMBEDDING) -> None:
        super().__init__()
        self.encoder: nn.Module | None = None
        if "state" in spec.observation_spec.keys(True, True):
            inputs = math.prod(spec.observation_spec["state"].shape)
        else:
            keys, encoders, sizes = zip(*(default_encoder(spec, one) for one in team), strict=True)
            self._keys, *self._teammate_keys = keys
            self.encoder = encoders[0]
            self.teammate_encoders = nn.ModuleList(encoders[1:])
            inputs = sum(_size([one]) * each for one, each in zip(team, sizes, strict=True))
        self.inputs = inputs
        _require_room(inputs, size, _size(team), spec.device or "cpu")
        self.mixer = QMixer((inputs,), size, _size(team), spec.device)

    def forward(self, td: TensorDictBase, values: Tensor, acting: Tensor) -> Tensor:
        state = td.get("state") if self.encoder is None else self._observed(td, acting)
        state = state.to(values.dtype).reshape(*td.batch_size, -1) * self.state_scale
        return self.mixer(values.contiguous(), state.contiguous()) * self.value_scale

    def _observed(self, td: TensorDictBase, acting: Tensor) -> Tensor:
        """The acting agents' features, side by side."""
        assert self.encoder is not None
        features = [self.encoder(*map(td.get, self._keys))]
        for index, keys in enumerate(self._teammate_keys):
            features.append(self.teammate_encoders[index](*map(td.get, keys)))
        flags = acting.unsqueeze(-1).split([group.shape[-2] for group in features], -2)
        kept = [torch.where(acts, group, 0) for acts, group in zip(flags, features, strict=True)]
        return torch.cat([group.flatten(-2) for group in kept], -1)


def _size(team: Sequence[Group]) -> int:
    return sum(math.prod(group.agent_shape) for group in team)


def _require_room(inputs: int, size: int, agents: int, device: torch.device | str) -> None:
    """The mixer computes `size` weights for each agent from every input."""
    weights = inputs * size * (agents + 3)
    what = f"QMIX's mixer for {agents:,} agents and {inputs:,} inputs"
    advice = 'Use "vdn", which needs no mixer, or give the env a small global state.'
    if weights > _MOST_WEIGHTS:
        raise SetupError(
            f"{what} has {weights:,} weights; the limit is {_MOST_WEIGHTS:,}. {advice}"
        )
    require_memory(weights * _BYTES_PER_WEIGHT, f"training {what}", advice, device)


class DampedMixing(DefaultMixing):
    """For a standardised state, it starts near a sum of the agents' values, and changes slowly.

    Undamped, it multiplies each value, and the noise of its learning, by about a fifth of `size`.
    """

    def __init__(self, spec: Spec, team: Sequence[Group], size: int) -> None:
        super().__init__(spec, team, size)
        self.state_scale = min(2 / math.sqrt(self.inputs), 1)
        self.value_scale = min(16 / size, 1)


class GivenMixing(nn.Module):
    """A user's mixer: a tensordict module, or a module of the values and the raw state."""

    def __init__(self, spec: Spec, team: Sequence[Group], mixer: nn.Module) -> None:
        super().__init__()
        if not isinstance(mixer, nn.Module):
            raise SetupError(f"mixer is a {type(mixer).__name__}; expected a torch.nn.Module.")
        group = team[0]
        if len(team) > 1:
            _require_fit_for_several_groups(spec, team, mixer)
        self.mixer, self._value_key = mixer, group.key("chosen_action_value")
        self._state_keys: list[NestedKey] = []
        if isinstance(mixer, TensorDictModuleBase):
            if self._value_key not in mixer.in_keys or "chosen_action_value" not in mixer.out_keys:
                raise SetupError(
                    f"the mixer reads {mixer.in_keys} and writes {mixer.out_keys}; expected it to"
                    f" read {self._value_key!r} and write 'chosen_action_value'."
                )
        elif getattr(mixer, "needs_state", True):
            leaves = set(spec.observation_spec.keys(True, True))
            self._state_keys = [k for k in ("state", group.key("observation")) if k in leaves][:1]
            if not self._state_keys:
                raise SetupError(
                    f"the env has neither 'state' nor {group.key('observation')!r} for the mixer."
                    " Wrap it in a TensorDictModule, which names the keys it reads."
                )

    def forward(self, td: TensorDictBase, values: Tensor, acting: Tensor) -> Tensor:
        if isinstance(self.mixer, TensorDictModuleBase):
            td = td.copy().set(self._value_key, values.contiguous())
            mixed = self.mixer(td).get("chosen_action_value")
        else:
            states = (td.get(key).contiguous() for key in self._state_keys)
            mixed = self.mixer(values.contiguous(), *states)
        if mixed.shape != (*td.batch_size, 1):
            raise SetupError(
                f"the mixer gave shape {list(mixed.shape)}; expected {[*td.batch_size, 1]}: one"
                " value per team."
            )
        return mixed


def _require_fit_for_several_groups(spec: Spec, team: Sequence[Group], mixer: nn.Module) -> None:
    lacks_state = (
        getattr(mixer, "needs_state", True) and "state" not in spec.observation_spec.keys()
    )
    if lacks_state or isinstance(mixer, TensorDictModuleBase):
        raise SetupError(
            f"the groups {[group.name for group in team]} are one team, so no one entry holds its"
            " values or its observations. Leave `mixer` out, or give the env a global state and"
            f" pass a module of (values, state) for {_size(team)} agents."
        )
