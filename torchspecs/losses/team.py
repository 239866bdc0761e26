"""Q-learning for a group that shares one return: VDN and QMIX."""

import math
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, TensorDictParams
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase
from torchrl.modules import QMixer

from torchspecs._compat.torch_modules import using_weights
from torchspecs.actions.groups import Group
from torchspecs.errors import SetupError, SpecError
from torchspecs.losses.advantage import active_agents, agent_flags
from torchspecs.losses.dqn import MaskedDQNLoss
from torchspecs.losses.off_policy import materialise, moved_to_policy
from torchspecs.losses.sequences import Outcome, after_waiting
from torchspecs.networks.mlp import default_encoder
from torchspecs.policies.q_policy import MaskedQPolicy

_EMBEDDING = 32


class MaskedVDNLoss(MaskedDQNLoss):
    """The team's value is the sum over acting agents, and its reward the mean over live ones."""

    def __init__(
        self, policy: MaskedQPolicy, group: NestedKey | None = None, **options: Any
    ) -> None:
        super().__init__(policy, group, **options)
        if len(self._group.agent_shape) != 1:
            raise SpecError(
                "VDN and QMIX mix the values of a group's agents, and this env's actions have no"
                ' agent axis. For a single agent use make_loss("dqn", policy).'
            )

    def _mix(self, td: TensorDictBase, values: Tensor, acting: Tensor, *, target: bool) -> Tensor:
        return torch.where(acting, values, 0).sum(-1)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The `"loss"` of a batch of steps."""
        group = self._group
        now, following = self._states(tensordict)
        acting = self._acting(tensordict)
        values, next_values = self._agent_values(now, following, acting)
        step = self._step_outcome(following, next_values, acting)
        live = self._live(tensordict)
        live = torch.ones_like(step.known) if live is None else live
        acts_next = active_agents(group, following)
        acts_next = (live if acts_next is None else acts_next) & ~step.terminated
        with torch.no_grad():
            team = Outcome(
                reward=torch.where(live, step.reward, 0).sum(-1) / live.sum(-1).clamp(min=1),
                terminated=(step.terminated | ~live).all(-1),
                next_value=self._mix(following, next_values, acts_next, target=True),
                known=step.known.any(-1),
            )
        done, goes_on = agent_flags(group, following, "done"), acts_next.any(-1)
        if ((done & live).any(-1) & ~done.all(-1) & ~goes_on).any():
            raise SetupError(
                f"an agent of group {group.name!r} ends on a step after which none acts, though"
                " some are not done. So it is unclear whether the team's episode is over. Keep the"
                ' "done" of dead agents set, or train each on its own with "iql".'
            )
        team = after_waiting(
            tensordict, self._state_keys, team, goes_on, done.all(-1), checks=self.checks_order
        )
        value = self._mix(now, values, step.known, target=False)
        target = self._discounted(tensordict, team)
        return TensorDict(loss=self._value_loss(tensordict, [value], target, team.known))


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
        env, chosen = self._actor.env, self._group
        if mixer is None:
            mixing: nn.Module = moved_to_policy(self._actor, DefaultMixing(env, chosen))
        else:
            mixing = mixer if isinstance(mixer, DefaultMixing) else GivenMixing(env, chosen, mixer)
        values = torch.zeros(*env.batch_size, *chosen.agent_shape, device=env.device)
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

    def __init__(self, env: EnvBase, group: Group, size: int = _EMBEDDING) -> None:
        super().__init__()
        (agents,) = group.agent_shape
        self.encoder: nn.Module | None = None
        if "state" in env.observation_spec.keys(True, True):
            inputs = math.prod(env.observation_spec["state"].shape[len(env.batch_size) :])
        else:
            self._keys, self.encoder, each = default_encoder(env, group)
            inputs = agents * each
        self.inputs = inputs
        self.mixer = QMixer((inputs,), size, agents, env.device)

    def forward(self, td: TensorDictBase, values: Tensor, acting: Tensor) -> Tensor:
        if self.encoder is None:
            state = td.get("state").to(values.dtype)
        else:
            features = self.encoder(*(td.get(key) for key in self._keys))
            state = torch.where(acting.unsqueeze(-1), features, 0)
        state = state.reshape(*td.batch_size, -1) * self.state_scale
        return self.mixer(values.contiguous(), state.contiguous()) * self.value_scale


class DampedMixing(DefaultMixing):
    """For a standardised state, it starts near a sum of the agents' values, and changes slowly.

    Undamped, it multiplies each value, and the noise of its learning, by about a fifth of `size`.
    """

    def __init__(self, env: EnvBase, group: Group, size: int) -> None:
        super().__init__(env, group, size)
        self.state_scale = min(2 / math.sqrt(self.inputs), 1)
        self.value_scale = min(16 / size, 1)


class GivenMixing(nn.Module):
    """A user's mixer: a tensordict module, or a module of the values and the raw state."""

    def __init__(self, env: EnvBase, group: Group, mixer: nn.Module) -> None:
        super().__init__()
        if not isinstance(mixer, nn.Module):
            raise SetupError(f"mixer is a {type(mixer).__name__}; expected a torch.nn.Module.")
        self.mixer, self._value_key = mixer, group.key("chosen_action_value")
        self._state_keys: list[NestedKey] = []
        if isinstance(mixer, TensorDictModuleBase):
            if self._value_key not in mixer.in_keys or "chosen_action_value" not in mixer.out_keys:
                raise SetupError(
                    f"the mixer reads {mixer.in_keys} and writes {mixer.out_keys}; expected it to"
                    f" read {self._value_key!r} and write 'chosen_action_value'."
                )
        elif getattr(mixer, "needs_state", True):
            leaves = set(env.observation_spec.keys(True, True))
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
