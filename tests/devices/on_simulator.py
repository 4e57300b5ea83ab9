"""The CUDA runtime and kernels on the simulator. test_simulated.py runs these in a new process."""

from contextlib import contextmanager

import numpy as np
import pytest
from devices import fake_cupy as cupy
from devices.catalogue import FAMILIES, instructions, one_of_each, quantized_norm, softmax
from devices.simulator import GLOBAL_CAPTURE, MEMORY, WITHOUT_POOLS, Driver, Graph
from ops import test_variants as variants
from ops.calls import CALLS, STORAGE, image
from ops.inputs import noise
from ops.judge import assert_same

import lanewise as lw
from lanewise.runtime.cuda import BACKEND
from lanewise.runtime.cuda.driver import bindings
from lanewise.runtime.program import Program
from lanewise.schemes import SCHEMES
from lanewise.targets import TARGETS

DRIVER = Driver.installed
LEGACY, STREAM = 1, 0x7F00DEAD0000
GENERATIONS = {"sm_75": 1, "sm_80": WITHOUT_POOLS, "sm_90": 0, "sm_100": 4}
WAITS = {"cuStreamSynchronize", "cuMemcpyDtoHAsync", "cuMemcpyHtoDAsync"}
EACH = pytest.mark.parametrize("case", list(one_of_each()), ids=lambda c: c.operator.__name__)


@pytest.fixture(autouse=True)
def driver():
    """After each test, the driver must have seen no fault and hold no context or memory."""
    DRIVER.calls.clear()
    yield DRIVER
    for queue in list(DRIVER.pending):
        DRIVER.finish(*queue)
    faults, DRIVER.faults = DRIVER.faults, []
    assert (faults, DRIVER.contexts, DRIVER.memory) == ([], [], {})
    assert DRIVER.capture_mode == GLOBAL_CAPTURE


def marking(case):
    """The case, with nothing that must reach the host."""
    more = {"invalid": "mark"} if case.operator in (lw.poisson, lw.binomial) else {}
    return case._replace(options=case.options | more)


def assert_as_on_the_cpu(call):
    expected = call()
    with lw.use_target("cuda"):
        assert_same(expected, call(), repr(call))


@EACH
def test_host_arrays_go_there_and_back(case, driver):
    assert_as_on_the_cpu(case)
    assert "cuLaunchKernel" in driver.calls


@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_kernel(family):
    for case in FAMILIES[family]():
        assert_as_on_the_cpu(case)


@pytest.mark.parametrize("name", ["sm_75", "sm_100"])
def test_every_kind_of_kernel_on_the_oldest_and_the_newest_gpu(name, driver):
    gpu = GENERATIONS[name]
    for case in instructions():
        with cupy.using("device", gpu):
            y = on_the_gpu(case)()
        driver.finish(gpu, LEGACY)
        ys = y if isinstance(y, tuple) else (y,)
        assert_same(case(), tuple(each.peek() for each in ys), repr(case))


@pytest.mark.parametrize(("name", "gpu"), GENERATIONS.items())
def test_each_gpu_gets_the_code_of_its_generation(name, gpu):
    plan = lw.plan(lw.cast, lw.Spec(8, "float32", device=f"cuda:{gpu}"), "int8")
    assert plan.target == "cuda" and f".target {name}" in plan.assembly()
    assert plan.assembly("cuda") == plan.assembly(name)


def accesses_of(call):
    with lw.use_target("cuda"):
        return DRIVER.accesses(call)


def used_share_of_sectors(accesses):
    """A warp's access moves whole sectors of 32 bytes. Gives the share of them that it wanted."""
    warp, sector = accesses["thread"] // 32, accesses["address"] // 32
    by_thread = np.lexsort([accesses["site"], accesses["thread"]])
    ordered = accesses[by_thread]
    # The k-th time that each thread of a warp reaches an instruction, they make one request.
    is_first = np.r_[True, (np.diff(ordered["site"]) != 0) | (np.diff(ordered["thread"]) != 0)]
    number, turn = np.arange(len(ordered)), np.empty(len(ordered), int)
    turn[by_thread] = number - np.maximum.accumulate(number * is_first)
    request = [warp, accesses["site"], turn]
    sectors = np.unique(np.stack([*request, sector]), axis=1).shape[1]
    _, distinct = np.unique(np.stack([*request, accesses["address"]]), axis=1, return_index=True)
    return accesses["size"][distinct].sum() / (32 * sectors)


MATRIX = noise((128, 1024), "bfloat16")
PLANES = noise((2, 16, 56, 56), "float32")
# Each call, and the least share of the sectors that its loads and its stores must use.
COALESCED = {
    "cast": (lambda: lw.cast(MATRIX, "float16"), 1),
    "narrowing cast": (lambda: lw.cast(MATRIX, "float8_e4m3fn"), 0.5),
    "transposing cast": (lambda: lw.cast(MATRIX.T, "float32", out=np.empty((1024, 128), "f")), 1),
    "four channels": (
        lambda: lw.cast(PLANES.reshape(-1, 4)[:3000].T, "float32", out=np.empty((4, 3000), "f")),
        0.9,
    ),
    "row maximum": (lambda: lw.reduce_max(MATRIX, axis=1), 0.9),
    "row sum": (lambda: lw.reduce_sum(MATRIX, axis=1), 0.9),
    "column maximum": (lambda: lw.reduce_max(MATRIX, axis=0), 0.9),
    "pooling": (lambda: lw.max_pool(PLANES, 2), 0.7),
    "global pooling": (lambda: lw.avg_pool(PLANES, "global"), 0.9),
    **{
        name: (lambda name=name: lw.quantize(MATRIX, name), least)
        for name, least in {
            "mxfp4": 0.5,
            "nvfp4": 0.5,
            "int4": 0.5,
            "int8": 0.9,
            "fp8_block": 0.9,
        }.items()
    },
    "mxfp4 of a transpose": (lambda: lw.quantize(MATRIX.T, "mxfp4"), 0.5),
}


@pytest.mark.parametrize(("call", "least"), COALESCED.values(), ids=COALESCED)
def test_neighbouring_threads_reach_neighbouring_addresses(call, least):
    assert used_share_of_sectors(accesses_of(call)) >= least


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", ["softmax", "norm", "mxfp8", "int8", "fp8_block"])
def test_one_launch_reads_each_row_once(name, dtype, driver):
    x, weight = noise((128, 2048), dtype), noise(2048, "float32")
    calls = {"softmax": lambda: softmax(x), "norm": lambda: quantized_norm(x, weight)}
    accesses = accesses_of(calls.get(name, lambda: lw.quantize(x, name)))
    assert driver.calls.count("cuLaunchKernel") == 1
    of_weights = len(x) * weight.nbytes * (name == "norm")
    assert accesses["size"][accesses["is_store"] == 0].sum() == x.nbytes + of_weights
    stored = accesses[accesses["is_store"] == 1]
    assert len(np.unique(stored["address"])) == len(stored)


@pytest.mark.parametrize("shape", [(1, 4096), (2, 3, 40), (1000, 64), (5, 8192)])
def test_softmax_is_one_launch(shape, driver):
    assert_as_on_the_cpu(lambda: softmax(noise(shape, "bfloat16")))
    assert driver.calls.count("cuLaunchKernel") == 1


def test_every_config_of_a_transpose_and_of_blocks():
    variants.test_a_transposed_input("cuda")
    variants.assert_block_variants("cuda", noise((3, 640), "bfloat16"), SCHEMES["mxfp4"])


def test_every_config_of_the_window_strategies():
    variants.test_window_variants_with_bodies_on_load_and_store("cuda")
    variants.test_window_variants_keep_the_order_and_fall_back("cuda", lw.l2_pool, {})
    variants.test_subgroups_keep_the_order_of_one_axis_and_of_three("cuda")


@pytest.mark.parametrize("stored", STORAGE.values(), ids=STORAGE)
def test_any_storage(stored):
    for call in CALLS.values():
        assert_as_on_the_cpu(lambda: call(stored(image())))  # noqa: B023


@EACH
def test_a_device_array_runs_on_its_gpu_in_the_current_stream_with_no_wait(case, driver):
    case = marking(case)
    with cupy.using("device", 1):
        arrays = tuple(map(cupy.asarray, case.arrays))
    with cupy.using("stream", STREAM):
        y = case._replace(arrays=arrays)()
    assert y.device.id == 1 and not WAITS & set(driver.calls)
    assert [queue for queue, work in driver.pending.items() if work] == [(1, STREAM)]
    driver.finish(1, STREAM)
    assert_same(case(), y.peek())


@pytest.mark.parametrize("skipped", [1, 2, 3])
def test_unaligned_views(skipped, driver):
    x = noise((2, 5, 6, 43), "float32")
    calls = [CALLS[name] for name in ("cast", "reduce inner", "reduce outer", "l2_pool")]
    for call in calls:
        expected = call(x[..., skipped:])
        wide = np.zeros((*expected.shape[:-1], expected.shape[-1] + skipped), expected.dtype)
        out = cupy.asarray(wide)
        call(cupy.asarray(x)[..., skipped:], out=out[..., skipped:])
        driver.finish(0, LEGACY)
        wide[..., skipped:] = expected
        assert_same(wide, out.peek())


def test_an_out_that_overlaps_the_input(driver):
    x = cupy.asarray(np.arange(3000, dtype="float32"))
    lw.cast(x[1:], "float32", out=x[:-1])
    driver.finish(0, LEGACY)
    assert x.peek().tolist() == [*range(1, 3000), 2999]


@EACH
def test_a_captured_plan_replays_on_new_data(case, driver):
    case = marking(case)
    if case.operator is lw.prelu:
        case = case._replace(arrays=(case.arrays[0], 0.3))
    x, *rest = case.arrays
    blank = cupy.asarray(np.zeros_like(x))
    plan = case._replace(arrays=(blank, *rest)).plan()
    out, graph = plan.allocate(), Graph()
    driver.calls.clear()
    driver.capturing[0, STREAM] = graph
    with cupy.using("stream", STREAM):
        plan(blank, *rest, out=out)
    driver.capturing.clear()
    assert "cuModuleLoadData" not in driver.calls
    for data in (x, np.flip(x)):
        blank.peek()[...] = data
        for work in graph:
            work()
        assert_same(case._replace(arrays=(data, *rest))(), out.peek())


def test_each_graph_has_its_own_scratch_until_it_is_destroyed(driver):
    x = cupy.asarray(np.arange(300_000, dtype="float32"))
    plan = lw.plan(lw.reduce_max, x)

    def capture():
        """The graph, and how many blocks of memory it took from the driver."""
        driver.calls.clear()
        graph = driver.capturing[0, STREAM] = Graph()
        with cupy.using("stream", STREAM):
            y = plan(x)
        driver.capturing.clear()
        for work in graph:
            work()
        assert y.peek() == 299_999
        return graph, driver.calls.count("cuMemAlloc")

    first, _ = capture()
    assert capture()[1] == 1
    first.destroy()
    assert capture()[1] == 0
    assert capture()[1] == 1


@EACH
def test_a_gpu_without_memory_pools(case, driver):
    lent = set(driver.unpooled)
    with cupy.using("device", WITHOUT_POOLS):
        y = case._replace(arrays=(cupy.asarray(case.arrays[0]), *case.arrays[1:]))()
    driver.finish(WITHOUT_POOLS, LEGACY)
    assert_same(case(), y.peek())
    assert set(driver.unpooled) == lent


def test_a_driver_older_than_the_bindings_is_named(driver, monkeypatch):
    monkeypatch.setattr(bindings(), "CUDA_VERSION", 13_000)
    for version, advice in (12_080, '"cuda-bindings==12.*"'), (11_080, "update the driver"):
        monkeypatch.setattr(driver, "version", version)
        reason = BACKEND.unavailable(TARGETS["cuda"])
        assert reason.startswith("cuda-bindings 13 needs") and reason.endswith(advice)


def test_what_a_graph_cannot_hold_is_refused(driver):
    x = cupy.asarray(np.ones((4, 8), "float32"))
    driver.capturing[0, STREAM] = Graph()
    with cupy.using("stream", STREAM):
        with pytest.raises(ValueError, match=r'capturing.*invalid="mark"'):
            lw.poisson(x, seed=1)
        with pytest.raises(ValueError, match=r"capturing.*host array"):
            lw.prelu(x, np.ones(8, "float32"))
        for draw in lw.normal, lw.fuse(lambda x, std: lw.normal(x, std) + 1):
            with pytest.raises(TypeError, match="CUDA graph would keep the noise"):
                draw(x, x)
    driver.capturing.clear()


def test_a_fused_function_may_change_a_device_array_that_it_has_used(driver):
    x, weights = (cupy.asarray(np.full(8, n, "float32")) for n in (1, 2))

    @lw.fuse
    def function(x):
        y = x * weights
        lw.cast(zeros, "float32", out=weights)
        return y + weights

    zeros = cupy.asarray(np.zeros(8, "float32"))
    y = function(x)
    driver.finish(0, LEGACY)
    assert y.peek().tolist() == [2] * 8


def test_a_host_slope_may_change_once_the_call_has_returned(driver):
    slope = np.arange(8, dtype="float32")
    y = lw.prelu(cupy.asarray(np.full(8, -1, "float32")), slope)
    slope[:] = 0
    driver.finish(0, LEGACY)
    assert y.peek().tolist() == [-n for n in range(8)]


def test_an_invalid_rate_is_named_and_nothing_is_written():
    rate, out = np.ones((3, 700), "float32"), cupy.asarray(np.zeros((3, 700), "int64"))
    rate[2, 5] = -2
    with pytest.raises(ValueError, match=r"rate\[2, 5\] is -2"):
        lw.poisson(cupy.asarray(rate), out=out)
    assert not out.peek().any()


def on_the_gpu(case):
    return case._replace(arrays=tuple(map(cupy.asarray, case.arrays)))


@contextmanager
def compiled_code_only():
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Program, "run")
        yield


@EACH
def test_a_repeated_call_asks_the_same_of_the_driver_in_the_stream_of_the_moment(case, driver):
    def work_asked():
        asked = [name for name in driver.calls if name in WAITS or name == "cuLaunchKernel"]
        driver.calls.clear()
        return asked

    with cupy.using("device", 1):
        first = on_the_gpu(case)
        case = case._replace(arrays=tuple(map(np.flip, case.arrays)))
        second = on_the_gpu(case)
    first()
    expected = work_asked()
    driver.finish(1, LEGACY)
    with cupy.using("stream", STREAM), compiled_code_only():
        y = second()
    assert work_asked() == expected and y.device.id == 1
    assert [queue for queue, work in driver.pending.items() if work] == [(1, STREAM)]
    driver.finish(1, STREAM)
    assert_same(case(), y.peek())


def test_a_repeated_call_follows_its_array_to_another_gpu(driver):
    for gpu in 0, 0, 0, 1, 0, WITHOUT_POOLS, WITHOUT_POOLS, 1:
        with cupy.using("device", gpu):
            x = cupy.asarray(np.arange(300_000, dtype="float32") + gpu)
        y = lw.reduce_max(x)
        driver.finish(gpu, LEGACY)
        assert (y.device.id, y.peek()) == (gpu, 299_999 + gpu)


def test_a_repeated_call_takes_new_numbers_and_refuses_bad_rates(driver):
    x = cupy.asarray(np.float32([-2, 4]))
    lw.prelu(x, 0.25)
    with compiled_code_only():
        results = [lw.prelu(x, slope) for slope in (0.1, 3.0)]
    driver.finish(0, LEGACY)
    assert [y.peek()[0] for y in results] == [np.float32(-0.2), -6]
    rates = np.float32([2, 400])
    for seed in range(3):
        assert_same(
            lw.poisson(rates, seed=seed), finished(lw.poisson(cupy.asarray(rates), seed=seed))
        )
    with pytest.raises(ValueError, match=r"rate\[0\] is -2"):
        lw.poisson(x, seed=1)


def finished(array):
    DRIVER.finish(0, LEGACY)
    return array.peek()


@pytest.mark.parametrize("size", [8, 300_000], ids=["alone", "with scratch"])
def test_a_repeated_call_is_captured(size, driver):
    x = cupy.asarray(np.zeros(size, "float32"))
    for _ in range(3):
        lw.reduce_max(x)
    graph = driver.capturing[0, STREAM] = Graph()
    with cupy.using("stream", STREAM):
        y = lw.reduce_max(x)
    driver.capturing.clear()
    x.peek()[5] = 7
    for work in graph:
        work()
    assert y.peek() == 7


def test_a_repeated_call_that_fails_raises_and_gives_back_what_it_took(driver, monkeypatch):
    x = cupy.asarray(np.zeros(300_000, "float32"))
    lw.reduce_max(x)
    with monkeypatch.context() as patch, compiled_code_only():
        patch.setattr("devices.simulator.MEMORY", 0)
        with pytest.raises(MemoryError, match="cuMemAllocFromPoolAsync"):
            lw.reduce_max(x)
    monkeypatch.setattr(driver, "_modules", [])
    with compiled_code_only(), pytest.raises(RuntimeError, match=r"cuLaunchKernel.*INVALID_VALUE"):
        lw.reduce_max(x)
    assert len(driver.faults) == 1  # The second launch was not tried.
    driver.faults.clear()


def test_a_number_as_first_input_leaves_the_stream_to_the_array(driver):
    std = cupy.asarray(np.ones(8, "float32"))
    for _ in range(2):
        with cupy.using("stream", STREAM):
            y = lw.normal(1.0, std, seed=1)
        assert [queue for queue, work in driver.pending.items() if work] == [(0, STREAM)]
        driver.finish(0, STREAM)
        assert_same(lw.normal(1.0, std.peek(), seed=1), y.peek())


def test_a_grid_too_large_for_one_launch_takes_several(monkeypatch, driver):
    monkeypatch.setattr("lanewise.runtime.device.MAX_THREADS", 512)
    assert_as_on_the_cpu(lambda: lw.cast(image(), "float16"))
    assert driver.calls.count("cuLaunchKernel") == 3


def test_running_out_of_memory():
    with lw.use_target("cuda"), pytest.raises(MemoryError, match="CUDA_ERROR_OUT_OF_MEMORY"):
        lw.reduce_max(np.empty(MEMORY + 1, "uint8"))


@pytest.mark.parametrize(("device", "reason"), [("cuda:2", "too old"), ("cuda:5", "not exist")])
def test_a_gpu_that_cannot_be_used(device, reason):
    with pytest.raises(ValueError, match=f"{device}.*{reason}"):
        lw.plan(lw.cast, lw.Spec(8, "float32", device=device), "int8")
