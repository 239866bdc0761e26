import io
import json
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given, strategies as st

import torchspecs as ts
from torchspecs.missions.file import read_mission_file
from torchspecs.missions.parsing import MAX_BYTES

SAMPLE = Path(__file__).parents[1] / "data" / "missions-v1.yaml"
TEXT = SAMPLE.read_text(encoding="utf-8")
SETTINGS = {
    "strategy": "cycle",
    "pinned": {"agent_0": "north"},
    "missions": {
        "north": {"start": [0.0, -0.8], "goal": [0.0, 0.8]},
        "south": {"start": [0.25, 0.8], "goal": [0.25, -0.8]},
        "café": {"start": [-0.8, 0.1], "goal": [0.8, 0.1]},
    },
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("missions")

    def read(content, name="m.yaml"):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_mission_file(folder / name)

    return read


def test_a_version_1_file_reads_as_data_that_a_checkpoint_can_hold():
    stream = io.BytesIO()
    torch.save(read_mission_file(SAMPLE), stream)
    assert torch.load(io.BytesIO(stream.getvalue()), weights_only=True) == SETTINGS


def test_with_missions_takes_a_path_and_arguments_win_over_it():
    env = ts.make("vmas/navigation", n_agents=2)
    env = ts.with_missions(env, SAMPLE, strategy="fixed")
    assert [env.reset()["agents", "mission"].tolist() for _ in range(2)] == [[[0, 1]]] * 2


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (TEXT.replace("\n", "\r\n\r\n").encode("utf-8-sig"), "m.yaml"),
        (TEXT.encode("utf-16"), "m.YML"),
        (f"# Routes\n---\n{TEXT}scenarios:\n---\n", "m.txt"),
        (TEXT.replace("missions", "Missions").replace("0.1]", "1e-1]"), "m.yaml"),
        (json.dumps(SETTINGS, indent="\t").encode("utf-8-sig"), "m.JSON"),
        (json.dumps(SETTINGS).encode("utf-16"), "m.json"),
        (json.dumps(SETTINGS, indent=2), "m.yaml"),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(read, content, name):
    assert read(content, name) == SETTINGS


def test_missions_may_stand_alone_or_in_a_list(read):
    expected = {"missions": {"a": {"x": 1}, "b": {"x": 2}}}
    assert read("a: {x: 1}\nb: {x: 2}") == expected
    assert read("- {name: a, x: 1}\n- {Name: b, x: 2}") == expected
    assert read("a: &a {x: 1}\nb: {<<: *a, x: 2}") == expected


def test_names_stay_as_they_were_typed(read):
    settings = read("missions: {no: 1, 1.10: 2, 1.1: 3, 007: 010}\npinned: {a: no, b: 1.10}")
    assert settings["missions"] == {"no": 1, "1.10": 2, "1.1": 3, "007": "010"}
    assert settings["pinned"] == {"a": "no", "b": "1.10"}


def test_merged_missions_keep_their_order_and_the_earliest_value(read):
    missions = read("missions: {d: 4, <<: [{a: 1, b: 1}, {c: 2, a: 2}], b: 3}")["missions"]
    assert list(missions.items()) == [("a", 1), ("b", 3), ("c", 2), ("d", 4)]


def test_a_chain_of_repeated_merges_stays_small(read):
    chain = "".join(f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i},' * 9}]}}\n" for i in range(40))
    assert read("a0: &a0 {x: 1}\n" + chain)["missions"]["a40"] == {"x": 1}


def test_an_anchor_may_be_redefined(read):
    missions = read("a: &m {x: 1}\nb: &m {<<: *m, y: 2}\nc: *m")["missions"]
    assert missions["c"] == {"x": 1, "y": 2}


def test_a_tag_builds_no_object_and_keeps_a_scalar_as_text(read):
    missions = read("a: !!str 1\nb: !!python/object/apply:dict [2]\nc: !point {x: 3}")["missions"]
    assert missions == {"a": "1", "b": [2], "c": {"x": 3}}


def test_a_world_beside_the_file_is_stored_by_its_full_path(tmp_path):
    (tmp_path / "town").mkdir()
    (tmp_path / "m.yaml").write_text("scenarios: {s: {world: town, missions: {a: 1}}}")
    scenario = read_mission_file(tmp_path / "m.yaml")["scenarios"]["s"]
    assert scenario == {"missions": {"a": 1}, "world": str(tmp_path.resolve() / "town")}


NAMES = st.text("abcxyz019._", min_size=1, max_size=5)
POINTS = st.lists(st.floats(allow_nan=False, allow_infinity=False) | st.integers(-99, 99))


@given(st.dictionaries(NAMES, st.dictionaries(NAMES, POINTS, max_size=2), min_size=1, max_size=3))
def test_what_python_dumps_reads_back(read, missions):
    settings = {"missions": missions}
    assert read(yaml.safe_dump(settings)) == read(json.dumps(settings), "m.json") == settings


ALIASES = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))
MERGES = f"a: &a {dict.fromkeys(range(2000), 1)}\nb: [{'{<<: *a},' * 100_000}]"
REFUSALS = {
    "duplicate name 'a' in the mapping that starts on line 2": (
        "missions:\n a: 1\n a: 2",
        "m.yaml",
    ),
    "duplicate name 'a'": ('{"a": 1, "a ": 2}', "m.json"),
    "duplicate mission name 'a'": ("[{name: a}, {name: a}]", "m.yaml"),
    "missions are empty": ("# nothing yet\n", "m.yaml"),
    "Did you mean 'strategy'": ("missions: {a: 1}\nstratgy: fixed", "m.yaml"),
    "no 'missions' or 'scenarios'.*'misions'": ("misions: {a: 1}\nstrategy: fixed", "m.yaml"),
    "scenario 's' lacks the field 'missions'": ("scenarios: {s: {a: 1}}", "m.yaml"),
    "its version is 2": ("version: 2\nmissions: {a: 1}", "m.yaml"),
    "line 2.*not tabs": ("a:\n\tstart: 1", "m.yaml"),
    "Remove the ``` lines": ("```yaml\na: 1\n```", "m.yaml"),
    "not valid JSON.*line 1.*no comma": ('{"a": 1,}', "m.json"),
    "Save it as UTF-8": (TEXT.encode("cp1252"), "m.yaml"),
    "2 documents": ("a: 1\n---\nb: 2", "m.yaml"),
    "limit of 8 MiB": (b" " * (MAX_BYTES + 1), "m.yaml"),
    "limit of 32 levels": ("[" * 100_000, "m.yaml"),
    "deeper than": ("[" * 100_000, "m.json"),
    "nested deeper": ("[" * 40 + "]" * 40, "m.json"),
    "limit of 1,000,000 values": (ALIASES, "m.yaml"),
    "exceeds the limit": (MERGES, "m.yaml"),
    "nested deeper than the limit": ("- " * 100_000, "m.yaml"),
    "undefined alias 'a' at line 1": ("a: &a [*a]", "m.yaml"),
    "'<<'.*line 1 is not followed by a mapping": ("a: {<<: 3}", "m.yaml"),
    "list or mapping is used as a name": ("[a]: 1", "m.yaml"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(read, message):
    with pytest.raises(ts.TorchSpecsError, match=rf"mission file '.*m\.\w+': .*{message}"):
        read(*REFUSALS[message])


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(ts.SetupError, match="cannot be read: No such file"):
        read_mission_file(tmp_path / "m.yaml")
