"""An output that is a folder of files."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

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

_MOST_NAMED = 3


class OutputFolder:
    """A folder that is replaced whole or not at all. A link is followed, and stays."""

    def __init__(
        self,
        path: Path,
        files: Mapping[Path, Path],
        inputs: Iterable[Path],
        replace: bool,
        is_outdated: Callable[[Path], bool],
    ) -> None:
        """Refuses a folder that cannot be written, or that holds a file which must not be lost.

        `files` are the paths, within the folder, that will be written, each with the input that
        it is made from, which limits who may read it. Where they cannot all arrive at once they
        come in this order, so the one that readers open first belongs last.
        An old file that none of them replaces is deleted if `is_outdated`, and refused otherwise.
        """
        self.path, self._replace, self._is_outdated = path, replace, is_outdated
        self._files = files
        self._folders = {
            folder: origin
            for file, source in files.items()
            for folder, origin in zip(file.parents, source.parents, strict=False)
        }
        self._guard = InputGuard(inputs)
        self.deleted: list[Path] = []
        """The outdated files that the new output does not have."""
        with explaining(f"{path} cannot be written"):
            self._real = real_path(path)
            if not self._real.parent.is_dir():
                raise OSError(f"there is no folder {self._real.parent}")
            if self._real.exists() and not self._real.is_dir():
                raise OSError("it exists and is not a folder")
            self._guard.check(self._real, path)
            if Path.cwd().is_relative_to(self._real):
                raise OSError("it holds the current folder; name a new folder instead")
            self._is_fixed = self._real.exists() and (
                is_mount_point(self._real)
                or not os.access(self._real.parent, os.W_OK)
                # A killed run may have seen this folder as a mount point, from a container.
                or Workspace(self._real, "inside").path.exists()
            )
            self._workspace = Workspace(self._real, "inside" if self._is_fixed else "beside")
            self._guard.check(self._workspace.path, path)
            # What a killed run had moved is put back before the contents are judged.
            if self._workspace.path.exists():
                self._workspace.try_out()
            self._check_contents()
            self._workspace.try_out()

    @contextmanager
    def opened(self) -> Iterator[Path]:
        """A folder to write the files in. It becomes the output unless the block raises an error.

        A long block should call `stop_if_signalled` often.
        """
        new = self._workspace.new
        with explaining(f"{self.path} was not written"), self._workspace.opened():
            for folder in sorted(self._folders):
                (new / folder).mkdir()
            yield new
            if self._old_names():
                for file in self._files:
                    sync(new / file)
                    stop_if_signalled()
            # Someone may have saved a file there in the meantime.
            self._check_contents()
            for path, source in {**self._files, **self._folders}.items():
                keep_permissions(self._real / path, new / path)
                # The top folder may be one whose own mode stays, such as a mount point.
                limit_access(new / path, [source, *map(self._folders.__getitem__, path.parents)])
            stop_if_signalled()
            self._put_in_place()

    def _put_in_place(self) -> None:
        new, old_names = self._workspace.new, self._old_names()
        if not self._real.exists():
            new.rename(self._real)
        elif self._is_fixed or not filesystem.exchange(new, self._real):
            order = {file.parts[0]: position for position, file in enumerate(self._files)}
            leaving = sorted(old_names, key=lambda name: order.get(name, -1), reverse=True)
            self._workspace.replace_entries(leaving, sorted(order, key=order.__getitem__))

    def _old_names(self) -> list[str]:
        names = os.listdir(self._real) if self._real.exists() else []
        # These stay where they are. The root of a fresh ext4 disk has a lost+found.
        staying = (self._workspace.path.name, "lost+found") if self._is_fixed else ()
        return sorted(name for name in names if name not in staying)

    def _check_contents(self) -> None:
        if self._real.exists() and not os.access(self._real, os.W_OK):
            raise OSError("it is read-only")
        entries = [Path(name) for name in self._old_names()]
        mounts = filesystem.mount_points()
        strangers, self.deleted = [], []
        for entry in entries:
            path = self._real / entry
            self._guard.check(path, self.path)
            is_folder = path.is_dir() and not path.is_symlink()
            if path in mounts or os.path.ismount(path):
                raise OSError(f"it holds the mount point {entry}")
            if is_folder and entry in self._folders:
                if not os.access(path, os.W_OK):
                    raise OSError(f"it holds the read-only folder {entry}")
                entries += [entry / name for name in sorted(os.listdir(path))]
            elif is_folder or not (entry in self._files or self._is_outdated(entry)):
                strangers.append(entry)
            elif entry not in self._files:
                self.deleted.append(entry)
        if strangers:
            named = ", ".join(map(str, strangers[:_MOST_NAMED]))
            others = len(strangers) - _MOST_NAMED
            raise ValueError(
                f"{self.path} holds {named}{f' and {others:,} more' if others > 0 else ''}, which "
                "the output would not replace and Lanewise never deletes; name a new folder"
            )
        if entries and not self._replace:
            raise ValueError(f"{self.path} exists; pass --force to replace it")
