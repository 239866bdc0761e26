"""What a name says about being an action mask."""

import re
from functools import lru_cache
from itertools import product

_ALLOWED = ("legal", "valid", "avail", "available")
_LISTS = [f"{word}_{noun}" for word, noun in product(_ALLOWED, ("actions", "action"))]
_MASKS = [
    f"{start}_{mask}" for start, mask in product(("action", "actions", *_LISTS), ("mask", "masks"))
]
# What goes by one of these names is the mask, and says what is allowed.
CERTAIN = frozenset(get + name for get, name in product(("", "get_"), _MASKS + _LISTS))

_FORBIDDEN = "illegal|invalid|unavailable|forbidden|masked|blocked"
_LOOSE = "allowed|possible|feasible|admissible"
_ADJECTIVE = "|".join([*_ALLOWED, _LOOSE, _FORBIDDEN])
_VERB = "(get|compute|calc|calculate|find|list|make|build|generate|current|next)"
_NUMBERS = "list|ids|idx|idxs|indices|indexes|set"
_NOUN = rf"(actions|moves|(action|move)s?_({_NUMBERS}))"
_OWNER = "(agent|player|my|own|cur|curr|all|env|step)"
_START = rf"(({_VERB}|{_OWNER})_)*"
_END = r"(_(by|for|of|in|from|as|at|with|per)_\w+|_now|_array|_vector|_flat|_dict)?"
_ACTIONS = re.compile(
    rf"({_VERB}_)*({_FORBIDDEN})_(agent_)?{_NOUN}"
    # A longer name for what is forbidden is more often a tally, as "invalid_moves_per_episode" is.
    rf"|{_START}({'|'.join(_ALLOWED)}|{_LOOSE})_((agent|next)_)?{_NOUN}{_END}"
)
_MASK = re.compile(
    rf"({_VERB}_)*(({_ADJECTIVE})_)?mask(s|_fn)?"
    rf"|{_START}(({_ADJECTIVE})_)?(action|move)s?_(space_)?mask(s|_fn)?{_END}"
)


def normalised(name: object) -> str:
    """A name in lower case, with underscores between its words: "actionMask" is "action_mask"."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[- ]", "_", str(name)).lower()
    return re.sub(r"(?<=[a-z])(?=(masks?|actions)$)", "_", words)


def is_certain(name: object) -> bool:
    """Whether the field uses this name for the mask, and for nothing else."""
    return normalised(name) in CERTAIN


def suggests_actions(name: object) -> bool:
    """Whether it sounds like a list of actions, as "legal_moves" does."""
    return bool(_ACTIONS.fullmatch(normalised(name).lstrip("_")))


def suggests_mask(name: object) -> bool:
    """Whether it sounds like an action mask, as "mask" and "invalid_action_mask" do."""
    return bool(_MASK.fullmatch(normalised(name).lstrip("_")))


def is_about_actions(name: object) -> bool:
    """Whether it says more than "mask"."""
    return bool(re.search(rf"action|move|{_ADJECTIVE}", normalised(name)))


@lru_cache(maxsize=1024)
def may_name_a_mask(name: object) -> bool:
    """Whether it is certain, or sounds like a mask or a list of actions."""
    return is_certain(name) or suggests_mask(name) or suggests_actions(name)


def is_mask_of(name: object, part: str | int) -> bool:
    """Whether it means only the mask of this part of the action, as "move_mask" does of "move"."""
    own = normalised(part)
    return normalised(name) in (f"{own}_mask", f"{own}_masks", f"{own}_action_mask")


def offers_part(name: object, part: str | int) -> bool:
    """Whether it sounds like what is allowed in this part, as "valid_targets" does in "target"."""
    own = re.escape(normalised(part))
    masks = rf"(({_ADJECTIVE})_)?{own}s?_(action_)?masks?|(action_)?masks?_{own}"
    lists = rf"({_ADJECTIVE})_{own}(s|_actions|_({_NUMBERS}))"
    return bool(re.fullmatch(rf"{_START}({masks}|{lists})", normalised(name)))


def makes_something(name: object) -> bool:
    """Whether a method of this name may change the simulator."""
    return bool(re.match("_*(make|build|generate|next)_(?!legal|valid)", normalised(name)))


@lru_cache(maxsize=1024)
def could_be_mask(name: object) -> bool:
    """Whether it has a word that counts once the value has a mask's shape."""
    words = set(normalised(name).split("_"))
    is_for_inputs = words & {"pad", "padding", "attention", "attn"}
    return bool(words & {"mask", "masks", *_ADJECTIVE.split("|")} and not is_for_inputs)


def may_list_all_actions(name: object) -> bool:
    """Whether it is often a fixed list of every action, as "possible_actions" is."""
    return bool(re.search(_LOOSE, normalised(name)))


def suggests_forbidden(name: object) -> bool:
    """Whether True may well mean forbidden."""
    return bool(re.search(_FORBIDDEN, normalised(name)))
