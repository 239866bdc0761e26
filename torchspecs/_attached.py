"""Keeps a cache with the object that it serves, but out of its copies and pickles."""

import weakref
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Slot(Generic[Value]):
    """One object's cached value."""

    def __init__(self, owner: object) -> None:
        self.owner = weakref.ref(owner)
        self.value: Value | None = None

    def __reduce__(self) -> tuple[type[tuple[()]], tuple[()]]:
        return tuple, ()


class Attached(Generic[Value]):
    """A slot per object. A weak dictionary would never free a key to which its value refers."""

    def __init__(self, name: str) -> None:
        self._name = name

    def of(self, owner: object) -> Slot[Value]:
        """The slot of this very object, and not of one that it is a shallow copy of."""
        slot = vars(owner).get(self._name)
        if not isinstance(slot, Slot) or slot.owner() is not owner:
            slot = vars(owner)[self._name] = Slot(owner)
        return slot
