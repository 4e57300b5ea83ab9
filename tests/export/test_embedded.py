"""The targets that are only exported for: their objects, and their results under emulators."""

import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from elementary.test_elementary import arguments as elementary_arguments
from export.linked import needed, tool
from ops.judge import assert_same

import lanewise as lw
from lanewise.cli import main
from lanewise.export import export
from lanewise.export.emulation import EmulatorFault, GuestFault, MissingTool, emulator_for
from lanewise.targets.embedded import EMBEDDED_TARGETS

HERE = Path(__file__).parent
POOL = {"size": 2, "channels_last": True}
RNG = np.random.default_rng(17)


def emulator(target):
    try:
        return emulator_for(target)
    except MissingTool as error:
        pytest.skip(str(error))


def run(target, operator, options, *arguments, function=None, **settings):
    exported = export([operator], target, arguments[0].dtype, options, **settings)
    name = f"lanewise_{function or operator}"
    with closing(emulator(target).load(exported.object, name, exported.parameters[name])) as loaded:
        assert loaded(*arguments) == 0


def check(arguments, capsys):
    with pytest.raises(SystemExit) as exit:
        main(["check", *arguments.split()])
    return exit.value.code, "".join(capsys.readouterr())


def pool_bytes(path):
    listing = subprocess.check_output([tool("readelf"), "-sW", path], text=True)
    (size,) = re.findall(r"(\d+) FUNC .*pool$", listing, re.M)
    return int(size)


def test_they_are_not_targets_of_this_process():
    assert not EMBEDDED_TARGETS.keys() & set(lw.targets())


def test_a_small_pool_has_its_own_section_and_needs_no_routine(tmp_path):
    exported = export(["avg_pool"], "cortex-m4", "int8", POOL, "k", (1, 32, 32, 8), "size")
    assert "int k_avg_pool(const int8_t *x, int8_t *y);" in exported.header
    assert b".text.k_avg_pool\0" in exported.object
    (tmp_path / "k.o").write_bytes(exported.object)
    assert not needed(tmp_path / "k.o")


def test_a_missing_emulator_is_named_with_its_package(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MissingTool, match="apt install qemu-system-arm lld"):
        emulator_for("cortex-m55")


@pytest.mark.slow
@pytest.mark.parametrize("operator", ["max_pool", "avg_pool"])
@pytest.mark.parametrize("shape", [(1, 32, 32, 8), None], ids=["shaped", "any shape"])
def test_a_small_pool_is_within_twice_the_bytes_of_plain_c(operator, shape, tmp_path):
    flags = ["--target=thumbv7em-none-eabihf", "-mcpu=cortex-m4", "-Os", "-ffreestanding"]
    flags += f"-DAVERAGES={int(operator == 'avg_pool')}", f"-DSHAPED={int(shape is not None)}"
    source = ["-c", HERE / "plain_pool.c"]
    subprocess.run([tool("clang"), *flags, *source, "-o", tmp_path / "c.o"], check=True)
    exported = export([operator], "cortex-m4", "int8", POOL, "k", shape, "size")
    (tmp_path / "k.o").write_bytes(exported.object)
    assert pool_bytes(tmp_path / "k.o") <= 2 * pool_bytes(tmp_path / "c.o")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("cortex-m4", "--target=thumbv7em-none-eabihf -mcpu=cortex-m4"),
        ("cortex-m55", "--target=thumbv8.1m.main-none-eabihf -mcpu=cortex-m55"),
        ("armv7", "--target=armv7a-linux-gnueabihf -mfpu=neon"),
        ("rv32", "--target=riscv32-unknown-elf -march=rv32imc -mabi=ilp32 -mno-relax"),
        ("rv64v", "--target=riscv64-linux-gnu -march=rv64gc -mabi=lp64d -mno-relax"),
    ],
)
def test_c_can_pass_a_double(target, flags, tmp_path):
    """The runner shares the export's calling convention, so only C can show that it is wrong."""

    @lw.fuse
    def gained(x, gain: float):
        return x * gain

    exported, boards = export([gained], target), emulator(target)
    (tmp_path / "k.o").write_bytes(exported.object)
    caller = "int go(const float *x, float *y, int64_t n) { return lanewise_gained(x, y, n, 1.5); }"
    (tmp_path / "c.c").write_text(exported.header + caller)
    for command in (
        [tool("clang"), *flags.split(), "-ffreestanding", "-O2", "-c", "c.c"],
        [tool("ld.lld"), "-r", "c.o", "k.o", "-o", "both.o"],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    x, y = np.float32([1, 2, 3]), np.zeros(3, "float32")
    code, parameters = (tmp_path / "both.o").read_bytes(), exported.parameters["lanewise_gained"]
    with closing(boards.load(code, "go", parameters[:-1])) as go:
        assert (go(x, y, 3), y.tolist()) == (0, [1.5, 3, 4.5])


@pytest.mark.slow
def test_a_small_pool_that_divides_its_extents_runs_on_armv7():
    x, y = RNG.integers(-128, 128, (1, 2, 7, 7), "int8"), np.zeros((1, 2, 2, 2), "int8")
    run("armv7", "avg_pool", {"size": 3}, x, y, *x.shape, optimize="size")
    np.testing.assert_array_equal(y, lw.avg_pool(x, 3))


@pytest.mark.slow
def test_extents_that_outgrow_32_bits_are_refused():
    exported, name = export(["max_pool"], "rv32", "int16", POOL), "lanewise_max_pool"
    x, y = np.ones((1, 2, 2, 1), "int16"), np.zeros(1, "int16")
    with closing(emulator("rv32").load(exported.object, name, exported.parameters[name])) as pool:
        # Cut to 32 bits, an extent or a product of the first four would look harmless.
        for extents in (
            (2**32 + 1, 1, 2, 2),
            (1, 1, 2, 2**32 + 2),
            (1, 1 - 2**32, 2, 2),
            (2**16, 2**16, 2, 2),
            (1, 2**28, 2, 2),
            (1, 1, 1, 2),
        ):
            assert (pool(x, y, *extents), y.item()) == (1, 0), extents
        assert (pool(x, y, 1, 1, 2, 2), y.item()) == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("target", EMBEDDED_TARGETS)
def test_the_bits_are_those_of_the_host(target):
    def same(expected, operator, options, x, *rest, **settings):
        y = np.zeros_like(expected)
        run(target, operator, options, x, y, *rest, **settings)
        assert y.tobytes() == expected.tobytes(), (operator, options, settings)

    codes = RNG.integers(-128, 128, (2, 6, 7, 19), "int8")
    tiny = (RNG.standard_normal(codes.shape) * 1e-39).astype("float32")
    rates = RNG.uniform(0, 300, 500).astype("float32")
    whole = {"size": "global", "channels_last": True}
    same(lw.avg_pool(tiny, **POOL), "avg_pool", POOL, tiny, 2, 19, 6, 7)
    same(lw.max_pool(codes, **POOL), "max_pool", POOL, codes, 2, 19, 6, 7)
    same(lw.avg_pool(codes, **POOL), "avg_pool", POOL, codes, 2, 19, 6, 7, optimize="size")
    same(lw.avg_pool(codes, **whole), "avg_pool", whole, codes, shape=codes.shape)
    same(np.asarray(lw.reduce_sum(tiny)), "reduce_sum", {}, tiny, tiny.size)
    same(lw.poisson(rates, seed=3), "poisson", {}, rates, rates.size, 3, 0, 0)

    x, scale = rates.reshape(1, -1), np.float32([[1.7]])
    expected = lw.quantize(x, "int8", scales=scale).codes
    arrays = x, scale, None, (y := np.zeros_like(expected))
    run(target, "quantize", {"scheme": "int8"}, *arrays, function="quantize_given", shape=x.shape)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("target", EMBEDDED_TARGETS)
def test_fused_multiply_adds_and_tables_give_the_bits_of_the_host(target, dtype):
    @lw.fuse
    def curved(x):
        return np.expm1(x) * abs(x) ** x

    (x,) = elementary_arguments("expm1", dtype, 20)
    exported, y = export([curved], target, dtype), np.zeros_like(x)
    name = "lanewise_curved"
    with closing(emulator(target).load(exported.object, name, exported.parameters[name])) as loaded:
        assert loaded(x, y, x.size) == 0
    assert_same(curved(x), y, target, x)


@pytest.mark.slow
@pytest.mark.parametrize("target", EMBEDDED_TARGETS)
def test_a_global_pool_takes_its_extents_from_the_call(target):
    x, options = RNG.integers(-128, 128, (2, 6, 7, 19), "int8"), {**POOL, "size": "global"}
    y = np.zeros((2, 1, 1, 19), "int8")
    try:
        run(target, "avg_pool", options, x, y, 2, 19, 6, 7)
    except EmulatorFault as fault:
        pytest.skip(str(fault))
    np.testing.assert_array_equal(y, lw.avg_pool(x, **options))


@pytest.mark.slow
@pytest.mark.parametrize("target", EMBEDDED_TARGETS)
def test_a_write_past_an_array_is_caught(target):
    x, y = np.ones(64, "float32"), np.zeros(64, "float16")[1:]
    with pytest.raises(GuestFault):
        run(target, "cast", {"dtype": "float16"}, x, y, 64)


@pytest.mark.slow
@pytest.mark.parametrize("target", EMBEDDED_TARGETS)
def test_check_runs_the_export_and_says_what_it_did_not_cover(target, capsys):
    emulator(target)
    status, said = check(f"reduce_max --target {target} --dtype float32 --seed 1", capsys)
    assert status == 0, said
    assert re.search(rf"{target}\nreduce_max +float32 +\d+ +pass\n", said)
    assert re.search(r"not covered \(\d+\): strides", said)


@pytest.mark.slow
def test_check_does_not_blame_a_sampler_for_the_tile_that_c_cannot_be_given(capsys):
    emulator("rv64v")
    status, said = check("normal --target rv64v --dtype float32 --only options --seed 1", capsys)
    assert status == 0, said
    assert re.search(r"not covered \(\d+\): tile", said)


@pytest.mark.slow
def test_the_cortex_m4_example_prints_what_python_computes(tmp_path):
    emulator("cortex-m4"), tool("clang")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = HERE.parents[1] / "examples" / "firmware" / "cortex-m4" / "run.sh"
    printed = subprocess.check_output(["sh", script, tmp_path], env=environment, text=True)
    volts = (np.outer(range(24), range(32)) % 97 / 64).astype("float32")
    codes = lw.quantize(volts, "int8", scales=np.float32(0.02)).codes
    peak = lw.reduce_max(lw.avg_pool(codes[None, None], 2))
    assert printed.endswith(f"the brightest bin has the code {peak:03}\n")
