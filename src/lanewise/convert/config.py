"""The JSON files of a model's folder: config.json, and the index of its shards."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from lanewise.convert.files import NewFile
from lanewise.convert.layouts import WeightFormat, already_quantized, weight_formats
from lanewise.convert.weights import MAX_JSON_BYTES, StoredTensor, Weights, brief, json_object
from lanewise.formats import FORMATS, Format

_QUANTIZATION_KEYS = ("quantization_config", "quantization", "compression_config")
_TYPE_KEYS = ("dtype", "torch_dtype")


@dataclass(frozen=True)
class ShardIndex:
    path: Path
    """Within the model's folder, as are the shards."""
    document: dict[str, Any]
    """Without its weight_map."""
    shards: list[Path]
    unlisted: set[StoredTensor]
    """Tensors of its shards that it finds elsewhere, or nowhere. The new index does so too."""

    @staticmethod
    def read(root: Path, path: Path, weights: Mapping[Path, Weights]) -> ShardIndex:
        """Checks an index against the headers of the shards that it names."""
        where = root / path
        document = _read_json(where)
        weight_map, metadata = document.pop("weight_map", None), document.get("metadata") or {}
        if not isinstance(weight_map, dict) or not isinstance(metadata, dict):
            raise ValueError(f"{where} must have a weight_map, and any metadata, as JSON objects")
        shards: dict[str, Path] = {}
        unlisted: dict[Path, dict[str, StoredTensor]] = {}
        for name, text in weight_map.items():
            if not isinstance(text, str) or text not in shards:
                # Only the text is judged: in a cache, every file is a link that leaves the folder.
                if not isinstance(text, str) or _leaves_folder(PureWindowsPath(text)):
                    raise ValueError(
                        f"{where} names {brief(text)}, which is not a path within the folder"
                    )
                shard = shards[text] = path.parent / text
                if shard not in weights:
                    raise ValueError(
                        f"{where} names {brief(text)}, but that .safetensors file is missing"
                    )
                unlisted.setdefault(shard, {each.name: each for each in weights[shard].tensors})
            if not unlisted[shards[text]].pop(name, None):
                raise ValueError(f"{where} is inconsistent: {text} has no tensor {brief(name)}")
        others = {tensor for tensors in unlisted.values() for tensor in tensors.values()}
        return ShardIndex(path, document, list(unlisted), others)

    def rewritten(self, new_files: Mapping[Path, NewFile]) -> Iterator[str]:
        """The index of the files that these shards become, given by their new paths."""
        total_size = sum(file.data_size for file in new_files.values())
        metadata = (self.document.get("metadata") or {}) | {"total_size": total_size}
        # The map is too large to build whole, so it is added a line at a time.
        yield json_text(self.document | {"metadata": metadata}).removesuffix("\n}\n")
        yield ',\n  "weight_map": {'
        separator = ""
        for path, file in new_files.items():
            shard = json.dumps(path.relative_to(self.path.parent).as_posix())
            for step in file.steps:
                for tensor in () if step.sources[0] in self.unlisted else step.results:
                    yield f"{separator}\n    {json.dumps(tensor.name)}: {shard}"
                    separator = ","
        yield "\n  }\n}\n"


def listed_shards(root: Path, index: Path) -> set[Path]:
    """The files that an index names, unchecked. A damaged one names none."""
    try:
        texts = set(_read_json(root / index)["weight_map"].values())
        return {index.parent / text for text in texts}
    except (ValueError, KeyError, AttributeError, TypeError):
        return set()


def _leaves_folder(path: PureWindowsPath) -> bool:
    return bool(path.anchor) or ".." in path.parts


class ModelConfig:
    """A config.json that lies beside weights."""

    def __init__(self, root: Path, path: Path) -> None:
        self._root, self._path = root, path
        self.document = _read_json(root / path)

    def _quantizations(self) -> Iterator[tuple[str, Any]]:
        """Each description of how the model is quantized, after a phrase for where it stands."""
        for section in _sections(self.document):
            for key in _QUANTIZATION_KEYS:
                if section.get(key):
                    yield f"{self._path} has {key}", section[key]

    def weight_formats(self) -> list[WeightFormat]:
        """How its weights are quantized. A way that cannot be decoded is refused."""
        return [
            format
            for where, described in self._quantizations()
            for format in weight_formats(self._root, where, described)
        ]

    def refuse_quantized(self) -> None:
        for where, _ in self._quantizations():
            raise already_quantized(self._root, where)

    def for_type(self, to: Format) -> str | None:
        """The config of the model once it is decoded and cast, or None if it needs no change."""
        new = json_text(with_type(self.document, to))
        # No loader takes an 8-bit type to compute in.
        return None if to.size == 1 or new == json_text(self.document) else new


def stated_type(config: dict[str, Any]) -> Format | None:
    """The type that a loader will compute in, if the config says."""
    values = (section.get(key) for section in _sections(config) for key in _TYPE_KEYS)
    name = next(filter(_names_a_float, values), None)
    return FORMATS[name.removeprefix("torch.")] if name else None


def with_type(old: dict[str, Any], to: Format) -> dict[str, Any]:
    """A copy of a config that names a new type and no quantization."""
    config: dict[str, Any] = json.loads(json.dumps(old))
    for section in _sections(config):
        for key in filter(section.get, _QUANTIZATION_KEYS):
            del section[key]
        for key in _TYPE_KEYS:
            if _names_a_float(section.get(key)):
                section[key] = to.name
    # Other libraries' configs are passed to constructors, which would refuse a new key.
    if "model_type" in config and not any(map(config.get, _TYPE_KEYS)):
        config["dtype" if "dtype" in config else "torch_dtype"] = to.name
    return config


def _sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A config, and those of the models that it is made of."""
    sections = [config]
    for section in sections:
        yield section
        sections += [
            value
            for key, value in section.items()
            if isinstance(value, dict) and key not in _QUANTIZATION_KEYS
        ]


def _names_a_float(value: object) -> bool:
    format = FORMATS.get(value.removeprefix("torch.")) if isinstance(value, str) else None
    return format is not None and format.kind == "float"


def _read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"{path} is over the limit of 100 MB")
    return json_object(path.read_bytes(), str(path))


def json_text(value: dict[str, Any]) -> str:
    return f"{json.dumps(value, indent=2)}\n"
