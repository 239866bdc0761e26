"""Compares the actions of an exported model with those of the policy, on the same states."""

import math

import torch
from torch import Tensor

from torchspecs.distributions.joint import combination_log_probs
from torchspecs.errors import ExportError
from torchspecs.export.graph.fallbacks import Fallbacks
from torchspecs.export.graph.ports import Ports
from torchspecs.export.targets.base import Reading
from torchspecs.masks.constraints import spec_bounds
from torchspecs.policy.q_actor import QActor
from torchspecs.spec.actions import Actions
from torchspecs.spec.batch import Batch, next_key
from torchspecs.spec.branches import branch_layout, empty_branches, is_allowed
from torchspecs.torchrl.policies.base import act_of

# Two runtimes round differently; this much, relative to a row's largest value, is the same value.
_TOLERANCE = 1e-4
# By Hoeffding's inequality, a fair sign test passes this with a chance of 1 - 3e-11.
_DEVIATIONS = 7.0


class Mismatch(Exception):
    """How a model differs from the policy; the caller completes the message."""


class Reference:
    """What the policy itself does in a batch of states. Values are `[envs, n_agents, ...]`.

    Where nothing is allowed, the policy has no action and a model need only obey the env.
    """

    def __init__(self, ports: Ports, states: Batch) -> None:
        self._ports = ports
        self._group = ports.group
        self._states = states
        self._first = branch_layout(ports.group.branches, torch.device("cpu"))[1]
        self._scored = self._fresh_states()  # The net writes its memory into these.
        self._fallbacks = Fallbacks(ports.actor, self._scored)
        self._masks = self._fallbacks.strictest
        if self._fallbacks.scores.isnan().all():
            raise ExportError(
                "the net gives only NaN. Export a checkpoint from before it diverged."
            )
        self._logits = self._fallbacks.scores[..., : ports.group.spec.mask_size]
        self._greedy = self._act(greedy=True)

    def _fresh_states(self) -> Batch:
        """Copies, since a net may work in place."""
        return self._states.map(torch.clone, self._states.batch_size)

    def _act(self, *, greedy: bool) -> Actions:
        act = act_of(self._ports.policy, greedy=greedy)
        return self._group.read_actions(act(self._fresh_states()))

    def _shaped(self, rows: Tensor) -> Tensor:
        return rows.reshape(*self._group.leading_shape(self._states), -1)

    def check_constraints_and_values(self, reading: Reading) -> None:
        """What holds for greedy and sampled actions both: legality, logits and recurrent states."""
        choices = None
        if reading.discrete is not None:
            choices = self._shaped(reading.discrete)
            self._check_masks(choices, reading.logits)
        if reading.continuous is not None:
            self._check_bounds(self._shaped(reading.continuous))
        if reading.no_legal_action is not None:
            flags = self._shaped(reading.no_legal_action)[..., 0]
            wrong = flags != self._fallbacks.no_legal_action(choices)
            if wrong.any():
                raise Mismatch(f"its 'no_legal_action' differs in {_share(wrong)}")
        for port in self._ports.of("state"):
            expected = self._scored[next_key(port.key)]
            expected = self._ports.as_rows(expected) if port.per_agent else expected
            _check_close(repr(port.name), reading.states[port.name].flatten(1), expected.flatten(1))

    def _check_masks(self, choices: Tensor, logits: Tensor | None) -> None:
        group = self._group
        mask, has_choice = self._mask_along(choices)
        offered = self._states[group.mask_key]
        allowed = is_allowed(mask | (offered & ~has_choice), choices, group.branches)
        for branch, legal in enumerate(allowed.unbind(-1)):
            if not legal.all():
                where = group.describe_branch(branch)
                raise Mismatch(f"it takes a forbidden action{where} in {_share(~legal)}")
        if logits is not None:
            logits = self._shaped(logits)
            _check_close("logit", logits.where(mask, 0), self._logits.where(mask, 0))
            if (logits[(~mask & has_choice) | ~offered] > -1e38).any():
                raise Mismatch("its logits leave a forbidden action open")

    def _check_bounds(self, values: Tensor) -> None:
        bounds = self._states.get(self._group.bounds_key, spec_bounds(self._group, self._states))
        narrowed = self._masks.constraints.bounds
        if narrowed is not None:
            bounds = narrowed.where(self._has_room().unsqueeze(-1), bounds)
        inside = values.clamp(*bounds.to(values.dtype).unbind(-1))
        _check_close("continuous action, which has to be within bounds,", values, inside)

    def _mask_along(self, choices: Tensor) -> tuple[Tensor, Tensor]:
        """The policy's masks on the way to `choices`, and where those leave it a choice.

        Both are `[..., sum(branches)]`. Dependent branches have no choice after an empty one.
        """
        branches = self._group.branches
        mask = self._masks.along(choices)
        filled = ~empty_branches(mask, branches)
        if self._masks:
            filled = filled.cummin(-1).values
        filled = filled & self._states[self._group.active_key].unsqueeze(-1)
        has_choice = filled.repeat_interleave(torch.tensor(branches), dim=-1)
        return mask & has_choice, has_choice

    def _has_choice(self, choices: Tensor) -> Tensor:
        """`[..., branches]`: where the policy has a choice, on the way to `choices`."""
        return self._mask_along(choices)[1][..., self._first]

    def _has_room(self) -> Tensor:
        """`[..., continuous_size]`: where the bounds leave the policy a value."""
        bounds = self._masks.constraints.bounds
        return torch.tensor(True) if bounds is None else bounds[..., 0] <= bounds[..., 1]

    def check_greedy(self, reading: Reading) -> None:
        """The choices are the policy's, or tie with them; continuous values are close."""
        if reading.continuous is not None:
            values = self._shaped(reading.continuous)
            modes = self._greedy.continuous.where(self._has_room(), values)
            _check_close("continuous action", values, modes)
        if reading.discrete is None:
            return
        choices = self._shaped(reading.discrete)
        best = self._greedy.discrete.where(self._has_choice(choices), choices)
        best_scores = self._logits.gather(-1, best + self._first)
        gaps = best_scores - self._logits.gather(-1, choices + self._first)
        differs = choices != best
        if self._masks.functions:
            differs &= differs.cumsum(-1) == 1  # After a tie the two follow different masks.
        elif isinstance(self._ports.actor, QActor):
            gaps = gaps.sum(-1, keepdim=True)
        elif self._masks.constraints.joint is not None:
            gaps = self._joint_log_prob(best) - self._joint_log_prob(choices)
        slack = _TOLERANCE * best_scores.abs().amax(-1, keepdim=True)
        wrong = (differs & ~(gaps.abs() <= slack + 1e-6)).any(-1)
        if wrong.any():
            raise Mismatch(
                f"its greedy action differs in {_share(wrong)}, such as"
                f" {choices[wrong][0].tolist()} for the policy's {best[wrong][0].tolist()}"
            )

    def _joint_log_prob(self, choices: Tensor) -> Tensor:
        """`[..., 1]`, under the joint mask alone."""
        branches = self._group.branches
        joint = self._masks.constraints.joint
        assert joint is not None
        logits = self._logits.split(list(branches), -1)
        table = combination_log_probs(logits, joint.flatten(-len(branches)))
        strides = torch.tensor([math.prod(branches[k + 1 :]) for k in range(len(branches))])
        return table.gather(-1, (choices * strides).sum(-1, keepdim=True))

    def signs(self, reading: Reading) -> dict[str, Tensor]:
        """Sign tests of the model's draws against the policy's: `[2, tests]` wins and losses.

        If both draw from one distribution in each state, wins and losses are equally likely.
        """
        values, choices = self._act(greedy=False)
        modes, best = self._greedy
        differences = {}
        if reading.discrete is not None:
            found = self._shaped(reading.discrete)
            found = found.where(self._has_choice(found) & self._has_choice(choices), choices)
            differences["the greedy choice"] = (found == best).int() - (choices == best).int()
            for branch, size in enumerate(self._group.branches):
                in_model = found[..., branch, None] == torch.arange(size)
                in_policy = choices[..., branch, None] == torch.arange(size)
                name = f"a choice{self._group.describe_branch(branch)}"
                differences[name] = in_model.char() - in_policy.char()
        if reading.continuous is not None:
            found = self._shaped(reading.continuous).where(self._has_room(), values)
            gaps = {
                "a high continuous value": found - values,
                "a value far from the mode": (found - modes).abs() - (values - modes).abs(),
            }
            for name, gap in gaps.items():
                differences[name] = gap.where(gap.abs() > _TOLERANCE * values.abs(), 0)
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
