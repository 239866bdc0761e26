"""The order of a game's actions, which is lost where the engine sorts its JSON keys."""

from collections.abc import Mapping, Sequence

from torchspecs.errors import SetupError, listed
from torchspecs.simulators.godot.connection import Message
from torchspecs.spec.parts import ActionPart

# The names in `get_action_space()`, for all agents or by policy name.
ActionOrder = Sequence[str] | Mapping[str, Sequence[str]]


def sorts_keys(info: Message) -> bool:
    """Whether an "env_info" message was sorted. Every plugin writes "type" first, not last."""
    return list(info) == sorted(info)


def declared_order(
    order: ActionOrder | None, policy: str, sent: list[str], *, is_sorted: bool
) -> list[str] | None:
    """One policy's action names as the game declares them; None if nothing shows that."""
    given = order.get(policy) if isinstance(order, Mapping) else order
    if given is None:
        return None if is_sorted and len(sent) > 1 else sent
    if not isinstance(given, list | tuple) or sorted(given, key=str) != sorted(sent):
        raise SetupError(
            f"action_order is {given!r:.80}; expected a list with each of {listed(sent, 12)} once,"
            " in the order of get_action_space(). If the policy names have different actions, pass"
            f" one list for each: action_order={{{policy!r}: [...], ...}}."
        )
    if not is_sorted and list(given) != sent:
        raise SetupError(
            f"action_order is {given!r:.80}, and the game declares {listed(sent, 12)}. It keeps"
            " the order of its keys, so leave action_order out."
        )
    return list(given)


def require_named_masks(parts: Sequence[ActionPart], masks: list[object]) -> None:
    """For actions of unknown order, raise if a mask can only be read in that order."""
    discrete = [part for part in parts if part.branches]
    sizes = [part.branches[0] for part in discrete]
    if len(discrete) > 1 and any(_depends_on_order(mask, sizes) for mask in masks):
        by_name = ", ".join(f'"{part.name}": [...]' for part in discrete[:12])
        raise SetupError(
            "the game sorts JSON keys, as Godot 3 and plugins before December 2023 do, so the order"
            ' of get_action_space() is lost, and its "action_mask" has no names. Pass'
            f" GodotEnv(..., action_order=[...]), with {listed([one.name for one in parts], 12)} in"
            " the order in which the game declares them. Or send the mask by action name:"
            f' "action_mask": {{{by_name}}}.'
        )


def _depends_on_order(mask: object, sizes: list[int]) -> bool:
    if not isinstance(mask, list):
        return False
    # With one list per action and no two of one length, a wrong order is an error as it is read.
    return len(set(sizes)) < len(sizes) or not all(isinstance(own, list) for own in mask)
