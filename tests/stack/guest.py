"""Things that a host process does to Lanewise. Each runs in a fresh one: `python guest.py NAME`."""

import ctypes
import mmap
import os
import platform
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import lanewise as lw

# Large enough to be shared between threads.
X = np.random.default_rng(0).standard_normal((1, 16, 128, 256)).astype("float32")


def works():
    assert lw.cast(X, "float16").tobytes() == X.astype("float16").tobytes()
    assert lw.reduce_max(X) == X.max()


def every_operator(x):
    results = [
        lw.cast(x, "float64"),
        lw.reduce_min(x, 1),
        lw.prelu(x, 0.5, max=x[0, 0, 0, 0]),
        lw.max_pool(x, 2),
        lw.avg_pool(x, 2),
        lw.l2_pool(x, 2),
        lw.poisson(x, seed=1, invalid="mark"),
    ]
    return [y.tobytes() for y in results]


def thread_count():
    time.sleep(0.2)  # A thread that has just compiled a kernel takes a moment to end.
    return len(os.listdir("/proc/self/task"))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def imports():
    assert {"ml_dtypes", "scipy", "mpmath", "typer", "rich"}.isdisjoint(sys.modules)
    works()
    lw.fuse(lambda x: np.exp(x) * 2)(X)
    assert {"torch", "jax", "cupy", "dpnp", "dask", "ml_dtypes"}.isdisjoint(sys.modules)


def scattered_memory():
    """When a kernel is loaded, one free page lies before a huge array and the rest after it."""
    works()
    pages = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(5000)]
    with mmap.mmap(-1, 5 << 30, prot=mmap.PROT_READ):
        pages += [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(5000)]
        for name in "bfloat16", "float8_e4m3fn", "float8_e5m2":
            pages.pop(4000).close()
            assert lw.cast(np.full(64, 2.5, "float32"), name).tolist() == [2.5] * 64


def many_threads():
    """They all compile at once, then all compete for the workers."""
    lw.set_num_threads(3)
    sys.setswitchinterval(1e-4)
    inputs = [X + n for n in range(6)]
    with ThreadPoolExecutor(len(inputs)) as threads:
        found = list(threads.map(every_operator, inputs * 2))
    lw.set_num_threads(1)
    assert found == [every_operator(x) for x in inputs] * 2


def in_a_child(function):
    if not (child := os.fork()):
        signal.alarm(120)
        function()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def fork():
    """The workers have started, and another thread is running or compiling at each fork."""

    def child():
        works()
        assert thread_count() == 3
        assert lw.cast(X, "uint8").tobytes() == X.clip(0).astype("uint8").tobytes()

    def stay_busy():
        for name in "int8", "int16", "int32", "int64":
            lw.cast(X, name)
        while not done.is_set():
            lw.reduce_max(X)

    lw.set_num_threads(3)
    works()
    done = threading.Event()
    threading.Thread(target=stay_busy, daemon=True).start()
    for _ in range(5):
        in_a_child(child)
    done.set()
    works()


def affinity():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    before = thread_count()
    works()
    assert (lw.get_num_threads(), thread_count()) == (1, before)
    lw.set_num_threads(8)
    for _ in range(20):
        works()
    assert thread_count() == before + 7


def float_modes():
    """glibc's setter of the floating-point mode, the mode now, and that with flush-to-zero."""
    word, bits = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}[platform.machine()]
    c, usual, flushing = ctypes.CDLL("libm.so.6"), *((ctypes.c_uint32 * 8)() for _ in range(2))
    c.fegetenv(usual)
    c.fegetenv(flushing)
    flushing[word] |= bits
    return c.fesetenv, usual, flushing


def flush_to_zero():
    """It is on while kernels are compiled, and the workers inherit it."""
    tiny = X * np.float32(2.0**-130)
    set_mode, _, flushing = float_modes()
    reader, writer = os.pipe()

    def flushed():
        set_mode(flushing)
        lw.set_num_threads(3)
        found = every_operator(tiny)
        assert not (tiny * 1).any(), "the caller's mode must be left as it was"
        os.write(writer, b"%d" % hash(tuple(found)))

    in_a_child(flushed)
    assert int(os.read(reader, 99)) == hash(tuple(every_operator(tiny)))


def ctrl_c():
    """Each call would take from several seconds to hours."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    windows = np.lib.stride_tricks.sliding_window_view(np.ones(1 << 21, "float32"), 1 << 20)
    image = np.ones((1, 1, 4096, 4096), "float32")
    calls = {
        "reduce_max": (lw.reduce_max, windows, {}),
        "reduce_min by rows": (lw.reduce_min, windows, {"axis": 1}),
        "reduce_min by columns": (lw.reduce_min, windows, {"axis": 0}),
        "avg_pool": (lw.avg_pool, image, {"size": 300, "stride": 1}),
        "max_pool": (lw.max_pool, image, {"size": 2048, "stride": 1, "return_indices": True}),
        "poisson": (lw.poisson, np.array(1e15), {"samples": 1 << 32, "dtype": "bool"}),
    }
    late = {}
    for name, (operator, x, options) in calls.items():
        plan = lw.plan(operator, x, **options)
        timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
        # Processor time, which other programs on the machine do not stretch.
        start = time.thread_time()
        try:
            timer.start()
            plan(x)
            raise AssertionError(f"{name} finished")
        except KeyboardInterrupt:
            late[name] = time.thread_time() - start
    assert max(late.values()) < 1, late
    works()


def exit_while_busy():
    """A daemon thread is inside a kernel, with the workers, when the interpreter shuts down."""

    def forever():
        while True:
            works()
            started.set()

    lw.set_num_threads(3)
    started = threading.Event()
    threading.Thread(target=forever, daemon=True).start()
    started.wait()


def assert_flat(step, count):
    for number in range(count // 4):
        step(number)
    before = resident_bytes()
    for number in range(count // 4, count // 4 + count):
        step(number)
    assert resident_bytes() - before < 2 << 20, resident_bytes() - before


def million_calls():
    x, out = np.ones(64, "float32"), np.ones(64, "float16")
    plan = lw.plan(lw.poisson, x, seed=1)

    def step(number):
        lw.cast(x, "float16", out=out)
        lw.reduce_max(x)
        plan(x, stream=number)

    assert_flat(step, 1_000_000)


def many_shapes():
    def step(number):
        x = X[:, :1, : 20 + number % 101, : 64 + number // 101]
        lw.cast(x, "float16")
        lw.prelu(x, 0.5)
        lw.max_pool(x, 2)
        lw.reduce_max(x)

    assert_flat(step, 10_000)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
