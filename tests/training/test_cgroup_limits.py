"""The memory that a container or a scheduler leaves a run, read from stand-ins for its files."""

import pytest

import torchspecs as ts
from torchspecs import _memory

MB = 10**6
VERSIONS = {
    "1": ("4:memory", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    "2": ("0:", "", "memory.max", "memory.current", ""),
}


@pytest.fixture(params=VERSIONS)
def limit(request, tmp_path, monkeypatch):
    """Sets the limit of the group "job", or of "job/step", in which this process is."""
    line, controller, limit_file, usage_file, prefix = VERSIONS[request.param]
    (tmp_path / "cgroup").write_text(f"7:cpu,cpuacct:/other\n{line}:/job/step\n")
    monkeypatch.setattr(_memory, "_OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(_memory, "_CGROUP_ROOT", tmp_path)

    def write(group, most, used=0, cached=0):
        folder = tmp_path / controller / group
        folder.mkdir(parents=True, exist_ok=True)
        (folder / limit_file).write_text(f"{most}\n")
        (folder / usage_file).write_text(f"{used}\n")
        (folder / "memory.stat").write_text(f"anon 5\n{prefix}inactive_file {cached}\n")

    return write


def test_the_tightest_group_counts_and_its_page_cache_is_free(limit):
    limit("job/step", "max")
    limit("job", 50 * MB, used=40 * MB, cached=5 * MB)
    assert _memory.free_memory() == 15 * MB
    limit("job/step", 10 * MB, used=2 * MB)
    assert _memory.free_memory() == 8 * MB


def test_a_buffer_beyond_the_cgroup_is_refused(limit, tmp_path):
    limit("job", 10 * MB)
    with pytest.raises(ts.SetupError, match=r"10\.0 MB are free\. Lower `buffer_size`"):
        ts.train(
            "gym/CartPole-v1", algorithm="dqn", buffer_size=10**6, frames=1, out=tmp_path / "a"
        )
