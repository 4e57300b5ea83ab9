"""Which of the files in a folder belong to the model.

A converted model is often published. So what only happens to lie in the input's folder, or is
reached by a link out of it, must not come along.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from lanewise.convert import names
from lanewise.outputs.paths import real_path

MAX_ENTRIES = 100_000


class Listing(NamedTuple):
    """Paths within the folder. One that is left out may stand for a whole subfolder."""

    files: list[Path]
    private: list[Path]
    outside: list[Path]
    """Links that lead out of the model."""


def list_model(root: Path) -> Listing:
    entries = sorted(_walk(root))
    weights = [path for path in entries if names.is_weights(path) and (root / path).is_file()]
    # These are the model, wherever they lie.
    own_weights = set(filter(names.has_standard_name, weights)) or set(weights)
    bounds = _Bounds(root, (root / path for path in own_weights))
    listing = Listing([], [], [])
    for path in entries:
        if names.is_private(path):
            listing.private.append(path)
        elif path in own_weights or bounds.holds(root / path):
            listing.files.append(path)
        elif path.name == "config.json" or names.is_index(path):
            raise ValueError(
                f"{root / path} is a link to {real_path(root / path)}, outside the model, which "
                "cannot do without it; put a copy in its place"
            )
        else:
            listing.outside.append(path)
    return listing


class _Bounds:
    """Where a link may lead: into the folder, or to where the model's own weights are stored."""

    def __init__(self, root: Path, weights: Iterable[Path]) -> None:
        self._root = real_path(root)
        hops = [hop for path in weights for hop in _hops(path)]
        self._weight_folders = {hop.parent for hop in hops}
        # A hub cache links each file of a snapshot to a blob of its repository, or of the cache.
        self._blob_stores = {up for hop in hops for up in hop.parents[:2] if up.name == "blobs"}
        for folder in self._root.parents:
            if folder.name == "snapshots":
                self._blob_stores |= {real_path(up / "blobs") for up in folder.parents[:2]}

    def holds(self, path: Path) -> bool:
        real = real_path(path)
        if real.is_relative_to(self._root):
            within = real.relative_to(self._root)
            is_stored = within.parts[:2] in ((".git", "annex"), (".dvc", "cache"))
            return is_stored or not any(map(names.is_private, (within, *within.parents)))
        is_beside_weights = real.parent in self._weight_folders and real.name == path.name
        is_blob = not self._blob_stores.isdisjoint(real.parents[:2])
        return real.is_file() and (is_beside_weights or is_blob)


def _hops(path: Path) -> Iterator[Path]:
    """Each place that a chain of links leads through. The chain must end."""
    while path.is_symlink():
        path = path.parent / path.readlink()
        path = real_path(path.parent) / path.name
        yield path


def _walk(root: Path) -> Iterator[Path]:
    """Its files, and the subfolders that are not to be entered."""
    real_root = real_path(root)
    # Each path comes with the real folders that were entered on the way to it.
    pending: list[tuple[Path, tuple[Path, ...]]] = [(root, ())]
    for path, above in pending:
        is_unread = names.is_private(path) or path.suffix == ".mlpackage"
        if path.is_file() or (is_unread and path != root):
            yield path.relative_to(root)
        elif not path.is_dir():
            fault = "is not a regular file" if path.exists() else "is a link to a missing file"
            raise ValueError(f"{path} {fault}")
        elif not (real := real_path(path)).is_relative_to(real_root):
            yield path.relative_to(root)
        elif any(folder.is_relative_to(real) for folder in above):
            raise ValueError(f"{path} is a link to a folder that holds it")
        else:
            pending += [(path / name, (*above, real)) for name in os.listdir(path)]
        if len(pending) > MAX_ENTRIES:
            raise ValueError(f"{root} has over {MAX_ENTRIES:,} files, too many for a model")
