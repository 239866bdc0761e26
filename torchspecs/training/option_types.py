"""What the options are made of: their checks, and the errors that a wrong value gets.

`--help` imports this module, so whatever needs torch is imported only when a value is checked.
"""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic.fields import FieldInfo

from torchspecs.errors import SetupError, TorchSpecsError, unknown_name

# A number, `(start, end)`, or `(start, end, share of the run)`.
Schedule = float | tuple[float, ...]

_MAX_LAYER_SIZE = 65_536
# Stable-Baselines3's names are too far from ours for a spelling suggestion to find the right one.
_SB3_NAMES = {
    "learning_rate": "lr",
    "total_timesteps": "frames",
    "n_envs": "num_envs",
    "n_steps": "steps",
    "batch_size": "minibatch",
    "n_epochs": "epochs",
    "gae_lambda": "lmbda",
    "clip_range": "clip",
    "ent_coef": "entropy",
    "net_arch": "hidden",
    "learning_starts": "warmup",
    "eval_freq": "eval_every",
    "n_eval_episodes": "eval_episodes",
}


class Section(BaseModel):
    """Options that belong together. A subclass's docstring is its heading in `--help`."""

    model_config = ConfigDict(frozen=True, strict=True, defer_build=True)

    def __init__(self, /, **given: object) -> None:
        """Check the options. None stands for "not given"."""
        fields = type(self).model_fields
        given = {name: value for name, value in given.items() if value is not None}
        for name in given:
            if name not in fields:
                raise SetupError(unknown_option(name, fields))
        try:
            super().__init__(**given)
        except ValidationError as report:
            problem = report.errors()[0]
            error = problem.get("ctx", {}).get("error")
            if isinstance(error, TorchSpecsError):
                raise error from error.__cause__
            name = str(problem["loc"][0])
            raise SetupError(_wrong_value(name, given[name], fields[name])) from None

    @field_validator("*", mode="before")
    @classmethod
    def _usual_spelling(cls, value: object, info: ValidationInfo) -> object:
        """NumPy's numbers count as Python's, 1e5 as a whole number, and "PPO" as "ppo"."""
        field = cls.model_fields[str(info.field_name)]
        if hasattr(value, "tolist"):
            value = value.tolist()
        if isinstance(value, str) and choices_of(field):
            return value.strip().lower()
        if isinstance(value, float) and value.is_integer() and types_of(field) == (int,):
            return int(value)
        return value


def types_of(field: FieldInfo) -> tuple[object, ...]:
    """The types that an option may have, other than None."""
    is_union = get_origin(field.annotation) in (Union, UnionType)
    types = get_args(field.annotation) if is_union else (field.annotation,)
    return tuple(each for each in types if each is not NoneType)


def choices_of(field: FieldInfo) -> list[str]:
    """The words that an option may be."""
    literals = [each for each in types_of(field) if get_origin(each) is Literal]
    return [word for each in literals for word in get_args(each) if isinstance(word, str)]


def range_of(field: FieldInfo) -> tuple[float, float]:
    """The least and the largest value of a number."""
    least = next((each.ge for each in field.metadata if hasattr(each, "ge")), -math.inf)
    most = next((each.le for each in field.metadata if hasattr(each, "le")), math.inf)
    return least, most


def unknown_option(name: str, known: Iterable[str]) -> str:
    """The message for an unknown option, with the one that was probably meant."""
    if name in _SB3_NAMES:
        return f"unknown option {name!r}. Did you mean {_SB3_NAMES[name]!r}?"
    return unknown_name("option", name, known)


def _wrong_value(name: str, value: object, field: FieldInfo) -> str:
    types = types_of(field)
    choices = choices_of(field)
    if types == (int,):
        expected = f"a whole number{_range_text(*range_of(field))}"
    elif types == (float,):
        expected = f"a number{_range_text(*range_of(field))}"
    elif bool in types:
        expected = "True or False" + "".join(f', or "{word}"' for word in choices)
    elif name == "network" and not isinstance(value, str):
        found = type(value).__name__
        return f"network is a {found}; expected one of {choices}. Pass a module as `net`."
    elif choices:
        return unknown_name(field.title or name, value, choices)
    else:
        expected = "text"
    return f"{name} is {value!r:.60}; expected {expected}."


def _range_text(least: float, most: float) -> str:
    if most < math.inf:
        return f" from {least} to {most}"
    return f" of {least} or more" if least > -math.inf else ""


def checked_by(check: Callable[[str, object], object]) -> PlainValidator:
    """Has `check(name, value)` return an option's value as it is stored, or raise."""

    def validate(value: object, info: ValidationInfo) -> object:
        return check(str(info.field_name), value)

    return PlainValidator(validate)


def schedule(least: float, most: float) -> PlainValidator:
    """The check of a `Schedule`. Its ends may go down to 0, even where a constant may not."""

    def check(name: str, value: object) -> Schedule:
        if not (callable(value) or isinstance(value, list | tuple)):
            return _number(name, value, least, most)
        if not isinstance(value, list | tuple) or len(value) not in (2, 3):
            raise SetupError(
                f"{name} is {value!r:.60}; expected a number, or a linear schedule that a run"
                " folder can store: (start, end), or (start, end, share of the run)."
            )
        ends = [_number(f"an end of {name}", end, 0, most) for end in value[:2]]
        shares = [_number(f"the share in {name}", share, 1e-9, 1) for share in value[2:]]
        return (*ends, *shares)

    return checked_by(check)


def _number(name: str, value: object, least: float, most: float) -> float:
    number = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(number, Real) or not least <= float(number) <= most:
        raise SetupError(f"{name} is {value!r:.60}; expected a number{_range_text(least, most)}.")
    return float(number)


def layer_sizes(name: str, value: object) -> tuple[int, ...]:
    """One size, or a list of at least one."""
    from torchspecs._arguments import whole_number

    sizes = value if isinstance(value, list | tuple) else [value]
    if not sizes:
        raise SetupError(f"{name} is empty; expected at least one layer size, as in (64, 64).")
    return tuple(whole_number(f"a size in {name}", size, 1, _MAX_LAYER_SIZE) for size in sizes)


def observation_keys(name: str, value: object) -> object:
    """One key, or several."""
    if not isinstance(value, Iterable):
        raise SetupError(f"{name} is {value!r:.60}; expected a key or a list of keys.")
    return _storable(name, (value,) if isinstance(value, str) else tuple(value))


def env_arguments(name: str, value: object) -> object:
    """Keyword arguments for a simulator."""
    if not isinstance(value, Mapping):
        raise SetupError(f"{name} is {value!r:.60}; expected a dict.")
    for key in ("num_envs", "seed", "device", "rule"):
        if key in value:
            raise SetupError(f"{key!r} is an argument of `train` itself; take it out of {name}.")
    return _storable(name, value)


def mission_settings(name: str, value: object) -> object:
    """The settings in a mission file, from its path, from those, or from the missions alone."""
    from torchspecs.missions.file import read_mission_file

    if isinstance(value, str | os.PathLike):
        value = read_mission_file(value)
    elif isinstance(value, Mapping) and not {"missions", "scenarios"} & set(value):
        value = {"missions": value}
    return _storable(name, value)


def mask_place(name: str, value: object) -> object:
    """As `with_mask` takes it."""
    from torchspecs.masks.discovery.request import MaskRequest

    return MaskRequest(mask=value).mask  # type: ignore[arg-type]


def opponent_name(name: str, value: object) -> str:
    """A name in its usual spelling, or the absolute path of a run."""
    from torchspecs.games.opponents.names import spelled

    return spelled(value)


def device_name(name: str, value: object) -> str:
    """A device that torch can use here."""
    from torchspecs._arguments import checked_device

    return checked_device(value)


def _storable(name: str, value: object) -> object:
    """`value` as the built-in types that load without running any code."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {_storable(name, key): _storable(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_storable(name, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    raise SetupError(
        f"{name} holds a {type(value).__name__}, which a run folder cannot store. Use numbers,"
        " strings, lists and dicts, or build the env yourself and pass it in."
    )
