"""Makes a public module pickle as versioned data and the user's own objects.

Such a pickle names none of our inner classes, which are therefore free to change. Opening it runs
the module's constructor again, and puts the stored weights in.
"""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self, SupportsIndex

from torch import nn

import torchspecs

if TYPE_CHECKING:
    from torchspecs.spec.spec import Spec

# The attribute that holds a module's `Built`, and the entry of a pickled state that holds our data.
BUILT = "_built"
SAVED = "torchspecs"


class Built(NamedTuple):
    """What a module's constructor was given, and the names of the attributes that it set."""

    spec: "Spec"
    arguments: Mapping[str, object]
    names: frozenset[str]


def mark_built(module: nn.Module, spec: "Spec", **arguments: object) -> None:
    """End the constructor of a `SavedWhole`. Whatever is set on it afterwards is the user's."""
    names = {BUILT, *vars(module), *dict(module.named_children())}
    vars(module)[BUILT] = Built(spec, arguments, frozenset(names))


def public_class(module: object) -> type[Any]:
    """The class of ours that `module` has, or that a user's class derives from."""
    ours = (kind for kind in type(module).__mro__ if kind.__module__.startswith("torchspecs."))
    return next(kind for kind in ours if kind.__name__ in torchspecs.__all__)


def blank(kind: str | type[nn.Module]) -> nn.Module:
    """An object without state, of our class of this name or of a user's. Pickles name this."""
    cls = getattr(torchspecs, kind) if isinstance(kind, str) else kind
    return cls.__new__(cls)


class SavedWhole(nn.Module):
    """A base of the policies, `MaskHook` and the public networks. Copies keep their structure."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        from torchspecs.storage.pickles import saved_state  # It imports the subclasses.

        if BUILT not in vars(self):  # A network that an earlier release saved without a policy.
            return super().__reduce_ex__(protocol)
        kind = type(self)
        return blank, (kind.__name__ if kind is public_class(self) else kind,), saved_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if BUILT in state:
            super().__setstate__(state)
        elif SAVED in state:
            from torchspecs.storage.pickles import restore_state

            restore_state(self, state)
        else:
            from torchspecs.storage.migrations.pickles import restore_old_state

            restore_old_state(self, state)

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        twin.__setstate__(self.__getstate__())
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin
