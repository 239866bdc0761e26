"""A branch's actions beyond its rows or cells, such as a no-op, which come first or last."""

import torch
from torch import Tensor, nn

from torchspecs.networks.encoder import orthogonal

# Adam moves a weight by about `lr` per step, and the gate should close within a few hundred.
_GATE_SPEED = 20.0
# The log-odds that the masks give if they fit one order exactly. They shut the gate for good.
_FULL_EVIDENCE = 40.0
_MOST_STATES = 2048
_MOST_PLACES_PER_BATCH = 50_000


class ExtraActions(nn.Module):
    """Scores the extra actions, and joins them to the places' scores.

    The specs do not give the order, so a gate blends both. It follows the evidence of the masks,
    and learns the rest from the rewards.

    Attributes:
        errors: The number of states weighed, then the squared errors for "last" and for "first".
    """

    errors: Tensor

    def __init__(self, features: int, extra: int) -> None:
        super().__init__()
        self.scores = orthogonal(nn.Linear(features, extra), 0.01)
        self.gate = nn.Parameter(torch.zeros(1))
        self.register_buffer("errors", torch.zeros(3))

    def chance_of_first(self) -> Tensor:
        last = self.errors[1]
        first = self.errors[2]
        evidence = _FULL_EVIDENCE * (last - first) / (last + first + 1)
        return (_GATE_SPEED * self.gate + evidence).sigmoid()

    def forward(self, places: Tensor, summary: Tensor) -> Tensor:
        extra = self.scores(summary)
        last = torch.cat([places, extra], -1)
        first = torch.cat([extra, places], -1)
        return last + (first - last) * self.chance_of_first()

    @property
    def wants_evidence(self) -> bool:
        return bool(self.errors[0] < _MOST_STATES)

    @torch.no_grad()
    def weigh(self, places: Tensor, mask: Tensor) -> None:
        """See in which order the `[states, places, size]` features best predict a branch's mask.

        In the right order a row shows whether it is allowed, and an extra action has its own rate.
        """
        count = places.shape[1]
        extra = self.scores.out_features
        some = slice(None, None, len(mask) * count // _MOST_PLACES_PER_BATCH + 1)
        features = places[some].flatten(0, 1).cpu().double()
        allowed = mask[some].cpu().double()
        features = (features - features.mean(0)) / (features.std(0) + 1e-12)
        if_last = _unexplained(features, allowed[:, :count], allowed[:, count:])
        if_first = _unexplained(features, allowed[:, extra:], allowed[:, :extra])
        self.errors += self.errors.new_tensor([len(mask), if_last, if_first])


def _unexplained(features: Tensor, of_places: Tensor, of_extras: Tensor) -> float:
    """The squared error of a linear fit to the places' flags, and of the extras' own rates."""
    target = of_places.reshape(-1, 1) - of_places.mean()
    fitted = features @ torch.linalg.lstsq(features, target, driver="gelsd").solution
    return float((target - fitted).square().sum() + (of_extras - of_extras.mean(0)).square().sum())
