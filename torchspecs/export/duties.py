"""What training had and a model cannot hold: the game must do it, or the export is refused."""

from collections.abc import Iterator
from typing import NamedTuple

from torchspecs.errors import ExportError
from torchspecs.export.targets.base import Target
from torchspecs.observations.selection import MISSIONS


class Duty(NamedTuple):
    """A sentence on what the game must do. `is_python_code`: in training, Python did that."""

    text: str
    is_python_code: bool = True


def refuse_dropped_limits(target: Target) -> None:
    """Raise for what neither the model nor the game could apply."""
    actor = target.ports.actor
    for name in actor.env.preprocessing.running:
        raise ExportError(
            f"the policy takes observations that the env's {name} has normalised, by running"
            " statistics that are not in the policy, so the model would misread the game's. Train"
            " without that layer: `normalize` keeps the statistics in the policy. Or freeze the"
            " layer (.freeze(), or update_running_mean = False), load the weights for that env, as"
            " with ts.load(run, env=env), and have the game apply the same statistics."
        )
    for lost in actor.env.lost_limits.get(actor.group.name, ()):
        if not (lost.maybe_hooked or (lost.is_mask and _takes_mask(target))):
            raise ExportError(
                f"the run was trained with {lost.text}, and loaded on an env without it, so the"
                f" {target.settings.target} model would have no input for that. Load the run on an"
                " env like its own, or with no `env` (no --task)."
            )


def duties(target: Target) -> Iterator[Duty]:
    """What the game must do for the model to act as the policy did."""
    actor = target.ports.actor
    yield from _of_limits(target)
    if names := ", ".join(actor.env.preprocessing.observations):
        yield Duty(f"The model does not hold {names}: the game must do that to its observations.")
    if names := ", ".join(actor.env.preprocessing.actions):
        yield Duty(f"The model does not hold {names}: the game must do that to the actions.")
    if inputs := [p.name for p in target.inputs if p.name in MISSIONS]:
        known = {name: pair[: len(inputs)] for name, pair in actor.env.missions.items()}
        shown = (f"{name} is {', '.join(map(str, pair))}" for name, pair in known.items())
        text = f"The game must send the index of the {' and the '.join(sorted(inputs))}"
        yield Duty(
            f"{text}: {'; '.join(shown):.300}." if known else f"{text}.", is_python_code=False
        )
    for part in (part for part in actor.native.parts if part.start):
        text = f"Choices count from 0: the game must add {list(part.start)} to {part.name!r}."
        yield Duty(text, is_python_code=False)
    for path, start in actor.native.starts.items():
        text = f"Categories count from 0: the game must subtract {start} from {'.'.join(path)!r}."
        yield Duty(text, is_python_code=False)


def _of_limits(target: Target) -> Iterator[Duty]:
    actor, group = target.ports.actor, target.ports.group
    native, limits = actor.native, {port.key: port.name for port in target.ports.of("limit")}
    lost = actor.env.lost_limits.get(group.name, ())
    if _takes_mask(target):
        inputs = [target.mask_input, *filter(None, [limits.get(group.joint_key)])]
        send = f"send it in {' and '.join(map(repr, inputs))}, 1 where allowed"
        # An early run has no names for its rules.
        absent = [
            f"the rule {name!r}" if native.complete else "the run's rule" for name in native.rules
        ]
        absent += [one.text for one in lost if one.is_mask and not one.maybe_hooked]
        if absent:
            own = f", combined with its own mask ({native.source})" if native.source else ""
            rules = " or ".join(absent)
            text = f"The model does not hold {rules}: the game must compute that{own}, and {send}."
            yield Duty(text)
        elif native.source or (not (native.complete or actor.unmasked) and _env_has_mask(target)):
            source = native.source or "with any rule that narrowed it"
            text = f"The env's mask ({source}) is an input: the game must {send}."
            yield Duty(text, is_python_code=source.startswith("function "))
    if name := limits.get(group.bounds_key):
        yield Duty(
            "The model does not hold the env's Bounds rule: the game must compute it, and send"
            f" (low, high) in {name!r}."
        )
    for one in (one for one in lost if one.maybe_hooked):
        yield Duty(
            f"The run was trained with {one.text}, which its env now lacks. The model holds that"
            " only if one of its hooks does the same."
        )


def _takes_mask(target: Target) -> bool:
    return any(port.role == "mask" for port in target.inputs)


def _env_has_mask(target: Target) -> bool:
    return target.ports.group.mask_key in target.ports.actor.env.observation_spec.keys(True, True)
