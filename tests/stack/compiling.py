"""Things that happen while kernels are being compiled: `python compiling.py NAME [COUNT]`."""

import atexit
import ctypes
import itertools
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from guest import assert_flat, in_a_child

import lanewise as lw
from lanewise.kernels.launch import ENTRY, trace
from lanewise.lang import I64, Pointer, constant
from lanewise.runtime.backend import loaded_kernel
from lanewise.targets import SCALAR, Target
from lanewise.targets.linker import link

NUMBERS = itertools.count()
TYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "float32", "float64"]
CASTS = itertools.cycle(itertools.permutations(TYPES, 2))
KERNEL_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


@dataclass(frozen=True)
class Store:
    """The smallest kernel, so that thousands can be compiled."""

    number: int

    def trace(self, grid, arguments):
        (out,) = arguments
        out.store(constant(self.number, I64))


def result_of(code):
    out = ctypes.c_int64(-1)
    KERNEL_TYPE(code[ENTRY])(ctypes.byref(ctypes.pointer(out)), 0, 1)
    return out.value


def new_kernel():
    """Compiles and runs one. Every few, the loaded kernels are dropped as a full cache would."""
    number = next(NUMBERS)
    if number % 3 == 0:
        loaded_kernel.__wrapped__.cache_clear()
    assert result_of(loaded_kernel(SCALAR, "cpu", Store(number), (Pointer,))) == number


def new_cast():
    source, result = next(CASTS)
    assert lw.cast(np.arange(3, dtype=source), result).tolist() == [0, 1, 2]


def seconds_a_kernel():
    new_kernel()
    start = time.perf_counter()
    for _ in range(5):
        new_kernel()
    return (time.perf_counter() - start) / 5


def interrupts(count):
    """A timer raises `KeyboardInterrupt` just as Ctrl-C does, the first time in the first call."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    chance, seconds = random.Random(0), seconds_a_kernel()
    for trial in range(count):
        work, span = (new_cast, 10 * seconds) if trial % 50 == 0 else (new_kernel, 2 * seconds)
        try:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, span))
            work()
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                new_kernel()
            time.sleep(10)  # The signal may still be on its way.
        except KeyboardInterrupt:
            pass
        else:
            raise AssertionError("an interrupt was lost")
        new_kernel()
    new_cast()
    with ThreadPoolExecutor(1) as thread:  # It would hang on a lock that was left held.
        thread.submit(new_cast).result()


def forks(count):
    """Another thread compiles and frees kernels all the while."""
    chance, seconds, done = random.Random(0), seconds_a_kernel(), threading.Event()

    def keep_compiling():
        while not done.is_set():
            new_kernel()

    with ThreadPoolExecutor(1) as thread:
        compiling = thread.submit(keep_compiling)
        try:
            for trial in range(count):
                time.sleep(chance.uniform(0, seconds))
                in_a_child(new_cast if trial % 50 == 0 else new_kernel)
        finally:
            done.set()
        compiling.result()
    new_cast()


def fork_in_the_first_calls():
    """The fork comes as the other thread starts each compile, with all of its locks held."""
    emit = Target.emit
    started = threading.Semaphore(0)

    def announced(*arguments):
        started.release()
        return emit(*arguments)

    def calls():
        for _ in range(3):
            assert lw.cast(np.int8([1, 2]), "int16").tolist() == [1, 2]

    Target.emit = announced
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(calls)
        for _ in "the kernel", "the runtime's entry":
            started.acquire()
            in_a_child(calls)
        first.result()


def fork_in_the_first_import():
    """The fork comes while the other thread is loading an operator, and then its schedule."""
    started = threading.Semaphore(0)
    slow_modules = "lanewise.kernels.exact_sum", "lanewise.kernels.schedules.reduce.subgroups"

    def dawdle(event, arguments):
        if event == "import" and arguments[0] in slow_modules:
            started.release()
            time.sleep(0.3)

    def call():
        assert lw.reduce_max(np.int8([1, 2])) == 2

    sys.addaudithook(dawdle)
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(call)
        for _ in slow_modules:
            assert started.acquire(timeout=60)
            in_a_child(call)
        first.result()


def racing_threads():
    emit, compiled = Target.emit, []
    Target.emit = lambda *arguments: compiled.append(arguments) or emit(*arguments)
    together = threading.Barrier(16)

    def first_call(_):
        together.wait()
        return lw.cast(np.int8([1, 2]), "int16").tolist()

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(first_call, range(16))) == [[1, 2]] * 16
    assert len(compiled) == 2, "one for the kernel, and one for the runtime's entry"


def exit_while_compiling():
    """A daemon thread is inside LLVM as the process ends, and an exit handler compiles too."""

    def keep_compiling():
        while True:
            new_kernel()
            compiled.release()

    compiled = threading.Semaphore(0)
    threading.Thread(target=keep_compiling, daemon=True).start()
    compiled.acquire()
    atexit.register(new_kernel)


def many_kernels(count):
    """Code that is still in use keeps working while the code around it is freed."""
    code = SCALAR.binary(trace(SCALAR, Store(7), (Pointer,)))
    kept = link(code, [ENTRY], {})

    def step(number):
        assert result_of(link(code, [ENTRY], {})) == result_of(kept) == 7

    assert_flat(step, count)


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(int, sys.argv[2:]))
