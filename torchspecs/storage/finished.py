"""Whether a resumed run has anything left to do."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchspecs.storage.metrics import Row
from torchspecs.training.choosing import changes_of_the_problem


def has_met_its_target(content: Mapping[str, Any], history: Sequence[Row]) -> bool:
    """An earlier checkpoint does not say so, and is judged by its last row."""
    target = content["options"].get("target_return")
    last = history[-1].get("greedy_return") if history else None
    return content.get("met_target", target is not None and last is not None and last >= target)


def why_finished(
    stored: Mapping[str, Any], header: Mapping[str, Any], history: Sequence[Row]
) -> str | None:
    """Why the `stored` run does not train on under the new `header`; None if it does."""
    frames = stored["progress"]["frames"]
    before = stored["options"]
    now = header["options"]
    if frames >= now["frames"]:
        return (
            f"This run has trained on its {frames:,} frames, so nothing is trained or changed. To"
            " go on, raise `frames` (--frames)."
        )
    if not has_met_its_target(stored, history):
        return None
    if now["frames"] != before["frames"] or now["target_return"] > before["target_return"]:
        return None
    if "native" in stored["specs"] and changes_of_the_problem(stored, header, ["eval_env"]):
        return None
    return (
        f"This run has met its target of {before['target_return']:g}, so nothing is trained or"
        " changed. To go on, raise `target_return` (--target-return)."
    )
