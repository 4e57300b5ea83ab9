"""Runs launches on an NVIDIA GPU, in the caller's stream."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

from lanewise.lang import Module
from lanewise.runtime.cuda.driver import (
    INLINE_BYTES,
    LEGACY_STREAM,
    Gpu,
    call,
    capabilities,
    gpu_named,
    lend_to_graph,
    why_driver_is_too_old,
)
from lanewise.runtime.cuda.replay import replaying_entry
from lanewise.runtime.device import Bytes, DeviceBackend, DeviceExecutable, Place, Queue
from lanewise.runtime.guards import ArrayGuard, NativeCall
from lanewise.runtime.libraries import library_of
from lanewise.runtime.view import View
from lanewise.targets import Target
from lanewise.targets.cuda import CUDA
from lanewise.targets.grid import GROUP


class CudaQueue(Queue):
    def __init__(self, gpu: Gpu, stream: int | None) -> None:
        """Where the caller has no stream to go on in, the call ends with a wait."""
        self._gpu = gpu
        self._stream = stream or LEGACY_STREAM
        self._waits = stream is None
        self._pooled: list[int] = []
        self._unpooled: list[int] = []

    def __enter__(self) -> Queue:
        call("cuCtxPushCurrent", self._gpu.context)
        return self

    def __exit__(self, *error: object) -> None:
        try:
            for memory in self._pooled:
                call("cuMemFreeAsync", memory, self._stream)
            if self._waits or self._unpooled:
                call("cuStreamSynchronize", self._stream)
            for memory in self._unpooled:
                call("cuMemFree", memory)
        finally:
            call("cuCtxPopCurrent")

    def place_of(self, view: View) -> Place:
        return Place(view.address, 0)

    def allocate(self, size: int) -> int:
        size = max(size, INLINE_BYTES)
        if self.is_capturing():
            return lend_to_graph(self._gpu.name, self._stream, size)
        if self._gpu.pool is None:
            memory = int(call("cuMemAlloc", size))
            self._unpooled.append(memory)
        else:
            memory = int(call("cuMemAllocFromPoolAsync", size, self._gpu.pool, self._stream))
            self._pooled.append(memory)
        return memory

    def upload(self, data: Bytes) -> int:
        if data.size > INLINE_BYTES:
            self._refuse_capture("copy a host array; put it on the GPU first")
            memory = self.allocate(data.size)
            self._copy("cuMemcpyHtoDAsync", memory, data.ctypes.data, data.size)
            return memory
        memory = self.allocate(data.size)
        for start in range(0, data.size, 4):
            value = int.from_bytes(data[start : start + 4].tobytes(), "little")
            call("cuMemsetD32Async", memory + start, value, 1, self._stream)
        return memory

    def download(self, place: Place, data: Bytes) -> None:
        self._refuse_capture('wait for a result; give poisson invalid="mark"')
        self._copy("cuMemcpyDtoHAsync", data.ctypes.data, place.memory + place.offset, data.size)

    def launch(self, code: Any, threads: int, arguments: Sequence[int | Place]) -> None:
        words = array("Q", [a.memory + a.offset if isinstance(a, Place) else a for a in arguments])
        start, count = words.buffer_info()
        # The driver takes the address of each argument, and has copied them when it returns.
        addresses = array("Q", range(start, start + 8 * count, 8))
        grid, block = (threads // GROUP, 1, 1), (GROUP, 1, 1)
        call("cuLaunchKernel", code, *grid, *block, 0, self._stream, addresses.buffer_info()[0], 0)

    def _copy(self, function: str, destination: int, source: int, size: int) -> None:
        """Waits, because the driver may use the host's memory until the stream reaches the copy."""
        try:
            call(function, destination, source, size, self._stream)
        finally:
            call("cuStreamSynchronize", self._stream)

    def is_capturing(self) -> bool:
        return bool(call("cuStreamIsCapturing", self._stream) != 0)

    def _refuse_capture(self, action: str) -> None:
        if self.is_capturing():
            raise ValueError(f"a call that a CUDA graph is capturing cannot {action}")


class CudaBackend(DeviceBackend):
    def unavailable(self, target: Target) -> str | None:
        try:
            if reason := why_driver_is_too_old():
                return reason
            newest = max(capabilities(), default=0)
        except ModuleNotFoundError:
            return "cuda-bindings is not installed; install Lanewise with its `cuda` extra"
        # The bindings report a missing driver with a different class in each release.
        except Exception as error:
            return f"no NVIDIA driver and GPU answer: {error}"
        return None if newest >= CUDA.capability else "no GPU has compute capability 7.5 or more"

    def target_on(self, target: Target, device: str) -> Target:
        return gpu_named("cuda:0" if device == "cpu" else device).target

    def load(self, target: Target, device: str, module: Module) -> Any:
        return gpu_named(device).function(target.binary(module))

    def queue(self, device: str, views: Sequence[View]) -> Queue:
        first = next((view for view in views if view.device != "cpu"), None)
        stream = None if first is None else library_of(first.array).stream(first)
        return CudaQueue(gpu_named(device), stream)

    def is_capturing(self, view: View) -> bool:
        with (queue := CudaQueue(gpu_named(view.device), library_of(view.array).stream(view))):
            return queue.is_capturing()

    def guarded(
        self, executable: DeviceExecutable, guards: Sequence[ArrayGuard], in_place: Sequence[bool]
    ) -> NativeCall | None:
        return replaying_entry(gpu_named(executable.device), executable, guards, in_place)


BACKEND = CudaBackend()
