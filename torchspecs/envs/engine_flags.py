"""The done flags of game engines, whose agents finish on their own while the game runs on."""

import torch
from torch import Tensor
from torchrl.data import Categorical, Composite


def done_spec(*shape: int) -> Composite:
    """The spec of the three flags, each `[*shape, 1]`."""
    flag = Categorical(2, torch.Size([*shape, 1]), dtype=torch.bool)
    names = ("done", "terminated", "truncated")
    return Composite({name: flag.clone() for name in names}, shape=torch.Size(shape))


def done_flags(done: Tensor, truncated: Tensor | None = None) -> dict[str, Tensor]:
    """The three flags, as new tensors. What is done and not truncated has terminated."""
    cut = torch.zeros_like(done) if truncated is None else truncated & done
    return {"done": done.clone(), "terminated": done & ~cut, "truncated": cut}
