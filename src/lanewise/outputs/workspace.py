"""The hidden folder in which an output is made before it is put in place.

Its name follows from the output's, so the next run finds what a killed run left, and clears it.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from lanewise.outputs.paths import sync
from lanewise.outputs.signals import signals_held, stop_if_signalled
from lanewise.system import filesystem

_HEAD_BYTES = 16


class Workspace:
    def __init__(self, destination: Path, place: Literal["beside", "inside", "temporary"]) -> None:
        """It lies beside the destination, unless that cannot be renamed.

        Then it lies inside a folder, and for a file it lies among the system's temporary files.
        """
        self._destination = destination
        if place == "beside":
            parent, key = destination.parent, _digest(destination.name)
        elif place == "inside":
            # A mount point has another name in each container, so there the name must not count.
            parent, key = destination, "inside"
        else:
            parent, key = Path(tempfile.gettempdir()), _digest(destination)
        self.path = parent / f".lanewise-{key}.partial"
        self.new = self.path / "new"
        self.old = self.path / "old"
        self._complete = self.path / "complete"
        self._journal = self.path / "journal.json"
        self._lock = self.path / "lock"

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Makes the folder, empty, and removes it afterwards. Signals are held meanwhile."""
        with signals_held(), self._locked():
            self._clear()
            try:
                yield
            finally:
                self._undo_moves()
                _try(self._clear)

    def try_out(self) -> None:
        """Proves that the folder can be made, and clears what a killed run left in it."""
        with signals_held():
            with self.opened():
                pass
            stop_if_signalled()

    def replace_entries(self, leaving: Sequence[str], arriving: Sequence[str]) -> None:
        """Moves the destination's entries out to `old`, and then those of `new` in.

        This takes many steps, so they are first listed in a journal. Until the journal is
        removed, closing the workspace or opening it again takes them all back.
        """
        self.old.mkdir()
        draft = self._journal.with_suffix(".draft")
        draft.write_text(json.dumps({"leaving": leaving, "arriving": arriving}))
        sync(draft)
        draft.rename(self._journal)
        for source, target in self._moves(leaving, arriving):
            source.rename(target)
        self._journal.unlink()

    def overwrite(self) -> None:
        """Copies the file `new` over the destination.

        Meanwhile the destination starts with zeros, so that no reader takes it. If the copy is cut
        short, the new file stays here, and closing the workspace or opening it again finishes it.
        """
        old_size = self._destination.stat().st_size
        with self._destination.open("rb") as file:
            old_head = file.read(_HEAD_BYTES)
        self.new.rename(self._complete)
        try:
            # The file grows first, so that a full disk is met while the old bytes are all there.
            with self._destination.open("r+b") as file, self._complete.open("rb") as new:
                file.write(bytes(len(old_head)))
                file.seek(new.seek(max(old_size, _HEAD_BYTES)))
                shutil.copyfileobj(new, file)
        except OSError:
            with self._destination.open("r+b") as file:
                file.write(old_head)
                file.truncate(old_size)
            self._complete.unlink()
            raise
        self._finish_overwriting()

    def _finish_overwriting(self) -> None:
        if not self._complete.exists():
            return
        with self._destination.open("r+b") as file, self._complete.open("rb") as new:
            if not any(file.read(_HEAD_BYTES)):
                head = new.read(_HEAD_BYTES)
                file.seek(len(head))
                shutil.copyfileobj(new, file)
                file.truncate(new.tell())
                file.seek(0)
                file.write(head)
        sync(self._destination)
        self._complete.unlink()

    def _moves(self, leaving: Sequence[str], arriving: Sequence[str]) -> list[tuple[Path, Path]]:
        if any(Path(name).name != name or name == ".." for name in (*leaving, *arriving)):
            raise ValueError(f"{self._journal} is damaged")
        outward = [(self._destination / name, self.old / name) for name in leaving]
        return outward + [(self.new / name, self._destination / name) for name in arriving]

    def _undo_moves(self) -> None:
        if not self._journal.exists():
            return
        for source, target in reversed(self._moves(**json.loads(self._journal.read_bytes()))):
            if os.path.lexists(target) and not os.path.lexists(source):
                target.rename(source)
        if stranded := os.listdir(self.old):
            raise ValueError(
                f"an interrupted run left {self.old / stranded[0]}, which cannot be moved back "
                f"to {self._destination} as its name is taken; remove one of the two"
            )
        self._journal.unlink()

    def _clear(self) -> None:
        self._undo_moves()
        self._finish_overwriting()
        for path in list(self.path.iterdir()):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path != self._lock:
                path.unlink()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with suppress(FileExistsError):
            self.path.mkdir(mode=filesystem.WORKSPACE_MODE)
        if self.path.is_symlink() or filesystem.may_be_planted(self.path):
            raise ValueError(f"{self.path} is in the way; remove it")
        with ExitStack() as cleanup:
            # This fails, as it should, if another run or an old output is still in the folder.
            cleanup.callback(_try, self.path.rmdir)
            lock = self._lock.open("ab")
            cleanup.callback(_try, lock.close)
            # A run that ends removes its lock file, so ours may have lost its name by now.
            locked = filesystem.try_lock(lock.fileno()) and self._lock.exists()
            if not (locked and os.path.samestat(os.fstat(lock.fileno()), self._lock.stat())):
                raise ValueError(f"another run is writing {self._destination}")
            cleanup.callback(_try, lambda: filesystem.remove_lock(lock))
            yield


def _digest(name: str | Path) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:12]


def _try(action: Callable[[], object]) -> None:
    """For cleaning up, where a failure must not hide whether the output was written."""
    with suppress(OSError):
        action()
