"""What a group's tensors leave out of the simulator's own observations, masks and actions."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchspecs.masks.discovery.request import Found, MaskRequest
from torchspecs.masks.forms import LAYOUTS, MaskReader
from torchspecs.masks.rules import Bounds, Dependent, Joint, Rule
from torchspecs.spec.parts import ActionPart

# Sources in which True means forbidden, and that no `mask_form` describes: Unity's.
_INVERTED_BY_ADAPTERS = ("DecisionSteps.action_mask",)


class NativeForm(NamedTuple):
    """What `policy.act` needs beyond the specs. Policies and runs keep it.

    Attributes:
        agents: The simulator's names for the group's agents.
        parts: The simulator's action space, with its tuples, dtypes and starts.
        starts: The lowest value of each discrete observation that does not count from 0, by its
            path within the group.
        source: Where the simulator's own mask is, in words; None if it has none.
        form: The `mask_form` that it was read with.
        layout: The key in `LAYOUTS` that its first mask settled.
        set_aside: Whether `mask=False` was given.
        rules: The names of the env's rules that return masks.
        joint_rule: Whether one of those is a `Joint`.
        complete: False where nothing is known of where the mask came from.
        is_named: Whether `mask=` said where it is. No other place counts then.
        renumbering: Under a wrapper that renumbers the actions, the entry of the simulator's mask
            for each of the policy's choices.
        simulator_choices: The size and the start of the simulator's `Discrete` then.
        pays_the_dead: Whether an inactive agent is dead and still paid, rather than waiting.
        team: The name that the group shares with its teammates in other groups, if it has any.
        own_names: The observations that networks see, though they are named like bookkeeping.
        takes_turns: Whether one agent acts at a time.
    """

    agents: tuple[str, ...] = ()
    parts: tuple[ActionPart, ...] = ()
    starts: Mapping[tuple[str, ...], Any] = {}
    source: str | None = None
    form: str | None = None
    layout: str | None = None
    set_aside: bool = False
    rules: tuple[str, ...] = ()
    joint_rule: bool = False
    complete: bool = False
    is_named: bool = False
    renumbering: tuple[int, ...] = ()
    simulator_choices: tuple[int, int] = (0, 0)
    pays_the_dead: bool = False
    team: str | None = None
    own_names: tuple[str, ...] = ()
    takes_turns: bool = False

    @property
    def path(self) -> tuple[str, ...]:
        """The mask's place in the observation; `()` if it is elsewhere."""
        is_observed = (self.source or "").startswith(("obs[", "td["))
        return tuple(re.findall(r'\["(.*?)"\]', self.source or "")) if is_observed else ()

    def read_by(self, reader: MaskReader) -> "NativeForm":
        """With the form and the layout in which `reader` reads."""
        names = (name for name, layout in LAYOUTS.items() if layout is reader.layout)
        return self._replace(
            form=reader.form,
            layout=next(names, None),
            renumbering=reader.renumbering,
            simulator_choices=reader.simulator_choices,
        )

    def masked(self, found: Found | None, request: MaskRequest, rules: list[Rule]) -> "NativeForm":
        """With what one more `with_mask` has `found`, if it searched, and with its rules."""
        form = self
        if found is not None and request.mask is False:
            form = form._replace(source=None, form=None, layout=None, set_aside=True)
        elif found is not None:
            inverted = found.source in _INVERTED_BY_ADAPTERS
            form = form._replace(source=found.source, form="forbidden" if inverted else form.form)
            form = form._replace(is_named=form.is_named or request.mask is not None)
        masking = [rule for rule in rules if not isinstance(rule, Dependent | Bounds)]
        return form._replace(
            rules=(*form.rules, *(rule.name for rule in masking)),
            joint_rule=form.joint_rule or any(isinstance(rule, Joint) for rule in masking),
            complete=True,
        )
