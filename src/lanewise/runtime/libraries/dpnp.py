"""dpnp arrays, on SYCL devices."""

from __future__ import annotations

from typing import Any

import dpnp

from lanewise.formats import format_of
from lanewise.kernels.layout import Layout
from lanewise.runtime.libraries import Library
from lanewise.runtime.sycl import devices, queue_of
from lanewise.runtime.view import View


class Dpnp(Library):
    def view(self, array: Any, argument: str) -> View:
        if not isinstance(array, dpnp.ndarray):
            array = dpnp.asarray(array)
        device, format = _device_of(array, argument), format_of(array.dtype)
        interface = array.__sycl_usm_array_interface__
        strides = tuple(stride * format.size for stride in array.get_array().strides)
        address = interface["data"][0] + interface["offset"] * format.size
        if address % format.part.size:
            raise ValueError(f"{argument} is not aligned to its elements, so no device can read it")
        return View(Layout(array.shape, strides, format), address, array, device)

    def view_out(self, array: Any) -> View:
        if not array.flags.writable:
            raise ValueError("out is read-only")
        return self.view(array, "out")

    def empty(self, layout: Layout, device: str) -> View:
        format, queue = layout.format, queue_of(device)
        if layout.swapped or format.dtype.isbuiltin != 1:
            kind = f"byte-swapped {format}" if layout.swapped else format
            raise TypeError(f"the result has type {kind}, which dpnp lacks")
        low, high = layout.span
        memory = dpnp.empty((high - low) // format.size, dtype=format.dtype, sycl_queue=queue)
        strides = tuple(stride // format.size for stride in layout.strides)
        tensor = dpnp.tensor.usm_ndarray(
            layout.shape, format.dtype, strides, memory.get_array(), -low // format.size
        )
        return self.view(dpnp.asarray(tensor), "out")

    def finish(self, result: View, like: Any) -> Any:
        """dpnp combines only arrays that share a queue."""
        return result.array.to_device(like.sycl_queue) if like is not None else result.array


LIBRARY = Dpnp()


def _device_of(array: Any, argument: str) -> str:
    for number, device in enumerate(devices()):
        name = f"sycl:{number}"
        if array.sycl_device == device and array.sycl_context == queue_of(name).sycl_context:
            return name
    raise ValueError(
        f"{argument} must be in the default context of an OpenCL or Level Zero device, "
        f"but is on {array.device}; move it with to_device"
    )
