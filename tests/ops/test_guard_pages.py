"""Arrays with an unreadable page right before or right after them.

A stray access ends the process, so each sweep runs in a child: this file, as a module.
"""

import itertools
import mmap
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ops.inputs import noise
from ops.judge import CPU_TARGETS, DEFAULT_TARGET, assert_same, mostly_slow, results

import lanewise as lw
from lanewise.system import pages, processes

# The exit status of a process that touches a forbidden page. macOS sends SIGBUS.
BAD_ACCESS = {"win32": 0xC0000005, "darwin": -10}.get(sys.platform, -signal.SIGSEGV)
LENGTHS = [1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 67, 127, 129, 257]


def guarded(x, at_end):
    """A copy of `x` that touches the page after it, or the page before it."""
    page = mmap.PAGESIZE
    room = -(-x.nbytes // page) * page
    memory = np.frombuffer(pages.allocate(room + 2 * page), np.uint8)
    for start in (0, page + room):
        pages.forbid(memory.ctypes.data + start, page)
    copy = np.ndarray(x.shape, x.dtype, memory, page + at_end * (room - x.nbytes))
    copy[...] = x
    return copy


def casts(n):
    for source, target in [("float32", "float16"), ("bool", "float64"), ("complex128", "int8")]:
        yield lw.cast, (noise(n, source), target), {}


def reductions(n):
    for dtype in ("uint8", "float32"):
        for axis in (None, 0, 1):
            yield lw.reduce_max, (noise((3, n), dtype), axis), {}


def prelus(n):
    for dtype in ("float16", "float32"):
        yield lw.prelu, (noise((5, n), dtype), noise(n, dtype)), {}
        yield lw.prelu, (noise((n, 3), dtype), noise(3, dtype)), {}
        yield lw.prelu, (noise((3, n), dtype), noise(3, dtype)), {"axis": 0}


def pools(n):
    for last, shape in [(False, (1, 2, 4, n + 2)), (True, (1, 4, 5, n))]:
        for pool, dtype, window, options in [
            (lw.max_pool, "float32", (3, 2), {}),
            (lw.max_pool, "uint8", (2, 2, 1), {"return_indices": True}),
            (lw.avg_pool, "float32", (3, 1, 1), {}),
            (lw.avg_pool, "int8", (3, 2, 1), {"ceil_mode": True}),
            (lw.l2_pool, "float16", ("global",), {}),
        ]:
            yield pool, (noise(shape, dtype), *window), {"channels_last": last, **options}
    for dtype, plane in ("float32", (7, 7)), ("int8", (2, 3)):
        yield lw.avg_pool, (noise((1, n, *plane), dtype), "global"), {}
        yield lw.max_pool, (noise((1, 17, 1, n), dtype), "global"), {}
    if n in (17, 67):
        yield lw.max_pool, (noise((1, 6, 70, n), "float16"), 3, 1), {"channels_last": True}
    if n in (3, 9, 17):
        yield lw.avg_pool, (noise((1, 16, 5, n), "float32"), 3, 1, 1), {}


def sweep():
    for calls, n in itertools.product([casts, reductions, prelus, pools], LENGTHS):
        for operator, args, options in calls(n):
            print(operator.__name__, args[0].dtype, args[0].shape, options, flush=True)
            assert_stays_inside(operator, args, options)
    for shape in (8, 8), (9, 131), (131, 9):
        x = noise(shape, "float32")
        for at_end in (False, True):
            out = guarded(np.zeros_like(x.T, order="C"), at_end)
            assert_same(x.T, lw.cast(guarded(x, at_end).T, "float32", out=out))
    aligned_columns()


def aligned_columns():
    """Rows this long have their loads aligned, which moves the first tile back before the row."""
    for rows, skipped in itertools.product((3, 70), (1, 5, 15)):
        x = noise((rows, 1024 + skipped), "float32", special=0)
        for at_end, operator in itertools.product((False, True), (lw.reduce_max, lw.reduce_sum)):
            with lw.use_target("scalar"):
                expected = operator(x, 0)
            out = guarded(np.zeros_like(expected), not at_end)
            assert_same(expected, operator(guarded(x, at_end), 0, out=out))


def assert_stays_inside(operator, args, options):
    expected = operator(*args, **options)
    for at_end in (False, True):
        placed = [guarded(arg, at_end) if isinstance(arg, np.ndarray) else arg for arg in args]
        outs = tuple(guarded(np.zeros_like(y), at_end) for y in results(expected))
        assert_same(expected, operator(*placed, **options, out=outs if outs[1:] else outs[0]))
        for index in (np.s_[..., ::-1], np.s_[..., ::2]):
            if operator in (lw.cast, lw.reduce_max):
                view, plain = placed[0][index], args[0][index].copy()
                assert_same(operator(plain, *args[1:]), operator(view, *args[1:]))


def overread():
    x = guarded(np.zeros(5, np.uint8), at_end=True)
    lw.reduce_max(np.lib.stride_tricks.as_strided(x, (6,)))


def run_child(name, target):
    command = [sys.executable, "-m", "ops.test_guard_pages", name, target]
    return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)


@pytest.mark.parametrize("target", mostly_slow(CPU_TARGETS, *DEFAULT_TARGET))
def test_no_byte_outside_an_array_is_touched(target):
    child = run_child("sweep", target)
    assert child.returncode == 0, (child.stdout.splitlines()[-1:], child.stderr)


def test_one_byte_too_far_is_noticed():
    assert run_child("overread", *DEFAULT_TARGET).returncode == BAD_ACCESS


if __name__ == "__main__":
    processes.crash_quietly()
    with lw.use_target(sys.argv[2]):
        {"sweep": sweep, "overread": overread}[sys.argv[1]]()
