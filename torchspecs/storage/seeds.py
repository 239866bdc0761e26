"""One experiment with several seeds: a folder that holds one run per seed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torchspecs.diagnostics.columns import GREEDY, MISSION
from torchspecs.errors import RunError, SetupError, listed
from torchspecs.spec.records import from_record
from torchspecs.storage.comparison import RETURN, differing, settings_of
from torchspecs.storage.folder import RunFolder
from torchspecs.storage.loading import recipe_of
from torchspecs.training.config import refuse_change
from torchspecs.training.options import Options, unread_by


def plan_seeds(
    out: Path, seeds: Sequence[int], arguments: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """`train`'s arguments for each seed. Whatever would stop a later seed is raised now."""
    for seed in seeds:
        Options.of({"seed": seed})
    if RunFolder(out).checkpoint.exists():
        raise RunError(
            f"{out} is a single run, and --seeds writes one run per seed below --out. Choose"
            " another folder."
        )
    plans = {seed: {**arguments, "seed": seed, "out": out / f"seed-{seed}"} for seed in seeds}
    for folder in (RunFolder(plan["out"]) for plan in plans.values()):
        with folder.claimed():  # Raises if it cannot be written, or a run is training in it.
            if not (arguments.get("resume") or arguments.get("overwrite")):
                folder.refuse_to_overwrite()
    if not arguments.get("resume"):
        return list(plans.values())
    if arguments.get("overwrite"):
        raise SetupError("--resume continues the runs, and --overwrite replaces them. Give one.")
    started = RunFolder(out).seeds()
    alike = [seed for seed in started if seed in plans] or started
    shared = _shared_options(out, alike, arguments)
    if plans.keys() - {*started}:
        _refuse_stored_code(RunFolder(out / f"seed-{alike[0]}").read(), arguments)
    for seed in plans.keys() - {*started}:
        RunFolder(plans[seed]["out"]).refuse_to_overwrite()
        # A seed that has not begun joins the others, though their flags were not repeated.
        env_kwargs = shared.get("env_kwargs", {}) | arguments.get("env_kwargs", {})
        plans[seed] = {**shared, **plans[seed], "env_kwargs": env_kwargs, "resume": False}
    return list(plans.values())


def _shared_options(out: Path, seeds: list[int], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The stored options of these seeds, which must agree where `arguments` do not replace them."""
    if not seeds:
        raise RunError(
            f"there is no run to resume below {out}. Give the --out that --seeds wrote to, or leave"
            " --resume out."
        )
    contents = [RunFolder(out / f"seed-{seed}").read() for seed in seeds]
    settings = list(map(settings_of, contents))
    for each in settings:
        refuse_change("task", each["task"], arguments["task"])
        if algorithm := arguments.get("algorithm"):
            refuse_change(
                "algorithm", each["algorithm"], Options.of({"algorithm": algorithm}).algorithm
            )
    replaced = {*arguments}
    replaced |= {f"env_kwargs.{name}" for name in arguments.get("env_kwargs", {})}
    if clashes := [name for name in differing(settings) if name not in replaced]:
        found = {seed: each.get(clashes[0]) for seed, each in zip(seeds, settings, strict=True)}
        raise RunError(
            f"the runs below {out} are not one experiment: they differ in {listed(clashes, 6)}. By"
            f" seed, {clashes[0]} is {found!r:.200}. Resume only seeds that agree, or start again"
            " with --overwrite."
        )
    return _as_arguments(contents[0], arguments)


def _refuse_stored_code(content: dict[str, Any], arguments: Mapping[str, Any]) -> None:
    """A new seed gets the stored options as if they were given, so they are checked here."""
    names = ("env_kwargs", "missions", "mask", "mask_form")
    changes = {name: arguments.get(name) for name in names}
    recipe = recipe_of({**content, "task": None}, arguments["task"], None, None, changes)
    recipe.with_own_numbers(1, None).close(raise_if_closed=False)


def _as_arguments(content: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that start a run like this one."""
    options = content["options"]
    eval_env = content["eval_env"]
    # Given outright, the options of other algorithms would draw a warning.
    unread = unread_by(options["algorithm"])
    if eval_env and "eval_env" not in arguments and (eval_env is True or ":" in eval_env):
        raise RunError(
            "these runs were evaluated on an env of your own, and opening a run never imports code"
            " that it names. Give --eval-env again."
        )
    others = {"eval_env": eval_env or None, "init": content["init"]}
    return {k: v for k, v in options.items() if k not in unread} | others


def finished_result(plan: Mapping[str, Any]) -> dict[str, Any] | None:
    """The stored scores of a seed that has ended and is asked for nothing new; otherwise None.

    Resuming it would train on past a target that it met, and so favour the earlier seeds.
    """
    if not plan.get("resume"):
        return None
    folder = RunFolder(plan["out"])
    content = folder.read()
    stored = content["options"]
    history = folder.history(content)
    given = {name: plan[name] for name in Options.model_fields if name in plan}
    given["env_kwargs"] = stored["env_kwargs"] | given.get("env_kwargs", {})
    asked = Options.of(given).record()
    if not history or RETURN not in history[-1]:
        return None
    last = history[-1]
    is_same = all(asked[name] == stored.get(name) for name in given)
    is_same &= plan.get("eval_env") in (None, content["eval_env"] or plan["task"])
    if not is_same or not (content["met_target"] or last["frames"] >= stored["frames"]):
        return None
    names = (name or "agent" for name in from_record(content["specs"]).groups)
    parts = _below(f"{RETURN}/", last)
    by_group = {name: value for name, value in parts.items() if not name.startswith(MISSION)}
    by_mission = _below(MISSION, parts)
    return {
        "mean_return": last[RETURN],
        "figures": _below(GREEDY, last),
        "return_by_group": by_group or dict.fromkeys(names, last[RETURN]),
        **({"return_by_mission": by_mission} if by_mission else {}),
        "mask_source": content["specs"]["mask_source"],
        **{name: content["progress"][name] for name in ("illegal_actions", "frames", "seconds")},
    }


def _below(prefix: str, row: Mapping[str, float]) -> dict[str, float]:
    return {name.removeprefix(prefix): v for name, v in row.items() if name.startswith(prefix)}
