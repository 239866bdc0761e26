"""Games that misbehave, each a stand-in on a loopback port of the test's own."""

import os
import socket
import sys
import time

import pytest

import torchspecs as ts
from tests.godot_game import Controller, Game, framed, free_port
from torchspecs.simulators.godot import connection as godot_link


def play(kind, fault, timeout=20):
    """Connect and step, with `fault(game, reply)` in place of each reply of this kind."""
    agents = [Controller(image=True), Controller(seed=1, image=True)]
    game = Game(agents, lambda game, reply: fault(game, reply) if reply["type"] == kind else None)
    env = ts.GodotEnv(port=game.start(), timeout=20)
    env._link._timeout = timeout  # A busy machine may take longer than this to connect.
    ts.with_mask(env).rollout(2)


def test_a_game_that_never_connects_times_out_and_frees_the_port():
    port = free_port()
    with pytest.raises(ts.SimulatorError, match=rf"connected to 127.0.0.1:{port} within 0.1 s"):
        ts.GodotEnv(port=port, timeout=0.1)
    socket.create_server(("127.0.0.1", port)).close()


def test_a_game_that_hangs_times_out():
    with pytest.raises(ts.SimulatorError, match=r"did not answer 'action' within 0\.5 s"):
        play("step", lambda game, reply: b"", timeout=0.5)


def test_a_trickle_of_bytes_does_not_put_off_the_time_out():
    def trickle(game, reply):
        for byte in framed(b" " * 200):
            game.socket.sendall(bytes([byte]))
            time.sleep(0.05)

    with pytest.raises(ts.SimulatorError, match="did not answer 'action'"):
        play("step", trickle, timeout=0.5)


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        (b"", r"closed the connection\. See"),
        (b"\x10\x00", "middle of a message, after 2 of 4 bytes"),
        (framed(b"x" * 50)[:14], "middle of a message, after 10 of 50 bytes"),
    ],
)
def test_a_game_that_drops_says_how_far_it_got(sent, message):
    def drop(game, reply):
        game.socket.sendall(sent)
        game.socket.shutdown(socket.SHUT_RDWR)

    with pytest.raises(ts.SimulatorError, match=message):
        play("step", drop)


@pytest.mark.parametrize("kind", ["env_info", "step"])
@pytest.mark.parametrize(
    ("sent", "message"),
    [
        # No body follows, so an attempt to read one would end in a time-out instead.
        ((256 * 2**20 + 1).to_bytes(4, "little"), "268,435,457 bytes; the limit is 268,435,456"),
        (framed(b'{"type": "step", "reward": [nan]}'), r"malformed JSON.*\[nan\]"),
        (framed(b""), "malformed JSON"),
        (framed(b'{"a": "\xff"}'), "malformed JSON.*utf-8"),
        (framed(b"[" * 100_000), "malformed JSON.*recursion"),
        (framed(b"[1]"), "expected an object"),
        (framed(b'{"type": "hello"}'), "type 'hello'.*another protocol version"),
        (
            framed(b'{"type": "handshake", "major_version": "1", "minor_version": "0"}'),
            r"version '1\.0'; expected protocol 0\.7",
        ),
    ],
    ids=["huge", "nan", "empty", "not text", "deep", "list", "type", "version"],
)
def test_a_broken_message_names_its_cause(kind, sent, message):
    with pytest.raises(ts.SimulatorError, match=message):
        play(kind, lambda game, reply: sent)


GONE = object()


def changed(path, value):
    def fault(game, reply):
        for step in path[:-1]:
            reply = reply[step]
        if value is GONE:
            del reply[path[-1]]
        else:
            reply[path[-1]] = value

    return fault


@pytest.mark.parametrize(
    ("path", "value", "error", "message"),
    [
        (["reward"], GONE, ts.SimulatorError, "has no 'reward'.*protocol version"),
        (["reward", 1], None, ts.SimulatorError, "one number for each of its 2 agents"),
        (["reward", 1], float("nan"), ts.SimulatorError, "expected finite numbers"),
        (["done"], [False], ts.SimulatorError, "'done' as a list of 1"),
        (["obs", 1], GONE, ts.SimulatorError, "'obs' as a list of 1"),
        (["obs", 1, "obs"], [1, 2], ts.SimulatorError, "agent 1 .* 'obs' .* Expected 3 numbers"),
        (["obs", 1, "obs"], [1, None, 2], ts.SimulatorError, "not finite"),
        (["obs", 1, "obs"], ["(1, 2)", 0, 0], ts.SimulatorError, r"\(1, 2\)"),
        (["obs", 1, "camera_2d"], "00ff", ts.SimulatorError, "Expected 60 bytes as hex"),
        (["obs", 1, "camera_2d"], "zz", ts.SimulatorError, "Expected 60 bytes as hex"),
        (["obs", 1, "action_mask"], GONE, ts.SimulatorError, "no observation 'action_mask'"),
        (["obs", 1, "action_mask"], [1] * 10, ts.MaskShapeError, r"agent 1 .*expected \[15\]"),
        (["obs", 1, "action_mask"], [2, 7], ts.MaskValueError, "indices"),
        (["obs", 1, "action_mask"], [0.5] * 15, ts.MaskValueError, "agent 1 has values such as"),
        (["obs", 1, "action_mask"], [0] * 15, ts.NoLegalActionError, "env 1 has no allowed"),
    ],
)
def test_a_step_that_does_not_fit_names_the_entry(path, value, error, message):
    with pytest.raises(error, match=message):
        play("step", changed(path, value))


BOX = {"size": [3], "space": "box"}


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("n_agents", 0, ts.SimulatorError, "reports 0 agents"),
        ("n_agents", 10**12, ts.SimulatorError, "expected 1 to 100,000"),
        ("action_space", GONE, ts.SimulatorError, "has no 'action_space'"),
        ("action_space", {}, ts.SpecError, "size 0"),
        ("action_space", {"a": {"size": 2, "action_type": "discreet"}}, ts.SpecError, "'discrete'"),
        ("observation_space", {"obs": {**BOX, "space": "repeated"}}, ts.SpecError, "'repeated'"),
        ("observation_space", {"obs": {**BOX, "size": [-1]}}, ts.SpecError, "n >= 1"),
        ("observation_space", {"reward": BOX}, ts.SpecError, "keeps for itself"),
        ("observation_space", {"obs": {**BOX, "size": [10**9] * 2}}, ts.SimulatorError, "agree"),
    ],
)
@pytest.mark.filterwarnings("ignore:get_obs")
def test_a_description_that_does_not_fit_names_the_entry(name, value, error, message):
    with pytest.raises(error, match=message):
        play("env_info", changed([name], value))


def test_a_mask_that_starts_after_the_reset_is_an_error():
    def late(game, reply):
        if reply["type"] != "step":
            for entries in reply.get("obs", []) + reply.get("observation_space", []):
                del entries["action_mask"]

    env = ts.GodotEnv(port=Game([Controller()], late).start())
    with pytest.raises(ts.SimulatorError, match="sent none on the first reset"):
        env.rollout(2)


@pytest.mark.parametrize("room", [4, -1, 1.5])
def test_a_discrete_observation_outside_its_range_is_an_error(room):
    def more(game, reply):
        for space in reply.get("observation_space", []):
            space["room"] = {"size": 4, "space": "discrete"}
        for obs in reply.get("obs", []):
            obs["room"] = room

    with pytest.raises(ts.SimulatorError, match="no whole number from 0 to 3"):
        ts.GodotEnv(port=Game([Controller()], more).start())


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ts.SetupError, match=rf"cannot listen on 127\.0\.0\.1:{port}"):
            ts.GodotEnv(port=port)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"game": "./no such game"}, "cannot start the game './no such game'"),
        ({"game": 11008}, "A port goes by name"),
        ({"port": 70_000}, "up to 65535"),
        ({"port": 0, "timeout": 0}, "seconds above 0"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(ts.SetupError, match=message):
        ts.GodotEnv(**arguments)


def test_a_game_that_exits_at_once_gives_its_code():
    with pytest.raises(ts.SimulatorError, match="exited with code 3"):
        ts.GodotEnv([sys.executable, "-c", "raise SystemExit(3)"])


def test_a_started_game_that_never_connects_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(godot_link, "_QUIT_SECONDS", 0.1)
    with pytest.raises(ts.SimulatorError, match="no Godot game connected"):
        ts.GodotEnv(["sh", "-c", f"echo $$ > '{tmp_path}/pid'; exec sleep 60"], timeout=0.5)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
