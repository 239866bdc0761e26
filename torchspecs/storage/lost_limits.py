"""Finds the limits that a run was trained under, and that an env lacks."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torchrl.envs import EnvBase

from torchspecs._compat.python import warn_caller
from torchspecs.errors import MaskWarning, RunError
from torchspecs.evaluation.lost_rules import missing_masks
from torchspecs.masks.rules import Bounds, Dependent, Joint, Rule
from torchspecs.spec.groups import Group, groups_of
from torchspecs.spec.spec import LostLimit, Spec
from torchspecs.storage.stored_spec import stored_spec
from torchspecs.torchrl.masking.action_spec import mask_info
from torchspecs.torchrl.spec import tensor_spec_of

Hooks = Mapping[str, list[Rule]]
_KINDS = {"Joint": Joint, "Dependent": Dependent, "Bounds": Bounds, "Rule": Rule}


class _Loss(NamedTuple):
    kind: type[Rule]
    text: str


def check_limits(
    content: dict[str, Any], env: EnvBase, hooks: Hooks, *, without_task_rule: bool = False
) -> dict[str, list[LostLimit]]:
    """Raise if a group has lost a limit, unless a new hook of its kind stands in for it.

    Returns the lost limits that are let pass: the task's rule, where the caller has turned that
    off, and one for which an earlier checkpoint cannot show that the hook is new.
    """
    if "dependent" in content["needs"] and not any(mask_info(env).dependent.values()):
        raise _misfit("a Dependent rule", Dependent)
    stored = stored_spec(content)
    before = stored.groups
    given = {id(hook.fn) for some in hooks.values() for hook in some}
    lost: dict[str, list[LostLimit]] = {}
    for name, group in groups_of(env).items():
        where = f" for group {name!r}" if name else ""
        for kind, text in _losses(content, stored, env, group) if name in before else ():
            count = sum(_stands_in(type(hook), kind) for hook in hooks.get(name, ()))
            earlier = _earlier_hooks(content, name, kind)
            if earlier is not None and count > earlier:
                continue
            # That run had at least one hook, so a single one cannot be the rule as well.
            maybe_hooked = earlier is None and count > 0 and len(given) > 1
            if not (maybe_hooked or without_task_rule):
                raise _misfit(text + where, kind)
            lost.setdefault(name, []).append(LostLimit(text, kind is Rule, maybe_hooked))
            if maybe_hooked:
                warn_caller(
                    f"This run was trained with {text}{where}, which the env lacks, and with hooks"
                    " that it did not record. Make sure that `mask_hook` holds those and the rule.",
                    MaskWarning,
                )
    return lost


def record_hooks(hooks: Hooks) -> dict[str, list[str]]:
    """The kinds of each group's hooks."""
    return {
        name: [next(k for k, kind in _KINDS.items() if isinstance(hook, kind)) for hook in some]
        for name, some in hooks.items()
    }


def _earlier_hooks(content: dict[str, Any], group: str, kind: type[Rule]) -> int | None:
    """How many of the run's own hooks could pass for a rule of this kind; None if unknown."""
    if "hooks" not in content:
        return None if "mask_hook" in content["needs"] else 0
    return sum(_stands_in(_KINDS[name], kind) for name in content["hooks"].get(group, ()))


def _misfit(text: str, kind: type[Rule]) -> RunError:
    problem = f"this run does not fit the env: it was trained under {text}, which the env lacks."
    if kind is Rule:
        return RunError(
            f"{problem} The policy would take illegal actions. Give the env what it had then, with"
            " `rule` or `mask`, or give the rule to the policy as one more `mask_hook`. To do"
            " without the env's own mask, pass mask=False; in place of a rule, pass one that allows"
            " every action."
        )
    as_hook = f", or give it to the policy: ts.load(run, env=env, mask_hook=ts.{kind.__name__}(fn))"
    return RunError(
        f"{problem} Build the env with that rule{'' if kind is Dependent else as_hook}."
    )


def _stands_in(hook: type[Rule], kind: type[Rule]) -> bool:
    if kind is Rule:
        return not issubclass(hook, Bounds)
    return issubclass(hook, Joint | Dependent if kind is Joint else kind)


def _losses(content: dict[str, Any], stored: Spec, env: EnvBase, group: Group) -> Iterator[_Loss]:
    record = content["specs"]
    info = mask_info(env)
    had, has = (one.observation_spec.keys(True, True) for one in (stored, env))
    before, now = (tensor_spec_of(one).form(group) for one in (stored, env))
    set_aside, dependent = info.search[0] is False, info.dependent.get(group.name, [])
    if group.bounds_key in had and group.bounds_key not in has:
        yield _Loss(Bounds, "a Bounds rule")
    if len(names := record.get("dependent", {}).get(group.name, [])) > len(dependent):
        yield _Loss(Dependent, f"the Dependent rule {_first_missing(names, dependent)!r}")
    lacks_joint = group.joint_key in had and group.joint_key not in has
    if lacks_joint and (before.joint_rule or not set_aside):
        yield _Loss(Joint, "a Joint rule" if before.joint_rule else "a joint mask")
        return
    is_masked = group.mask_key in has and group.name not in info.unmasked
    if "mask_source" not in record:  # Format 1 does not say where a mask came from.
        was_masked = group.mask_key in had and group.name not in record["unmasked"]
        if was_masked and not is_masked and (before.rules or not set_aside):
            yield _Loss(Rule, "a mask")
    elif now.complete or not is_masked:
        missing = missing_masks(before, now, env, content["needs"])
        if missing:
            yield _Loss(Rule, f"a mask ({', '.join(missing):.200})")


def _first_missing(names: list[str], rules: list[Rule]) -> str:
    present = {rule.name for rule in rules}
    return next((name for name in names if name not in present), names[-1])
