"""Families whose simulator takes seconds to import."""

import subprocess
import sys

import pytest

import torchspecs as ts
from torchspecs._compat.source import registry_names
from torchspecs.errors import MissingExtraError


@pytest.mark.parametrize(
    ("package", "task", "steps"),
    [
        ("rl4co", "rl4co/tsp", r"\.\[rl4co\]"),
        ("envpool", "envpool/Snake-v1", r"\.\[envpool\]"),
        ("jaxmarl", "smax/3m", r"\[smax\].*--no-deps jaxmarl"),
    ],
)
def test_a_missing_simulator_is_not_listed_and_gives_its_install_steps(
    package, task, steps, monkeypatch
):
    monkeypatch.setitem(sys.modules, package, None)
    assert task not in ts.list_tasks()
    with pytest.raises(MissingExtraError, match=steps):
        ts.make(task)


@pytest.mark.parametrize(
    ("source", "imported"),
    [
        ("{'a': int, 'b': str}", False),
        ("sorted(['b', 'a'])", False),
        ("dict(a=int, b=str)", True),
        ("{'a': int, **{'b': str}}", True),
        ("{'a': int, 'B'.lower(): str}", True),
    ],
)
def test_a_registry_is_imported_only_if_its_names_are_not_written_out(
    source, imported, tmp_path, monkeypatch
):
    (tmp_path / "slow_simulator").mkdir()
    (tmp_path / "slow_simulator/__init__.py").write_text(f"ENVS = {source}")
    monkeypatch.syspath_prepend(tmp_path)
    assert registry_names("slow_simulator", "ENVS", "slow") == ["a", "b"]
    assert (sys.modules.pop("slow_simulator", None) is not None) == imported


def test_the_list_of_tasks_needs_no_torch_and_has_every_vmas_scenario():
    vmas = pytest.importorskip("vmas")
    code = "import sys; sys.modules['torch'] = None; from torchspecs.cli import main; main()"
    listed = subprocess.check_output([sys.executable, "-c", code, "list"], text=True).split()
    scenarios = {*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios}
    assert {task[5:] for task in listed if task.startswith("vmas/")} == scenarios
    assert {"demo/skirmish", "gym/Taxi-v4"} <= set(listed)
