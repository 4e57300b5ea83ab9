"""A model's folder: which of its files are converted, rewritten, copied or left out."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from lanewise.convert import names
from lanewise.convert.assigning import plan_quantization
from lanewise.convert.config import ModelConfig, ShardIndex, json_text, listed_shards, stated_type
from lanewise.convert.files import Contents, plan_model
from lanewise.convert.layouts import already_quantized
from lanewise.convert.recipe import ModelRecipe, is_type
from lanewise.convert.weights import Weights, read_weights
from lanewise.formats import FORMATS, Format
from lanewise.outputs.paths import real_path

_QUANTIZATION_FILES = (
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
    "quantization_config.json",
    "quantization_map.json",
)


def folder_contents(root: Path, recipe: ModelRecipe) -> Contents:
    paths, contents = _list_model(root)
    if is_type(recipe.to):
        misnamed = names.misnamed_folders(root, paths, FORMATS[recipe.to])
        paths = [path for path in paths if misnamed.isdisjoint(path.parents)]
        contents.left_out += misnamed
    weights = set(filter(names.is_weights, paths))
    if not weights:
        others = [path for path in paths if names.is_other_weights(path, weights)]
        only = f", only pickles or other formats such as {others[0]}" if others else ""
        raise ValueError(f"{root} holds no .safetensors file{only}")

    weight_folders = {path.parent for path in weights}
    model_files = []
    for path in paths:
        beside_weights = path.parent in weight_folders
        if path in weights or names.is_index(path):
            model_files.append(path)
        elif names.is_pytorch_weights(path) and not beside_weights and _is_part(root, path.parent):
            contents.copied[path] = root / path
            contents.uncast.append(path)
        elif names.is_other_weights(path, weights):
            contents.left_out.append(path)
        elif beside_weights and path.name in _QUANTIZATION_FILES:
            raise already_quantized(root, f"it has {path}")
        else:
            contents.copied[path] = root / path
    (_plan_casts if is_type(recipe.to) else _plan_quantization)(root, model_files, recipe, contents)
    for path in contents.rewritten:
        contents.copied.pop(path, None)
    contents.left_out.sort()
    return contents


def _is_part(root: Path, folder: Path) -> bool:
    """Whether a folder holds a part of the model. The top one does if it has a config."""
    return bool(folder.parts) or (root / "config.json").exists()


class _ModelFiles:
    """The .safetensors files of a folder and their indexes, without the variants to leave out."""

    def __init__(self, root: Path, paths: Sequence[Path], to: Format | None) -> None:
        self._paths, self._new_names = paths, names.new_names(paths, to)
        chosen = self._new_names
        weights = {path: read_weights(root / path) for path in chosen if not names.is_index(path)}
        self._indexes = [
            ShardIndex.read(root, path, weights) for path in chosen if names.is_index(path)
        ]
        self.models: list[dict[Path, Weights]] = [
            {chosen[path]: weights[path] for path in shards}
            for shards in _models(weights, self._indexes)
        ]
        """The shards of each model, by their new paths."""

    def finish(self, contents: Contents) -> None:
        """Adds the indexes to contents that hold the converted files."""
        new_names = self._new_names
        for index in self._indexes:
            new_paths = [new_names[shard] for shard in index.shards]
            files = {path: contents.converted[path] for path in new_paths}
            contents.rewritten[new_names[index.path]] = partial(index.rewritten, files)
        contents.left_out += [path for path in self._paths if path not in new_names]
        contents.renamed = {old: new for old, new in new_names.items() if old != new}


def _plan_casts(root: Path, paths: list[Path], recipe: ModelRecipe, contents: Contents) -> None:
    to, configs = FORMATS[recipe.to], {}
    for path in sorted({path.with_name("config.json") for path in paths if names.is_weights(path)}):
        if path in contents.copied:
            config = ModelConfig(root, path)
            configs[path.parent] = config.weight_formats(), stated_type(config.document)
            if text := config.for_type(to):
                contents.rewritten[path] = partial(text.splitlines, True)
    files = _ModelFiles(root, paths, to)
    for shards in files.models:
        formats, stated = configs.get(min(shards).parent, ([], None))
        contents.converted |= plan_model(shards, recipe, formats, stated)
    files.finish(contents)


def _plan_quantization(
    root: Path, paths: list[Path], recipe: ModelRecipe, contents: Contents
) -> None:
    """Quantizes the model that the top config.json describes. Other weights stay as they are."""
    config_path = Path("config.json")
    if config_path not in contents.copied:
        raise ValueError(f"{root} has no config.json, so it is not a model for transformers")
    config = ModelConfig(root, config_path)
    config.refuse_quantized()
    own = [path for path in paths if names.is_transformers_weights(path)]
    listed = {
        shard for index in filter(names.is_index, own) for shard in listed_shards(root, index)
    }
    own += [path for path in paths if path in listed and path not in own]
    files = _ModelFiles(root, own, None)
    if len(files.models) != 1:
        raise ValueError(
            f"{root} must hold one model for transformers to load: model.safetensors, or the "
            "shards that model.safetensors.index.json lists"
        )
    (shards,) = files.models
    document = plan_quantization(root, shards, config.document, recipe, contents)
    contents.rewritten[config_path] = partial(json_text(document).splitlines, True)
    files.finish(contents)
    for path in sorted(set(paths) - set(own)):
        if names.is_second_copy(path):
            contents.left_out.append(path)
        else:
            contents.copied[path] = root / path
            contents.unquantized.append(path)


def _models(paths: Iterable[Path], indexes: Sequence[ShardIndex]) -> Iterable[list[Path]]:
    """The files of each model: those that one index lists, or else that are numbered alike."""
    listed_in = {shard: index.path for index in indexes for shard in index.shards}
    models = defaultdict(list)
    for path in sorted(paths):
        models[listed_in.get(path) or names.model_of(path)].append(path)
    return models.values()


def in_order_of_arrival(root: Path, contents: Contents) -> dict[Path, Path]:
    """Each of the output's files, and the input that it is made from.

    A loader starts from the last ones, so it never finds half a model.
    """

    def position(path: Path) -> tuple[bool, bool, bool]:
        is_entry_point = str(path) in ("config.json", "model_index.json", "modules.json")
        return is_entry_point, names.is_index(path), path in contents.converted

    old_names = {new: old for old, new in contents.renamed.items()}
    files = sorted([*contents.copied, *contents.converted, *contents.rewritten], key=position)
    return {file: root / old_names.get(file, file) for file in files}


def is_old_weights(out: Path, contents: Contents) -> Callable[[Path], bool]:
    """Tells the files in `out` that belong to a model which the new output replaces.

    Those are its shards, variants and index by their names, and whatever that index lists.
    """
    models = {names.untyped_model_of(path) for path in (*contents.converted, *contents.rewritten)}

    def is_named_as_one(path: Path) -> bool:
        is_weights_or_index = names.is_weights(path) or names.is_index(path)
        return is_weights_or_index and names.untyped_model_of(path) in models

    # An index is read only when it is needed, after the files that a killed run moved are back.
    def is_listed(path: Path) -> bool:
        beside = (path.with_name(name) for name in os.listdir(out / path.parent))
        indexes = (each for each in beside if names.is_index(each) and is_named_as_one(each))
        return names.is_weights(path) and any(path in listed_shards(out, each) for each in indexes)

    return lambda path: is_named_as_one(path) or is_listed(path)


MAX_ENTRIES = 100_000


def _list_model(root: Path) -> tuple[list[Path], Contents]:
    """The model's files, and contents that so far only name what is left out.

    A converted model is often published. So what only happens to lie in the input's folder, or is
    reached by a link out of it, must not come along. A whole subfolder may be left out as one path.
    """
    entries = sorted(_walk(root))
    weights = [path for path in entries if names.is_weights(path) and (root / path).is_file()]
    # These are the model, wherever they lie.
    own_weights = set(filter(names.has_standard_name, weights)) or set(weights)
    bounds = _Bounds(root, (root / path for path in own_weights))
    files, contents = [], Contents(inputs=[root])
    for path in entries:
        if names.is_private(path):
            contents.left_out.append(path)
        elif path in own_weights or bounds.holds(root / path):
            files.append(path)
        elif path.name == "config.json" or names.is_index(path):
            raise ValueError(
                f"{root / path} is a link to {real_path(root / path)}, outside the model, which "
                "cannot do without it; put a copy in its place"
            )
        else:
            contents.outside.append(path)
    contents.inputs += [root / path for path in files]
    return files, contents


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
