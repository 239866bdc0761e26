"""Finds out whether some agents of a group can be asked without the others.

Code of the user's does not say so. It is run with two different stand-ins for the others.
"""

from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchspecs.errors import SetupError
from torchspecs.policy.inference.scene import Scene
from torchspecs.spec.groups import Group


def require_independence(
    scene: Scene,
    group: Group,
    outputs: Callable[[TensorDictBase], list[Tensor]],
    subject: str,
    *,
    named: bool,
) -> None:
    """Raise if the `outputs` depend on who else is there or, unless `named`, on who is asked."""
    runs = []
    for other_company in (False, True):
        td = scene.tensordict(other_company=other_company)
        on_gpu = td.device is not None and td.device.type == "cuda"
        with torch.random.fork_rng(devices=[td.device] if on_gpu else []):
            runs.append(outputs(td))
    if not all(_agree(*map(scene.given_rows, pair)) for pair in zip(*runs, strict=True)):
        raise SetupError(
            f"{subject} reads the other agents of {group} too. Pass all their observations, without"
            f" `agent`: with the agent axis, {list(group.agent_shape)}, after any batch axes, or as"
            " {agent: observation}. For an agent that is out, pass its last one."
        )
    each = [scene.by_agent(output) for output in runs[0]]
    if not (named or all(_agree(rows[:, :1].expand_as(rows), rows) for rows in each)):
        raise unnamed_agent(f"{subject} treats each agent of {group} differently")


def unnamed_agent(reason: str) -> SetupError:
    """The error for an observation that could be any agent's."""
    return SetupError(
        f"{reason}. Say whose observation this is with `agent=`, by name or by number, or pass"
        " those of the whole group."
    )


def _agree(one: Tensor, other: Tensor) -> bool:
    if not one.is_floating_point():
        return torch.equal(one, other)
    # Equal rows of one matrix product may be rounded differently.
    scale = one.nan_to_num(0, 0, 0).abs().max().item()
    rounding = 100 * torch.finfo(one.dtype).eps * scale
    return torch.allclose(one, other, rtol=0, atol=rounding, equal_nan=True)
