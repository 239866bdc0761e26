"""An option is declared once, and the flags, the record and the manual follow from that."""

import re

import numpy as np
import pytest
import torch
import typer.main

import torchspecs as ts
from tests.docs_code import ROOT
from torchspecs.algorithms.registry import ALGORITHMS
from torchspecs.cli import app
from torchspecs.cli.flags import flag_of
from torchspecs.masks.forms import FORMS
from torchspecs.networks.recurrent import CELLS
from torchspecs.networks.shaped.choice import NETWORKS
from torchspecs.training.option_types import choices_of, range_of, types_of
from torchspecs.training.options import ALGORITHM_OPTIONS, Options, has_common_default, readers_of

FIELDS = Options.model_fields
KINDS = {
    (int,): "Whole number",
    (float,): "Number",
    (bool,): "True, False",
    (float, tuple[float, ...]): "[Schedule](#schedules)",
    (tuple[int, ...],): "Sizes",
    (tuple[str, ...],): "Keys",
}


def values_of(field):
    kind = "True, False" if bool in types_of(field) else KINDS.get(types_of(field))
    words = [f'`"{word}"`' for word in choices_of(field)]
    least, most = range_of(field)
    if most < np.inf:
        kind += f", {least:,} to {most:,}"
    elif least > -np.inf:
        kind += f", from {least:,}"
    return ", ".join([kind, *words] if kind else words)


def reference_row(name, field):
    is_shown = has_common_default(name) and field.default not in (None, (), {})
    default = f"`{field.default!r}`".replace("'", '"') if is_shown else ""
    readers = f" For {', '.join(readers_of(name))}." if readers_of(name) else ""
    return f"| `{name}` | {values_of(field)} | {default} | {field.description}{readers} |"


def reference_table():
    head = ["| Option | Values | Default | Meaning |", "|---|---|---|---|"]
    return "\n".join([*head, *(reference_row(*pair) for pair in FIELDS.items())]) + "\n\n"


def test_the_manual_has_the_table_that_the_declarations_give():
    if reference_table() not in (ROOT / "docs/training.md").read_text():
        pytest.fail(f"Put this table into docs/training.md:\n\n{reference_table()}")


def column(page, heading):
    """`{option: cell}` of the table of defaults that has this column."""
    tables = re.findall(r"(?:^\|.*\n)+", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    table = next(t for t in tables if t.startswith("| Option") and heading in t.splitlines()[0])
    head, _, *rows = (line.strip("|").split("|") for line in table.splitlines())
    place = next(place for place, cell in enumerate(head) if heading in cell)
    return {row[0].strip(" `"): row[place] for row in rows if row[0].strip(" `") in FIELDS}


def require_documented(cells, own_defaults):
    assert own_defaults.keys() <= cells.keys()
    options = Options.of(own_defaults)
    for name, cell in cells.items():
        numbers = re.findall(r"[\d.]+", re.sub(r",(?=\d)", "", cell))
        if numbers:
            assert list(map(float, numbers)) == np.ravel(getattr(options, name)).tolist(), name


@pytest.mark.parametrize("algorithm", [name for name in ALGORITHM_OPTIONS if name != "ppo"])
def test_the_manual_has_each_algorithms_defaults(algorithm):
    cells = column("algorithms.md", f"`{algorithm}`")
    require_documented(cells, ALGORITHM_OPTIONS[algorithm].defaults)


@pytest.mark.parametrize("network", ["mlp", "grid", "candidates"])
def test_the_manual_has_each_networks_defaults(network):
    cells = column("networks.md", f'`"{network}"`')
    require_documented(cells, ALGORITHM_OPTIONS["ppo"].network_defaults.get(network, {}))


def test_every_option_has_a_flag():
    parameters = typer.main.get_command(app).commands["train"].params
    assert {flag_of(name) for name in FIELDS} <= {flag for p in parameters for flag in p.opts}


@pytest.mark.parametrize(
    ("name", "built"),
    [
        ("algorithm", ALGORITHMS),
        ("algorithm", ALGORITHM_OPTIONS),
        ("network", NETWORKS),
        ("recurrent", CELLS),
        ("mask_form", FORMS),
    ],
)
def test_an_option_offers_what_can_be_built(name, built):
    assert choices_of(FIELDS[name]) == list(built)


def test_the_record_is_plain_data_that_reads_back():
    given = {
        "algorithm": " DQN",
        "frames": 1e5,
        "seed": np.int64(3),
        "gamma": 1,
        "tau": torch.tensor(0.5),
        "lr": np.array([0.5, 0.25]),
        "hidden": np.int32(8),
        "mlp_keys": "state",
        "device": torch.device("cpu"),
        "env_kwargs": {"goal": np.arange(2)},
    }
    record = Options(**given).record()
    expected = ["dqn", 100_000, 3, 1.0, 0.5, (0.5, 0.25), (8,), ("state",), "cpu", {"goal": [0, 1]}]
    assert repr([record[name] for name in given]) == repr(expected)
    assert Options.of(record).record() == record


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": "100"}, "frames is '100'; expected a whole number of 1 or more."),
        ({"epochs": 2.5}, "epochs is 2.5; expected a whole number from 1 to 1000."),
        ({"steps": True}, "steps is True; expected a whole number"),
        ({"target_return": np.nan}, "target_return is nan; expected a number."),
        ({"anneal": "off"}, "anneal is 'off'; expected True or False."),
        ({"central_critic": "all"}, 'expected True or False, or "agents".'),
        ({"algorithm": "qmx"}, "unknown algorithm 'qmx'. Did you mean 'qmix'?"),
        ({"network": torch.nn.Tanh()}, "Pass a module as `net`."),
        ({"hidden": []}, "expected at least one layer size"),
        ({"learning_rate": 0.1}, "unknown option 'learning_rate'. Did you mean 'lr'?"),
        ({"env_kwargs": {"seed": 1}}, "'seed' is an argument of `train` itself"),
    ],
)
def test_a_wrong_value_is_named_with_what_is_expected(options, message):
    with pytest.raises(ts.SetupError, match=re.escape(message)):
        Options(**options)


@pytest.mark.parametrize("name", FIELDS)
def test_no_option_takes_an_arbitrary_object(name):
    with pytest.raises(ts.SetupError, match=name):
        Options(**{name: object()})
