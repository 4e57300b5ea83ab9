"""What the name of a file in a model's folder says about it."""

from __future__ import annotations

import re
from pathlib import Path

from lanewise.convert.settings import SHORT_NAMES

_INDEX = re.compile(r".*\.safetensors(\.\w+)?\.index(\.\w+)?\.json")
_SHARD_NUMBER = re.compile(r"-\d+-of-(?P<count>\d+)")
_STANDARD_STEM = re.compile(r"(model|(diffusion_)?pytorch_model|consolidated)\b")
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
    return bool(_STANDARD_STEM.match(path.name))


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
