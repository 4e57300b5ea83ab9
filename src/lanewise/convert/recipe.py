"""What the user asked for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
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


class CastOptions(NamedTuple):
    to: Format
    rounding: Rounding = "nearest_even"
    saturate: bool = False


class Rule(NamedTuple):
    """One `--scheme PATTERN=NAME`."""

    pattern: str
    to: str


@dataclass(frozen=True)
class Recipe:
    to: str
    """The name of a float type or of a scheme, as in each rule."""
    rules: Sequence[Rule] = ()
    keep: Sequence[str] = ()
    group: int | None = None
    search: bool = True
    rounding: Rounding = "nearest_even"
    saturate: bool = False
    allow_underflow: bool = False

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


def is_type(name: str) -> bool:
    """Whether a name is a float type's, and not a scheme's."""
    return name in FORMATS and FORMATS[name].kind == "float"


def matches(tensor: Tensor, pattern: str) -> bool:
    return tensor.name == pattern or fnmatchcase(tensor.name, pattern)
