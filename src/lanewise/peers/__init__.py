"""Every implementation that `check` and `bench` can run, and how a user names one."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lanewise.peers.base import Implementation, NotInstalled
from lanewise.targets.embedded import EMBEDDED_TARGETS

# Each peer's adapter is the module of its name in `libraries`. The values are what it imports.
PEERS: dict[str, tuple[str, ...]] = {
    "numpy": ("numpy", "ml_dtypes"),
    "torch": ("torch",),
    "tensorflow": ("tensorflow",),
    "jax": ("jax",),
    "onnxruntime": ("onnxruntime", "onnx"),
    "litert": ("ai_edge_litert",),
    "torchao": ("torchao", "torch"),
    "compressed-tensors": ("compressed_tensors",),
    "ggml": (),
    "cupy": ("cupy",),
}

# These run nothing but fused functions, so they take part only in those rows of the benchmark.
FUSION_PEERS = ("unfused", "numba", "numexpr")


@dataclass(frozen=True)
class Choice:
    """What a user asked to run. It pickles, so a child process can load it."""

    impl: str | None = None
    """A peer, `file.py:name`, `module:name` or `lib.so:name`; None for Lanewise itself."""
    abi: str | None = None
    arrays: str = "numpy"
    """The kind of array that it is handed: a key of `lanewise.peers.arrays.KINDS`."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    target: str | None = None
    threads: int | None = None
    """None leaves each library its default."""
    plans: bool = False
    """Whether to run Lanewise through `lanewise.plan` instead of its public functions."""
    tune: bool = False
    """Whether Lanewise times its configs for each call first."""
    assumed: Mapping[str, Any] = field(default_factory=dict)
    """Options that count as built in unless the implementation takes them."""

    @property
    def device(self) -> str:
        if self.target in ("cuda", "sycl"):
            return self.target
        return "cuda" if self.arrays == "torch:cuda" or self.impl == "cupy" else "cpu"

    @property
    def is_symbol(self) -> bool:
        return re.search(r"\.(so(\.\d+)*|dylib|dll|DLL):[^:]*$", self.impl or "") is not None

    def load(self) -> Implementation:
        """Raises `NotInstalled` for a missing library and `ValueError` for a bad choice."""
        if self.abi is not None and not self.is_symbol:
            raise ValueError(f"--abi {self.abi} needs a C symbol: --impl lib.so:name")
        try:
            if self.target in EMBEDDED_TARGETS:
                return _load("c_abi:Emulated", self.target)
            if self.impl is None or self.impl == "unfused":
                return _load("own:Unfused" if self.impl else "own:Lanewise", self)
            if self.impl in PEERS or self.impl in FUSION_PEERS:
                return _load("library:adapter", self)
        except ModuleNotFoundError as error:
            command = install_command(PEERS.get(self.impl or "", [str(error.name)]))
            raise NotInstalled(f"{error.name} is not installed: {command}") from error
        if self.is_symbol:
            return _load("c_abi:Symbol", self.impl, self.abi, {**self.assumed, **self.fixed})
        if ":" in self.impl:
            return _load("function:load", self.impl, self.fixed, self.arrays, self.assumed)
        raise ValueError(
            f"--impl {self.impl!r} is not file.py:name, module:name, lib.so:name "
            f"or a peer ({', '.join(PEERS)})"
        )


def install_command(modules: Iterable[str]) -> str:
    distributions = {"ai_edge_litert": "ai-edge-litert", "cupy": "cupy-cuda12x"}
    return "pip install " + " ".join(distributions.get(module, module) for module in modules)


def _load(name: str, *arguments: Any) -> Implementation:
    """The modules are imported by name, since most are slow to import or need a library."""
    loaded: Implementation = pkgutil.resolve_name(f"{__name__}.{name}")(*arguments)
    return loaded
