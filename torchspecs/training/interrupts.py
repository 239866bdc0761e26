"""Turns Ctrl-C, SIGTERM and SIGHUP into exceptions that never land in an update or a save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Interrupts:
    """A signal that the program handles or ignores itself, as under `nohup`, is left alone."""

    def __init__(self) -> None:
        self._previous: dict[int, Any] = {}
        self._pending: BaseException | None = None
        self._deferring = False
        self._stopping = False

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        for number in _SIGNALS:
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        by_hand = number == signal.SIGINT
        # Shells and schedulers often send a signal twice. A person who does will not wait.
        if self._stopping and not by_hand:
            return
        stop = KeyboardInterrupt() if by_hand else SystemExit(128 + number)
        insists = self._stopping
        self._stopping = True
        if insists or not self._deferring:
            raise stop
        self._pending = stop

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Hold a signal back until the block has ended."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        stop = self._pending
        if stop is not None:
            self._pending = None
            raise stop
