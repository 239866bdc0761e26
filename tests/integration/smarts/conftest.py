import os
import socket
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest

from torchspecs.simulators.smarts.internals import remembered_maps

PROGRAMS = Path(sys.executable).parent


@pytest.fixture(autouse=True)
def _no_network(monkeypatch, tmp_path):
    """SMARTS picks a port before it starts SUMO, so this also proves that SUMO stays off."""

    def refuse(self, address):
        pytest.fail(f"a socket was opened for {address}")

    monkeypatch.setattr(socket.socket, "bind", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setenv("HOME", str(tmp_path))  # SMARTS makes a log folder there.
    monkeypatch.setenv("PATH", f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture(scope="session")
def build_crossing(tmp_path_factory):
    """Four arms of 100 m around (100, 100). "left0A0" leads in from the west, "A0left0" out."""

    def build(lanes, *flags):
        folder = tmp_path_factory.mktemp("crossing")
        (folder / "build").mkdir()
        command = [PROGRAMS / "netgenerate", "--grid", "--grid.number=1", *flags]
        command += ["--grid.attach-length=100", f"--default.lanenumber={lanes}", "--no-turnarounds"]
        subprocess.run([*command, "-o", folder / "map.net.xml"], check=True, capture_output=True)
        return folder

    return build


@pytest.fixture(scope="session")
def crossing(build_crossing):
    return build_crossing(3)


@pytest.fixture
def hiway(crossing):
    from smarts.core.agent_interface import AgentInterface, AgentType

    made = []

    def make(agents=3, steps=30, kind=AgentType.Laner, folder=crossing, interface=None, **kwargs):
        interface = interface or AgentInterface.from_type(kind, max_episode_steps=steps)
        interfaces = {f"car_{index}": interface for index in range(agents)}
        options = {"scenarios": [str(folder)], "agent_interfaces": interfaces, "headless": True}
        with remembered_maps():  # Only to be quick.
            env = gym.make("smarts.env:hiway-v1", **options, disable_env_checker=True, **kwargs)
        made.append(env)
        return made[-1]

    yield make
    for env in made:
        env.close()
