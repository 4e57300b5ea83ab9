"""An output that is one file, or a few files that belong together."""

from __future__ import annotations

import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lanewise.outputs.paths import (
    InputGuard,
    explaining,
    is_mount_point,
    keep_permissions,
    limit_access,
    real_path,
    sync,
)
from lanewise.outputs.signals import stop_if_signalled
from lanewise.outputs.workspace import Workspace
from lanewise.system import filesystem


class OutputFile:
    """A file that is replaced whole or not at all. A link is followed, and stays."""

    def __init__(
        self,
        path: Path,
        inputs: Iterable[Path] = (),
        replace: bool = True,
        made_from: Iterable[Path] = (),
    ) -> None:
        """Refuses a path that cannot be written, or that is one of the inputs.

        Nobody will be able to read it who cannot read the files that it is `made_from`.
        """
        self.path, self._replace, self._made_from = path, replace, tuple(made_from)
        with explaining(f"{path} is not a file that can be written"):
            self.real = real_path(path)
            # No other file can be renamed to the name of such a file.
            self._in_place = self.real.is_file() and (
                is_mount_point(self.real) or not os.access(self.real.parent, os.W_OK)
            )
            self._workspace = Workspace(self.real, "temporary" if self._in_place else "beside")
            self._descriptor = filesystem.descriptor_named(path)
            if self._descriptor is not None:
                os.fstat(self._descriptor)
            self.is_stream = self._descriptor is not None or path.is_fifo() or path.is_char_device()
            guard = InputGuard(inputs)
            guard.check(self.real, path)
            guard.check(self._workspace.path, path)
            if not self.is_stream:
                self._check_file()

    @property
    def is_standard_output(self) -> bool:
        return self._descriptor is not None and os.path.sameopenfile(self._descriptor, 1)

    def _check_file(self) -> None:
        if not self.real.parent.is_dir():
            raise OSError(f"there is no folder {self.real.parent}")
        if self.real.exists() and not self.real.is_file():
            raise OSError("it exists and is not a regular file")
        if self.real.exists() and not self._replace:
            raise self._exists()
        if self._in_place:
            self.real.open("r+b").close()
        self._workspace.try_out()

    def _exists(self) -> ValueError:
        return ValueError(f"{self.path} exists; pass --force to replace it")

    def write(self, content: bytes) -> None:
        write_together({self: content})
        self._replace = True  # The file is now its own, and a long run may save it again.

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """An empty file that can seek. It becomes the output unless the block raises an error.

        A long block should call `stop_if_signalled` often.
        """
        with explaining(f"{self.path} was not written"):
            if self.is_stream:
                with tempfile.TemporaryFile() as file:
                    yield file
                    self._send(file)
            else:
                with self._workspace.opened():
                    with self._workspace.new.open("xb") as file:
                        yield file
                    self._prepare()
                    stop_if_signalled()
                    self._put_in_place()

    def _prepare(self) -> None:
        if self.real.exists():
            sync(self._workspace.new)
            keep_permissions(self.real, self._workspace.new)
        limit_access(self._workspace.new, self._made_from)

    def _put_in_place(self) -> None:
        new = self._workspace.new
        if self._in_place:
            limit_access(self.real, self._made_from)
            self._workspace.overwrite()
            return
        if not self._replace:
            # Unlike a rename, a hard link fails if something has taken the name in the meantime.
            # Some file systems have no hard links.
            with suppress(OSError):
                self.real.hardlink_to(new)
                return
            if os.path.lexists(self.real):
                raise self._exists()
        new.replace(self.real)

    def _send(self, file: BinaryIO) -> None:
        print(end="", flush=True)  # What was printed before must come first.
        file.seek(0)
        # Opening /dev/stdout afresh would empty a file that the shell has redirected it to.
        target = self.path if self._descriptor is None else os.dup(self._descriptor)
        with open(target, "wb") as stream:
            shutil.copyfileobj(file, stream)


def write_together(contents: Mapping[OutputFile, bytes]) -> None:
    """Writes all of the files or none. Not even SIGKILL leaves an old one beside a new one.

    The first file is the last to leave and the first to arrive.
    """
    files = [output for output in contents if not output.is_stream]
    renamed = [output for output in files if not output._in_place]
    names = " and ".join(str(output.path) for output in contents)
    with ExitStack() as stack:
        stack.enter_context(explaining(f"{names} could not be written"))
        for output in files:
            stack.enter_context(output._workspace.opened())
            output._workspace.new.write_bytes(contents[output])
            output._prepare()
        stop_if_signalled()
        with ExitStack() as undo:
            # A lone file is replaced in one step. Of several, the old ones all leave first.
            for output in reversed(renamed) if len(contents) > 1 else ():
                if output.real.exists():
                    output.real.rename(output._workspace.old)
                    undo.callback(output._workspace.old.replace, output.real)
            for output, content in contents.items():
                if output.is_stream:
                    # A reader such as `head` may leave early, which is no fault of the command.
                    with suppress(BrokenPipeError):
                        output._send(io.BytesIO(content))
                    continue
                output._put_in_place()
                if output in renamed:
                    undo.callback(output.real.unlink)
            undo.pop_all()
