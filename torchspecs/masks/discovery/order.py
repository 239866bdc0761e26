"""Masks that go by position, for a `Dict` action whose keys Gymnasium may have sorted."""

from collections import defaultdict
from collections.abc import Mapping

from torchspecs.errors import listed
from torchspecs.masks.discovery.request import Doubt, Suspect
from torchspecs.masks.layouts import Parts, branches_of, numbers
from torchspecs.spec.parts import Path


def may_be_sorted(parts: Parts, space: object) -> bool:
    """Whether the discrete parts may be in another order than they were written in."""
    keys: dict[Path, dict[str, None]] = defaultdict(dict)
    for part in (part for part in parts if part.branches):
        for depth, step in enumerate(part.path):
            if isinstance(step, str):
                keys[part.path[:depth]][step] = None
    is_sorted = any(len(own) > 1 and list(own) == sorted(own) for own in keys.values())
    return is_sorted and getattr(space, "sort_keys", True)


def doubt_of_order(
    source: str, value: object, parts: Parts, form: str | None
) -> tuple[Suspect, ...]:
    """A suspect, unless the mask has names, its lengths show the order, or `form` confirms it."""
    if isinstance(value, Mapping) or form in ("allowed", "joint"):
        return ()
    branches = branches_of(parts)
    array = numbers(value)
    is_joint = array is not None and array.shape == branches
    if (is_joint or array is None) and len(set(branches)) == len(branches):
        return ()
    names = [part.name for part in parts if part.branches]
    by_name = ", ".join(f'"{name}": [...]' for name in names[:12])
    problem = (
        f"The env's {source} has no names, and Gymnasium sorts the keys of a Dict action, so it"
        f" would be read in the order {listed(names, 12)}, which may not be the one you wrote."
    )
    fix = f"Give it by name, {{{by_name}}}."
    if form is None:
        confirmed = "joint" if is_joint else "allowed"
        fix += f' If it is in that order: ts.with_mask(env, mask_form="{confirmed}").'
    return (Suspect(Doubt.AMBIGUOUS, problem, fix),)
