"""Takes the weights and layers out of one of our modules, and puts them into a newly built one.

They go by the paths of the state dict, which stay the same between releases. They are not copied,
so whatever shares them goes on doing so: an optimiser, a critic, a collector's worker.
"""

from collections.abc import Collection, Mapping
from typing import TypedDict

from torch import Tensor, nn

from torchspecs._compat.module_moves import Movable
from torchspecs._compat.module_state import (
    children,
    own_tensors,
    put_hooks,
    put_tensor,
    users_hooks,
)
from torchspecs.errors import RunError

Path = tuple[str, ...]
# TorchRL's modules that are, or once were, parts of our networks.
_BORROWED = ("GRUModule", "LSTMModule", "QMixer")


class Contents(TypedDict):
    """What a module holds beyond its structure, by path.

    Attributes:
        layers: torch's own modules and the user's, whole.
        tensors: The other parameters and buffers, each with its role in `own_tensors`.
        training: The mode of each other module.
        hooks: Those that the user has registered on these.
    """

    layers: dict[Path, nn.Module]
    tensors: dict[Path, tuple[Tensor, str]]
    training: dict[Path, bool]
    hooks: dict[Path, Mapping[str, object]]


def contents_of(module: nn.Module, given: Collection[nn.Module] = ()) -> Contents:
    """`given` are the user's modules, which are kept whole even if their class is ours."""
    contents = Contents(layers={}, tensors={}, training={}, hooks={})
    kept = set(map(id, given))

    def add(path: Path, part: nn.Module) -> None:
        contents["training"][path] = part.training
        if hooks := users_hooks(part):
            contents["hooks"][path] = hooks
        for name, tensor, role in own_tensors(part):
            contents["tensors"][(*path, name)] = tensor, role
        for name, child in children(part):
            if _is_structure(child) and id(child) not in kept:
                add((*path, name), child)
            else:
                contents["layers"][(*path, name)] = child

    add((), module)
    return contents


def _is_structure(module: nn.Module) -> bool:
    kind = type(module)
    package = kind.__module__.partition(".")[0]
    is_borrowed = package == "torchrl" and kind.__name__ in _BORROWED
    return package == "torchspecs" or is_borrowed or kind in (nn.ModuleList, nn.ModuleDict)


def stored_tensors(contents: Contents) -> list[Tensor]:
    """Every parameter and buffer."""
    tensors = [tensor for tensor, _ in contents["tensors"].values()]
    for layer in contents["layers"].values():
        tensors += [*layer.parameters(), *layer.buffers()]
    return tensors


def put_contents(module: nn.Module, contents: Contents) -> None:
    """Replace all of `module`'s weights, or raise if it has others than `contents`."""
    parts: dict[Path, nn.Module] = {
        tuple(filter(None, name.split("."))): part
        for name, part in module.named_modules(remove_duplicate=False)
    }
    unplaced = []
    for path, layer in contents["layers"].items():
        if path[:-1] in parts:
            parts[path[:-1]].add_module(path[-1], layer)
        elif layer.state_dict():
            unplaced.append(".".join(path))
    for path, (tensor, role) in contents["tensors"].items():
        if path[:-1] in parts:
            owner = parts[path[:-1]]
            if isinstance(owner, Movable) and path[-1] in owner.host_buffers:
                # `map_location` may have moved it, and some pickles hold it as float32.
                tensor = tensor.cpu().double()
            put_tensor(owner, path[-1], tensor, role)
        elif role != "transient":
            unplaced.append(".".join(path))
    for path, hooks in contents["hooks"].items():
        if path in parts:
            put_hooks(parts[path], hooks)
        else:
            unplaced.append(".".join(path))
    for path, training in contents["training"].items():
        if path in parts:
            parts[path].training = training
    stored = set(map(id, stored_tensors(contents)))
    unfilled = [name for name, weight in module.named_parameters() if id(weight) not in stored]
    if unplaced or unfilled:
        raise RunError(
            f"the saved {type(module).__name__} has other layers than its constructor builds:"
            f" {[*unplaced, *unfilled]!r:.200}. Open it with the torchspecs that saved it, and"
            " save its state_dict."
        )
