"""The connection to a Godot game: TCP, a 4-byte little-endian length, then JSON."""

import contextlib
import json
import socket
import subprocess
import time
import weakref
from collections.abc import Sequence
from types import UnionType
from typing import Any, NoReturn

from torchspecs.errors import SetupError, SimulatorError

# A JSON object, whose values are checked where they are read.
Message = dict[str, Any]

VERSION = {"major_version": "0", "minor_version": "7"}
MAX_MESSAGE_BYTES = 256 * 2**20
_PROTOCOL = f"protocol {'.'.join(VERSION.values())} of the Godot RL Agents plugin"
_CHUNK_BYTES = 2**20
_POLL_SECONDS = 0.05
_QUIT_SECONDS = 2.0


class GodotLink:
    """Waits for one game, which it starts if given a command, and exchanges messages with it."""

    def __init__(self, command: Sequence[str], host: str, port: int, timeout: float) -> None:
        self._timeout = timeout
        self._resources = contextlib.ExitStack()
        # Also runs at exit, so that no game that we started outlives us.
        self._release = weakref.finalize(self, self._resources.close)
        try:
            with _listen(host, port) as server:
                port = server.getsockname()[1]
                process = self._launch([*command, f"--port={port}"]) if command else None
                self._socket = self._accept(server, process)
            self._resources.enter_context(self._socket)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except BaseException:
            self._release()
            raise

    def _launch(self, command: list[str]) -> subprocess.Popen[bytes]:
        try:
            # A session of its own: Ctrl-C reaches the trainer, which then closes the game.
            process = subprocess.Popen(command, start_new_session=True)
        except OSError as error:
            raise SetupError(
                f"cannot start the game {command[0]!r}: {error.strerror}. Give the path of the"
                " exported executable, or leave it out and press Play in the editor."
            ) from error
        self._resources.callback(_stop, process)
        return process

    def _accept(
        self, server: socket.socket, process: subprocess.Popen[bytes] | None
    ) -> socket.socket:
        server.settimeout(_POLL_SECONDS)
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            exited = process is not None and process.poll() is not None
            with contextlib.suppress(TimeoutError):
                return server.accept()[0]
            if process is not None and exited:
                raise SimulatorError(
                    f"the game exited with code {process.returncode} before it connected. Run it"
                    " by hand to see its error."
                )
        host, port = server.getsockname()[:2]
        raise SimulatorError(
            f"no Godot game connected to {host}:{port} within {self._timeout:g} s. Start the game"
            " after this call, on that port, with a Sync node in Training mode; or raise `timeout`."
        )

    def greet(self) -> Message:
        """Shake hands, and return the game's description of itself."""
        # The plugin does not answer a handshake. If the game is gone, the next message says so.
        with contextlib.suppress(OSError):
            self._send({"type": "handshake", **VERSION})
        return self.ask({"type": "env_info"}, "env_info")

    def ask(self, message: Message, expected: str) -> Message:
        """Send a message, and return the reply, which must be of the type `expected`."""
        if not self._release.alive:
            raise SimulatorError("the connection to the game is closed. Make a new GodotEnv.")
        try:
            return _parsed(self._exchange(message), expected)
        except BaseException:
            # Half an exchange leaves the stream out of step for good.
            self.close()
            raise

    def call(self, method: str) -> list[object]:
        """Call a method without arguments on every AIController, and return what each returns."""
        return field(self.ask({"type": "call", "method": method}, "call"), "returns")

    def _send(self, message: Message) -> None:
        body = json.dumps(message).encode()
        self._socket.settimeout(self._timeout)
        self._socket.sendall(len(body).to_bytes(4, "little") + body)

    def _exchange(self, message: Message) -> bytearray:
        # One deadline for the whole reply, which a trickle of bytes cannot put off.
        deadline = time.monotonic() + self._timeout
        try:
            self._send(message)
            size = int.from_bytes(self._read(4, deadline, between_messages=True), "little")
            if size > MAX_MESSAGE_BYTES:
                raise SimulatorError(
                    f"the game announced a message of {size:,} bytes; the limit is"
                    f" {MAX_MESSAGE_BYTES:,}. Send smaller images or fewer agents, and check that"
                    f" what connected speaks {_PROTOCOL}."
                )
            return self._read(size, deadline)
        except TimeoutError as error:
            raise SimulatorError(
                f"the game did not answer {message['type']!r} within {self._timeout:g} s. It may"
                " be paused in the debugger, or stuck; if it is only slow, raise `timeout`."
            ) from error
        except OSError as error:
            raise SimulatorError(
                f"the game closed the connection ({error.strerror}). See its own log for the cause."
            ) from error

    def _read(self, size: int, deadline: float, *, between_messages: bool = False) -> bytearray:
        data = bytearray()
        while len(data) < size:
            left = deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError
            self._socket.settimeout(left)
            chunk = self._socket.recv(min(size - len(data), _CHUNK_BYTES))
            if not chunk:
                where = f" in the middle of a message, after {len(data):,} of {size:,} bytes"
                raise SimulatorError(
                    f"the game closed the connection{where if data or not between_messages else ''}"
                    ". See its own log for the cause."
                )
            data += chunk
        return data

    def close(self) -> None:
        """Tell the game to quit, and stop it if we started it. Closing twice does nothing."""
        if self._release.alive:
            self._timeout = min(self._timeout, _QUIT_SECONDS)
            with contextlib.suppress(OSError):
                self._send({"type": "close"})
        self._release()

    def __reduce__(self) -> NoReturn:
        raise SetupError(
            "a GodotEnv holds a live connection, so it cannot be copied or pickled. Hand over a"
            " function that makes one: lambda: ts.with_mask(ts.GodotEnv(game))."
        )


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port))
    except (OSError, OverflowError, TypeError) as error:
        raise SetupError(
            f"cannot listen on {host}:{port!r}: {error}. Close the program that uses it, or pass"
            " another `port`, a whole number up to 65535."
        ) from error


def _stop(process: subprocess.Popen[bytes]) -> None:
    try:
        process.wait(_QUIT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _parsed(body: bytearray, expected: str) -> Message:
    try:
        reply = json.loads(body)
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 30, 0) : error.pos + 30]
        raise SimulatorError(
            f"the game sent malformed JSON: {error.msg}, near {near!r}. Godot writes a number that"
            " is not finite as nan or inf, which JSON lacks; check observations and rewards."
        ) from error
    except (ValueError, RecursionError) as error:
        raise SimulatorError(
            f"the game sent malformed JSON: {error}. Check that it speaks {_PROTOCOL}."
        ) from error
    if not isinstance(reply, dict):
        raise SimulatorError(f"the game sent {reply!r:.60}; expected an object, as in {_PROTOCOL}.")
    theirs = [str(reply.get(name, ours)).removesuffix(".0") for name, ours in VERSION.items()]
    if theirs != list(VERSION.values()):
        raise SimulatorError(
            f"the game speaks protocol version {'.'.join(theirs)!r:.20}; expected {_PROTOCOL}."
            " Install a release of the plugin with that version."
        )
    if reply.get("type") != expected:
        raise SimulatorError(
            f"the game sent a message of type {reply.get('type')!r:.40}; expected {expected!r}. It"
            f" may use another protocol version; this is {_PROTOCOL}."
        )
    return reply


def field(reply: Message, name: str) -> Any:
    """An entry that the protocol requires of a reply."""
    if name not in reply:
        raise SimulatorError(
            f"the game's {reply['type']!r} message has no {name!r}. It may use another protocol"
            f" version; this is {_PROTOCOL}."
        )
    return reply[name]


def each_agent(reply: Message, name: str, count: int, kinds: type | UnionType) -> list[Any]:
    """An entry of a reply that lists one value, of one of these types, for each agent."""
    values = field(reply, name)
    listed = isinstance(values, list) and len(values) == count
    if not listed or not all(isinstance(value, kinds) for value in values):
        found = f"a list of {len(values)}, " if isinstance(values, list) else ""
        raise SimulatorError(
            f"the game sent {name!r} as {found}{values!r:.80}; expected one"
            f" {getattr(kinds, '__name__', 'number')} for each of its {count} agents. Check what"
            " each AIController returns, and keep them all in the scene while training."
        )
    return values
