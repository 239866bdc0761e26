"""Random states that fit an env's specs."""

import torch
from torch import Tensor
from torchrl import data as specs

from torchspecs.export.graph.ports import Port, Ports
from torchspecs.spec.actions import bounds_of
from torchspecs.spec.batch import Batch
from torchspecs.spec.branches import draw_within

# A bound beyond this stands for no bound.
_OPEN = 1e6


def random_states(ports: Ports, envs: int) -> Batch:
    """`envs` states, each of whose masks leaves an action allowed."""
    group = ports.group
    states = ports.blank(envs, group.agent_shape)
    # A model is not told that an episode starts, so a state of zeros has to mean the same.
    starts = torch.arange(envs) % 8 == 7
    for port in ports:
        leading = (envs, *(group.agent_shape if port.per_agent else ()))
        if port.role == "mask":
            rows = (*leading, *port.shape[:-1])
            value = torch.cat([_mask((*rows, size)) for size in group.branches], dim=-1)
            value = port.received(port.sent(value))  # Choices that share an entry must agree.
        elif port.key == group.joint_key:
            value = torch.rand(*leading, *port.shape) < 0.6
        elif port.key == group.bounds_key:
            ends = bounds_of(group.spec)
            low, high = (end[:, None].expand(*leading, *port.shape) for end in ends.unbind(-1))
            value = _between(low, high).sort(-1).values
        else:
            value = _observation(port, leading)
        if port.role == "state":
            value[starts] = 0
        states[port.key] = value
    states["is_init"] = starts.unsqueeze(-1)
    return states


def _mask(shape: tuple[int, ...]) -> Tensor:
    """Rows from nearly empty to nearly full."""
    draws = torch.rand(shape)
    return (draws < torch.rand(*shape[:-1], 1)) | (draws == draws.amin(-1, keepdim=True))


def _observation(port: Port, leading: tuple[int, ...]) -> Tensor:
    spec = port.spec
    shape = (*leading, *port.shape)
    if isinstance(spec, specs.Bounded):
        low, high = (end.expand(shape) for end in (spec.space.low, spec.space.high))
        if spec.dtype.is_floating_point:
            return _between(low, high).to(spec.dtype)
        return _between(low.float(), high.float()).round().to(spec.dtype).clamp(low, high)
    if isinstance(spec, specs.Unbounded):
        if spec.dtype.is_floating_point:
            return torch.randn(shape).to(spec.dtype)
        top = {torch.bool: 2, torch.uint8: 256}.get(spec.dtype, 8)
        return torch.randint(top, shape).to(spec.dtype)
    return spec.expand(shape).rand().clone()


def _between(low: Tensor, high: Tensor) -> Tensor:
    opened = [low.where(low > -_OPEN, -torch.inf), high.where(high < _OPEN, torch.inf)]
    return draw_within(torch.stack(opened, -1)).clamp(low, high)
