"""What `train` returns."""

from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from torchspecs.torchrl.policies.base import PolicyBase

OF_THE_EVALUATION = (
    "mean_return",
    "standard_error",
    "episodes",
    "mask_source",
    "figures",
    "win_rate",
    "by_group",
    "by_mission",
    "outcomes",
    "by_seat",
)


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns.

    Attributes:
        policy: The trained policy.
        frames: Env steps trained on, those before a resume included.
        seconds: Time spent collecting and learning, not starting up or evaluating.
        mean_return: The greedy policy's return, averaged over agents and episodes.
        illegal_actions: Actions, in training and evaluation, that their mask forbade.
        figures: The task's and the env's own figures from that evaluation, such as a makespan.
        out: The run folder.
        episodes: The number of episodes in that evaluation.
        mask_source: Where the mask came from. With None nothing masked, so no action could count
            as illegal.
        standard_error: Of `mean_return`.
        win_rate: As from `evaluate`.
        by_group: As from `evaluate`.
        by_mission: As from `evaluate`.
        network: Which network each group got, and why. It is empty for your own `net`.
        outcomes: As from `evaluate`.
        by_seat: As from `evaluate`.
    """

    policy: PolicyBase
    frames: int
    seconds: float
    mean_return: float
    illegal_actions: int
    figures: dict[str, float]
    out: Path
    _: KW_ONLY
    episodes: int = 0
    mask_source: str | None = None
    standard_error: float = 0.0
    win_rate: float | None = None
    by_group: dict[str, float] = field(default_factory=dict)
    by_mission: dict[str, float] = field(default_factory=dict)
    network: str = ""
    outcomes: dict[str, float] = field(default_factory=dict)
    by_seat: dict[str, dict[str, float]] = field(default_factory=dict)
