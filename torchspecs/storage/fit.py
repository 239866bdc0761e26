"""Checks that an env has the actions and observations that a run was trained on."""

from collections.abc import Mapping
from typing import Any

from torchrl.envs import EnvBase

from torchspecs.errors import RunError
from torchspecs.evaluation.policy_env import RESTORE_THE_ORDER, other_order
from torchspecs.masks.rules import Rules, rules_by_group
from torchspecs.networks.inputs import category_sizes, input_specs
from torchspecs.networks.shaped.row_layout import row_sets
from torchspecs.observations.selection import dotted
from torchspecs.spec.groups import Group, groups_of
from torchspecs.spec.records import from_record
from torchspecs.spec.spec import LostLimit, Spec
from torchspecs.storage.lost_limits import check_limits
from torchspecs.torchrl.spec import spec_of, tensor_spec_of
from torchspecs.training.designs import stored_designs
from torchspecs.training.options import Options
from torchspecs.training.stored_inputs import with_stored_observations


def check_fit(
    content: dict[str, Any],
    env: EnvBase,
    mask_hook: Rules = None,
    *,
    rows_may_differ: bool = False,
    without_task_rule: bool = False,
) -> dict[str, list[LostLimit]]:
    """Raise if `env` does not fit, or lacks a limit that the run had. Returns `check_limits`."""
    check_specs(content, env, rows_may_differ=rows_may_differ)
    hooks = rules_by_group(mask_hook, groups_of(env))
    return check_limits(content, env, hooks, without_task_rule=without_task_rule)


def turns_off_task_rule(earlier: Mapping[str, Any], options: Options) -> bool:
    """Whether the caller has asked to do without a rule that the `earlier` options had."""
    return earlier.get("task_rule", True) and not options.task_rule


def require_normalizing_layers(content: dict[str, Any], env: EnvBase) -> None:
    """Raise if the env lacks a layer that normalised the run's observations. It may be frozen."""
    present = {name for names in spec_of(env).preprocessing for name in names}
    for name in content["specs"].get("preprocessing", {}).get("running", ()):
        if name not in present:
            raise RunError(
                f"this run was trained on observations that {name} had normalised, and the env has"
                " no such layer, so the policy would misread them. Pass the env with that layer"
                " and its statistics."
            )


def check_specs(content: dict[str, Any], env: EnvBase, *, rows_may_differ: bool) -> None:
    """Raise for other specs. With `rows_may_differ`, a `CandidateNet` takes any number."""
    stored = from_record(content["specs"])
    spec = with_stored_observations(tensor_spec_of(env), content["specs"])
    resized = _resized_groups(content, stored, spec)
    for name, group in spec.groups.items():
        if problem := other_order(stored.groups.get(name, group), group):
            raise RunError(f"this run does not fit the env: {problem}. {RESTORE_THE_ORDER}")
    for what, describe in (("actions", _actions), ("observations", _observations)):
        had, has = (describe(one, resized if rows_may_differ else set()) for one in (stored, spec))
        if had != has:
            advice = " For another number of rows, use `init` or ts.load(run, env=env)."
            advice = advice if resized else _what_may_grow(content)
            raise RunError(
                f"this run does not fit the env: it was trained on {content['task'] or 'an env'},"
                f" with the {what} {had}, and the env has {has}.{advice}"
            )


def _what_may_grow(content: dict[str, Any]) -> str:
    for kind, layout, _ in stored_designs(content).values():
        if kind == "candidates":
            sets = row_sets(layout)
            tables = [dotted(table.key) for rows in sets for table in rows.tables]
            return (
                f" Its CandidateNet takes another number of rows, if {tables} and the branches"
                f" {[at for rows in sets for at in rows.branches]} all change by that, and nothing"
                " else does. To choose what counts as rows, train with net=ts.CandidateNet(env,"
                " key=...) or with `mlp_keys`."
            )
    return ""


def _actions(spec: Spec, skipped: set[str]) -> dict[str, Any]:
    groups = spec.groups.items()
    return {name or "agent": group.spec for name, group in groups if name not in skipped}


def _observations(spec: Spec, skipped: set[str]) -> dict[str, list[int]]:
    """One agent's shape of each observation, so that a group may have more agents or fewer."""
    return {
        dotted(key): list(spec.observation(key, group).shape)
        for name, group in spec.groups.items()
        for key in spec.offered_keys(group.prefix)
        if name not in skipped
    }


def _resized_groups(content: dict[str, Any], stored: Spec, spec: Spec) -> set[str]:
    """The groups with a `CandidateNet` whose specs differ in the number of rows at most."""
    before, now = stored.groups, spec.groups
    return {
        name
        for name, (kind, layout, _) in stored_designs(content).items()
        if kind == "candidates" and name in now
        if _without_rows(stored, before[name], layout) == _without_rows(spec, now[name], layout)
    }


def _without_rows(spec: Spec, group: Group, layout: Any) -> Any:
    """The shapes that the net depends on, with the number of rows taken out of each."""
    inputs = input_specs(spec, group, with_mission=True)
    shapes, branches = {key: list(leaf.shape) for key, leaf in inputs.items()}, list(group.branches)
    try:
        for rows in row_sets(layout):
            count = rows.size(inputs)
            for key, axis, *_ in rows.tables:
                shapes[key][axis] -= count
            for at in rows.branches:
                branches[at] -= count
            if not rows.branches:
                own = branches[: len(branches) // count]
                branches = own if own * count == branches else []
        # The categories of the context each have weights.
        read = {key for rows in row_sets(layout) for key in rows.keys}
        shapes |= {k: [*shapes[k], *category_sizes(v)] for k, v in inputs.items() if k not in read}
    except LookupError:
        return None
    return shapes, branches, group.spec.continuous_size, group.action_keys
