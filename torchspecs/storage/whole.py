"""Makes a public module pickle as versioned data and the user's own objects.

Such a pickle names none of our inner classes, which are therefore free to change. Opening it runs
the module's constructor again, and puts the stored weights in.
"""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self, SupportsIndex

from torch import nn

import torchspecs
from torchspecs._compat.module_state import rebind_hooks

if TYPE_CHECKING:
    from torchspecs.spec.spec import Spec

# The attribute that holds a module's `Built`, and the entry of a pickled state that holds our data.
BUILT = "_built"
SAVED = "torchspecs"
# While our constructor runs, the attribute that names those which a subclass had set before.
_SET_EARLIER = "_set_earlier"
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_PLAIN_TYPES = (int, float, str, tuple, list, dict)


class Built(NamedTuple):
    """What a module's constructor was given, and what it set.

    Attributes:
        names: Of its attributes and submodules.
        public: Copies of its public data, such as `out_features`, which a user may change.
    """

    spec: "Spec"
    arguments: Mapping[str, object]
    names: frozenset[str]
    public: Mapping[str, object]

    def is_users(self, name: str, value: object) -> bool:
        """Whether the user has added this attribute, or changed it."""
        if name not in self.public:
            return name not in self.names
        return type(value) is not type(self.public[name]) or value != self.public[name]


def mark_built(module: nn.Module, spec: "Spec", **arguments: object) -> None:
    """End the constructor of a `SavedWhole`. Whatever else is set on it is the user's."""
    attributes = vars(module)
    earlier = attributes.pop(_SET_EARLIER, ())
    names = frozenset([BUILT, *attributes, *dict(module.named_children())]).difference(earlier)
    public = {
        name: copy.copy(value)
        for name, value in attributes.items()
        if name in names and not name.startswith("_") and type(value) in _PLAIN_TYPES
    }
    attributes[BUILT] = Built(spec, arguments, names, public)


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

    def __init__(self) -> None:
        earlier = vars(self).keys() - _OF_EVERY_MODULE
        super().__init__()
        vars(self)[_SET_EARLIER] = earlier

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        from torchspecs.storage.pickles import saved_state  # It imports the subclasses.

        if BUILT not in vars(self):  # A network that an earlier release saved without a policy.
            return super().__reduce_ex__(protocol)
        kind = type(self)
        return blank, (kind.__name__ if kind is public_class(self) else kind,), saved_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if BUILT in state:
            super().__setstate__(state)
            return
        try:
            _restore(self, state)
        except AttributeError as error:
            if not isinstance(error.obj, nn.Module) or vars(error.obj):
                raise
            vars(self).clear()
            vars(self)[SAVED] = type(self), state
            self.__class__ = _Waiting  # type: ignore[assignment]

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        twin.__setstate__(self.__getstate__())
        rebind_hooks(twin)
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin


class _Waiting(nn.Module):
    """A `SavedWhole` that is built on its first use, since a part of it was still blank.

    That is so where a pickle starts at a user's net, which refers back to its policy.
    """

    def __getattribute__(self, name: str) -> object:
        attributes = object.__getattribute__(self, "__dict__")
        kind, state = attributes[SAVED]
        if name == "__class__":  # For `isinstance`.
            return kind
        del attributes[SAVED]
        object.__setattr__(self, "__class__", kind)
        _restore(self, state)
        return getattr(self, name)


def _restore(module: nn.Module, state: dict[str, Any]) -> None:
    # These import the subclasses of `SavedWhole`.
    if SAVED in state:
        from torchspecs.storage.pickles import restore_state

        restore_state(module, state)
    else:
        from torchspecs.storage.migrations.pickles import restore_old_state

        restore_old_state(module, state)
