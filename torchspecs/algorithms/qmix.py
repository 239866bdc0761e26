"""QMIX: as VDN, with a learned monotonic mixer in place of the sum."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchspecs._memory import require_memory
from torchspecs.algorithms.dqn import BestValue
from torchspecs.algorithms.gradient import Figures
from torchspecs.algorithms.steps import GroupSteps
from torchspecs.algorithms.td import TDSettings
from torchspecs.algorithms.vdn import VDN, team_loss
from torchspecs.errors import SetupError
from torchspecs.networks.mlp import default_encoder
from torchspecs.policy.actor import Actor
from torchspecs.spec.batch import Batch, Key
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec
from torchspecs.training.options import Options

# A float32 weight, its gradient, Adam's two moments and its target.
_BYTES_PER_WEIGHT = 5 * 4
_MOST_WEIGHTS = 10**9


def qmix_mix(values: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    """A team's value in QMIX (Rashid et al., 2018). It never falls when an agent's value rises.

        Q_team = elu(Q |W1| + b1) . |w2| + b2

    Args:
        values: Q, as `[..., n_agents]`.
        w1: `[..., n_agents, size]`. The weights and biases are functions of the state.
        b1: `[..., size]`.
        w2: `[..., size]`.
        b2: `[...]`, as the result is.
    """
    hidden = functional.elu((values.unsqueeze(-1) * w1.abs()).sum(-2) + b1)
    return (hidden * w2.abs()).sum(-1) + b2


def qmix_loss(team: Sequence[GroupSteps], mixing: nn.Module, settings: TDSettings) -> Figures:
    """`team_loss` under `mixing`, which is called as a `DefaultMixing` is."""
    first = team[0]
    normalizer = first.actor.net.normalizer if isinstance(mixing, DefaultMixing) else None

    def mixed(states: Batch, values: Tensor, acting: Tensor) -> Tensor:
        seen = states if normalizer is None else normalizer(states)
        team_value: Tensor = mixing(seen, torch.where(acting, values, 0), acting)
        return team_value

    def mix(values: Tensor, acting: Tensor) -> Tensor:
        return mixed(first.now, values, acting)

    def next_mix(values: Tensor, acting: Tensor) -> Tensor:
        with settings.target_weights():
            return mixed(first.following, values, acting)

    return team_loss(team, settings, mix, next_mix)


class _Mixer(nn.Module):
    """Computes the weights of `qmix_mix` from a state. Its layers are those of TorchRL's QMixer."""

    def __init__(self, inputs: int, size: int, agents: int) -> None:
        super().__init__()
        self.hyper_w_1 = nn.Linear(inputs, agents * size)
        self.hyper_w_final = nn.Linear(inputs, size)
        self.hyper_b_1 = nn.Linear(inputs, size)
        self.V = nn.Sequential(nn.Linear(inputs, size), nn.ReLU(), nn.Linear(size, 1))

    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        return qmix_mix(
            values,
            w1=self.hyper_w_1(state).reshape(*values.shape, -1),
            b1=self.hyper_b_1(state),
            w2=self.hyper_w_final(state),
            b2=self.V(state).squeeze(-1),
        )


class DefaultMixing(nn.Module):
    """QMIX's mixer, on the env's root "state", or else on what the acting agents observe.

    Args:
        spec: The env's.
        team: The groups whose agents' values it mixes.
        size: The width of its hidden layer.
        damped: For a standardised state, it then starts near a sum of the values, and changes
            slowly. Undamped, it multiplies each value, and the noise of its learning, by about a
            fifth of `size`.
    """

    def __init__(
        self, spec: Spec, team: Sequence[Group], size: int = 32, *, damped: bool = False
    ) -> None:
        super().__init__()
        self._keys_by_group: list[list[Key]] = []
        if "state" in spec.observation_spec.keys(True, True):
            inputs = math.prod(spec.observation_spec["state"].shape)
        else:
            inputs = 0
            encoders = []
            for group in team:
                keys, encoder, features = default_encoder(spec, group)
                self._keys_by_group.append(keys)
                encoders.append(encoder)
                inputs += team_size([group]) * features
            self.encoder = encoders[0]
            self.teammate_encoders = nn.ModuleList(encoders[1:])
        _require_room(inputs, size, team_size(team), spec.device or "cpu")
        self.mixer = _Mixer(inputs, size, team_size(team)).to(spec.device)
        self._state_scale = min(2 / math.sqrt(inputs), 1) if damped else 1
        self._value_scale = min(16 / size, 1) if damped else 1

    def forward(self, states: Batch, values: Tensor, acting: Tensor) -> Tensor:
        """The team's `[*batch]` value, from `[*batch, n_agents]` values and flags."""
        state = self._observed(states, acting) if self._keys_by_group else states["state"]
        state = state.to(values.dtype).reshape(*states.batch_size, -1)
        team_value: Tensor = self.mixer(values, state * self._state_scale)
        return team_value * self._value_scale

    def _observed(self, states: Batch, acting: Tensor) -> Tensor:
        """The agents' features side by side, with zeros for those that do not act."""
        encoders = [self.encoder, *self.teammate_encoders]
        parts = []
        first_agent = 0
        for encoder, keys in zip(encoders, self._keys_by_group, strict=True):
            features = encoder(*[states[key] for key in keys])
            agents = features.shape[-2]
            acts = acting.narrow(-1, first_agent, agents).unsqueeze(-1)
            parts.append(torch.where(acts, features, 0).flatten(-2))
            first_agent += agents
        return torch.cat(parts, -1)


def team_size(team: Sequence[Group]) -> int:
    """The number of agents."""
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


class QMIX(VDN):
    """The critic of a team's first group holds the team's mixer."""

    @staticmethod
    def build_critic(actor: Actor, own: nn.Module | None, options: Options) -> BestValue:
        critic = VDN.build_critic(actor, own, options)
        team = actor.spec.team(actor.group)
        if team[0].name == actor.group.name:
            # Here, so that `init` brings the mixer that the agents' values were learned for.
            critic.mixing = DefaultMixing(actor.spec, team, options.hidden[-1], damped=True)
        return critic

    def _delayed(self, team: list[Actor]) -> list[nn.Module]:
        return [*super()._delayed(team), _mixing_of(team[0])]

    def _team_loss(self, team: list[GroupSteps], settings: TDSettings) -> Figures:
        return qmix_loss(team, _mixing_of(team[0].actor), settings)


def _mixing_of(actor: Actor) -> nn.Module:
    return cast(BestValue, actor.critic).get_submodule("mixing")
