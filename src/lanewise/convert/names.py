"""What the names of the files in a model's folder say about them.

A variant, such as model.fp16.safetensors, states a type in its name, which must stay true.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from lanewise.convert.recipe import SHORT_NAMES
from lanewise.formats import Format

_INDEX = re.compile(r".*\.safetensors(\.\w+)?\.index(\.\w+)?\.json")
_SHARD_NUMBER = re.compile(r"-\d+-of-(?P<count>\d+)")
_STANDARD_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "consolidated")
# Hidden files, credentials, and the records of tools. .gitattributes says how a hub stores a model.
_PRIVATE = re.compile(
    r"\.(?!gitattributes$).*|lost\+found|__pycache__|wandb|id_(rsa|dsa|ecdsa|ed25519)"
    r"|.*\.(env|pem|key|p12|pfx)"
    r"|((hf|api|access|auth|client|aws)[-_])?(token|secrets?|credentials?|passwords?|(?<=_)keys?)"
    r"(\.(txt|json|ya?ml|toml|ini|cfg))?|stored_tokens",
    re.IGNORECASE | re.DOTALL,
)
# What transformers, accelerate and DeepSpeed save in order to resume training.
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|sampler|rng_state|random_states|training_args)([-_.].*)?"
    r"|.*_(optim|model)_states\.pt"
)
_OTHER_FORMATS = re.compile(
    r"(?!tokenizer|vocab).*\.(ckpt|h5|keras|msgpack|ot|pb|onnx|onnx[._]data|gguf|ggml|tflite"
    r"|mlmodel|mlpackage|nemo|pdparams|data-\d+-of-\d+)(\.index(\.\w+)?\.json)?"
    r"|openvino.*\.(xml|bin)"
)
# A file with one of these endings may hold anything, such as voices or a pooling layer.
_ARCHIVE = re.compile(r"(?P<stem>.*)\.(bin|pt|pth|pkl|npz)(\.index(\.\w+)?\.json)?")
_MODEL_STEM = re.compile(r"(?!tokenizer|vocab).*(model|weights|consolidated).*")
_PYTORCH_WEIGHTS = re.compile(r"\w*(pytorch|adapter)_model.*\.bin(\.index(\.\w+)?\.json)?")

_TYPE_BY_TAG = SHORT_NAMES | {name: name for name in SHORT_NAMES.values()}
_TYPE_BY_TAG |= {"fp8": "float8"}
_TYPE_BY_TAG |= {
    f"fp8{separator}{kind}": f"float8_{kind}"
    for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")
    for separator in "_-"
}
_TAGS = "|".join(sorted(_TYPE_BY_TAG, key=len, reverse=True))
_END_OF_NAME = r"(-\d+-of-\d+)?\.(safetensors|index|json)"
# Within a name, f16 and f32 often give the factor by which an autoencoder shrinks an image.
_FACTOR = rf"f\d+(?!\d|{_END_OF_NAME})"
# A model named "fp16-fix" was trained not to overflow that type, and may be stored in any.
_TYPE_TAG = re.compile(
    rf"[-_.](?!{_FACTOR}|fp16[-_.]fix)(?P<tag>{_TAGS})([-_]scaled)?(?=[-_.])", re.IGNORECASE
)


def is_weights(path: Path) -> bool:
    return path.suffix == ".safetensors" and not (is_private(path) or is_training_state(path))


def is_index(path: Path) -> bool:
    return bool(_INDEX.fullmatch(path.name)) and not (is_private(path) or is_training_state(path))


def has_standard_name(path: Path) -> bool:
    """Whether a library would save a whole model under such a name."""
    return untyped_model_of(path).stem in _STANDARD_STEMS


def is_private(path: Path) -> bool:
    return bool(_PRIVATE.fullmatch(path.name))


def is_training_state(path: Path) -> bool:
    return bool(_TRAINING_STATE.fullmatch(path.name))


def is_pytorch_weights(path: Path) -> bool:
    return bool(_PYTORCH_WEIGHTS.fullmatch(path.name))


def is_transformers_weights(path: Path) -> bool:
    """Whether a .safetensors file or index has a name that transformers looks for."""
    return str(untyped_model_of(path)) in ("model.safetensors", "pytorch_model.safetensors")


def is_second_copy(path: Path) -> bool:
    """Whether it holds the model again, in the layout of the publisher's own code."""
    return path.name.startswith("consolidated") or path.parts[0] == "original"


def is_other_weights(path: Path, weights: set[Path]) -> bool:
    """Whether it is the model in another format. `weights` are the .safetensors files."""
    if is_training_state(path):
        return False
    archive = _ARCHIVE.fullmatch(path.name)
    if archive and _MODEL_STEM.fullmatch(archive["stem"]):
        return True
    if archive and path.with_name(f"{archive['stem']}.safetensors") in weights:
        return True
    return bool(_OTHER_FORMATS.fullmatch(path.name))


def is_one_of_several_shards(name: str) -> bool:
    number = _SHARD_NUMBER.search(name)
    return number is not None and int(number["count"]) > 1


def model_of(path: Path) -> Path:
    """A path that all the shards of one model, and their index, have in common."""
    name = _SHARD_NUMBER.sub("", path.name.removesuffix(".index.json"))
    # Some publishers' shards are named as model.safetensors-00001-of-00002.safetensors is.
    return path.with_name(name.replace(".safetensors.safetensors", ".safetensors"))


def untyped_model_of(path: Path) -> Path:
    """As `model_of`, but also the same for all of the model's variants."""
    return model_of(without_type(path))


def named_type(path: Path) -> str | None:
    """The type that a variant's name promises: model.fp16.safetensors gives float16."""
    tag = _TYPE_TAG.search(path.name)
    return _TYPE_BY_TAG[tag["tag"].lower()] if tag else None


def type_of_folder(folder: Path) -> str | None:
    """The type that a folder such as fp16/ promises."""
    return _TYPE_BY_TAG.get(folder.name.lower())


def without_type(path: Path) -> Path:
    return path.with_name(_TYPE_TAG.sub("", path.name))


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
        plain = untyped_model_of(path)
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
    weights = list(filter(is_weights, paths))
    folders = {folder for path in weights for folder in path.parents}
    types = {folder: type_of_folder(folder) for folder in folders}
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
    weight_types = {named_type(path) for path in files if not is_index(path)}
    index_types = {named_type(path) for path in files if is_index(path)}
    best = min(weight_types, key=_rank, default=None)
    for path in files:
        stated = named_type(path)
        # An index with a plain name may list shards whose names state a type.
        is_only_index = is_index(path) and stated is None and best not in index_types
        if is_only_index or (_is_true(stated, to) and stated in weight_types):
            yield path, path
        elif stated == best:
            yield path, without_type(path)


def _rank(stated: str | None) -> tuple[int, str]:
    order = _MOST_EXACT_FIRST
    return order.index(stated) if stated in order else len(order), stated or ""
