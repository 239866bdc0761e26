"""Writes a policy as one ONNX file."""

import os
from pathlib import Path

from tensordict import NestedKey

from torchspecs._extras import require
from torchspecs._files import atomic_path
from torchspecs.errors import ExportError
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
            features, or the model disagrees with the policy.
    """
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
        model = trace(prepared)
    onnx.helper.set_model_props(model, write_metadata(settings, actor.group.spec))
    content = model.SerializeToString()
    verify_model(policy, content, "the exported model")
    with atomic_path(file, ExportError) as scratch:
        scratch.write_bytes(content)
    return file
