"""What the CPU targets share: the entry point, and loading code into this process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cache

import llvmlite.binding as llvm

from lanewise.lang import I64, Module, Pointer, Type
from lanewise.lang.calls import Value, define
from lanewise.lang.trace import Passes
from lanewise.system.machine import host_cache_sizes
from lanewise.system.shield import shielded
from lanewise.targets.base import Form, Parameters, Target
from lanewise.targets.grid import Grid, RangeGrid
from lanewise.targets.linker import LoadedCode, link
from lanewise.targets.tuning import Tuning, tuning_for


def usual_triple(process_triple: str) -> str:
    """The triple to compile for, given the one that LLVM reports for a process."""
    architecture = process_triple.partition("-")[0].replace("arm64", "aarch64")
    if "-apple-" in process_triple:
        # With the running system's version, an export would not link into programs for older ones.
        return f"{architecture}-apple-macosx11.0"
    if "-windows" in process_triple:
        # The calling convention is that of MSVC, but the objects need nothing from its library.
        return f"{architecture}-pc-windows-gnu"
    return process_triple


HOST_TRIPLE = usual_triple(llvm.get_process_triple())


def triple_for(architecture: str) -> str:
    """The host's own triple on that architecture, else Linux's, for cross-compiling."""
    if HOST_TRIPLE.startswith(architecture):
        return HOST_TRIPLE
    return f"{architecture}-unknown-linux-gnu"


@cache
@shielded
def host_processor() -> str:
    """LLVM's name for this machine's kind of core, such as "znver4"."""
    return str(llvm.get_host_cpu_name())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CpuTarget(Target):
    tuning: Tuning = field(default_factory=lambda: tuning_for(host_processor(), host_cache_sizes()))
    attributes: str = ""
    """LLVM function attributes for its kernels."""

    def unavailable(self) -> str | None:
        """Why this machine cannot run the target, or None if it can."""
        if self.triple != HOST_TRIPLE:
            return f"it needs an {self.triple.partition('-')[0]} processor"
        missing = [feature for feature in self.features if not _host_features().get(feature)]
        return f"this processor lacks {', '.join(missing)}" if missing else None

    def standard_float_mode(self) -> AbstractContextManager[None]:
        """Traces the block with subnormals kept and rounding to nearest, then restores the mode.

        LLVM moves arithmetic across a change of mode, so the block should only make calls.
        """
        raise NotImplementedError

    def pause(self) -> None:
        """Traces the hint for one turn of a spin loop."""
        raise NotImplementedError

    @contextmanager
    def entry(
        self, module: Module, name: str, parameters: Parameters
    ) -> Iterator[tuple[Grid, list[Value]]]:
        """Every kernel is `void name(const int64_t *arguments, int64_t begin, int64_t end)`."""
        with define(module, name, [Pointer, I64, I64], suffix=self.attributes) as (words, *span):
            loaded = [(words + 8 * number).load(I64) for number in range(len(parameters))]
            arguments: list[Value] = [
                word if isinstance(kind, Type) else Pointer.at(word)
                for word, kind in zip(loaded, parameters, strict=True)
            ]
            yield RangeGrid(*span), arguments

    def emit(self, ir: str, form: Form, passes: Passes) -> bytes:
        if "-windows" in self.triple:
            from lanewise.targets.coff import with_stack_probe

            ir = with_stack_probe(ir)
        return super().emit(ir, form, passes)

    def load(self, module: Module, *names: str, **imports: int) -> LoadedCode:
        """Compiles the module and links it into this process, to give the addresses of `names`.

        An address that differs between processes must come through `imports`. Written into the IR
        as a constant, it would make the cache miss every time.
        """
        return link(self.binary(module), names, imports)


@cache
@shielded
def _host_features() -> dict[str, bool]:
    return dict(llvm.get_host_cpu_features())
