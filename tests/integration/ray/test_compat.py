"""What `_compat/ray.py` relies on. No Ray starts here, and every network look-up is replaced."""

import os
from importlib.resources import files
from pathlib import Path

import pytest
import ray
from ray._common.usage import usage_lib
from ray._private import ray_constants, services

import torchspecs as ts
from torchspecs._compat.ray import connected_to_ray


def during_init(monkeypatch, look):
    """What `look()` returns at the moment when Ray would start."""
    seen = []
    monkeypatch.setattr(ray, "init", lambda **_: seen.append(look()))
    with connected_to_ray("local"):
        return seen[0]


def test_a_local_ray_listens_on_loopback_only(monkeypatch):
    assert ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR == "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: "reachable")
    assert during_init(monkeypatch, services.get_node_ip_address) in ("127.0.0.1", "::1")
    assert services.get_node_ip_address() == "reachable"


def test_a_local_ray_does_not_ask_which_cloud_it_is_in(monkeypatch, tmp_path):
    config, asked = "~/ray_bootstrap_config.yaml", []
    assert (
        config in (files("ray") / "dashboard/modules/usage_stats/usage_stats_head.py").read_text()
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: asked.append(1))

    def report():
        usage_lib.get_cluster_config_to_report(str(Path(config).expanduser()))

    during_init(monkeypatch, report)
    assert not asked
    report()
    assert asked


def test_usage_reports_are_off_and_the_environment_is_restored(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    before = dict(os.environ)
    assert not during_init(monkeypatch, usage_lib.usage_stats_enabled)
    assert usage_lib.usage_stats_enabled()
    assert dict(os.environ) == before


def test_a_failed_connection_names_the_address(monkeypatch):
    def refuse():
        raise ConnectionError("refused.")

    with pytest.raises(ts.SetupError, match="cannot reach Ray at 'local': refused"):
        during_init(monkeypatch, refuse)
