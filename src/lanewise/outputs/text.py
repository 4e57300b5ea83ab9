"""Printing: text that cannot drive the terminal, and streams whose failure ends no command."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from lanewise.system.filesystem import is_closed_pipe


def printable(text: str) -> str:
    """The text as one line, with whatever a terminal would act on spelled out, as in \\x1b."""
    if text.isprintable():
        return text
    return "".join(
        letter if letter.isprintable() else letter.encode("unicode_escape").decode()
        for letter in text
    )


class _TolerantFile(io.FileIO):
    """Notes a write that fails, and goes on as if it had not."""

    def __init__(self, descriptor: int, failures: list[OSError]) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._failures = failures

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # A reader such as `head` may leave early, which is no fault of the command.
            if not (is_closed_pipe(error) or self._failures):
                self._failures.append(error)
            return len(data)


@contextmanager
def tolerant_streams() -> Iterator[list[OSError]]:
    """Gives a list, which gets the first error of standard output other than a closed pipe."""
    failures: list[OSError] = []
    # A terminal may lack some letters. So does the NUL of Windows, which passes for a terminal.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout is sys.__stdout__:
        sys.stdout.reconfigure(errors="backslashreplace")
    with ExitStack() as stack:
        if _is_redirected(sys.stdout, sys.__stdout__):
            stack.enter_context(redirect_stdout(_tolerant(sys.stdout, failures)))
            stack.callback(sys.stdout.flush)
        if _is_redirected(sys.stderr, sys.__stderr__):
            stack.enter_context(redirect_stderr(_tolerant(sys.stderr, [])))
            stack.callback(sys.stderr.flush)
        yield failures


def _is_redirected(stream: Any, original: Any) -> bool:
    """Whether it is a pipe or a file. A stream that a calling program has set is left alone."""
    return stream is not None and stream is original and not stream.isatty()


def _tolerant(stream: Any, failures: list[OSError]) -> io.TextIOWrapper:
    stream.flush()
    file = io.BufferedWriter(_TolerantFile(stream.fileno(), failures))
    return io.TextIOWrapper(file, stream.encoding, "backslashreplace", line_buffering=True)
