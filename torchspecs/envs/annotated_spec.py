"""A spec container that carries notes, since specs are all that a worker sends back."""

from collections.abc import Callable
from typing import Any, Self

from torchrl.data import Composite


def _keeping_notes(name: str) -> Callable[..., Any]:
    def method(self: "AnnotatedSpec", *args: Any, **kwargs: Any) -> Any:
        result = getattr(Composite, name)(self, *args, **kwargs)
        return self if result is self else self.of(result, self.notes)

    return method


class AnnotatedSpec(Composite):
    """Keeps its class and `notes` through the copies that TorchRL makes of it."""

    notes: Any = None

    @classmethod
    def of(cls, spec: Composite, notes: Any) -> Self:
        """`spec`'s entries, with these notes."""
        annotated = cls(dict(spec.items()), shape=spec.shape, device=spec.device)
        annotated.notes = notes
        return annotated

    clone = _keeping_notes("clone")
    exclude = _keeping_notes("exclude")
    expand = _keeping_notes("expand")
    select = _keeping_notes("select")
    squeeze = _keeping_notes("squeeze")
    to = _keeping_notes("to")
    unsqueeze = _keeping_notes("unsqueeze")
