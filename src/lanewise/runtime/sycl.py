"""Runs launches on a SYCL device, through dpctl. A call returns when its work is done.

"sycl:N" is the Nth of the devices that take SPIR-V.
"""

from __future__ import annotations

import ctypes
import importlib
import os
from collections.abc import Sequence
from functools import cache
from typing import Any

from lanewise.kernels.launch import ENTRY
from lanewise.lang import Module
from lanewise.runtime.device import Bytes, DeviceBackend, Place, Queue
from lanewise.runtime.view import View
from lanewise.targets import Target
from lanewise.targets.grid import GROUP
from lanewise.targets.sycl import needs_float64

# For each back end that takes SPIR-V, how to ask for IEEE 754's division and square root.
BUILD_OPTIONS = {
    "opencl": "-cl-fp32-correctly-rounded-divide-sqrt",
    "level_zero": "-ze-fp32-correctly-rounded-divide-sqrt",
}

_DRIVERS = "OCL_ICD_FILENAMES"


@cache
def dpctl() -> Any:
    """The package, with the modules that it does not import by itself."""
    for name in ("dpctl.memory", "dpctl.program"):
        importlib.import_module(name)
    return importlib.import_module("dpctl")


@cache
def devices() -> list[Any]:
    # The wheel registers its driver under a path that exists only where it was built.
    if driver := _wheel_driver():
        os.environ.setdefault(_DRIVERS, driver)
    return [device for device in dpctl().get_devices() if device.backend.name in BUILD_OPTIONS]


def why_no_device() -> str:
    if driver := _wheel_driver():
        return f"dpctl finds no device; start Python with {_DRIVERS}={driver}"
    return "dpctl finds no device; install a GPU's driver, or intel-opencl-rt to use the CPU"


@cache
def queue_of(device: str) -> Any:
    """The queue that dpnp also uses by default."""
    number = int(device.partition(":")[2])
    if number >= len(devices()):
        raise ValueError(f"device={device!r} does not exist; the last is sycl:{len(devices()) - 1}")
    return dpctl().get_device_cached_queue(devices()[number])


def _wheel_driver() -> str | None:
    from importlib import metadata

    for wheel in metadata.distributions(name="intel-opencl-rt"):
        for file in wheel.files or ():
            if file.name == "libintelocl.so":
                return os.path.realpath(str(file.locate()))
    return None


class SyclQueue(Queue):
    def __init__(self, queue: Any) -> None:
        self._queue = queue

    def place_of(self, view: View) -> Place:
        """dpctl's memory for an array starts at its lowest byte."""
        memory = dpctl().memory.as_usm_memory(view.array) if view.layout.size else self.allocate(0)
        return Place(memory, -view.layout.span[0])

    def allocate(self, size: int) -> Any:
        try:
            return dpctl().memory.MemoryUSMDevice(max(size, 1), queue=self._queue, alignment=64)
        except dpctl().memory.USMAllocationError:
            raise MemoryError(f"{self._queue.name} cannot allocate {size} bytes") from None

    def upload(self, data: Bytes) -> Any:
        memory = self.allocate(data.size)
        self._queue.memcpy(memory, data, data.size)
        return memory

    def download(self, place: Place, data: Bytes) -> None:
        assert not place.offset, "dpctl copies only from the start of some memory"
        self._queue.memcpy(data, place.memory, data.size)

    def launch(self, code: Any, threads: int, arguments: Sequence[int | Place]) -> None:
        values: list[Any] = []
        for argument in arguments:
            if isinstance(argument, Place):
                values += argument.memory, ctypes.c_int64(argument.offset)
            else:
                values.append(ctypes.c_uint64(argument))
        self._queue.submit(code, values, [threads], [GROUP])


class SyclBackend(DeviceBackend):
    def unavailable(self, target: Target) -> str | None:
        try:
            return None if devices() else why_no_device()
        except ModuleNotFoundError:
            return "dpctl is not installed; install Lanewise with its `sycl` extra"
        # A library that is half installed can fail in any way.
        except Exception as error:
            return f"dpctl does not load: {error}"

    def load(self, target: Target, device: str, module: Module) -> Any:
        queue, binary = queue_of(device), target.binary(module)
        if needs_float64(binary) and not queue.sycl_device.has_aspect_fp64:
            raise ValueError(f"this call needs float64, which {device} ({queue.name}) lacks")
        options = BUILD_OPTIONS[queue.backend.name]
        program = dpctl().program.create_program_from_spirv(queue, binary, options)
        # dpctl leaks memory each time that it is asked for a kernel, so it is asked once.
        return program.get_sycl_kernel(ENTRY)

    def queue(self, device: str, views: Sequence[View]) -> Queue:
        for view in views:
            if view.device != "cpu":
                view.array.sycl_queue.wait()
        return SyclQueue(queue_of(device))


BACKEND = SyclBackend()
