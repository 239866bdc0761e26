"""Finds the limits that a run was trained under, and that an env lacks."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torchrl.envs import EnvBase

from torchspecs._compat.python import warn_caller
from torchspecs.actions.groups import Group, groups_of
from torchspecs.actions.rules import Bounds, Dependent, Joint, Rule
from torchspecs.errors import MaskWarning, RunError
from torchspecs.masking.action_spec import mask_info
from torchspecs.masking.native_form import NativeForm
from torchspecs.policies.env_specs import LostLimit, native_forms
from torchspecs.training.runs.spec_records import env_from_record

Hooks = Mapping[str, list[Rule]]


class _Loss(NamedTuple):
    kind: type[Rule]
    text: str


def check_limits(
    content: dict[str, Any], env: EnvBase, hooks: Hooks, *, strict: bool
) -> dict[str, list[LostLimit]]:
    """Warn of each group's lost limits, and return them. A hook of its kind stands in for one.

    With `strict`, raise for any but a plain mask: only that can still be given to the policy.
    """
    if "dependent" in content["needs"] and not any(mask_info(env).dependent.values()):
        raise _misfit("a Dependent rule", Dependent)
    stored, lost = env_from_record(content["specs"], content["needs"]), {}
    before = groups_of(stored)
    for name, group in groups_of(env).items():
        where, own = f" for group {name!r}" if name else "", list[LostLimit]()
        for kind, text in _losses(content["specs"], stored, env, group) if name in before else ():
            hooked = any(_stands_in(hook, kind) for hook in hooks.get(name, ()))
            if strict and kind is not Rule and not hooked:
                raise _misfit(text + where, kind)
            # If the run had hooks too, this may be one of those.
            if not hooked or "mask_hook" in content["needs"]:
                own.append(LostLimit(text, is_mask=kind is Rule, maybe_hooked=hooked))
        if own:
            lost[name] = own
            warn_caller(
                f"This run was trained with {' and '.join(one.text for one in own)}{where}, which"
                " the env lacks, so the policy may take illegal actions. Pass the env through"
                " ts.with_mask as it was then, or pass mask=False to do without its own mask.",
                MaskWarning,
            )
    return lost


def _misfit(text: str, kind: type[Rule]) -> RunError:
    as_hook = f", or give it to the policy: ts.load(run, env=env, mask_hook=ts.{kind.__name__}(fn))"
    return RunError(
        f"this run does not fit the env: it was trained under {text}, which the env lacks. Build"
        f" the env with that rule{'' if kind is Dependent else as_hook}."
    )


def _stands_in(hook: Rule, kind: type[Rule]) -> bool:
    if kind is Rule:
        return not isinstance(hook, Bounds)
    return isinstance(hook, Joint | Dependent if kind is Joint else kind)


def _losses(record: dict[str, Any], stored: EnvBase, env: EnvBase, group: Group) -> Iterator[_Loss]:
    info = mask_info(env)
    had, has = (one.observation_spec.keys(True, True) for one in (stored, env))
    before, now = (native_forms(one).get(group.name, NativeForm()) for one in (stored, env))
    set_aside, dependent = info.search[0] is False, info.dependent.get(group.name, [])
    if group.bounds_key in had and group.bounds_key not in has:
        yield _Loss(Bounds, "a Bounds rule")
    if len(names := record.get("dependent", {}).get(group.name, [])) > len(dependent):
        yield _Loss(Dependent, f"the Dependent rule {_first_missing(names, dependent)!r}")
    lacks_joint = group.joint_key in had and group.joint_key not in has
    if lacks_joint and (before.joint_rule or not set_aside):
        yield _Loss(Joint, "a Joint rule" if before.joint_rule else "a joint mask")
        return
    if set_aside:
        return
    is_masked = group.mask_key in has and group.name not in info.unmasked
    if "mask_source" not in record:  # Format 1 does not say where a mask came from.
        if group.mask_key in had and group.name not in record["unmasked"] and not is_masked:
            yield _Loss(Rule, "a mask")
    elif record["mask_source"] and (now.complete or not is_masked):
        old, new = _sources(before), _sources(now)
        if len(old) > len(new):
            missing = [text for text in old if text not in new] or old[-1:]
            yield _Loss(Rule, f"a mask ({', '.join(missing):.200})")


def _first_missing(names: list[str], rules: list[Rule]) -> str:
    present = {rule.name for rule in rules}
    return next((name for name in names if name not in present), names[-1])


def _sources(form: NativeForm) -> list[str]:
    return [*filter(None, [form.source]), *(f"the rule {name!r}" for name in form.rules)]
