"""Loads object code into this process, and frees it once nothing uses it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from lanewise.system.shield import shielded

# A linker keeps about 9 KB for each object that it has ever loaded, even after the code is freed.
# So it is retired after this many, and freed along with the last of them.
OBJECTS_PER_LINKER = 64


@dataclass(frozen=True, eq=False)
class LoadedCode:
    """Maps exported names to addresses. The code lives for as long as this does."""

    addresses: Mapping[str, int]

    def __getitem__(self, name: str) -> int:
        return self.addresses[name]


class _Linker:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self.jit: Any = None
        self.objects = 0
        self.libraries: dict[weakref.ref[LoadedCode], Any] = {}

    def add(self, code: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> LoadedCode:
        self.objects += 1
        if sys.platform == "win32":
            from lanewise.system.windows import CodePages, address_of
            from lanewise.targets.coff import CoffObject

            parsed = CoffObject(code)
            needed = {x: imports.get(x) or address_of(x) for x in parsed.needed.values()}
            library = CodePages(parsed.size)
            library.fill(parsed.linked_at(library.address, needed))
            loaded = LoadedCode({name: library.address + parsed.defined[name] for name in exports})
        else:
            library = self._with_jitlink(code, exports, imports)
            loaded = LoadedCode({name: library[name] for name in exports})
        self.libraries[weakref.ref(loaded)] = library
        return loaded

    def _with_jitlink(self, code: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> Any:
        if self.jit is None:
            # JITLink maps an object in one piece. The default linker maps each section apart, and
            # aborts the process if a large array lies between the code and its constants.
            self.jit = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        return builder.link(self.jit, f"lanewise{self.objects}")

    def free_unused(self) -> None:
        for user in [user for user in self.libraries if user() is None]:
            self.libraries.pop(user).close()


# The last one takes new objects. Only this list refers to llvmlite's objects, so their finalizers
# never run in whichever thread happens to drop a kernel.
_LINKERS: list[_Linker] = []


@shielded
def link(code: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> LoadedCode:
    """Raises `RuntimeError` if the code needs a name that is not in `imports` or this process."""
    if not _LINKERS or _LINKERS[-1].objects == OBJECTS_PER_LINKER:
        _LINKERS.append(_Linker())
    _free_unused()
    return _LINKERS[-1].add(code, exports, imports)


def _free_unused() -> None:
    for linker in _LINKERS:
        linker.free_unused()
    for retired in _LINKERS[:-1]:
        if not retired.libraries:
            _LINKERS.remove(retired)
            if retired.jit is not None:
                retired.jit.close()
