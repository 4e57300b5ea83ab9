"""NVIDIA's driver, through cuda-bindings: errors, and what is kept for each GPU."""

from __future__ import annotations

import ctypes
import importlib
from functools import cache
from typing import Any, NamedTuple

from lanewise.kernels.launch import ENTRY
from lanewise.targets.cuda import CUDA, gpu_target

# This much freed memory stays in the pool, so that scratch is not mapped anew after each wait.
POOLED_BYTES = 32 << 20
# What PyTorch and CuPy call stream 0. To the bindings, 0 may mean a stream for each thread.
LEGACY_STREAM = 1
# Host data this small travels inside the stream's commands, where a graph can keep it.
INLINE_BYTES = 8
_OLDEST_BINDINGS = 12
# Compiled code calls each function as CUDA 12.0 declared it, whatever later drivers add.
_INTERFACE_VERSION = 12_000


@cache
def bindings() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def call(name: str, *arguments: Any) -> Any:
    """Calls a driver function, and gives its result if it has one."""
    results = results_of(name, *arguments)
    return results[0] if results else None


def results_of(name: str, *arguments: Any) -> list[Any]:
    status, *results = getattr(bindings(), name)(*arguments)
    if status != 0:
        raise error_of(name, status)
    return list(results)


def error_of(function: str, status: int) -> Exception:
    """A driver may be newer than the bindings, and give a status that they cannot name."""
    names = {int(result): result.name for result in bindings().CUresult}
    name = names.get(int(status), f"status {int(status)}")
    error = MemoryError if name == "CUDA_ERROR_OUT_OF_MEMORY" else RuntimeError
    return error(f"{function} failed with {name}")


def address_of(function: str) -> int:
    """Where compiled code finds one of the driver's functions."""
    legacy = bindings().CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    address = call("cuGetProcAddress", function.encode(), _INTERFACE_VERSION, int(legacy))
    if not address:
        raise RuntimeError(f"the CUDA driver has no {function}; update the driver")
    return int(address)


def why_driver_is_too_old() -> str | None:
    """Each major release of the bindings needs a driver of that release of CUDA, or a later one."""
    needed, found = bindings().CUDA_VERSION // 1000, call("cuDriverGetVersion") // 1000
    if found >= needed:
        return None
    problem = f"cuda-bindings {needed} needs a driver for CUDA {needed}, not for CUDA {found}"
    if found < _OLDEST_BINDINGS:
        return f"{problem}; update the driver"
    return f'{problem}; update the driver, or pip install "cuda-bindings=={found}.*"'


@cache
def capabilities() -> list[int]:
    """The compute capability of each GPU, as 90 for 9.0."""
    call("cuInit", 0)
    kinds = bindings().CUdevice_attribute
    parts = (
        kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    )
    handles = [call("cuDeviceGet", number) for number in range(call("cuDeviceGetCount"))]
    versions = ([call("cuDeviceGetAttribute", part, h) for part in parts] for h in handles)
    return [10 * major + minor for major, minor in versions]


class Gpu:
    """A GPU's primary context, which PyTorch and CuPy use too. It is current inside `with`."""

    def __init__(self, number: int) -> None:
        self.name, handle = f"cuda:{number}", call("cuDeviceGet", number)
        self.context = call("cuDevicePrimaryCtxRetain", handle)
        self.target = gpu_target(capabilities()[number], call("cuDriverGetVersion"))
        self._functions: dict[bytes, Any] = {}
        # Some GPUs have no stream-ordered pools, such as many virtual ones.
        attribute = bindings().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
        has_pools = call("cuDeviceGetAttribute", attribute, handle)
        with self:
            self.pool = _new_pool(number) if has_pools else None

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self.context)

    def __exit__(self, *error: object) -> None:
        call("cuCtxPopCurrent")

    def function(self, ptx: bytes) -> Any:
        """Loads a kernel, once and for good: a captured graph may outlive the plan that made it."""
        if ptx not in self._functions:
            with self:
                module = call("cuModuleLoadData", ptx + b"\0")
                self._functions[ptx] = call("cuModuleGetFunction", module, ENTRY.encode())
        return self._functions[ptx]


@cache
def gpu_named(device: str) -> Gpu:
    number, known = int(device.partition(":")[2]), capabilities()
    if number >= len(known):
        raise ValueError(f"device={device!r} does not exist; the last is cuda:{len(known) - 1}")
    if known[number] < CUDA.capability:
        raise ValueError(f"device={device!r} is too old: compute capability 7.5 is needed")
    return Gpu(number)


def _new_pool(number: int) -> Any:
    """A pool of our own, so as to leave the settings of the GPU's default one alone."""
    cuda = bindings()
    properties = cuda.CUmemPoolProps()
    properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = number
    pool = call("cuMemPoolCreate", properties)
    threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    call("cuMemPoolSetAttribute", pool, threshold, cuda.cuuint64_t(POOLED_BYTES))
    return pool


_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
# The driver calls this from a thread of its own, which must not wait for Python or call CUDA.
_RELEASE_LOCK = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value
_DO_NOT_WAIT = 0


class _ScratchBlock(NamedTuple):
    address: int
    size: int
    lock: int
    """A C lock, which is held for as long as a graph has the block."""


# Each device's blocks. They are lent again and never freed, because freeing waits for the GPU.
_BLOCKS: dict[str, list[_ScratchBlock]] = {}


def lend_to_graph(device: str, stream: int, size: int) -> int:
    """The address of memory that lasts as long as the graph that `stream` is capturing.

    A stream-ordered allocation would become a node of the graph, and a graph with such nodes cannot
    be cloned, nested or instantiated twice. So a captured call borrows an ordinary block of memory,
    and the driver tells us when the graph and all of its copies are gone.
    """
    block = _take_block(_BLOCKS.setdefault(device, []), 1 << (size - 1).bit_length())
    cuda = bindings()
    _status, _number, graph, *_ = results_of("cuStreamGetCaptureInfo", stream)
    no_wait = cuda.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
    loan = call("cuUserObjectCreate", block.lock, cuda.CUhostFn(_RELEASE_LOCK), 1, int(no_wait))
    hand_over = cuda.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
    call("cuGraphRetainUserObject", graph, loan, 1, int(hand_over))
    return block.address


def _take_block(blocks: list[_ScratchBlock], size: int) -> _ScratchBlock:
    for block in blocks:
        if block.size == size and _acquire_lock(block.lock, _DO_NOT_WAIT):
            return block
    block = _ScratchBlock(_allocate_during_capture(size), size, _new_lock())
    _acquire_lock(block.lock, _DO_NOT_WAIT)
    blocks.append(block)
    return block


def _allocate_during_capture(size: int) -> int:
    """The driver forbids this unless the thread says that the graph need not repeat it."""
    relaxed = bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    usual = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        return int(call("cuMemAlloc", size))
    finally:
        call("cuThreadExchangeStreamCaptureMode", usual)
