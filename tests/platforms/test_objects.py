"""Object code for macOS and Windows, made and inspected on any system."""

import ctypes
import re
import struct
import sys
from dataclasses import replace

import numpy as np
import pytest
from platforms import needs

import lanewise as lw
from lanewise import export as exporting
from lanewise.kernels.launch import trace
from lanewise.lang import Module
from lanewise.runtime.cpu import entry, threads
from lanewise.targets import arm, coff, x86
from lanewise.targets.cpu import HOST_TRIPLE, usual_triple
from lanewise.targets.linker import link

APPLE_SILICON = replace(arm.NEON, triple=usual_triple("arm64-apple-darwin24.1.0"))
INTEL_MAC = replace(x86.SSE4, triple=usual_triple("x86_64-apple-darwin21.6.0"))
WINDOWS = replace(x86.SSE4, triple=usual_triple("x86_64-pc-windows-msvc"))
MACS = pytest.mark.parametrize(
    "target", [APPLE_SILICON, pytest.param(INTEL_MAC, marks=pytest.mark.slow)]
)
ON_X86 = pytest.mark.skipif(not HOST_TRIPLE.startswith("x86_64"), reason="needs an x86-64 host")

MEMORY_FUNCTIONS = {"memcpy", "memmove", "memset"}
MAC_MEMORY_FUNCTIONS = MEMORY_FUNCTIONS | {"bzero", "__bzero", "memset_pattern16"}
MACH_O_MAGIC, CPU_TYPES = 0xFEEDFACF, {"aarch64": 0x0100000C, "x86_64": 0x01000007}


def mach_o_symbols(code, target):
    """The global names that an object defines and those that it needs, as C spells them."""
    magic, cpu, command_count = struct.unpack_from("<II8xI", code)
    assert (magic, cpu) == (MACH_O_MAGIC, CPU_TYPES[target.triple.partition("-")[0]])
    offset, symbol_table_command, external = 32, 2, 1
    for _ in range(command_count):
        kind, size = struct.unpack_from("<II", code, offset)
        if kind == symbol_table_command:
            symbols, count, names = struct.unpack_from("<8xIII", code, offset)
        offset += size
    defined, needed = set(), set()
    for start, kind, section in struct.iter_unpack("<IBB10x", code[symbols : symbols + 16 * count]):
        if kind & external:
            name = code[names + start :].partition(b"\0")[0].decode()
            (defined if section else needed).add(name.removeprefix("_"))
    return defined, needed


def exported(monkeypatch, target, operator, **fixed):
    monkeypatch.setitem(exporting.CPU_TARGETS, target.name, target)
    return exporting.export([operator], target.name, fixed=fixed).object


def kernels(plan, target):
    return [trace(target, x.kernel, x.signature) for x in plan._program.launches(target)]


def test_the_triple_names_the_architecture_as_the_targets_do():
    assert APPLE_SILICON.triple == "aarch64-apple-macosx11.0"
    assert usual_triple("aarch64-conda-linux-gnu") == "aarch64-conda-linux-gnu"


@MACS
@needs.posix("sched_yield")
def test_the_runtime_needs_only_what_python_and_macos_have(target, monkeypatch):
    monkeypatch.setattr(threads, "SCALAR", target)
    module = Module(target)
    threads.define_pool(module)
    entry.define_entries(module)
    code = target.binary(module)
    defined, needed = mach_o_symbols(code, target)
    assert defined == {"call_with_arrays", "call_with_addresses"}
    from_python = {name for name in needed if name.startswith("Py")}
    assert all(hasattr(ctypes.pythonapi, name) for name in from_python)
    assert needed - from_python - MAC_MEMORY_FUNCTIONS == {"sched_yield", *entry.imports(0)}
    if sys.platform == "linux":
        # JITLink links it on any machine, even if all that it needs is far away.
        far_away = {f"_{name}": 1 << 40 for name in needed}
        assert link(code, ["_call_with_arrays"], far_away)["_call_with_arrays"]


@MACS
def test_an_export_for_macos_needs_only_memory_functions(target, monkeypatch):
    code = exported(monkeypatch, target, "cast", dtype="float16")
    defined, needed = mach_o_symbols(code, target)
    assert (defined, needed - MAC_MEMORY_FUNCTIONS) == ({"lanewise_cast"}, set())


@pytest.mark.slow
@MACS
@pytest.mark.parametrize(
    ("operator", "arguments"),
    [("poisson", ()), ("normal", ()), ("avg_pool", (3, 2, 1)), ("reduce_sum", (1,))],
)
def test_kernels_keep_apples_rules(target, operator, arguments):
    """These have the largest frames and use the most registers. Apple keeps x18 for itself."""
    plan = lw.plan(getattr(lw, operator), np.ones((2, 9, 40, 40), "float32"), *arguments)
    for module in kernels(plan, target):
        code = target.binary(module)
        assert mach_o_symbols(code, target)[1] <= MAC_MEMORY_FUNCTIONS  # So no stack probe.
        assert b"__compact_unwind" not in code  # JITLink would ask for a runtime to register it.
        assert not re.search(r"\b[xw]18\b", target.assembly(module))


@ON_X86
@needs.linux("linker, which adds no underscore to names")
def test_code_for_an_intel_mac_links_and_runs(monkeypatch):
    """Its calling convention is Linux's, and JITLink reads Mach-O on any system."""
    code = exported(monkeypatch, INTEL_MAC, "cast", dtype="float16")
    libc, (_, needed) = ctypes.CDLL(None), mach_o_symbols(code, INTEL_MAC)
    addresses = {f"_{x}": ctypes.cast(libc[x.lstrip("_")], ctypes.c_void_p).value for x in needed}
    loaded = link(code, ["_lanewise_cast"], addresses)
    x, y = np.linspace(-9, 9, 77, dtype="float32"), np.empty(77, "float16")
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    assert signature(loaded["_lanewise_cast"])(x.ctypes.data, y.ctypes.data, x.size) == 0
    assert (y == x.astype("float16")).all()


@ON_X86
def test_a_windows_relocation_may_point_before_its_section():
    """LLVM's own linker aborts on this."""
    ir = """
        @table = private constant [4 x i8] c"abcd"
        define ptr @before() { ret ptr getelementptr(i8, ptr @table, i64 -9) }
    """
    module = Module(WINDOWS)
    module.definitions["all"] = ir
    parsed = coff.CoffObject(WINDOWS.binary(module))
    image, start = parsed.linked_at(1 << 40, {}), parsed.defined["before"]
    instruction, displacement = struct.unpack_from("<3si", image, start)
    assert instruction == b"\x48\x8d\x05"  # lea displacement(%rip), %rax
    assert start + 7 + displacement == image.index(b"abcd") - 9


@ON_X86
@pytest.mark.parametrize("target", [x86.AVX2, x86.AVX512], ids=["avx2", "avx512"])
def test_spilled_vectors_are_aligned(target):
    plan = lw.plan(lw.l2_pool, np.ones((1, 20, 20, 96), "float32"), 5, 1, channels_last=True)
    moves = re.findall(r"(vmov\w+)\s+%[yz]mm\d+, -?\d*\(%r[sb]p\)", plan.assembly(target.name))
    assert moves and {"vmovups", "vmovupd", "vmovdqu", "vmovdqu64"}.isdisjoint(moves)


@ON_X86
@pytest.mark.slow
def test_an_export_for_windows_has_unwind_tables_and_its_own_stack_probe(monkeypatch):
    code = exported(monkeypatch, WINDOWS, "poisson")
    assert code.startswith(b"\x64\x86") and b".pdata" in code
    assert set(coff.CoffObject(code).needed.values()) <= MEMORY_FUNCTIONS
    (module, *_) = kernels(lw.plan(lw.poisson, np.ones(999), invalid="mark"), WINDOWS)
    assert re.search(r"callq\s+___chkstk_ms", WINDOWS.assembly(module))
