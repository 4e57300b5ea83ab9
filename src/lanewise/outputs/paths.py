"""What is asked of, and done to, the paths of files and folders alike."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lanewise.system import filesystem


class InputGuard:
    """Knows the inputs, and each link and folder on the way to them, under any name."""

    def __init__(self, inputs: Iterable[Path]) -> None:
        self._input_by_inode: dict[tuple[int, int], Path] = {}
        seen: set[Path] = set()
        for source in inputs:
            pending = [source.absolute()]
            for path in pending:
                if path in seen or not os.path.lexists(path):
                    continue
                seen.add(path)
                self._input_by_inode.setdefault(_inode(path), source)
                pending.append(path.parent)
                if path.is_symlink():
                    pending.append(path.parent.resolve() / path.readlink())

    def check(self, path: Path, output: Path) -> None:
        """Refuses to write `output` if that would replace `path`, and an input depends on it."""
        if os.path.lexists(path) and (source := self._input_by_inode.get(_inode(path))):
            raise ValueError(f"writing {output} would replace the input {source}")


def _inode(path: Path) -> tuple[int, int]:
    status = path.lstat()
    return status.st_dev, status.st_ino


def real_path(path: Path) -> Path:
    """Where a path leads, through any links. Nothing need be there yet."""
    with suppress(FileNotFoundError):
        path.stat()  # This raises an error for a loop of links.
    return Path(os.path.realpath(path))


def is_mount_point(path: Path) -> bool:
    return os.path.ismount(path) or path in filesystem.mount_points()


def keep_permissions(old: Path, new: Path) -> None:
    """Gives `new` the mode and the owner of `old`, if that exists and is of the same kind."""
    if old.exists() and old.is_dir() == new.is_dir():
        status = old.stat()
        filesystem.copy_owner(old, new)
        if status.st_mode != new.stat().st_mode:
            new.chmod(stat.S_IMODE(status.st_mode))


def limit_access(new: Path, sources: Iterable[Path]) -> None:
    """Takes from the group and from others what they may not do with each of the sources."""
    status = new.stat()
    mode = stat.S_IMODE(status.st_mode)
    for source in map(Path.stat, sources):
        allowed = source.st_mode & 0o077
        if source.st_gid != status.st_gid:
            allowed &= 0o007 | allowed << 3  # To the source, the new file's group are others.
        mode &= ~0o077 | allowed
    if mode != stat.S_IMODE(status.st_mode):
        with suppress(PermissionError):  # A file system with no modes, such as FAT, may refuse.
            new.chmod(mode)


def sync(path: Path) -> None:
    """Waits until a file is on the disk, so that a power cut cannot take both old and new."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    """Starts the message of any `OSError` with what it means for the user."""
    try:
        yield
    except OSError as error:
        raise OSError(f"{failure}: {error}{filesystem.likely_cause(error)}") from error
