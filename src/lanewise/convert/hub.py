"""Taking a model from the Hugging Face hub by its name."""

from __future__ import annotations

import os
import re
from pathlib import Path

from lanewise.convert.recipe import ModelRecipe, is_type, refuse_gguf_options

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".npy", ".bin", ".pt", ".gguf")
# `convert` would leave these out, and each may be as large as the model.
_OTHER_FORMATS = (
    *("pytorch_model*.bin", "model*.bin", "metal/*", "*.h5", "*.msgpack", "*.ot", "*.ckpt"),
    *("*consolidated*.pth", "*.onnx*", "*openvino*", "*.gguf", "*.tflite", "*.mlpackage/*"),
    *("*.mlmodel", "*.nemo"),
)
_SECOND_COPIES = ("consolidated*", "original/*.safetensors*")


def located(source: Path, recipe: ModelRecipe) -> Path:
    """The path itself if it exists, or else the folder of the model that it names on the hub."""
    if os.path.lexists(source):
        return source
    name, absent = source.as_posix(), f"there is no file or folder {source}"
    # A slip in the name of a local file must not be sent to the hub.
    if not _NAME.fullmatch(name) or source.parent.exists() or source.suffix in _FILE_SUFFIXES:
        raise ValueError(f"{absent}; name a model on the hub as owner/name")
    refuse_gguf_options(source, recipe)
    try:
        from huggingface_hub import snapshot_download
    except ModuleNotFoundError:
        raise ValueError(
            f"{absent}; to take it from the hub, pip install huggingface_hub"
        ) from None
    unwanted = [*_OTHER_FORMATS, *(() if is_type(recipe.to) else _SECOND_COPIES)]
    try:
        return Path(snapshot_download(name, ignore_patterns=unwanted))
    # The errors of its HTTP library have no common base with its own.
    except Exception as error:
        raise ValueError(f"{absent}, and the hub did not give it: {error}") from error
