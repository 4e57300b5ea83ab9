"""The worker threads, as compiled code. They never touch Python or its lock.

The caller posts a job to each worker's mailbox and starts on its own share. Whoever finishes
takes from the others' shares, and the caller withdraws the job from any worker that has not begun,
so a slow wake-up costs nothing. A worker spins briefly for the next job, then sleeps on a lock.
"""

from __future__ import annotations

import ctypes
import operator
import os
from functools import cache

from lanewise.lang import (
    I32,
    I64,
    MASK,
    Lanes,
    Module,
    Pointer,
    Variable,
    constant,
    loop,
    minimum,
    otherwise,
    when,
    where,
    while_,
)
from lanewise.lang.calls import (
    atomic_load,
    atomic_replace,
    atomic_store,
    atomic_update,
    call,
    define,
    function_address,
    leave,
)
from lanewise.system.machine import YIELD_FUNCTION, usable_cpus
from lanewise.system.shield import at_fork
from lanewise.targets import SCALAR

MAX_THREADS = 256

# Byte offsets in the pool's memory. All before LIMIT is cleared in a forked child.
BUSY, STARTED, LIMIT, KERNEL, ARGUMENTS, CHUNK, THREADS = range(0, 56, 8)
# Each thread has a block of its own, so that no two share a cache line.
BLOCK = 256
POOL_BYTES = BLOCK * (1 + MAX_THREADS)
# Byte offsets in a block: the thread's mailbox, and on another line the range of its share.
_STATE, _LOCK, _NUMBER, _NEXT, _END = 0, 8, 16, 128, 136

# What a worker's _STATE can be.
_IDLE, _POSTED, _RUNNING, _ASLEEP = range(4)
# A pause takes 10 to 50 ns, so a worker spins for less than 100 µs.
_SPINS = 2000
_CHUNKS_A_SHARE = 4
# It has 32 bits on Windows.
_C_LONG = I64 if ctypes.sizeof(ctypes.c_long) == 8 else I32


def define_pool(module: Module) -> None:
    """Defines `share(pool, kernel, arguments, begin, end, threads)` and what it needs.

    A kernel is passed the number of its thread after its range, and may ignore it.
    """
    with define(module, "work", [Pointer, I64], prefix="internal", suffix="noinline") as values:
        _work(*values)
    with define(module, "serve", [Pointer], prefix="internal") as (mailbox,):
        _serve(mailbox)
    with define(module, "share", [Pointer, *[I64] * 5], prefix="internal") as values:
        _share(*values)


def _mailbox(pool: Pointer, thread: Lanes) -> Pointer:
    return pool + (thread + 1) * BLOCK


def _work(pool: Pointer, thread: Lanes) -> None:
    """Runs chunks of the thread's own share, and then of each other thread's."""
    fields = (KERNEL, ARGUMENTS, CHUNK, THREADS)
    kernel, arguments, chunk, threads = ((pool + field).load(I64) for field in fields)
    with SCALAR.standard_float_mode():
        for turn in loop(0, threads):
            share = _mailbox(pool, (thread + turn) % threads)
            end = (share + _END).load(I64)
            begin = Variable(atomic_update("add", share + _NEXT, chunk))
            with while_(lambda: begin.value < end):  # noqa: B023
                call(
                    Pointer.at(kernel),
                    arguments,
                    begin.value,
                    minimum(begin.value + chunk, end),
                    thread,
                )
                begin.value = atomic_update("add", share + _NEXT, chunk)


def _serve(mailbox: Pointer) -> None:
    """A worker's whole life."""
    thread, state = (mailbox + _NUMBER).load(I64), mailbox + _STATE
    pool = mailbox + (thread + 1) * -BLOCK
    spins = Variable(constant(0, I64))
    with while_(lambda: constant(1, MASK)):
        SCALAR.pause()
        spins.value += 1
        with when(atomic_load(state) == _POSTED), when(atomic_replace(state, _POSTED, _RUNNING)):
            call(function_address("work"), pool, thread)
            atomic_store(state, _IDLE)
            spins.value = 0
        with when(spins.value > _SPINS), when(atomic_replace(state, _IDLE, _ASLEEP)):
            _acquire((mailbox + _LOCK).load(I64))
            spins.value = 0


def _share(
    pool: Pointer, kernel: Lanes, arguments: Lanes, begin: Lanes, end: Lanes, wanted: Lanes
) -> None:
    threads = Variable(minimum(minimum(wanted, atomic_load(pool + LIMIT)), end - begin))
    # While one caller has the workers, any other works alone.
    with when(threads.value > 1):
        threads.value = where(atomic_replace(pool + BUSY, 0, 1), threads.value, 1)
    with when(threads.value <= 1):
        with SCALAR.standard_float_mode():
            call(Pointer.at(kernel), arguments, begin, end, constant(0, I64))
        leave()

    count = _start_workers(pool, threads.value)
    share = (end - begin + count - 1) // count
    chunk = (share + (_CHUNKS_A_SHARE - 1)) // _CHUNKS_A_SHARE
    for field, value in (KERNEL, kernel), (ARGUMENTS, arguments), (CHUNK, chunk), (THREADS, count):
        (pool + field).store(value)
    for thread in loop(0, count):
        (_mailbox(pool, thread) + _NEXT).store(begin + thread * share)
        (_mailbox(pool, thread) + _END).store(minimum(begin + (thread + 1) * share, end))
    for thread in loop(1, count):
        mailbox = _mailbox(pool, thread)
        with when(atomic_update("xchg", mailbox + _STATE, _POSTED) == _ASLEEP):
            call("PyThread_release_lock", (mailbox + _LOCK).load(I64))
    call(function_address("work"), pool, constant(0, I64))
    for thread in loop(1, count):
        _withdraw_or_wait(_mailbox(pool, thread) + _STATE)
    atomic_store(pool + BUSY, 0)


def _start_workers(pool: Pointer, threads: Lanes) -> Lanes:
    """Gives how many threads there are to work, the caller included: fewer if one cannot start."""
    count = Variable(threads)
    with while_(lambda: (pool + STARTED).load(I64) + 1 < count.value):
        thread = (pool + STARTED).load(I64) + 1
        mailbox, lock = _mailbox(pool, thread), call("PyThread_allocate_lock", result=I64)
        count.value = thread
        with when(lock != 0):
            _acquire(lock)
            for field, value in (_STATE, constant(_IDLE, I64)), (_LOCK, lock), (_NUMBER, thread):
                (mailbox + field).store(value)
            serve = function_address("serve")
            identifier = call("PyThread_start_new_thread", serve, mailbox, result=_C_LONG)
            with when(identifier == -1):
                call("PyThread_free_lock", lock)
            with otherwise():
                (pool + STARTED).store(thread)
                count.value = threads
    return count.value


def _withdraw_or_wait(state: Pointer) -> None:
    spins = Variable(constant(0, I64))
    with (
        when(~atomic_replace(state, _POSTED, _IDLE)),
        while_(lambda: atomic_load(state) == _RUNNING),
    ):
        SCALAR.pause()
        spins.value += 1
        # The worker may be waiting for this very core.
        with when(spins.value > _SPINS):
            call(YIELD_FUNCTION, result=I32)


def _acquire(lock: Lanes) -> None:
    call("PyThread_acquire_lock", lock, constant(1, I32), result=I32)


def set_num_threads(count: int) -> None:
    """Sets how many threads, the caller's included, a call may use. Results do not depend on it."""
    if isinstance(count, bool) or not hasattr(count, "__index__"):
        raise TypeError(f"count={count!r} must be an integer")
    _limit().value = _checked(operator.index(count), "count")


def get_num_threads() -> int:
    """How many threads a call may use: LANEWISE_NUM_THREADS, or the CPUs allowed, unless set."""
    return _limit().value or _default_count()


def pool_address() -> int:
    """The pool's memory, ready for use."""
    _limit().value = get_num_threads()
    return _POOL


def _allocate() -> int:
    # Never freed: a worker may still look at its mailbox while the interpreter shuts down.
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
    memory = allocate(("PyMem_RawCalloc", ctypes.pythonapi))(1, POOL_BYTES + BLOCK)
    return int(memory + -memory % BLOCK)


_POOL = _allocate()

# A child has none of its parent's workers, so it starts its own when it needs them.
at_fork(after_in_child=lambda: ctypes.memset(_POOL + BUSY, 0, LIMIT - BUSY))


@cache
def _limit() -> ctypes.c_int64:
    return ctypes.c_int64.from_address(_POOL + LIMIT)


def _default_count() -> int:
    if text := os.environ.get("LANEWISE_NUM_THREADS", "").strip():
        return _checked(int(text) if text.isdecimal() else text, "LANEWISE_NUM_THREADS")
    return min(usable_cpus(), MAX_THREADS)


def _checked(count: int | str, argument: str) -> int:
    if isinstance(count, str) or not 1 <= count <= MAX_THREADS:
        raise ValueError(f"{argument}={count!r} must be an integer from 1 to {MAX_THREADS}")
    return count
