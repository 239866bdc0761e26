"""Writes a policy as one ONNX file."""

import os
from pathlib import Path
from typing import Any

from tensordict import NestedKey

from torchspecs._compat.python import warn_caller
from torchspecs._extras import require
from torchspecs._files import atomic_path
from torchspecs.errors import ExportError
from torchspecs.export.duties import Duty, duties, refuse_dropped_limits
from torchspecs.export.metadata import write_metadata
from torchspecs.export.targets.base import Settings
from torchspecs.export.targets.registry import prepared_target, require_policy
from torchspecs.export.tracing.hook_audit import refuse_outside_state
from torchspecs.export.tracing.tracer import trace
from torchspecs.export.verify import verify_model
from torchspecs.policies.base import PolicyBase, actor_of


def export_onnx(
    policy: PolicyBase,
    path: str | os.PathLike[str],
    *,
    target: str = "generic",
    deterministic: bool = True,
    group: NestedKey | None = None,
    logits: bool = False,
    agent_axis: bool = False,
) -> Path:
    """Write a policy, with its masking, as one ONNX file, after verifying it against the policy.

    The mask is an input, and an empty row counts as all allowed. Where a hook leaves nothing of
    it, the hook is ignored. The batch is dynamic, with one row per agent. If anything fails, a file
    that is already at `path` stays as it is.

    Args:
        policy: A `MaskedPolicy` or `MaskedQPolicy`. Its hooks become part of the model, so they
            must be torch operations on the tensordict.
        path: The file to write.
        target: `"generic"` for any ONNX runtime, `"unity"` for ML-Agents, or `"godot"` for the
            Godot RL Agents plugin.
        deterministic: With False the model samples; a Q policy's is epsilon-greedy.
        group: The group to export, where the policy has several.
        logits: Add the masked logits, or action values, as an output. Generic target only.
        agent_axis: Make a row `[n_agents, ...]`, for a net or hook that tells the agents of a group
            apart or looks across them. Generic target only.

    Returns:
        The file's path.

    Raises:
        ExportError: A hook or the net cannot be traced, the target cannot hold one of the policy's
            features, the env normalises observations by running statistics, or the model
            disagrees with the policy.

    Warns:
        UserWarning: The game must do the work of one of the env's rules or wrappers.
    """
    options: dict[str, Any] = {"group": group, "logits": logits, "agent_axis": agent_axis}
    file, left = write_model(policy, path, target=target, deterministic=deterministic, **options)
    for duty in left:
        if duty.is_python_code:
            warn_caller(duty.text)
    return file


def write_model(
    policy: PolicyBase,
    path: str | os.PathLike[str],
    *,
    target: str,
    deterministic: bool,
    group: NestedKey | None,
    logits: bool,
    agent_axis: bool,
) -> tuple[Path, list[Duty]]:
    """`export_onnx`, which returns all that is left to the game, and warns of nothing."""
    require_policy(policy)
    onnx = require("onnx", "onnx")
    actor, file = actor_of(policy, group), Path(path).expanduser()
    flags = map(bool, (deterministic, logits, agent_axis))
    settings = Settings(str(target).strip().lower(), actor.group.name, *flags)
    if file.is_dir():
        raise ExportError(f"{str(file)!r} is a folder. Name a file, such as 'policy.onnx'.")
    for rule in (*actor.hooks, *actor.dependent):
        refuse_outside_state(rule.fn, repr(rule.name))
    refuse_outside_state(actor.net.net, "the net")
    with prepared_target(policy, settings) as prepared:
        refuse_dropped_limits(prepared)
        model, left = trace(prepared), list(duties(prepared))
        ignored = prepared.fit_to_runtime(model)
    metadata = write_metadata(
        settings, actor.group.spec, actor.native.parts, actor.env.mission_names
    )
    onnx.helper.set_model_props(model, metadata)
    content = model.SerializeToString()
    try:
        verify_model(policy, content, "the exported model")
    except ExportError as error:
        if not ignored:
            raise
        raise ExportError(
            f"the {settings.target} target's runtime ignores {' and '.join(ignored)}. Build the net"
            f' without that, or use target="generic". With it ignored, {error}'
        ) from error
    with atomic_path(file, ExportError) as scratch:
        scratch.write_bytes(content)
    return file, left
