"""Compares the actions of an exported model with those of the policy, on the same states."""

import math

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type

from torchspecs.distributions.joint import combination_log_probs
from torchspecs.errors import ExportError
from torchspecs.export.graph.decision import Fallbacks
from torchspecs.export.graph.ports import Ports, next_key
from torchspecs.export.targets.base import Reading
from torchspecs.masks.constraints import spec_bounds
from torchspecs.masks.dependent import NextBranchMask
from torchspecs.policy.q_policy import MaskedQPolicy
from torchspecs.spec.branches import branch_layout, is_allowed

# Two runtimes round differently; this much, relative to a row's largest value, is the same value.
_TOLERANCE = 1e-4
# By Hoeffding's inequality, a fair sign test passes this with a chance of 1 - 3e-11.
_DEVIATIONS = 7.0


class Mismatch(Exception):
    """How a model differs from the policy; the caller completes the message."""


class Reference:
    """What the policy itself does in a batch of states. Values are `[envs, n_agents, ...]`.

    Where the limits allow nothing, the policy has no action and a model need only obey the env.
    """

    def __init__(self, ports: Ports, states: TensorDictBase) -> None:
        self._policy, self._ports, self._states = ports.policy, ports, states
        self._group, self._td = ports.group, states.clone()
        self._first = branch_layout(ports.group.branches, torch.device("cpu"))[1]
        fallbacks = Fallbacks(ports.actor, self._td)
        self._output, self._limits = fallbacks.output, fallbacks.strictest
        self._is_dependent = fallbacks.is_dependent
        self._no_legal_action = fallbacks.no_legal_action
        self._active = states.get(ports.group.active_key).unsqueeze(-1)
        if self._output.isnan().all():
            raise ExportError(
                "the net gives only NaN. Export a checkpoint from before it diverged."
            )
        self._dependent = ports.actor.dependent
        self.greedy = self._act(ExplorationType.DETERMINISTIC)

    def _act(self, exploration: ExplorationType) -> tuple[Tensor, Tensor]:
        with set_exploration_type(exploration):
            return self._group.read_actions(self._policy(self._states.clone()))

    def _shaped(self, rows: Tensor) -> Tensor:
        return rows.reshape(*self._group.leading_shape(self._td), -1)

    def check_limits_and_values(self, reading: Reading) -> None:
        """What holds for greedy and sampled actions both: limits, logits and recurrent states."""
        group = self._group
        if reading.discrete is not None:
            choices = self._shaped(reading.discrete)
            mask, has_choice = self._mask_along(choices)
            offered = self._states.get(group.mask_key)
            allowed = is_allowed(mask | (offered & ~has_choice), choices, group.branches)
            for branch, legal in enumerate(allowed.unbind(-1)):
                if not legal.all():
                    where = group.describe_branch(branch)
                    raise Mismatch(f"it takes a forbidden action{where} in {_share(~legal)}")
            if reading.logits is not None:
                logits, scores = self._shaped(reading.logits), self._output[..., : mask.shape[-1]]
                _check_close("logit", logits.where(mask, 0), scores.where(mask, 0))
                if (logits[(~mask & has_choice) | ~offered] > -1e38).any():
                    raise Mismatch("its logits leave a forbidden action open")
        if reading.continuous is not None:
            values = self._shaped(reading.continuous)
            bounds = self._states.get(group.bounds_key, spec_bounds(group, self._td))
            if self._limits.bounds is not None:
                bounds = self._limits.bounds.where(self._has_room().unsqueeze(-1), bounds)
            inside = values.clamp(*bounds.to(values.dtype).unbind(-1))
            _check_close("continuous action, which has to be within bounds,", values, inside)
        if reading.no_legal_action is not None:
            chosen = None if reading.discrete is None else self._shaped(reading.discrete)
            wrong = self._shaped(reading.no_legal_action)[..., 0] != self._no_legal_action(chosen)
            if wrong.any():
                raise Mismatch(f"its 'no_legal_action' differs in {_share(wrong)}")
        for port in self._ports.of("state"):
            expected = self._td.get(next_key(port.key))
            expected = self._ports.as_rows(expected) if port.per_agent else expected
            _check_close(repr(port.name), reading.states[port.name].flatten(1), expected.flatten(1))

    def _mask_along(self, choices: Tensor) -> tuple[Tensor, Tensor]:
        """The policy's masks on the way to `choices`, and where those leave it a choice.

        Both are `[..., sum(branches)]`. Dependent branches have no choice after an empty one.
        """
        branches = list(self._group.branches)
        mask = NextBranchMask(self._group, self._td, self._limits, self._dependent).along(choices)
        filled = torch.stack([own.any(-1) for own in mask.split(branches, dim=-1)], dim=-1)
        if self._is_dependent:
            filled = filled.cummin(-1).values
        filled = filled & self._active
        has_choice = filled.repeat_interleave(torch.tensor(branches), dim=-1)
        return mask & has_choice, has_choice

    def _has_choice(self, choices: Tensor) -> Tensor:
        """`[..., branches]`: where the policy has a choice, on the way to `choices`."""
        return self._mask_along(choices)[1][..., self._first]

    def _has_room(self) -> Tensor:
        """`[..., continuous_size]`: where the bounds leave the policy a value."""
        bounds = self._limits.bounds
        return torch.tensor(True) if bounds is None else bounds[..., 0] <= bounds[..., 1]

    def check_greedy(self, reading: Reading) -> None:
        """The choices are the policy's, or tie with them; continuous values are close."""
        continuous, discrete = self.greedy
        if reading.continuous is not None:
            values = self._shaped(reading.continuous)
            _check_close("continuous action", values, continuous.where(self._has_room(), values))
        if reading.discrete is None:
            return
        choices, branches = self._shaped(reading.discrete), self._group.branches
        scores = self._output[..., : sum(branches)]
        first, discrete = self._first, discrete.where(self._has_choice(choices), choices)
        best = scores.gather(-1, discrete + first)
        gaps, differs = best - scores.gather(-1, choices + first), choices != discrete
        if isinstance(self._policy, MaskedQPolicy) and not self._dependent:
            gaps, differs = gaps.sum(-1, keepdim=True), differs.any(-1, keepdim=True)
        elif self._is_dependent and not self._dependent:
            gaps = self._joint_log_prob(discrete) - self._joint_log_prob(choices)
            differs = differs.any(-1, keepdim=True)
        elif self._is_dependent:
            differs &= differs.cumsum(-1) == 1  # After a tie the two follow different masks.
        slack = _TOLERANCE * best.abs().amax(-1, keepdim=True)
        wrong = (differs & ~(gaps.abs() <= slack + 1e-6)).any(-1)
        if wrong.any():
            raise Mismatch(
                f"its greedy action differs in {_share(wrong)}, such as"
                f" {choices[wrong][0].tolist()} for the policy's {discrete[wrong][0].tolist()}"
            )

    def _joint_log_prob(self, choices: Tensor) -> Tensor:
        """`[..., 1]`, under the joint mask alone."""
        branches, joint = self._group.branches, self._limits.joint
        assert joint is not None
        logits = self._output[..., : sum(branches)].split(list(branches), -1)
        table = combination_log_probs(logits, joint.flatten(-len(branches)))
        strides = torch.tensor([math.prod(branches[k + 1 :]) for k in range(len(branches))])
        return table.gather(-1, (choices * strides).sum(-1, keepdim=True))

    def signs(self, reading: Reading) -> dict[str, Tensor]:
        """Sign tests of the model's draws against the policy's: `[2, tests]` wins and losses.

        If both draw from one distribution in each state, wins and losses are equally likely.
        """
        (values, choices), (modes, best) = self._act(ExplorationType.RANDOM), self.greedy
        differences = {}
        if reading.discrete is not None:
            ours = self._shaped(reading.discrete)
            ours = ours.where(self._has_choice(ours) & self._has_choice(choices), choices)
            differences["the greedy choice"] = (ours == best).int() - (choices == best).int()
            for branch, size in enumerate(self._group.branches):
                hot = [(c[..., branch, None] == torch.arange(size)).char() for c in (ours, choices)]
                differences[f"a choice{self._group.describe_branch(branch)}"] = hot[0] - hot[1]
        if reading.continuous is not None:
            ours = self._shaped(reading.continuous).where(self._has_room(), values)
            noise = _TOLERANCE * values.abs()
            for name, gap in {
                "a high continuous value": ours - values,
                "a value far from the mode": (ours - modes).abs() - (values - modes).abs(),
            }.items():
                differences[name] = gap.where(gap.abs() > noise, 0)
        return {
            name: torch.stack([(gap > 0).flatten(0, -2).sum(0), (gap < 0).flatten(0, -2).sum(0)])
            for name, gap in differences.items()
        }


def check_signs(batches: list[dict[str, Tensor]]) -> None:
    """Evaluate the sign tests of several batches together."""
    for name in batches[0]:
        for wins, losses in torch.stack([batch[name] for batch in batches]).sum(0).T.tolist():
            if abs(wins - losses) > _DEVIATIONS * math.sqrt(wins + losses):
                raise Mismatch(
                    f"it samples {name} {'more' if wins > losses else 'less'} often than the"
                    f" policy ({wins} against {losses} times where the two differed)"
                )


def _check_close(what: str, found: Tensor, expected: Tensor) -> None:
    slack = _TOLERANCE * (1 + expected.abs().nan_to_num(posinf=0).amax(-1, keepdim=True))
    wrong = ~((found - expected).abs() <= slack) & ~((found <= -1e38) & (expected <= -1e38))
    if wrong.any():
        raise Mismatch(
            f"its {what} differs in {_share(wrong.any(-1))}, such as {found[wrong][0]:g} for the"
            f" policy's {expected[wrong][0]:g}"
        )


def _share(marks: Tensor) -> str:
    return f"{int(marks.sum())} of {marks.numel()} random states"
