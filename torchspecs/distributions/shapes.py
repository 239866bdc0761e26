"""Shape checks that the distributions share."""

from collections.abc import Sequence

import torch
from torch.distributions import Distribution

from torchspecs.errors import SetupError


def expanded_shape(distribution: Distribution, batch_shape: Sequence[int]) -> torch.Size:
    """`batch_shape`, if the distribution can be expanded to it."""
    old, new = distribution.batch_shape, torch.Size(batch_shape)
    pairs = zip(old[::-1], new[::-1], strict=False)
    if len(new) < len(old) or any(size != 1 and size != wanted for size, wanted in pairs):
        raise SetupError(
            f"a batch of shape {list(old)} cannot be expanded to {list(new)}. Add leading"
            " dimensions, or widen ones of size 1."
        )
    return new


def check_comparable(p: Distribution, q: Distribution, p_sizes: object, q_sizes: object) -> None:
    """Refuse a KL divergence between different action spaces, or batches that do not broadcast."""
    pairs = zip(p.batch_shape[::-1], q.batch_shape[::-1], strict=False)
    if p_sizes != q_sizes or any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise SetupError(
            f"KL got action sizes {p_sizes} and {q_sizes}, in batches of shape"
            f" {list(p.batch_shape)} and {list(q.batch_shape)}; expected the same sizes, and"
            " batches that broadcast."
        )
