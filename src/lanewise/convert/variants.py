"""Variants, such as model.fp16.safetensors: a name that states a type must stay true."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from lanewise.convert import names
from lanewise.formats import Format

# None is the model whose name states no type, which is taken to be the original.
_MOST_EXACT_FIRST = (None, "float64", "float32", "float16", "bfloat16")


def new_names(paths: Sequence[Path], to: Format | None) -> dict[Path, Path]:
    """The name in the output of each weights file and index. Those to leave out have none.

    A variant of the new type keeps its name. Any other would be rounded twice and misnamed, so
    it is left out, unless the model comes in no better form. Then it takes the plain name.
    No variant has the new type if `to` is None, as when the model is quantized.
    """
    variants: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for path in paths:
        plain = names.untyped_model_of(path)
        variants[plain.parent, plain.name.partition(".safetensors")[0]].append(path)
    old_by_new: dict[Path, Path] = {}
    for files in variants.values():
        for old, new in _chosen(files, to):
            if new in old_by_new:
                raise ValueError(f"{old} and {old_by_new[new]} would both become {new}; remove one")
            old_by_new[new] = old
    return {old: new for new, old in old_by_new.items()}


def misnamed_folders(root: Path, paths: Sequence[Path], to: Format) -> set[Path]:
    """Folders such as fp16/ that hold a variant of another type. They are left out whole."""
    weights = list(filter(names.is_weights, paths))
    folders = {folder for path in weights for folder in path.parents}
    types = {folder: names.type_of_folder(folder) for folder in folders}
    misnamed = {folder for folder, stated in types.items() if stated and not _is_true(stated, to)}
    for folder in sorted(misnamed):
        others = (path for path in weights if misnamed.isdisjoint(path.parents))
        if not any(path.is_relative_to(folder.parent) for path in others):
            best = min(
                (each for each in misnamed if each.parent == folder.parent),
                key=lambda each: _rank(types[each]),
            )
            raise ValueError(
                f"the name of {root / best} would be untrue; convert that folder alone"
            )
    return misnamed


def _is_true(stated: str | None, to: Format | None) -> bool:
    return to is not None and (stated == to.name or (stated == "float8" and to.size == 1))


def _chosen(files: Sequence[Path], to: Format | None) -> Iterator[tuple[Path, Path]]:
    """The old and the new name of each file to convert, among the variants of one model."""
    weight_types = {names.named_type(path) for path in files if not names.is_index(path)}
    index_types = {names.named_type(path) for path in files if names.is_index(path)}
    best = min(weight_types, key=_rank, default=None)
    for path in files:
        stated = names.named_type(path)
        # An index with a plain name may list shards whose names state a type.
        is_only_index = names.is_index(path) and stated is None and best not in index_types
        if is_only_index or (_is_true(stated, to) and stated in weight_types):
            yield path, path
        elif stated == best:
            yield path, names.without_type(path)


def _rank(stated: str | None) -> tuple[int, str]:
    order = _MOST_EXACT_FIRST
    return order.index(stated) if stated in order else len(order), stated or ""
