"""What a trained policy remembers of its env, and how another env is set up and checked for it."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from torchrl.envs import EnvBase, InitTracker

from torchspecs.errors import SetupError, TorchSpecsError, listed
from torchspecs.evaluation.lost_rules import (
    has_fewer_rules,
    lacks_a_rule,
    lacks_the_mask,
    lost_limit_key,
)
from torchspecs.masks.discovery.request import MASK_OPTIONS
from torchspecs.masks.rules import Rules
from torchspecs.missions.env import mission_names
from torchspecs.missions.numbering import MissionNames
from torchspecs.networks.inputs import category_sizes
from torchspecs.networks.shaped.candidate import CandidateNet
from torchspecs.observations.selection import MISSIONS, dotted, selection_of
from torchspecs.policy.actor import Actor
from torchspecs.policy.base import PolicyBase, actors_by_group, actors_of, hooked_groups
from torchspecs.spec.batch import as_path
from torchspecs.spec.groups import Group, groups_of
from torchspecs.tasks.registry import names_code
from torchspecs.tasks.task import Task
from torchspecs.torchrl.envs.wrapped import transforms_in
from torchspecs.torchrl.masking.action_spec import mask_info
from torchspecs.torchrl.masking.wrapper import is_masked
from torchspecs.torchrl.spec import tensor_spec_of
from torchspecs.training.env_config import EnvConfig
from torchspecs.training.options import SELECTION, Options

_OF_THE_ENV = (
    *(*MASK_OPTIONS, *SELECTION, "missions", "recurrent", "hidden"),
    *("num_envs", "task_rule", "env_kwargs"),
)
_ATTRIBUTE = "_trained_on"
RESTORE_THE_ORDER = "Have the env declare them in the order of the training."
MaskFunction = Callable[[Any], Any]
# Not on the policy itself, which is pickled and copied: a function may hold a whole simulator.
_KEPT: WeakKeyDictionary[PolicyBase, tuple[Rules, MaskFunction | None]] = WeakKeyDictionary()


def remember_env_options(
    policy: PolicyBase,
    options: Options,
    task_id: str | None,
    mask_source: str | None,
    needs: Iterable[str] = (),
) -> None:
    """Note on a run's policy how its env was built, in built-in types that any version loads.

    `needs` names the user's code that the run had, such as "rule".
    """
    kept = {name: getattr(options, name) for name in (*_OF_THE_ENV, "algorithm")}
    note = {"options": kept, "task": task_id, "mask_source": mask_source, "needs": list(needs)}
    setattr(policy, _ATTRIBUTE, note)


def keep_rules(policy: PolicyBase, rule: Rules, mask_function: MaskFunction | None) -> None:
    """Keep the functions that `train` was given, for as long as this policy object lives."""
    if rule is not None or mask_function is not None:
        _KEPT[policy] = (rule, mask_function)


def remembered(policy: Any) -> dict[str, Any]:
    """What `remember_env_options` noted; for any other policy, nothing."""
    nothing: dict[str, Any] = {"options": {}, "task": None, "mask_source": None, "needs": []}
    return vars(policy).get(_ATTRIBUTE, nothing) if isinstance(policy, PolicyBase) else nothing


def recipe_for(policy: Any, task_id: str | None, source: Any, device: str) -> EnvConfig:
    """The recipe that adds what the policy was trained with, less what an env already has."""
    memory, task = remembered(policy), source if isinstance(source, Task) else None
    options = dict(memory["options"])
    arguments = options.pop("env_kwargs", {})
    if task_id and task_id == memory["task"]:
        options["env_kwargs"] = arguments
    elif task and all(each is None or names_code(each) for each in (task_id, memory["task"])):
        options["env_kwargs"] = _taken_by(task, arguments)
    if isinstance(env := source, EnvBase):
        present = [
            *(MASK_OPTIONS if is_masked(env) else ()),
            *(SELECTION if any(selection_of(env)) else ()),
            *(["missions"] if mission_names(env) else ()),
            *(["recurrent"] if transforms_in(env, InitTracker) else ()),
        ]
        options = {name: value for name, value in options.items() if name not in present}
    usual = {"num_envs": task.train_defaults.get("num_envs")} if task else {}
    chosen = Options.of(usual, options, {"device": device})
    is_ours = isinstance(policy, PolicyBase)
    one_agent = is_ours and [actor.group.name for actor in actors_of(policy)] == [""]
    return EnvConfig(
        source,
        chosen,
        quiet=bool(hooked_groups(policy)),
        one_agent=one_agent,
        trained_names=_trained_names(policy) if is_ours else {},
        keeps_own_missions=task_id != memory["task"],
        from_run=frozenset(memory.get("from_run", ())),
    )


def with_kept_rules(policy: Any, recipe: EnvConfig) -> EnvConfig:
    """`recipe`, with those of the policy's kept functions that its env would lack."""
    if not isinstance(policy, PolicyBase) or policy not in _KEPT:
        return recipe
    rule, mask_function = _KEPT[policy]
    try:
        env = replace(recipe, quiet=True).with_own_numbers(1, None)
    except TorchSpecsError:  # An env whose mask is in doubt is refused without them.
        return replace(recipe, rule=rule, mask_function=mask_function)
    needs = remembered(policy)["needs"]
    groups = groups_of(env)
    for actor in actors_of(policy):
        if actor.group.name not in groups:
            continue
        lacks_dependent = actor.dependent and not mask_info(env).dependent.get(actor.group.name)
        if lacks_dependent or lost_limit_key(actor, env) or has_fewer_rules(actor, env):
            recipe = replace(recipe, rule=rule)
        if lacks_the_mask(actor, env, needs):
            recipe = replace(recipe, mask_function=mask_function)
    if recipe.task:
        env.close(raise_if_closed=False)
    return recipe


def _trained_names(policy: PolicyBase) -> MissionNames:
    return actors_of(policy)[0].spec.mission_names


def _taken_by(task: Task, arguments: dict[str, Any]) -> dict[str, Any]:
    """A factory has no id, and may be another: it gets the arguments that it has left open."""
    create = task.constructor() if task.constructor else None
    fixed = getattr(create, "keywords", ())
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(create).parameters  # type: ignore[arg-type]
        if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
    return {name: value for name, value in arguments.items() if name not in fixed}


def check_policy_fits(policy: PolicyBase, env: EnvBase, *, has_own_memory: bool = False) -> None:
    """Raise if `policy` cannot act in `env`, or if the env lacks a mask or rule that it had."""
    actors, groups = actors_by_group(policy), groups_of(env)
    if actors.keys() != groups.keys():
        raise _misfit(f"it acts for {_groups(actors)}, and the env has {_groups(groups)}")
    for name, actor in actors.items():
        ours, theirs, where = actor.group, groups[name], f" of group {name!r}" if name else ""
        if swapped := other_order(ours, theirs):
            raise _misfit(swapped, RESTORE_THE_ORDER)
        if ours.spec != theirs.spec:
            problem = f"its actions{where} are {ours.spec}, and the env's are {theirs.spec}"
            if isinstance(actor.net.shaped, CandidateNet):
                raise _misfit(problem, "For more rows, load the run with ts.load(run, env=env).")
            raise _misfit(problem)
        if ours.action_keys != theirs.action_keys:
            raise _misfit(f"it writes {ours.action_keys}, and the env reads {theirs.action_keys}")
        for key in ours.action_keys if ours.agent_shape == theirs.agent_shape else ():
            had, has = (one.action_spec[key].shape for one in (actor.spec, tensor_spec_of(env)))
            if had != has:
                raise _misfit(
                    f"it writes {dotted(key)!r} in the shape {list(had)}, and the env takes"
                    f" {list(has)}. One of them is one-hot, as TorchRL's wrappers are by default"
                )
        if ours.agent_shape != theirs.agent_shape:
            raise _misfit(
                f"the agents{where} have the shape {list(ours.agent_shape)} in the policy, and"
                f" {list(theirs.agent_shape)} in the env",
                "For another number of agents, load the run with ts.load(run, env=env).",
            )
        if mask_info(env).dependent.get(name) and not actor.dependent:
            raise _misfit(
                f"the env has a Dependent rule, which the policy{where} was not built for"
            )
        if kind := lost_limit_key(actor, env):
            raise _misfit(
                f"its own env had a {kind} rule or mask{where}, which this one lacks",
                "Pass ts.with_mask(env, rule) or ts.make(task, rule=rule).",
            )
        kept = [*actor.memory_keys, "is_init"] if has_own_memory and actor.memory_keys else []
        _check_inputs(policy, actor, env, [*policy.out_keys, *kept])
        _refuse_a_lost_mask(policy, actor, env)


def other_order(trained: Group, now: Group) -> str | None:
    """Say so if the same named actions have changed places, which equal sizes would hide."""
    had, has = ([part.name for part in group.parts if part.branches] for group in (trained, now))
    if had == has:
        had, has = ([p.name for p in group.parts if not p.branches] for group in (trained, now))
    if had == has or sorted(had) != sorted(has):
        return None
    return f"its actions are in the order {had}, and the env's in the order {has}"


def _misfit(problem: str, fix: str = "Evaluate it on an env like its own.") -> SetupError:
    return SetupError(f"the policy does not fit the env: {problem}. {fix}")


def _groups(names: Any) -> str:
    return "a single agent" if list(names) == [""] else f"the groups {listed(list(names), 8)}"


def _check_inputs(policy: PolicyBase, actor: Actor, env: EnvBase, supplied: list[Any]) -> None:
    group, known = actor.group, actor.spec.observation_spec.keys(True, True)
    present = env.observation_spec.keys(True, True)
    for key in (key for key in actor.net.in_keys if key in known and key not in supplied):
        if as_path(key)[-1] in MISSIONS and _trained_names(policy) and mission_names(env):
            continue  # They are matched by name.
        if key not in present:
            offered = [dotted(other) for other in tensor_spec_of(env).offered_keys(group.prefix)]
            raise _misfit(
                f"it reads {dotted(key)!r}, and the env has {listed(offered, 8)}",
                "Add the wrappers that the policy's own env had, such as ts.select_observations or"
                " ts.with_missions.",
            )
        owner = group if as_path(key)[: len(group.prefix)] == group.prefix else None
        had, has = (one.observation(key, owner) for one in (actor.spec, tensor_spec_of(env)))
        if had.shape != has.shape:
            raise _misfit(
                f"it takes {dotted(key)!r} in the shape {list(had.shape)}, and the env gives"
                f" {list(has.shape)}"
            )
        sizes = category_sizes(had), category_sizes(has)
        if any(new > old for old, new in zip(*sizes, strict=False)):
            raise _misfit(
                f"it knows {max(sizes[0])} values of {dotted(key)!r}, and the env has"
                f" {max(sizes[1])}"
            )


def _refuse_a_lost_mask(policy: PolicyBase, actor: Actor, env: EnvBase) -> None:
    memory = remembered(policy)
    needs = memory["needs"]
    if memory["options"] and actor.hooks and "mask_hook" not in needs:
        return  # It was given to `load`, to take the place of the env's limits.
    where = f" for {actor.group}" if actor.group.name else ""
    harm = "so it could take illegal actions that nothing would count"
    if lacks_a_rule(actor, env, needs):
        names = f" ({listed(actor.native.rules, 4)})" if actor.native.rules else ""
        raise _misfit(
            f"its own env had a rule{where} that this one lacks{names}, {harm}",
            "Pass ts.with_mask(env, rule) or ts.make(task, rule=rule). To play without a rule,"
            " put one in its place that allows everything:"
            f" lambda td: torch.ones_like(td[{actor.group.mask_key!r}]).",
        )
    if lacks_the_mask(actor, env, needs):
        source = f" ({actor.native.source:.200})" if actor.native.source else ""
        raise _misfit(
            f"its own env had a mask{where} that this one lacks{source}, {harm}",
            "Say where it is with ts.with_mask(env, mask=...), or play without one:"
            " ts.with_mask(env, mask=False).",
        )
