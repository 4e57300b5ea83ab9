"""Files and folders: replacing them safely, and telling who else may change them."""

from __future__ import annotations

import ctypes
import errno
import os
import re
import signal
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_STOP_NAMES = "SIGINT SIGTERM SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGXCPU SIGBREAK"
STOP_SIGNALS = [signal.Signals[name] for name in _STOP_NAMES.split() if hasattr(signal, name)]
"""What terminals and job schedulers send to end a program."""

WORKSPACE_MODE = 0o777 if sys.platform == "win32" else 0o700
"""On Windows a file would keep a private folder's access list after it has been moved out."""

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux
_RENAME_SWAP = 2  # macOS
_CANNOT_EXCHANGE = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV, errno.EPERM)
_MOST_LINKS = 40
_ACCESS_DENIED, _SHARING_VIOLATION = 5, 32  # Windows


def exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, or returns False where the system cannot."""
    if sys.platform == "win32":
        return False
    libc = ctypes.CDLL(None, use_errno=True)
    one, other = os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(_AT_FDCWD, one, _AT_FDCWD, other, _RENAME_EXCHANGE)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(one, other, _RENAME_SWAP)
    else:
        return False
    code = ctypes.get_errno()
    if failed and code not in _CANNOT_EXCHANGE:
        raise OSError(code, os.strerror(code), str(second))
    return not failed


def try_lock(descriptor: int) -> bool:
    """Locks a file until it is closed. Returns False if another process holds the lock."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error means that the file system has no locks, as on some clusters.
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


def remove_lock(file: BinaryIO) -> None:
    """Removes a lock file before it is unlocked, except on Windows, which does not allow that."""
    if sys.platform == "win32":
        file.close()
    Path(file.name).unlink()


def copy_owner(old: Path, new: Path) -> None:
    """Gives a file the group and the owner of the one that it replaces, as far as is allowed.

    On Windows it gets the access list, which is what says there whose file it is.
    """
    with suppress(OSError):
        if sys.platform == "win32":
            from lanewise.system.windows import copy_access_list

            copy_access_list(old, new)
        else:
            status = old.stat()
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)


def may_be_planted(path: Path) -> bool:
    """Whether it is another user's, in a folder such as /tmp that all users share."""
    if sys.platform == "win32" or not path.exists():
        return False
    return bool(path.parent.stat().st_mode & stat.S_ISVTX) and path.stat().st_uid != os.geteuid()


def likely_cause(error: OSError) -> str:
    """A clause to end the error's message with, where the system's own words mislead."""
    if getattr(error, "winerror", None) in (_ACCESS_DENIED, _SHARING_VIOLATION):
        return "; Windows cannot replace a file that is read-only or open in another program"
    return ""


def is_closed_pipe(error: OSError) -> bool:
    """Whether a write failed because its reader has left. Windows calls that a bad argument."""
    is_windows_pipe = sys.platform == "win32" and error.errno == errno.EINVAL
    return isinstance(error, BrokenPipeError) or is_windows_pipe


def mount_points() -> set[Path]:
    """Linux's list of mounts. It has the bind mounts that `os.path.ismount` cannot detect."""
    try:
        lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    except OSError:
        return set()
    # The fifth field is the path, with its spaces and backslashes written in octal.
    fields = (line.split(b" ")[4] for line in lines)
    paths = (re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), each) for each in fields)
    return {Path(os.fsdecode(path)) for path in paths}


def descriptor_named(path: Path) -> int | None:
    """The open file that a path such as /dev/stdout or /dev/fd/3 stands for."""
    if sys.platform == "win32":
        return None
    descriptors = os.path.realpath("/dev/fd")
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == descriptors:
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def require_private(status: os.stat_result, path: Path) -> None:
    """Raises `PermissionError` if another user owns `path` or can write to it."""
    if sys.platform == "win32":
        from lanewise.system.windows import is_mine_and_is_shared

        is_mine, is_shared = is_mine_and_is_shared(path)
    else:
        is_mine = status.st_uid == os.geteuid()
        is_shared = bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
    if not is_mine:
        raise PermissionError(f"{path} belongs to another user")
    if is_shared:
        raise PermissionError(f"other users can write to {path}")
