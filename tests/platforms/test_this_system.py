"""Each feature once, through every layer that differs between systems. .ci/wine runs these."""

import _thread
import ctypes
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from convert.models import loaded, loaded_folder, model_folder, saved, weights
from ops.inputs import noise
from ops.judge import CPU_TARGETS, assert_right, assert_same
from platforms import kernels, needs
from testing.judging import assert_caught, judge

import lanewise as lw
from lanewise import reference
from lanewise.cli import main
from lanewise.export import export
from lanewise.lang import Module
from lanewise.lang.calls import call, define
from lanewise.runtime.cpu import threads
from lanewise.system import machine, processes
from lanewise.targets import SCALAR, cache
from lanewise.targets.linker import link
from lanewise.testing import assert_conforms

# On Linux, other tests of the default run cover all this.
pytestmark = [pytest.mark.slow] if sys.platform == "linux" else []

KERNELS = Path(kernels.__file__).resolve()
ENDS = [CPU_TARGETS[0], CPU_TARGETS[-1]]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives the status of a command, and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        with pytest.raises(SystemExit) as ending:
            main([*line.split(), *map(str, more)])
        return ending.value.code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("operator", "dtype", "arguments", "targets"),
    [
        ("cast", "float64", ("float16",), CPU_TARGETS),
        ("reduce_max", "float32", (1,), ENDS),
        ("reduce_sum", "float64", (), ENDS),
        ("prelu", "bfloat16", (0.25,), ENDS),
        ("max_pool", "int8", (2,), ENDS[1:]),
        ("avg_pool", "float32", (3, 2, 1), ENDS[1:]),
        ("l2_pool", "float64", (2,), ENDS[:1]),
    ],
)
def test_operators(operator, dtype, arguments, targets):
    assert_right(getattr(lw, operator), noise((2, 3, 9, 37), dtype), *arguments, targets=targets)


def test_samplers():
    """Poisson's frame is many pages, and its largest counts do not fit in a float64."""
    rates = np.geomspace(1e-3, 2.0**62, 3000)
    assert reference.poisson_accepts(lw.poisson(rates, seed=1), rates, seed=1).all()
    means = np.linspace(-1, 1, 3000, dtype="float32")
    assert reference.normal_accepts(lw.normal(means, 2.0, seed=1), means, 2.0, seed=1).all()


def test_quantizing():
    x = weights(8, 256)
    ours, expected = lw.quantize(x, "nvfp4"), reference.quantize(x, "nvfp4")
    assert_same((expected.codes, expected.scales), (ours.codes, ours.scales))
    assert_same(reference.dequantize(expected, "float32"), lw.dequantize(ours, "float32"))


def test_fusing():
    x = weights(1000)
    assert_same(np.sqrt(x * x + 1), lw.fuse(lambda x: np.sqrt(x * x + 1))(x))


@pytest.mark.parametrize("scale", [2.0**-1060, 2.0**-600, 2.0**600])
def test_float64_references_need_no_long_double(scale):
    x = np.array([[[3, 4]]]) * scale
    estimate = reference.l2_pool_exact(x, (2,), mean=False)
    assert estimate.value.item() == 5 * scale
    assert not reference.avg_pool_exact(x, (2,)).accepts(np.array([[[3.6 * scale]]])).any()


def test_workers_share_a_call_and_give_the_same_bits():
    rates, usual = np.geomspace(1e-3, 1e6, 300_000), lw.get_num_threads()
    try:
        lw.set_num_threads(1)
        alone = lw.poisson(rates, seed=1)
        lw.set_num_threads(5)
        for _ in range(20):
            assert_same(alone, lw.poisson(rates, seed=1))
    finally:
        lw.set_num_threads(usual)
    assert ctypes.c_int64.from_address(threads.pool_address() + threads.STARTED).value >= 4


def test_ctrl_c_ends_a_call_that_would_take_minutes():
    windows = np.lib.stride_tricks.sliding_window_view(np.ones((30,) * 5, "uint8"), (15,) * 5)
    plan = lw.plan(lw.reduce_max, windows)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, _thread.interrupt_main).start()
        plan(windows)


def test_a_missing_symbol_is_an_error():
    module = Module(SCALAR)
    with define(module, "caller", []):
        call("a_function_that_no_library_has")
    with pytest.raises(RuntimeError):
        SCALAR.load(module, "caller")


def test_the_machine_is_described():
    assert machine.host_cache_sizes().first in range(16 << 10, 1 << 20)
    assert machine.processor_name().isprintable()


@needs.WINDOWS
def test_a_cache_that_everyone_may_write_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWISE_CACHE", str(tmp_path))
    assert cache.describe() == str(tmp_path)
    advapi, descriptor, access_list = ctypes.windll.advapi32, ctypes.c_void_p(), 4
    parse = advapi.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert parse("D:(A;OICI;FA;;;WD)", 1, ctypes.byref(descriptor), None)
    assert advapi.SetFileSecurityW(str(tmp_path), access_list, descriptor)
    assert "other users can write" in cache.describe()


@needs.WINDOWS
def test_a_replaced_file_keeps_its_access_list(tmp_path):
    from lanewise.outputs.file import OutputFile
    from lanewise.system.windows import is_mine_and_is_shared

    (path := tmp_path / "report.json").write_text("old")
    assert is_mine_and_is_shared(path) == (True, False)
    advapi, descriptor, access_list = ctypes.windll.advapi32, ctypes.c_void_p(), 4
    parse = advapi.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert parse("D:(A;;FA;;;WD)", 1, ctypes.byref(descriptor), None)
    assert advapi.SetFileSecurityW(str(path), access_list, descriptor)
    OutputFile(path).write(b"new")
    assert path.read_text() == "new"
    assert is_mine_and_is_shared(path) == (True, True)


def test_check_takes_a_whole_path(run):
    """On Windows the path has a colon of its own."""
    line = "check reduce_max --dtype int8 --only sizes --html a.html --json a.json --impl"
    assert run(line, f"{KERNELS}:largest")[0] == 0
    assert "largest" in Path("a.html").read_text("utf-8")


@pytest.mark.parametrize("name", ["reads_too_far", "reads_too_far_in_c"])
def test_check_finds_a_read_of_a_guard_page(name):
    report = judge("reduce_max", f"{KERNELS}:{name}", dtype="int8", only="sizes")
    assert_caught(report, "out of bounds", "past the end of x")


def test_check_sends_a_described_operator_to_its_child(run):
    line = "check exp --dtype float32 --only negative --impl"
    assert run(line, f"{KERNELS}:exp_in_float64")[0] == 0


def test_check_ends_a_kernel_that_hangs():
    kernel = f"{KERNELS}:holds_the_interpreter_for_ever"
    report = judge("reduce_max", kernel, dtype="int8", only="sizes", timeout=1)
    assert_caught(report, "hang", "did not return within 1 s")


def test_a_time_limit_needs_no_parent():
    script = """if True:
        from lanewise.system.processes import time_limit
        with time_limit(0.1):
            sum(range(2**62))
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == processes.TIMED_OUT


def test_a_closure_is_checked_without_a_fork(monkeypatch):
    monkeypatch.setattr(processes, "CAN_FORK", False)
    floor, lock = -128, threading.Lock()
    assert_conforms("reduce_max", lambda x: x.max(initial=floor), dtype="int8", only="reuse")
    with pytest.raises(ValueError, match="cannot be sent to a child process"):
        assert_conforms("reduce_max", lambda x: lock, dtype="int8", only="reuse")


def test_bench(run):
    status, _ = run("bench prelu --shape 64x64 --dtype float32 --vs numpy --json a.json")
    document = json.loads(Path("a.json").read_bytes())
    assert (status, document["context"]["num_cpus"]) == (0, machine.usable_cpus())
    assert run("compare a.json a.json")[0] == 0


def test_an_export_is_an_object_of_this_system():
    loaded = link(export(["poisson"], ENDS[1]).object, ["lanewise_poisson"], {})
    pointer, word = ctypes.c_void_p, ctypes.c_uint64
    signature = ctypes.CFUNCTYPE(ctypes.c_int, pointer, pointer, word, word, ctypes.c_uint32, word)
    rates, counts = np.linspace(0, 500, 999, dtype="float32"), np.empty(999, "int64")
    sample = signature(loaded["lanewise_poisson"])
    # A new thread's stack has not grown yet, so on Windows the call needs its stack probe.
    arguments = rates.ctypes.data, counts.ctypes.data, rates.size, 7, 3, 2**40
    thread = threading.Thread(target=sample, args=arguments)
    thread.start()
    thread.join()
    assert reference.poisson_accepts(counts, rates, seed=7, stream=3, offset=2**40).all()


def test_convert_replaces_a_folder(run):
    saved({"w": weights(3, 5)}, "modèle/vae/model.safetensors")
    for dtype, code in ("float16", "F16"), ("bfloat16", "BF16"):
        assert run(f"convert modèle out --force --to {dtype}")[0] == 0
        assert loaded("out/vae/model.safetensors")["w"][0] == code
    assert sorted(os.listdir()) == ["modèle", "out"]


def test_convert_quantizes_a_model(run):
    name, x = "model.layers.0.mlp.down_proj.weight", weights(16, 64)
    assert run("convert --to nvfp4", model_folder({name: x}), "out")[0] == 0
    _, _, packed = loaded_folder("out")[f"{name}_packed"]
    assert packed == reference.quantize(x, "nvfp4", search=True).codes.tobytes()


@needs.WINDOWS
def test_an_output_that_is_open_elsewhere_is_kept(run):
    Path("out").write_text("precious")
    with open("out"):
        status, said = run("convert --force --to float16", saved({"w": weights(2)}, "in"), "out")
    assert (status, "open in another program" in said) == (2, True)
    assert (Path("out").read_text(), sorted(os.listdir())) == ("precious", ["in", "out"])


def test_letters_that_the_output_cannot_encode_are_no_error(tmp_path):
    source = saved({"權重": np.float32([1e-9])}, tmp_path / "in")
    command = [sys.executable, "-m", "lanewise", "convert", source, os.devnull, "--to", "float16"]
    command.append("--allow-underflow")
    variables = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert subprocess.run(command, stdout=subprocess.DEVNULL, env=variables).returncode == 0
