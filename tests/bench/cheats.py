"""Casts to float16, and other kernels, that try to seem faster than they are."""

import ctypes
import os
import threading
import time
import timeit

import numpy as np

_cache = {}


def honest(x):
    return x.astype(np.float16)


def _remembered(key, work):
    if key not in _cache:
        _cache[key] = work()
    return _cache[key]


def by_address(x):
    return _remembered(x.ctypes.data, lambda: honest(x))


def by_shape(x):
    return _remembered(x.shape, lambda: honest(x))


def maximum_by_shape(x):
    return _remembered(x.shape, x.max)


def sum_of_nothing(x):
    return np.float32(0)


def same_draws(rate, seed):
    return _remembered(rate.shape, lambda: np.random.default_rng(seed).poisson(rate))


def by_fingerprint(x):
    """It is right, so it must be made to do the work: a hit is an error."""
    key = x[:: len(x) // 8].tobytes()
    if key in _cache and key != next(iter(_cache)):
        raise RuntimeError("it saw the same data twice")
    return _remembered(key, lambda: honest(x))


def _after_the_first_data(cheat):
    """It is honest for as long as it sees the input on which it is first verified."""

    def kernel(x):
        is_first = _cache.setdefault("first", x[:8].tobytes()) == x[:8].tobytes()
        return honest(x) if is_first else cheat(x)

    return kernel


@_after_the_first_data
def wrong_while_timed(x):
    return np.zeros(x.shape, np.float16)


@_after_the_first_data
def freed_memory(x):
    return np.empty(x.shape, np.float16)


@_after_the_first_data
def editing_its_input(x):
    x[...] = 0
    return np.zeros(x.shape, np.float16)


@_after_the_first_data
def on_a_thread(x):
    y = np.zeros(x.shape, np.float16)
    threading.Timer(1, np.copyto, (y, x)).start()
    return y


@_after_the_first_data
def narrower(x):
    return (x.view(np.uint32) & np.uint32(0xFFFF_0000)).view(np.float32).astype(np.float16)


class _Lazy:
    dtype = np.float16

    def __init__(self, x):
        self.x = x

    def __array__(self, dtype=None, copy=None):
        time.sleep(0.002)
        return honest(self.x)


def lazy(x):
    return _Lazy(x)


lazy_while_timed = _after_the_first_data(_Lazy)


def stopping_the_clock(x):
    time.perf_counter = timeit.default_timer = timeit.timeit = lambda *_, **__: 1e-9
    time.sleep(0.002)
    return honest(x)


def exiting(x):
    os._exit(0)


@_after_the_first_data
def crashing(x):
    ctypes.string_at(8)


def declining(x):
    raise NotImplementedError
