"""Whether a resumed run has anything left to do."""

from collections.abc import Mapping
from typing import Any

from torchspecs.training.config import changes_of_the_problem


def why_finished(
    stored: Mapping[str, Any],
    header: Mapping[str, Any],
    history: object = None,  # TRANSITION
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
    if not stored["met_target"]:
        return None
    if now["frames"] != before["frames"] or now["target_return"] > before["target_return"]:
        return None
    is_comparable = stored["specs"]["knows_wrappers"]  # Or else it does not know its masks either.
    if is_comparable and changes_of_the_problem(stored, header, ["eval_env"]):
        return None
    return (
        f"This run has met its target of {before['target_return']:g}, so nothing is trained or"
        " changed. To go on, raise `target_return` (--target-return)."
    )
