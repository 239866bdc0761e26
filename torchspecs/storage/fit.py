"""Checks that an env has the actions, observations and limits that a run was trained with."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, cast

from torchrl.envs import EnvBase

from torchspecs._compat.python import warn_caller
from torchspecs.errors import MaskWarning, RunError
from torchspecs.masks.rules import Bounds, Dependent, Joint, Rule, Rules, rules_by_group
from torchspecs.networks.inputs import category_sizes, input_specs
from torchspecs.networks.shaped.choice import NetworkConfig
from torchspecs.networks.shaped.row_layout import RowsLayout, row_sets
from torchspecs.observations.selection import dotted
from torchspecs.spec.differences import RESTORE_THE_ORDER, Mismatch, differences
from torchspecs.spec.groups import Group
from torchspecs.spec.records import from_record
from torchspecs.spec.spec import LostLimit, Spec
from torchspecs.storage.migrations.inputs import with_trained_observations
from torchspecs.torchrl.spec import spec_of
from torchspecs.training.network_config import NetworkConfigs, stored_networks
from torchspecs.training.options import Options

Hooks = Mapping[str, Sequence[Rule]]
_KINDS: dict[str, type[Rule]] = {
    "Joint": Joint,
    "Dependent": Dependent,
    "Bounds": Bounds,
    "Rule": Rule,
}


@dataclass(frozen=True)
class Trained:
    """What some weights were trained on and with.

    Attributes:
        needs: The names of the user's code that the run had, such as "rule".
        hooks: From `record_hooks`. None if the run had hooks, and did not record their kinds.
    """

    spec: Spec
    task: str | None = None
    needs: Collection[str] = ()
    hooks: Mapping[str, Sequence[str]] | None = field(default_factory=dict)
    networks: NetworkConfigs = field(default_factory=dict)

    @classmethod
    def of(cls, content: Mapping[str, Any]) -> Self:
        """From a checkpoint."""
        return cls(
            from_record(content["specs"]),
            content["task"],
            content["needs"],
            content["hooks"],
            stored_networks(content),
        )

    def differences(self, env: Spec) -> list[Mismatch]:
        """How `env` differs, apart from the inputs that these weights never had."""
        env = with_trained_observations(env, self.spec)
        return differences(self.spec, env, mask_was_function="mask" in self.needs)


class _Limit(NamedTuple):
    kind: type[Rule]
    text: str


def record_hooks(hooks: Hooks) -> dict[str, list[str]]:
    """The kinds of each group's hooks."""
    return {
        group: [
            next(name for name, kind in _KINDS.items() if isinstance(hook, kind)) for hook in own
        ]
        for group, own in hooks.items()
    }


def turns_off_task_rule(earlier: Mapping[str, Any], options: Options) -> bool:
    """Whether the caller has asked to do without a rule that the `earlier` options had."""
    return earlier.get("task_rule", True) and not options.task_rule


def check_fit(
    content: Mapping[str, Any],
    env: EnvBase | Spec,
    mask_hook: Rules = None,
    *,
    rows_may_differ: bool = False,
    without_task_rule: bool = False,
) -> dict[str, list[LostLimit]]:
    """`require_tensors` and `require_limits`, for a checkpoint."""
    trained, spec = Trained.of(content), spec_of(env)
    require_tensors(trained, spec, rows_may_differ=rows_may_differ)
    return require_limits(trained, spec, mask_hook, without_task_rule=without_task_rule)


def require_normalizing_layers(content: Mapping[str, Any], env: EnvBase | Spec) -> None:
    """Raise if the env lacks a layer that normalised the run's observations."""
    for mismatch in Trained.of(content).differences(spec_of(env)):
        if mismatch.kind == "lost_normalizer":
            raise RunError(
                f"this run was trained on observations that {mismatch.text} had normalised, and the"
                " env has no such layer, so the policy would misread them. Pass the env with that"
                " layer and its statistics."
            )


def require_tensors(trained: Trained, env: Spec, *, rows_may_differ: bool = False) -> None:
    """Raise for other actions or observations. A group may have more agents or fewer.

    With `rows_may_differ`, a `CandidateNet` takes any number of rows.
    """
    env = with_trained_observations(env, trained.spec)
    resized = _resized_groups(trained, env)
    for mismatch in trained.differences(env):
        if mismatch.kind == "action_order":
            raise RunError(f"this run does not fit the env: {mismatch.text}. {RESTORE_THE_ORDER}")
        if rows_may_differ and mismatch.group in resized:
            continue
        if mismatch.kind in ("groups", "actions"):
            what = "actions"
        elif _changes_an_input(mismatch, trained.spec, env):
            what = "observations"
        else:
            continue
        advice = " For another number of rows, use `init` or ts.load(run, env=env)."
        raise RunError(
            f"this run does not fit the env: it was trained on {trained.task or 'an env'}, with"
            f" other {what}: {mismatch.text}.{advice if resized else _what_may_grow(trained)}"
        )


def _changes_an_input(mismatch: Mismatch, trained: Spec, env: Spec) -> bool:
    kinds = ("lost_observation", "new_observation", "observation_shape")
    if mismatch.group is None or mismatch.kind not in kinds:
        return False
    prefix = trained.groups[mismatch.group].prefix
    return mismatch.key in (*trained.offered_keys(prefix), *env.offered_keys(prefix))


def _what_may_grow(trained: Trained) -> str:
    for network in trained.networks.values():
        if network.kind == "candidates":
            sets = row_sets(cast(RowsLayout, network.layout))
            tables = [dotted(table.key) for rows in sets for table in rows.tables]
            return (
                f" Its CandidateNet takes another number of rows, if {tables} and the branches"
                f" {[at for rows in sets for at in rows.branches]} all change by that, and nothing"
                " else does. To choose what counts as rows, train with net=ts.CandidateNet(env,"
                " key=...) or with `mlp_keys`."
            )
    return ""


def _resized_groups(trained: Trained, env: Spec) -> set[str]:
    """The groups with a `CandidateNet` whose specs differ in the number of rows at most."""
    return {
        name
        for name, network in trained.networks.items()
        if network.kind == "candidates"
        and name in env.groups
        and _without_rows(trained.spec, name, network) == _without_rows(env, name, network)
    }


def _without_rows(spec: Spec, name: str, network: NetworkConfig) -> object:
    """The shapes that the net depends on, with the number of rows taken out of each."""
    sets = row_sets(cast(RowsLayout, network.layout))
    group = spec.groups[name]
    inputs = input_specs(spec, group, with_mission=True)
    shapes = {key: list(leaf.shape) for key, leaf in inputs.items()}
    branches = list(group.branches)
    try:
        for rows in sets:
            count = rows.size(inputs)
            for table in rows.tables:
                shapes[table.key][table.axis] -= count
            for at in rows.branches:
                branches[at] -= count
            if not rows.branches:  # Each row has branches of its own.
                of_one_row = branches[: len(branches) // count]
                branches = of_one_row if of_one_row * count == branches else []
    except LookupError:
        return None
    read = {key for rows in sets for key in rows.keys}
    for key in inputs.keys() - read:  # The categories of the context each have weights.
        shapes[key] += category_sizes(inputs[key])
    return shapes, branches, group.spec.continuous_size, group.action_keys


def require_limits(
    trained: Trained, env: Spec, mask_hook: Rules = None, *, without_task_rule: bool = False
) -> dict[str, list[LostLimit]]:
    """Raise if a group has lost a limit, unless a new hook of its kind stands in for it.

    Returns the lost limits that are let pass: the task's rule, where the caller has turned that
    off, and one for which an earlier checkpoint cannot show that the hook is new.
    """
    if "dependent" in trained.needs and not any(env.masking.dependent.values()):
        raise _lost_limit_error("a Dependent rule", Dependent)
    hooks = rules_by_group(mask_hook, env.groups)
    functions = {id(hook.fn) for own in hooks.values() for hook in own}
    mismatches = trained.differences(env)
    lost: dict[str, list[LostLimit]] = {}
    for name, group in env.groups.items():
        where = f" for group {name!r}" if name else ""
        for kind, text in _lost_limits(mismatches, trained.spec, env, group):
            stand_ins = sum(_stands_in(type(hook), kind) for hook in hooks[name])
            if trained.hooks is None:
                # That run had at least one hook, so a single one cannot be the rule as well.
                maybe_hooked = stand_ins > 0 and len(functions) > 1
            else:
                earlier = (_KINDS[hook] for hook in trained.hooks.get(name, ()))
                if stand_ins > sum(_stands_in(hook, kind) for hook in earlier):
                    continue
                maybe_hooked = False
            if not (maybe_hooked or without_task_rule):
                raise _lost_limit_error(text + where, kind)
            lost.setdefault(name, []).append(LostLimit(text, kind is Rule, maybe_hooked))
            if maybe_hooked:
                warn_caller(
                    f"This run was trained with {text}{where}, which the env lacks, and with hooks"
                    " that it did not record. Make sure that `mask_hook` holds those and the rule.",
                    MaskWarning,
                )
    return lost


def _lost_limits(
    mismatches: Sequence[Mismatch], trained: Spec, env: Spec, group: Group
) -> Iterator[_Limit]:
    """One of each kind. The lost masks and the rules that return masks count as one."""
    own = [mismatch for mismatch in mismatches if mismatch.group == group.name]
    texts = {mismatch.kind: mismatch.text for mismatch in own}
    if "lost_bounds" in texts:
        yield _Limit(Bounds, texts["lost_bounds"])
    if "lost_dependent_rule" in texts:
        yield _Limit(Dependent, texts["lost_dependent_rule"])
    is_set_aside = env.masking.set_aside and not trained.form(group).joint_rule
    masks = [one.text for kind in ("lost_mask", "lost_rule") for one in own if one.kind == kind]
    if "lost_joint_mask" in texts and not is_set_aside:
        yield _Limit(Joint, texts["lost_joint_mask"])
    elif masks and trained.form(group).complete:
        yield _Limit(Rule, f"a mask ({', '.join(masks):.200})")
    elif masks:
        yield _Limit(Rule, "a mask")


def _stands_in(hook: type[Rule], kind: type[Rule]) -> bool:
    if kind is Rule:
        return not issubclass(hook, Bounds)
    return issubclass(hook, Joint | Dependent if kind is Joint else kind)


def _lost_limit_error(text: str, kind: type[Rule]) -> RunError:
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
