"""Kernels compile, to code of the right kind, for processors that this machine may lack."""

import itertools
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from devices import census
from devices.catalogue import FAMILIES, case, one_of_each
from export.linked import FROM_LIBC, needed

import lanewise as lw
from lanewise.kernels.launch import trace
from lanewise.kernels.planner.groups import TilePerGroup
from lanewise.kernels.quantize.gguf import EncodingKernel
from lanewise.kernels.schedules.reduce.recount import RecountKernel
from lanewise.lang import Module
from lanewise.targets import TARGETS
from lanewise.targets.cuda import GPU_TARGETS, gpu_target
from lanewise.targets.sycl import needs_float64

EVERY_FAMILY = [
    pytest.param(one_of_each, id="one_of_each"),
    *(pytest.param(family, id=name, marks=pytest.mark.slow) for name, family in FAMILIES.items()),
]
# What would change a result's bits: flushing, approximating, or an operation that ptxas may fuse.
INEXACT = re.compile(r"\S*\.(?:ftz|approx|full)\b|\b(?:add|sub|mul)\.f(?:32|64)")
LOWER = """
from devices import census
from devices.catalogue import one_of_each
for case in one_of_each():
    plan = case.plan()
    print(case.operator.__name__, ".visible .entry" in plan.assembly("cuda"),
          "OpEntryPoint Kernel" in plan.assembly("sycl"))
"""


def binaries(cases, name):
    """Each distinct kernel of the cases, compiled for a target."""
    target, seen = (TARGETS | GPU_TARGETS)[name], set()
    for each in cases:
        program = each.plan()._program
        for launch in program.launches(target):
            if (kernel := (launch.kernel, launch.signature)) not in seen:
                seen.add(kernel)
                yield launch.kernel, target.binary(trace(target, *kernel))
    assert seen


@pytest.fixture
def ptxas(tmp_path):
    """Assembles PTX for a GPU, and gives what the assembler says of registers and spills."""
    wheels = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/ptxas")
    program = shutil.which("ptxas") or next(wheels, None) or pytest.skip("ptxas is not installed")

    def assemble(ptx, gpu):
        (tmp_path / "kernel.ptx").write_bytes(ptx)
        command = [program, "-v", f"-arch={gpu}", "kernel.ptx"]
        child = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert child.returncode == 0, child.stderr
        return child.stderr

    return assemble


@pytest.mark.slow
def test_each_family_lowers_to_ptx_and_spirv():
    """In a child, because LLVM ends the process on what a back end cannot take."""
    child = subprocess.run(
        [sys.executable, "-c", LOWER], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    names = ["cast", "reduce_max", "reduce_min", "prelu", "avg_pool", "poisson"]
    assert child.stdout.splitlines() == [f"{name} True True" for name in names], child.stderr


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_ptx_assembles_and_asks_for_exact_arithmetic(family, ptxas):
    for name, each in zip(itertools.cycle(["sm_90", "sm_75", "sm_100"]), family()):
        assert_exact_ptx([each], name, ptxas)


@pytest.mark.slow
@pytest.mark.parametrize("name", GPU_TARGETS)
def test_each_gpu_takes_the_instructions_of_its_target(name, ptxas):
    assert_exact_ptx([case(all_instructions, lw.Spec((64, 64), "bfloat16"))], name, ptxas)


@lw.fuse
def all_instructions(x):
    y = lw.prelu(x, 0.3).astype("float32") * 3
    for dtype in "float8_e4m3fn", "float6_e3m2fn", "float4_e2m1fn", "float16", "bfloat16":
        y = lw.cast(lw.cast(y, dtype), "float32") + 1
    return lw.reduce_max(y.astype("bfloat16"), axis=1)


@pytest.mark.parametrize(
    ("name", "source", "result", "instruction"),
    [
        ("sm_80", "float32", "bfloat16", "cvt.rn.bf16x2.f32"),
        ("sm_89", "bfloat16", "float8_e4m3fn", "cvt.rn.satfinite.e4m3x2.f32"),
        ("sm_120", "float4_e2m1fn", "float16", "cvt.rn.f16x2.e2m1x2"),
    ],
)
def test_a_cast_is_one_instruction_for_two_where_the_gpu_has_it(name, source, result, instruction):
    plan = lw.plan(lw.cast, lw.Spec(4096, source), result)
    assert instruction in plan.assembly(name) and instruction not in plan.assembly("sm_75")


@pytest.mark.parametrize(
    ("capability", "driver", "cpu"),
    [
        (75, 12_000, "sm_75"),
        (90, 12_000, "sm_87"),
        (100, 12_080, "sm_100a"),
        (130, 14_000, "sm_90"),
    ],
)
def test_a_gpu_gets_only_code_that_it_and_its_driver_can_run(capability, driver, cpu):
    assert gpu_target(capability, driver).cpu == cpu


def assert_exact_ptx(cases, name, ptxas):
    for kernel, ptx in binaries(cases, name):
        ptxas(ptx, GPU_TARGETS[name].cpu)
        assert not INEXACT.findall(ptx.decode()), kernel
        assert b".extern" not in ptx, kernel
        # A tally and a panel are indexed at run time, so they cannot be kept in registers.
        is_tile = isinstance(kernel, TilePerGroup)
        inner = [each for run in kernel.runs for each, _ in run] if is_tile else [kernel]
        has_array = any(isinstance(each, RecountKernel | EncodingKernel) for each in inner)
        assert b".local" not in ptx or has_array, kernel


LARGE = lw.Spec(2**25, "float32")


@pytest.mark.slow
@pytest.mark.parametrize(
    "large",
    [
        case(lw.cast, LARGE, dtype="int64"),
        case(lw.cast, LARGE, dtype="bfloat16"),
        case(lw.cast, lw.Spec(2**25, "float16"), dtype="float32"),
        case(lw.reduce_max, LARGE),
        case(lw.reduce_max, lw.Spec(2**25, "uint8")),
        case(lw.avg_pool, lw.Spec((64, 64, 112, 112), "float32"), size=3, stride=2, padding=1),
        case(lw.prelu, lw.Spec((2**19, 64), "float32"), lw.Spec(64, "float32")),
    ],
    ids=repr,
)
def test_kernels_bound_by_memory_move_16_bytes_at_once_and_spill_nothing(large, ptxas):
    _, ptx = next(binaries([large], "cuda"))
    wide = re.findall(rb"(ld|st)\.global(?:\.nc)?\.(?:v4\.b32|v2\.b64)", ptx)
    shrinks = large.operator in (lw.reduce_max, lw.avg_pool)
    assert set(wide) == ({b"ld"} if shrinks else {b"ld", b"st"})
    assert " 0 bytes spill stores" in ptxas(ptx, "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("name", census.CALLS)
def test_the_kernels_of_large_calls_spill_nothing(name, ptxas):
    assert " 0 bytes spill stores" in ptxas(census.first_kernel(name, "sm_90")[0], "sm_90")


def test_a_subgroup_starts_a_column_of_loads_together_and_spills_nothing(ptxas):
    pooling = case(lw.avg_pool, lw.Spec((256, 2048, 7, 7), "float32"), size="global")
    ((_, ptx),) = binaries([pooling], "cuda")
    assert b"bar.sync" in ptx
    assert max(block.count(b"ld.global") for block in re.split(rb"\bbra\b", ptx)) == 7
    assert " 0 bytes spill stores" in ptxas(ptx, "sm_90")


def test_a_large_pooling_of_channels_loads_16_bytes_at_once():
    x = lw.Spec((64, 112, 112, 64), "float32")
    ptx = lw.plan(lw.max_pool, x, 3, 2, channels_last=True).assembly("cuda")
    assert ptx.count("ld.global.v4.b32") >= 9


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_avx512_code_calls_nothing_outside_libc(family, tmp_path):
    """QEMU has no AVX-512, so on a machine that lacks it this is all that can be shown."""
    paths = []
    for number, (_, code) in enumerate(binaries(family(), "avx512")):
        paths.append(tmp_path / f"{number}.o")
        paths[-1].write_bytes(code)
    assert needed(*paths) <= FROM_LIBC


def test_avx512_code_uses_its_whole_registers():
    assert "zmm" in lw.plan(lw.cast, lw.Spec(4096, "float32"), "float16").assembly("avx512")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_spirv_tells_whether_it_needs_float64(dtype):
    ((_, spirv),) = binaries([case(lw.cast, lw.Spec(100, dtype), dtype="int16")], "sycl")
    assert needs_float64(spirv) == (dtype == "float64")


def test_a_fault_in_the_spirv_back_end_is_an_exception():
    module = Module(TARGETS["sycl"])
    module.definitions["wide"] = (
        "define spir_kernel void @wide(ptr addrspace(1) %p, ptr addrspace(1) %q) {\n"
        "%x = load i1000, ptr addrspace(1) %p\nstore i1000 %x, ptr addrspace(1) %q\nret void }"
    )
    with pytest.raises(RuntimeError, match="made no code for sycl"):
        TARGETS["sycl"].binary(module)
