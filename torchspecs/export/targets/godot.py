"""The Godot target: what the Godot RL Agents plugin feeds, and how it reads `output`."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchspecs.errors import ExportError, SetupError
from torchspecs.export.graph.decision import FORBIDDEN, Decision
from torchspecs.export.graph.ports import Named, Ports
from torchspecs.export.targets.base import Reading, Settings, Target, from_floats
from torchspecs.spec.parts import ActionPart

_BELOW_ONE = 1 - 2**-24
# Less this, FORBIDDEN is still finite in float32.
_MAX_SCORE = 1e38


class Godot(Target):
    """The plugin feeds every key of the game's observation, and no other, as flat floats.

    It walks `output` in the order of the action space. It takes the argmax of a discrete action's
    logits or samples from them, and cuts a continuous action's values to -1..1. Before September
    2025 its argmax started from 0 and fell back on the first choice, so the chosen logit is 1.
    """

    opset = 17

    def __init__(self, ports: Ports, settings: Settings) -> None:
        super().__init__(ports, settings)
        self.refuse(ports.of("limit"))
        self._declared = _declared_parts(ports, settings.action_order)
        if ports.of("state"):
            raise ExportError(
                "the policy is recurrent, and Godot's plugin never feeds a state back to the model."
                ' Export with target="generic" or "unity", or train without memory.'
            )
        for low, high in zip(self.spec.low, self.spec.high, strict=True):
            if low < -1 or high > 1:
                raise ExportError(
                    f"a continuous action runs from {low:g} to {high:g}, and Godot's plugin cuts"
                    " every one to -1..1. Train with actions in that range, or export with"
                    ' target="generic".'
                )
        self.inputs = ports.of("observation", "unselected")
        has_mask = ports.group.mask_key in ports.actor.spec.observation_spec.keys(True)
        if has_mask and not ports.actor.unmasked:
            self.inputs += ports.of("mask")
        if any(port.name == "state_ins" for port in self.inputs):
            raise ExportError(
                "the observation 'state_ins' has the name of an input that Godot's plugin adds."
                " Rename it."
            )

    def feed(self, rows: Named) -> dict[str, Tensor]:
        batch = len(next(iter(rows.values())))
        feed = {port.name: rows[port.name].float().reshape(batch, -1) for port in self.inputs}
        for port in self.ports.of("mask"):
            if port.name in feed:
                feed[port.name] = _reordered(
                    feed[port.name], self.ports.group.parts, self._declared
                )
        return feed | {"state_ins": torch.ones(batch)}

    def rows(self, feed: Named) -> dict[str, Tensor]:
        rows = {port.name: from_floats(feed[port.name], port) for port in self.inputs}
        for port in self.ports.of("mask"):
            if port.name in rows:
                rows[port.name] = _reordered(
                    rows[port.name], self._declared, self.ports.group.parts
                )
            else:
                rows[port.name] = torch.ones(len(feed["state_ins"]), *port.shape, dtype=torch.bool)
        return rows

    def outputs(self, decision: Decision, feed: Named) -> dict[str, Tensor]:
        sample = not self.settings.deterministic
        logits: list[Tensor] = []
        branches = self.spec.discrete_branches
        if branches:
            choices, scores = decision.discrete(sample=sample)
            # The plugin treats each action alone, so a choice made here must be the only one.
            is_final = sample or decision.is_dependent
            for index, own in enumerate(scores.split(list(branches), dim=-1)):
                chosen = choices[:, index : index + 1] == torch.arange(branches[index])
                logits.append(torch.where(chosen, 1.0, FORBIDDEN if is_final else _below_one(own)))
        values = decision.continuous(sample=sample).float() if self.spec.continuous_size else None
        by_part = {}
        used = 0
        for part in self.ports.group.parts:
            blocks = [logits.pop(0) for _ in part.branches]
            if values is not None and part.is_continuous:
                blocks.append(values[:, used : used + part.size])
                used += part.size
                if self.spec.is_hybrid:  # The plugin skips as many log-deviations.
                    blocks.append(torch.zeros_like(blocks[-1]))
            by_part[part] = blocks
        output = torch.cat([block for part in self._declared for block in by_part[part]], dim=-1)
        return {"output": output, "state_outs": feed["state_ins"] + 0}

    def read(self, outputs: Named) -> Iterator[Reading]:
        outputs_per_value = 2 if self.spec.is_hybrid else 1
        widths = [
            part.size * outputs_per_value if part.is_continuous else sum(part.branches)
            for part in self._declared
        ]
        blocks = dict(zip(self._declared, outputs["output"].split(widths, dim=-1), strict=True))
        choices = []
        values = []
        for part in self.ports.group.parts:
            if part.is_continuous:
                values.append(blocks[part][:, : part.size].clamp(-1, 1))
            else:
                by_branch = blocks[part].split(list(part.branches), dim=-1)
                choices += [logits.argmax(-1, keepdim=True) for logits in by_branch]
        discrete = torch.cat(choices, -1) if choices else None
        continuous = torch.cat(values, -1) if values else None
        yield Reading(self.settings.deterministic, discrete, continuous)


def _declared_parts(ports: Ports, order: Sequence[str]) -> Sequence[ActionPart]:
    """The policy's actions, in the order of the game's `get_action_space()`."""
    parts = {part.name: part for part in ports.group.parts}
    if not order:
        return ports.group.parts
    if sorted(map(str, order)) != sorted(parts):
        raise SetupError(
            f"action_order is {list(order)}; expected each of {list(parts)} once, in the order of"
            " the game's get_action_space()."
        )
    return [parts[name] for name in order]


def _reordered(mask: Tensor, given: Sequence[ActionPart], wanted: Sequence[ActionPart]) -> Tensor:
    """A flat mask over the parts `given`, as one over the same parts in the order `wanted`."""
    discrete = [part for part in given if part.branches]
    order = [discrete.index(part) for part in wanted if part.branches]
    if order == sorted(order):
        return mask
    blocks = mask.split([sum(part.branches) for part in discrete], dim=-1)
    return torch.cat([blocks[index] for index in order], dim=-1)


def _below_one(scores: Tensor) -> Tensor:
    """Scores with the same softmax, of which the largest is just under 1, so none ties with 1."""
    scores = scores.clamp(max=_MAX_SCORE)
    return scores - scores.amax(-1, keepdim=True) + _BELOW_ONE
