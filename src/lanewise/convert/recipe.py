"""What the user asked for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from lanewise.convert.weights import Tensor
from lanewise.formats import FORMATS, Format, Rounding

SHORT_NAMES = {
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "f64": "float64",
    "f32": "float32",
    "f16": "float16",
}
"""What the types are called in the names of model files, and in other tools."""

GGUF_NAMES = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "q5_1", "q5_0", "q4_0", "q5_k", "q4_k")
"""What a GGUF file can be quantized to."""


class CastOptions(NamedTuple):
    to: Format
    rounding: Rounding = "nearest_even"
    saturate: bool = False


class Rule(NamedTuple):
    """One `--scheme PATTERN=NAME`."""

    pattern: str
    to: str


@dataclass(frozen=True)
class ModelRecipe:
    to: str
    """The name of a float type or of a scheme, as in each rule."""
    rules: Sequence[Rule] = ()
    keep: Sequence[str] = ()
    group: int | None = None
    search: bool = True
    rounding: Rounding = "nearest_even"
    saturate: bool = False
    allow_underflow: bool = False
    imatrix: Path | None = None

    def keeps(self, tensor: Tensor) -> bool:
        return any(matches(tensor, pattern) for pattern in self.keep)

    def rule_for(self, tensor: Tensor) -> Rule | None:
        """The first that matches."""
        return next((rule for rule in self.rules if matches(tensor, rule.pattern)), None)

    def name_for(self, tensor: Tensor) -> str:
        """The type or the scheme that is asked for."""
        return rule.to if (rule := self.rule_for(tensor)) else self.to

    def cast_for(self, tensor: Tensor) -> CastOptions:
        """For a tensor that is to have a float type."""
        return CastOptions(FORMATS[self.name_for(tensor)], self.rounding, self.saturate)

    def check_patterns(self, tensors: Sequence[Tensor]) -> None:
        """A pattern that has no effect is a mistake, and would give a model that was not meant."""
        options = [("--keep", pattern) for pattern in self.keep]
        for option, pattern in options + [("--scheme", rule.pattern) for rule in self.rules]:
            if not any(matches(tensor, pattern) for tensor in tensors):
                raise ValueError(f"{option} {pattern!r} matches no tensor's whole name; try a *")
        for rule in self.rules:
            if not any(self.rule_for(each) is rule and not self.keeps(each) for each in tensors):
                raise ValueError(
                    f"--scheme {rule.pattern!r} matches only tensors that --keep or an earlier "
                    "--scheme takes; give the narrower pattern first"
                )


def refuse_gguf_options(source: Path, recipe: ModelRecipe) -> None:
    """For an input that is no GGUF file."""
    names = [name for name in (recipe.to, *(x.to for x in recipe.rules)) if name in GGUF_NAMES]
    if names or recipe.imatrix:
        raise ValueError(
            f"{names[0] if names else '--imatrix'} is for a GGUF file, and {source} is none. Make "
            "a 16-bit one from a model's folder with llama.cpp's convert_hf_to_gguf.py, and "
            "convert that"
        )


def is_type(name: str) -> bool:
    """Whether a name is a float type's, and not a scheme's."""
    return name in FORMATS and FORMATS[name].kind == "float"


def matches(tensor: Tensor, pattern: str) -> bool:
    return tensor.name == pattern or fnmatchcase(tensor.name, pattern)
