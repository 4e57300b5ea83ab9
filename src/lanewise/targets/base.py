"""What every target has: a dialect, a form of entry point, and a way through LLVM."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import llvmlite
import llvmlite.binding as llvm

from lanewise.lang import Dialect, Module, Pointer, Type
from lanewise.lang.calls import Value
from lanewise.lang.trace import Passes
from lanewise.system.shield import shielded
from lanewise.targets import cache
from lanewise.targets.grid import Grid
from lanewise.targets.tuning import Tuning

Parameters = Sequence[Type | type[Pointer]]
Form = Literal["ir", "assembly", "object", "frames"]

# Everything besides the IR and the target's own fields that decides what code LLVM makes. This
# package's source stands for the passes and options, so that no edit can leave an entry stale.
_SOURCES = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("[!.]*.py"))]
_COMPILER_KEY = cache.key_of(llvmlite.__version__, str(llvm.llvm_version_info), *_SOURCES)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Target(Dialect):
    name: str
    cpu: str = ""
    features: tuple[str, ...] = ()
    tuning: Tuning = field(default_factory=Tuning)
    is_device: bool = False
    """It runs a thread for each item of work, as a GPU does."""

    def __repr__(self) -> str:
        return self.name

    def entry(
        self, module: Module, name: str, parameters: Parameters
    ) -> AbstractContextManager[tuple[Grid, list[Value]]]:
        """Opens a kernel's function, and gives its grid and its arguments."""
        raise NotImplementedError

    @cached_property
    def machine(self) -> Any:
        """LLVM's description of the processor. Use it only inside a `shielded` function."""
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(self.triple).create_target_machine(**self.machine_options())

    def machine_options(self) -> dict[str, Any]:
        features = ",".join(f"+{feature}" for feature in self.features)
        return {
            "cpu": self.cpu,
            "features": features,
            "opt": 2,
            "reloc": "pic",
            "codemodel": "small",
        }

    def optimised_ir(self, module: Module) -> str:
        return self.compiled(module, "ir").decode()

    def assembly(self, module: Module) -> str:
        return self.compiled(module, "assembly").decode()

    def binary(self, module: Module) -> bytes:
        """The code in the form that the target loads."""
        return self.compiled(module, "object")

    def binary_and_frames(self, module: Module) -> tuple[bytes, dict[str, int]]:
        """An object file, and the bytes of stack of each function in it that takes any."""
        report, _, code = self.compiled(module, "frames").partition(b"\0")
        frames = re.findall(r"stack frame size \((\d+)\).* function '(.*)'", report.decode())
        return code, {name: int(size) for size, name in frames}

    @shielded
    def compiled(self, module: Module, form: Form) -> bytes:
        """What `emit` gives, taken from the cache on disk if any process has made it before."""
        ir, passes = str(module), module.passes
        if not _SOURCES:  # A frozen application has no source to tell its entries by.
            return self.emit(ir, form, passes)
        features = ",".join(self.features)
        key = cache.key_of(_COMPILER_KEY, self.name, self.cpu, features, form, passes, ir)
        return cache.get_or_make(key, lambda: self.emit(ir, form, passes))

    def emit(self, ir: str, form: Form, passes: Passes) -> bytes:
        """Runs LLVM. Only `compiled` calls it."""
        if form == "frames":
            # LLVM tells a frame's size only in a warning, which it prints to its standard error.
            warned = ir.replace(" nounwind", ' "warn-stack-size"="0" nounwind')
            code, report = self.emit_in_child(Target.emit(self, warned, "ir", passes), "object")
            return report + b"\0" + code
        layout = f'target datalayout = "{self.machine.target_data}"\n'
        # Each module gets its own context, because a context never frees its constants and types.
        with llvm.create_context() as context, llvm.parse_assembly(layout + ir, context) as parsed:
            parsed.verify()
            self.optimise(parsed, passes)
            if form == "object":
                return bytes(self.machine.emit_object(parsed))
            return str(parsed if form == "ir" else self.machine.emit_assembly(parsed)).encode()

    def emit_in_child(self, optimised: bytes, form: Form, **options: Any) -> tuple[bytes, bytes]:
        """Runs the back end in a new process. Gives the code, and what LLVM printed."""
        import json
        import subprocess  # It is slow to import, and a call on a CPU does not need it.

        script = os.path.join(os.path.dirname(__file__), "child.py")
        child = subprocess.run(
            [sys.executable, "-SP", script, form, json.dumps(self.machine_options() | options)],
            input=optimised,
            env=os.environ | {"PYTHONPATH": os.path.dirname(llvmlite.__path__[0])},
            capture_output=True,
        )
        if child.returncode:
            said = child.stderr.decode(errors="replace").strip()
            raise RuntimeError(f"LLVM made no code for {self} (status {child.returncode}): {said}")
        return child.stdout, child.stderr

    def optimise(self, parsed: Any, passes: Passes) -> None:
        """Runs LLVM's passes. The schedules choose widths and unrolling, so LLVM does not."""
        with llvm.create_pipeline_tuning_options(speed_level=2) as options:
            options.loop_vectorization = options.slp_vectorization = False
            options.loop_unrolling = options.loop_interleaving = False
            with llvm.create_pass_builder(self.machine, options) as builder:
                if passes == "function":
                    for function in parsed.functions:
                        if not function.is_declaration:
                            run_passes(builder.getFunctionPassManager(), function, builder)
                elif passes == "cleanup":
                    run_passes(_cleanup_passes(), parsed, builder)
                else:
                    run_passes(builder.getModulePassManager(), parsed, builder)


def _cleanup_passes() -> Any:
    manager = llvm.create_new_module_pass_manager()
    manager.add_sroa_pass()
    manager.add_simplify_cfg_pass()
    manager.add_instruction_combine_pass()
    return manager


def run_passes(manager: Any, code: Any, builder: Any) -> None:
    """Runs a pass manager on a module or a function, and frees it, which llvmlite never does.

    This is the one use of llvmlite's private names, and the reason for the cap on its version.
    """
    manager.run(code, builder)
    if isinstance(manager, llvm.ModulePassManager):
        llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(manager)
    else:
        llvm.ffi.lib.LLVMPY_DisposeNewFunctionPassManger(manager)
    manager.detach()
