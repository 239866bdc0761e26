"""Whether some agents of a group can be asked without the others.

Code is row-wise if it works out each agent's result from that agent's own row. Our networks are,
and so are torch's layers that work on the last axis. Any other code was shown the whole group in
training, so it needs the whole group, unless the user has set `row_wise = True` on it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import MLP

from torchspecs._compat.torch_modules import is_unaltered
from torchspecs.errors import SetupError
from torchspecs.networks.shaped.base import ShapedNet
from torchspecs.policy.actor import Actor
from torchspecs.spec.groups import Group

_CONTAINERS = {nn.Sequential, nn.ModuleList, TensorDictSequential, MLP}
# `Flatten` may merge the agent axis, but none of these can bring it back, as the output needs.
_LAYERS = {
    *(nn.Linear, nn.Embedding, nn.Identity, nn.Flatten, nn.Dropout),
    *(nn.Tanh, nn.Sigmoid, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish),
}


class UserCode(NamedTuple):
    """Code that is not known to be row-wise.

    Attributes:
        name: For messages.
        is_declared: Whether the user says that it is.
    """

    name: str
    is_declared: bool


def code_in_actor(actor: Actor) -> list[UserCode]:
    """The hooks, the `Dependent` rules, and the unknown parts of the net."""
    found = []
    for rule in (*actor.hooks, *actor.dependent):
        owner = getattr(rule.fn, "__self__", None)
        found.append(UserCode(f"the function {rule.name!r}", _says_so(rule.fn) or _says_so(owner)))
    if not actor.net.is_built_in:
        found += code_in_module(actor.net.net, "net")
    return found


def code_in_module(module: nn.Module, role: str) -> Iterator[UserCode]:
    """The unknown parts of a net or a critic."""
    kind = type(module)
    # Training, too, runs a `ShapedNet` on some agents' rows alone.
    if isinstance(module, ShapedNet) or kind.__module__.startswith("torchspecs.networks."):
        return
    is_known = kind in _LAYERS or kind in _CONTAINERS or kind.__module__.startswith("torchspecs.")
    if type(module) is nn.LayerNorm:
        is_known = len(module.normalized_shape) == 1
    elif kind is TensorDictModule:
        is_known = isinstance(module.module, nn.Module)
    if not (is_known and is_unaltered(module)):
        yield UserCode(f"the {role}'s {kind.__name__}", _says_so(module))
        return
    for child in module.children():
        for code in code_in_module(child, role):
            yield UserCode(code.name, code.is_declared or _says_so(module))


def _says_so(code: object) -> bool:
    return getattr(code, "row_wise", False) is True


def undeclared(code: list[UserCode], group: Group) -> str | None:
    """Why this code needs the whole group, and how to say that it does not; None if it does not."""
    names = [one.name for one in code if not one.is_declared]
    if not names:
        return None
    return (
        f"it is not known whether {names[0]} reads the other agents of {group}. If it reads only"
        " each agent's own row, set `row_wise = True` on it, or for all of a policy's code"
        " `policy.row_wise = True`."
    )


def needs_the_group(reason: str, group: Group) -> SetupError:
    """The error for a call that leaves out agents who may matter."""
    return SetupError(
        f"{reason} To pass the whole group, leave out `agent`, and give the observations with the"
        f" agent axis, {list(group.agent_shape)}, after any batch axes, or as"
        " {agent: observation}. For an agent that waits or is out, pass its last one."
    )
