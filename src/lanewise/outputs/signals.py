"""Holding back Ctrl-C and its like while files are written.

An exception that may be raised anywhere can also be raised in the middle of a clean-up. So a
signal is only noted, and the writer acts on it at the points where it is safe to stop.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lanewise.system.filesystem import STOP_SIGNALS

_usual_handlers: dict[int, Any] = {}
_received: list[int] = []


class Signalled(SystemExit):
    """It ends the process with the status that the signal would have given it."""


@contextmanager
def signals_held() -> Iterator[None]:
    """A signal that comes after the last `stop_if_signalled` is dropped.

    By then the output is going into place, and the exit status must say that it was written.
    """
    if _usual_handlers or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        for number in STOP_SIGNALS:
            handler = signal.getsignal(number)
            # One that is ignored, as under nohup, stays so. None is a handler written in C.
            if handler not in (signal.SIG_IGN, None):
                _usual_handlers[number] = handler
                signal.signal(number, lambda received, _frame: _received.append(received))
        yield
    finally:
        handlers = dict(_usual_handlers)
        _usual_handlers.clear()
        # Ctrl-C is first in the list and is restored last, so it cannot cut this loop short.
        for usual in reversed(handlers.items()):
            signal.signal(*usual)
        _received.clear()


def stop_if_signalled() -> None:
    """Raises `KeyboardInterrupt` or `Signalled` if a signal is being held back."""
    while _received:
        number = _received.pop(0)
        handler = _usual_handlers[number]
        if not callable(handler):
            raise Signalled(128 + number)
        handler(number, None)
