"""Whether the rules of an env give the same answer when they are asked again."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from torchspecs.diagnostics.inner_masks import mask_transforms
from torchspecs.diagnostics.report import Findings
from torchspecs.masks.rules import Dependent, Rule

# A rule that lags changes its answer once and then keeps it, which a random one seldom does.
_REPEATS_AFTER_A_CHANGE = 30
_MIN_LAGS = 3


class _Repeated:
    """Stands in for a rule, and asks it more than once about each state."""

    def __init__(self, rule: Rule) -> None:
        self.__name__ = rule.name
        self.__wrapped__ = rule.fn
        self.lags = 0
        self.varies = False

    def __call__(self, td: TensorDictBase) -> object:
        first = self._ask(td)
        second = self._ask(td)
        if not self.varies and not _same(first, second):
            self.lags += 1
            later = (self._ask(td) for _ in range(_REPEATS_AFTER_A_CHANGE))
            self.varies = not all(_same(second, answer) for answer in later)
        return first

    def _ask(self, td: TensorDictBase) -> object:
        with torch.no_grad():
            return copy.deepcopy(self.__wrapped__(td))


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping | TensorDictBase):
        return all(_same(value, other[name]) for name, value in one.items())
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    equal = one == other
    return bool(equal.all() if hasattr(equal, "all") else equal)


@contextmanager
def repeating_rules(env: EnvBase, found: Findings) -> Iterator[None]:
    """Ask each rule again while the block runs, and report those whose answers differ."""
    watched: list[_Repeated] = []

    def watch(rule: Rule) -> Rule:
        if isinstance(rule, Dependent):
            return rule
        watched.append(_Repeated(rule))
        return type(rule)(watched[-1])

    with ExitStack() as restore:
        for part in mask_transforms(env):
            for mask in part.layer.masks:
                restore.callback(setattr, mask, "rules", mask.rules)
                mask.rules = [watch(rule) for rule in mask.rules]
        yield
    for rule in watched:
        name = rule.__name__
        if rule.lags >= _MIN_LAGS and not rule.varies:
            found.fault(
                "stale-mask",
                name,
                f"The rule {name!r} is stale: it answers for the state before, and for the present"
                " one only when asked again.",
                "Compute the mask from the td that the rule is given, and keep none between calls.",
            )
        elif rule.lags:
            found.warn(
                "not-repeatable",
                name,
                f"The rule {name!r} is not repeatable: it gave different masks for one state.",
                "If it is not meant to be random, compute the mask from td alone.",
            )


@contextmanager
def checks_on(env: EnvBase) -> Iterator[None]:
    """Undo `on_illegal="ignore"` for a while, since it hides empty rows."""
    with ExitStack() as restore:
        for part in mask_transforms(env):
            restore.callback(setattr, part.layer, "checked", part.layer.checked)
            part.layer.checked = True
        yield
