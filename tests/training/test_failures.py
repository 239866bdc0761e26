"""No finished update is lost, and a failure names its cause."""

import csv
import os
import resource
import shutil
import signal
import zipfile
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, strategies as st
from torch import nn

import torchspecs as ts
from tests.training.tasks import QUICK, Doors
from tests.training.test_runs import same_weights
from torchspecs.storage.folder import RunFolder
from torchspecs.storage.metrics import MetricsFile

DRAWS_CURVES = True
BATCH = QUICK["num_envs"] * QUICK["steps"]


@pytest.fixture
def train(tmp_path):
    return lambda task=Doors, **options: ts.train(task, **{**QUICK, "out": tmp_path, **options})


def saved_frames(run):
    frames = RunFolder(run).read()["progress"]["frames"]
    assert [row["frames"] for row in RunFolder(run).history()] == [*range(BATCH, frames + 1, BATCH)]
    return frames


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_in_an_update_waits_for_it_and_the_run_is_saved(train, tmp_path, number):
    net, calls = nn.Linear(1, 30), iter(range(1, 100))
    net.weight.register_hook(lambda _: signal.raise_signal(number) if next(calls) == 5 else None)
    default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    before = signal.signal(number, default)
    try:
        with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit) as stop:
            train(net=net, frames=10**6, epochs=2)
    finally:
        assert signal.signal(number, before) == default
    assert number == signal.SIGINT or stop.value.code == 128 + number
    assert (saved_frames(tmp_path), next(calls)) == (3 * BATCH, 7)


def test_a_signal_that_the_program_ignores_does_not_end_the_run(train):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train(callback=lambda _: signal.raise_signal(signal.SIGHUP)).frames == 2 * BATCH
    finally:
        signal.signal(signal.SIGHUP, before)


class Fragile(Doors):
    def __init__(self, steps):
        super().__init__()
        self.left = steps

    def step(self, action):
        self.left -= 1
        if self.left < 0:
            raise OverflowError("the simulator broke")
        return super().step(action)


@pytest.mark.parametrize(
    ("options", "batches"),
    [({"task": lambda: Fragile(35)}, 4), ({"eval_env": Fragile(0)}, 1)],
    ids=["in training", "in the first evaluation"],
)
def test_the_envs_own_error_comes_through_with_every_update_saved(
    train, tmp_path, options, batches
):
    with pytest.raises(OverflowError, match="the simulator broke") as error:
        train(frames=10**6, **options)
    assert saved_frames(tmp_path) == batches * BATCH
    assert str(tmp_path) in error.value.__notes__[0]


def test_a_callbacks_error_comes_through_with_every_update_saved(train, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(frames=10**6, callback=lambda now: 1 / (now.frames - 3 * BATCH))
    assert saved_frames(tmp_path) == 3 * BATCH


@pytest.mark.parametrize("options", [{}, {"overwrite": True}, {"resume": True}])
def test_a_second_run_in_one_folder_is_refused(train, tmp_path, options):
    def intrude(now):
        with pytest.raises(ts.RunError, match="another run is training"):
            train(**options)

    assert train(callback=intrude).frames == saved_frames(tmp_path)


@contextmanager
def files_limited_to(size):
    """Writes then fail part way, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("how", ["resume", "overwrite"])
def test_a_full_disk_is_named_and_the_last_checkpoint_stays(train, tmp_path, how):
    first, files = train(hidden=(256, 256)), sorted(os.listdir(tmp_path))
    with pytest.raises(ts.RunError, match=r"cannot write.*too large"), files_limited_to(200_000):
        train(frames=4 * BATCH, hidden=(256, 256), **{how: True})
    assert same_weights(ts.load(tmp_path), first.policy)
    assert (saved_frames(tmp_path), sorted(os.listdir(tmp_path))) == (first.frames, files)


@pytest.fixture(scope="module")
def small_run(tmp_path_factory):
    result = ts.train(Doors, hidden=2, out=tmp_path_factory.mktemp("run"), **QUICK)
    return result.out, RunFolder(result.out).read()


def test_any_flipped_bit_in_an_entrys_headers_is_refused_or_harmless(small_run, tmp_path):
    run, expected = small_run
    content = (run / "checkpoint.pt").read_bytes()
    entry = next(e for e in zipfile.ZipFile(run / "checkpoint.pt").infolist() if "/0" in e.filename)
    central, refused = content.rindex(entry.filename.encode()) - 46, 0
    places = [*range(entry.header_offset, entry.header_offset + 30), *range(central, central + 46)]
    for place in [*places, *range(len(content) - 98, len(content), 3)]:
        damaged = bytearray(content)
        damaged[place] ^= 0x10
        (tmp_path / "checkpoint.pt").write_bytes(damaged)
        try:
            torch.testing.assert_close(RunFolder(tmp_path).read()["policy"], expected["policy"])
        except ts.RunError:
            refused += 1
    assert refused > 20


def test_a_resume_clears_what_a_killed_save_left(small_run, tmp_path, train):
    shutil.copytree(small_run[0], tmp_path, dirs_exist_ok=True)
    for name in (".checkpoint-0123abcd.pt", ".metrics-0123abcd.csv", ".lock", ".notes.pt"):
        (tmp_path / name).write_text("half")
    with (tmp_path / "metrics.csv").open("a") as table:
        table.write("192,0.1,0.5\r\n25")
    train(resume=True, frames=4 * BATCH)
    assert saved_frames(tmp_path) == 4 * BATCH
    assert [file.name for file in tmp_path.glob(".*")] == [".notes.pt"]


def test_metrics_that_a_spreadsheet_saved_resume_and_broken_ones_are_named(
    small_run, tmp_path, train
):
    metrics = shutil.copytree(small_run[0], tmp_path, dirs_exist_ok=True) / "metrics.csv"
    text = metrics.read_text()
    metrics.write_text(text.replace("64,", "many,", 1))
    with pytest.raises(ts.RunError, match=r"cannot read .*metrics\.csv: in line 2"):
        train(resume=True)
    metrics.write_text("\ufeff" + text.replace("\n", "\n,,\n\n"))
    assert train(resume=True, frames=3 * BATCH).frames == saved_frames(tmp_path)


def test_a_save_writes_only_the_new_rows(train, tmp_path):
    file, rows = MetricsFile(tmp_path / "long.csv"), [{"frames": n} for n in range(1, 100)]
    file.write(rows)
    rows[0] = None  # It cannot be written again.
    file.write([*rows, {"frames": 100}])
    assert len(file.read(100)) == 100
    sizes = [
        (train(frames=n * BATCH, overwrite=True).out / "checkpoint.pt").stat().st_size
        for n in (4, 24)
    ]
    assert sizes[0] == sizes[1]


NAMES = st.text(st.sampled_from("=+-@'\t\r\n ,\"北a"), min_size=1, max_size=4)


@given(names=st.lists(NAMES, min_size=1, max_size=3, unique=True))
def test_names_stay_text_in_the_metrics_and_are_read_back(tmp_path_factory, names):
    file, rows = MetricsFile(tmp_path_factory.mktemp("run") / "metrics.csv"), []
    for number, name in enumerate(names):
        rows.append({"frames": number + 1, name: -0.1 * number})
        file.write(rows)
    assert file.read(len(rows)) == rows
    with file.path.open(newline="", encoding="utf-8") as table:
        assert not any(name.lstrip()[0] in "=+-@" for name in next(csv.reader(table)))
