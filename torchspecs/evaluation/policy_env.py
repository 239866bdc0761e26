"""What a trained policy remembers of its env, and how another env is set up and checked for it."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from torchrl.envs import EnvBase, InitTracker

from torchspecs.errors import SetupError, TorchSpecsError, listed
from torchspecs.masks.discovery.request import MASK_OPTIONS
from torchspecs.masks.rules import Rules
from torchspecs.missions.env import mission_names
from torchspecs.networks.shaped.candidate import CandidateNet
from torchspecs.observations.selection import MISSIONS, selection_of
from torchspecs.policy.actor import Actor
from torchspecs.spec.batch import Key, as_path
from torchspecs.spec.differences import RESTORE_THE_ORDER, Mismatch, differences, other_groups
from torchspecs.spec.spec import Spec
from torchspecs.tasks.registry import names_code
from torchspecs.tasks.task import Task
from torchspecs.torchrl.envs.wrapped import transforms_in
from torchspecs.torchrl.masking.wrapper import is_masked
from torchspecs.torchrl.policies.base import PolicyBase, actors_by_group, actors_of, hooked_groups
from torchspecs.torchrl.spec import spec_of
from torchspecs.training.env_config import EnvConfig
from torchspecs.training.options import SELECTION, Options

# The options that a policy remembers.
_REMEMBERED = (
    *MASK_OPTIONS,
    *SELECTION,
    "missions",
    "recurrent",
    "hidden",
    "num_envs",
    "task_rule",
    "env_kwargs",
    "algorithm",
)
_ATTRIBUTE = "_trained_on"
_USE_ITS_OWN_ENV = "Evaluate it on an env like its own."
_FIXES = {
    "action_order": RESTORE_THE_ORDER,
    "agents": "For another number of agents, load the run with ts.load(run, env=env).",
    "lost_observation": (
        "Add the wrappers that the policy's own env had, such as ts.select_observations or"
        " ts.with_missions."
    ),
}
MaskFunction = Callable[[Any], Any]
# Not on the policy itself, which is pickled and copied: a function may hold a whole simulator.
_KEPT: WeakKeyDictionary[PolicyBase, tuple[Rules, MaskFunction | None]] = WeakKeyDictionary()


def remember_env_options(
    policy: PolicyBase,
    options: Options,
    task_id: str | None,
    mask_source: str | None,
    needs: Iterable[str],
    from_run: Iterable[str],
) -> None:
    """Note on a run's policy how its env was built, in built-in types that any version loads.

    `needs` names the user's code that the run had, such as "rule". `from_run` names the options
    that a run folder has chosen.
    """
    kept = {name: getattr(options, name) for name in _REMEMBERED}
    note = {"options": kept, "task": task_id, "mask_source": mask_source, "needs": list(needs)}
    setattr(policy, _ATTRIBUTE, note | {"from_run": sorted(from_run)})


def keep_rules(policy: PolicyBase, rule: Rules, mask_function: MaskFunction | None) -> None:
    """Keep the functions that `train` was given, for as long as this policy object lives."""
    if rule is not None or mask_function is not None:
        _KEPT[policy] = (rule, mask_function)


def remembered(policy: object) -> dict[str, Any]:
    """What `remember_env_options` noted; for any other policy, nothing."""
    nothing: dict[str, Any] = {"options": {}, "task": None, "mask_source": None, "needs": []}
    return vars(policy).get(_ATTRIBUTE, nothing) if isinstance(policy, PolicyBase) else nothing


def env_config_for(policy: object, task_id: str | None, source: object, device: str) -> EnvConfig:
    """Adds what the policy was trained with, less what an env already has."""
    memory = remembered(policy)
    task = source if isinstance(source, Task) else None
    options = dict(memory["options"])
    arguments = options.pop("env_kwargs", {})
    if task_id and task_id == memory["task"]:
        options["env_kwargs"] = arguments
    elif task and all(each is None or names_code(each) for each in (task_id, memory["task"])):
        options["env_kwargs"] = _taken_by(task, arguments)
    if isinstance(source, EnvBase):
        present = _options_present_in(source)
        options = {name: value for name, value in options.items() if name not in present}
    usual = {"num_envs": task.train_defaults.get("num_envs")} if task else {}
    chosen = Options.of(usual, options, {"device": device})
    spec = actors_of(policy)[0].spec if isinstance(policy, PolicyBase) else None
    return EnvConfig(
        source,
        chosen,
        quiet=bool(hooked_groups(policy)),
        one_agent=spec is not None and list(spec.groups) == [""],
        trained_names={} if spec is None else spec.mission_names,
        keeps_own_missions=task_id != memory["task"],
        from_run=frozenset(memory.get("from_run", ())),
    )


def with_kept_rules(policy: object, config: EnvConfig) -> EnvConfig:
    """`config`, with those of the policy's kept functions that its env would lack."""
    if not isinstance(policy, PolicyBase) or policy not in _KEPT:
        return config
    rule, mask_function = _KEPT[policy]
    try:
        env = replace(config, quiet=True).with_own_numbers(1, None)
    except TorchSpecsError:  # An env whose mask is in doubt is refused without them.
        return replace(config, rule=rule, mask_function=mask_function)
    spec = spec_of(env)
    kinds = {mismatch.kind for mismatch in _differences(policy, spec)}
    has_fewer_rules = any(
        len(spec.form(actor.group).rules) < len(actor.native.rules) for actor in actors_of(policy)
    )
    if has_fewer_rules or kinds & {"lost_dependent_rule", "lost_bounds", "lost_joint_mask"}:
        config = replace(config, rule=rule)
    if "lost_mask" in kinds:
        config = replace(config, mask_function=mask_function)
    if config.task:
        env.close(raise_if_closed=False)
    return config


def _options_present_in(env: EnvBase) -> set[str]:
    """The options whose wrappers `env` already has."""
    present: set[str] = set()
    if is_masked(env):
        present.update(MASK_OPTIONS)
    if any(selection_of(env)):
        present.update(SELECTION)
    if mission_names(env):
        present.add("missions")
    if transforms_in(env, InitTracker):
        present.add("recurrent")
    return present


def _taken_by(task: Task, arguments: dict[str, Any]) -> dict[str, Any]:
    """A factory has no id, and may be another: it gets the arguments that it has left open."""
    create = task.constructor() if task.constructor else None
    fixed = getattr(create, "keywords", ())
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(create).parameters  # type: ignore[arg-type]
        if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
    return {name: value for name, value in arguments.items() if name not in fixed}


def _differences(policy: PolicyBase, env: Spec) -> list[Mismatch]:
    was_function = "mask" in remembered(policy)["needs"]
    return differences(actors_of(policy)[0].spec, env, mask_was_function=was_function)


def check_policy_fits(
    policy: PolicyBase, env: EnvBase | Spec, *, has_own_memory: bool = False
) -> None:
    """Raise if `policy` cannot act in `env`, or if the env lacks a mask or rule that it had."""
    spec = spec_of(env)
    actors = actors_by_group(policy)
    if actors.keys() != spec.groups.keys():  # A view from `for_group` has fewer than its own env.
        raise _misfit(other_groups(actors, spec.groups))
    read = _read_keys(policy, spec, has_own_memory)
    for mismatch in _differences(policy, spec):
        if mismatch.key is not None:
            if mismatch.key in read:
                raise _misfit(mismatch.text, _FIXES.get(mismatch.kind, _USE_ITS_OWN_ENV))
        elif mismatch.group is not None:
            _refuse(policy, actors[mismatch.group], mismatch)


def _read_keys(policy: PolicyBase, env: Spec, has_own_memory: bool) -> set[Key]:
    """The observations that the policy's nets need from the env."""
    read: set[Key] = set()
    for actor in actors_of(policy):
        keys = set(actor.net.in_keys).difference(policy.out_keys)
        if has_own_memory and actor.memory_keys:
            keys -= {*actor.memory_keys, "is_init"}
        if actor.spec.mission_names and env.mission_names:  # They are matched by name.
            keys = {key for key in keys if as_path(key)[-1] not in MISSIONS}
        read |= keys
    return read


def _refuse(policy: PolicyBase, actor: Actor, mismatch: Mismatch) -> None:
    """Raise if this difference in an actor's actions or limits matters."""
    kind = mismatch.kind
    name = actor.group.name
    where = f" of group {name!r}" if name else ""
    if kind == "actions" and isinstance(actor.net.shaped, CandidateNet):
        raise _misfit(mismatch.text, "For more rows, load the run with ts.load(run, env=env).")
    if kind in ("action_order", "actions", "action_tensors", "agents"):
        raise _misfit(mismatch.text, _FIXES.get(kind, _USE_ITS_OWN_ENV))
    if kind == "new_dependent_rule" and not actor.dependent:
        raise _misfit(f"the env has a Dependent rule, which the policy{where} was not built for")
    if kind in ("lost_bounds", "lost_joint_mask"):
        rule = "Bounds" if kind == "lost_bounds" else "Joint"
        raise _misfit(
            f"its own env had a {rule} rule or mask{where}, which this one lacks",
            "Pass ts.with_mask(env, rule) or ts.make(task, rule=rule).",
        )
    memory = remembered(policy)
    # A hook that was given to `load` takes the place of the env's masks.
    has_new_hook = memory["options"] and actor.hooks and "mask_hook" not in memory["needs"]
    if kind in ("lost_rule", "lost_mask") and not has_new_hook:
        raise _lost_mask_error(actor, mismatch)


def _lost_mask_error(actor: Actor, mismatch: Mismatch) -> SetupError:
    where = f" for {actor.group}" if actor.group.name else ""
    harm = "so it could take illegal actions that nothing would count"
    if mismatch.kind == "lost_rule":
        names = listed(actor.native.rules, 4)
        return _misfit(
            f"its own env had a rule{where} that this one lacks ({names}), {harm}",
            "Pass ts.with_mask(env, rule) or ts.make(task, rule=rule). To play without a rule,"
            " put one in its place that allows everything:"
            f" lambda td: torch.ones_like(td[{actor.group.mask_key!r}]).",
        )
    source = f" ({mismatch.text:.200})" if mismatch.text else ""
    return _misfit(
        f"its own env had a mask{where} that this one lacks{source}, {harm}",
        "Say where it is with ts.with_mask(env, mask=...), or play without one:"
        " ts.with_mask(env, mask=False).",
    )


def _misfit(problem: str, fix: str = _USE_ITS_OWN_ENV) -> SetupError:
    return SetupError(f"the policy does not fit the env: {problem}. {fix}")
