"""The Unity target: version 3 of ML-Agents' model contract."""

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchspecs.export.graph.decision import Decision
from torchspecs.export.graph.ports import Named, Port, Ports
from torchspecs.export.targets import sentis
from torchspecs.export.targets.base import Reading, Settings, Target, from_floats

if TYPE_CHECKING:
    from onnx import ModelProto

_CONTRACT_VERSION = 3


class Unity(Target):
    """Unity feeds float32 alone, and reads discrete actions as integers and all else as floats."""

    opset = 15
    mask_input = "action_masks"
    constants = (
        "version_number",
        "memory_size",
        "continuous_action_output_shape",
        "discrete_action_output_shape",
    )

    def __init__(self, ports: Ports, settings: Settings) -> None:
        super().__init__(ports, settings)
        self.refuse(ports.of("limit"))
        self._sensors = sorted(ports.of("observation", "unselected"), key=_sensor_order)
        self._masks = ports.of("mask")
        self._states = ports.of("state")
        self._state_sizes = [math.prod(port.shape) for port in self._states]
        self.inputs = [*self._sensors, *self._masks, *self._states]

    def feed(self, rows: Named) -> dict[str, Tensor]:
        feed = {f"obs_{i}": _as_sensor(rows[p.name], p) for i, p in enumerate(self._sensors)}
        if self._masks:
            feed["action_masks"] = rows[self._masks[0].name].float()
        if self._states:
            feed["recurrent_in"] = self._memory([rows[port.name] for port in self._states])
        return feed

    def rows(self, feed: Named) -> dict[str, Tensor]:
        rows = {p.name: _from_sensor(feed[f"obs_{i}"], p) for i, p in enumerate(self._sensors)}
        for port in self._masks:
            rows[port.name] = feed["action_masks"] > 0.5
        if self._states:
            rows |= self._states_in(feed["recurrent_in"])
        return rows

    def _memory(self, states: list[Tensor]) -> Tensor:
        pairs = zip(states, self._state_sizes, strict=True)
        return torch.cat([state.float().reshape(-1, 1, size) for state, size in pairs], dim=-1)

    def _states_in(self, memory: Tensor) -> dict[str, Tensor]:
        pairs = zip(self._states, memory.split(self._state_sizes, dim=-1), strict=True)
        return {port.name: from_floats(part, port) for port, part in pairs}

    def outputs(self, decision: Decision, feed: Named) -> dict[str, Tensor]:
        sample = not self.settings.deterministic
        outputs = {
            "version_number": _floats([_CONTRACT_VERSION]),
            "memory_size": _floats([sum(self._state_sizes)]),
        }
        if self.spec.continuous_size:
            outputs |= {
                "continuous_actions": decision.continuous(sample=sample).float(),
                "continuous_action_output_shape": _floats([self.spec.continuous_size]),
                "deterministic_continuous_actions": decision.continuous(sample=False).float(),
            }
        if self.spec.discrete_branches:
            outputs |= {
                "discrete_actions": decision.discrete(sample=sample)[0],
                "discrete_action_output_shape": _floats([self.spec.discrete_branches]),
                "deterministic_discrete_actions": decision.discrete(sample=False)[0],
            }
        if self._states:
            outputs["recurrent_out"] = self._memory(list(map(decision.next_memory, self._states)))
        return outputs

    def read(self, outputs: Named) -> Iterator[Reading]:
        prefixes = (
            {True: ""} if self.settings.deterministic else {True: "deterministic_", False: ""}
        )
        for greedy, prefix in prefixes.items():
            yield Reading(
                greedy,
                outputs[f"{prefix}discrete_actions"] if self.spec.discrete_branches else None,
                outputs[f"{prefix}continuous_actions"] if self.spec.continuous_size else None,
                states=self._states_in(outputs["recurrent_out"]) if self._states else {},
            )

    def fit_to_runtime(self, model: "ModelProto") -> list[str]:
        sentis.rewrite_types(model)
        sentis.refuse_other_operators(model.graph)
        return sentis.drop_ignored_attributes(model.graph)


def _sensor_order(port: Port) -> tuple[int, int]:
    """Keys named as Unity's own go by their number, others by their order, and missions last."""
    numbered = re.fullmatch(r"obs_(\d+)", port.name)
    return {"mission": 1, "scenario": 2}.get(port.name, 0), int(numbered[1]) if numbered else 0


def _as_sensor(rows: Tensor, port: Port) -> Tensor:
    """Rows as Unity sends them: one to three axes, and an image as `[channels, H, W]` in 0..1."""
    value = rows.float()
    if port.image is not None:
        return port.image.planes(value) / (255 if rows.dtype == torch.uint8 else 1)
    if port.is_stack:  # A vector sensor has one axis.
        return value.flatten(1)
    if not port.shape:
        return value.unsqueeze(-1)
    return value.flatten(1, -3) if len(port.shape) > 3 else value


def _from_sensor(value: Tensor, port: Port) -> Tensor:
    image = port.image
    if image is not None:
        if image.channels_last:
            value = value.reshape(-1, image.colours, image.height, image.width).permute(0, 2, 3, 1)
        value = value * 255 if port.spec.dtype == torch.uint8 else value
    return from_floats(value, port)


def _floats(values: list[int] | list[tuple[int, ...]]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)
