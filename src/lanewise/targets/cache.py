"""Compiled code kept on disk, so that later processes need not compile it again.

An entry is one file, named by a hash of everything that made it. It is written under another name
and then renamed, so processes share the folder without locks. Nothing here raises: whatever goes
wrong is a miss, and only costs time.
"""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from lanewise.system.filesystem import require_private

# Entries are spread over 256 subfolders by the first byte of their key. Each subfolder has its own
# share of the bound, so a write has to look at only a few files.
MAX_BYTES = 256 << 20
_SUBFOLDERS = 256
_DISK_BLOCK = 4096

_CHECKSUM_BYTES = hashlib.sha256().digest_size
# An entry, or one that is being written. The folder's other files are never touched.
_OUR_FILE = re.compile(r"[0-9a-f]{64}\.(entry|\w+\.partial)")


def key_of(*parts: str | bytes) -> str:
    """The name of the entry that these parts, and nothing else, decide."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little") + data)
    return digest.hexdigest()


def get_or_make(key: str, make: Callable[[], bytes]) -> bytes:
    content = read(key)
    if content is None:
        content = make()
        write(key, content)
    return content


def read(key: str) -> bytes | None:
    """An entry's content, or None if it is missing, damaged or not this user's alone."""
    try:
        path = _path_of(key)
        with path.open("rb") as file:
            # The open file is checked too, in case the folder was swapped since it was checked.
            require_private(os.fstat(file.fileno()), path)
            checksum, content = file.read(_CHECKSUM_BYTES), file.read(MAX_BYTES // _SUBFOLDERS)
    except OSError:
        return None
    if checksum != _checksum(key, content):
        return None
    with suppress(OSError):
        os.utime(path)  # The entries that were used longest ago are the first to go.
    return content


def write(key: str, content: bytes) -> None:
    if _CHECKSUM_BYTES + len(content) > MAX_BYTES // _SUBFOLDERS:
        return
    with suppress(OSError):
        path = _path_of(key)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(".partial", f"{key}.", path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, content) + content)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
        _trim(path.parent)


def describe() -> str:
    """The folder in use, or why there is none."""
    try:
        return str(_folder())
    except OSError as error:
        return f"not used: {error}"


def _path_of(key: str) -> Path:
    return _folder() / key[:2] / f"{key}.entry"


def _folder() -> Path:
    """The cache's folder, made if need be. Raises `OSError` if there is none to trust."""
    folder = _location(os.environ.get("LANEWISE_CACHE", ""))
    if not folder.is_dir():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Entries are run as code, so whoever could write one could act as this user.
    require_private(folder.stat(), folder)
    return folder


@cache
def _location(setting: str) -> Path:
    """It is remembered, so that a relative path does not follow the working directory."""
    if setting.lower() in ("off", "0"):
        raise OSError(f"LANEWISE_CACHE is {setting}")
    if setting:
        return Path(os.path.expanduser(setting)).absolute()
    with suppress(RuntimeError):
        default = platformdirs.user_cache_path("lanewise", appauthor=False)
        if default.is_absolute():
            return default
    raise OSError("this user has no home folder")


def _checksum(key: str, content: bytes) -> bytes:
    """It covers the key, so that a sound entry under the wrong name counts as damaged."""
    return hashlib.sha256(key.encode() + content).digest()


def _trim(subfolder: Path) -> None:
    """Keeps the most recently used files that fit in the subfolder's share of the bound."""
    files = []
    for path in subfolder.iterdir():
        if _OUR_FILE.fullmatch(path.name):
            with suppress(FileNotFoundError):  # Another process may be trimming too.
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
    room = MAX_BYTES // _SUBFOLDERS
    for _, size, path in sorted(files, reverse=True):
        room -= -(-size // _DISK_BLOCK) * _DISK_BLOCK
        if room < 0:
            path.unlink(missing_ok=True)
