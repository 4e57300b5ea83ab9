"""A stand-in for NVIDIA's driver, under the real cuda-bindings. It lasts as long as the process.

Its GPUs' memory is the host's. A stream's work is put off until something waits for it, and freed
memory is overwritten, so a missing wait or an early free gives a wrong result. A call that the
real driver's manual forbids fails, and is listed in `faults`.
"""

import ctypes
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from ctypes import c_int, c_uint64, memmove, memset, string_at
from pathlib import Path

import numpy as np
from devices import fake_cupy
from devices.retarget import retargeted

from lanewise.targets.cuda import CudaTarget

INVALID_VALUE, OUT_OF_MEMORY = 1, 2
CAPABILITIES = [(9, 0), (7, 5), (7, 0), (8, 0), (10, 0)]
WITHOUT_POOLS = 3
GLOBAL_CAPTURE, RELAXED_CAPTURE = 0, 2
MEMORY = 1 << 30
_WAITS = re.compile(r"llvm.nvvm.(barrier|shfl)")
_FAULTS = {1: "some threads missed a barrier or a shuffle", 2: "a misaligned access"}
# An access to the GPU's memory, as fake_gpu.c logs it.
ACCESS = np.dtype([(name, "i8") for name in ("address", "size", "site", "is_store", "thread")])
# The positions of the C arguments that are 32 bits wide.
_NARROW = {
    "cuInit": [0],
    "cuDeviceGet": [1],
    "cuDeviceGetAttribute": [1, 2],
    "cuDevicePrimaryCtxRetain": [1],
    "cuMemPoolSetAttribute": [1],
    "cuMemsetD32Async": [1],
    "cuLaunchKernel": range(1, 8),
    "cuUserObjectCreate": [3, 4],
    "cuGraphRetainUserObject": [2, 3],
}


def put(address, value, type=c_uint64):
    type.from_address(address).value = value


class Graph(list):
    """Captured work. Once destroyed, it releases the user objects that it was given."""

    def __init__(self):
        self.user_objects = []

    def destroy(self):
        for destructor, argument in self.user_objects:
            ctypes.CFUNCTYPE(None, c_uint64)(destructor)(argument)


class Driver:
    installed = None
    version = 99_000

    def __init__(self, folder):
        sources = [Path(__file__).with_name(name) for name in ("fake_libcuda.c", "fake_gpu.c")]
        built = folder / "libcuda.so.1"
        flags = ["-shared", "-fPIC", "-O1", "-Wl,-soname,libcuda.so.1"]
        subprocess.run(["cc", *flags, *sources, "-lm", "-o", built], check=True)
        self._library = ctypes.CDLL(str(built), ctypes.RTLD_GLOBAL)
        self._find = ctypes.CFUNCTYPE(c_uint64, ctypes.c_char_p)(self._address_of)
        hook = ctypes.c_void_p.in_dll(self._library, "find_function")
        hook.value = ctypes.cast(self._find, ctypes.c_void_p).value
        self.calls, self.faults, self.contexts, self.memory = [], [], [], {}
        self.pending, self.capturing = defaultdict(list), {}
        self.unpooled, self.capture_mode, self._user_objects = {}, GLOBAL_CAPTURE, []
        self._callbacks, self._modules, self._ir = [], [], {}
        make_ptx = CudaTarget.binary

        def binary(target, module):
            ptx = make_ptx(target, module)
            self._ir[ptx] = target.optimised_ir(module)
            return ptx

        CudaTarget.binary = binary

    def _address_of(self, symbol):
        name = symbol.decode()
        if not (function := getattr(self, name, None)):
            return 0

        def callback(*arguments):
            self.calls.append(name)
            try:
                return function(*arguments) or 0
            except Exception as error:
                self.faults.append(f"{name}: {error!r}")
                return INVALID_VALUE

        count, narrow = function.__code__.co_argcount - 1, _NARROW.get(name, ())
        types = [ctypes.c_uint if number in narrow else c_uint64 for number in range(count)]
        self._callbacks.append(ctypes.CFUNCTYPE(c_int, *types)(callback))
        return ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value

    @property
    def gpu(self):
        """The GPU whose context is current."""
        return self.contexts[-1] - 1

    def finish(self, gpu, stream):
        while self.pending[gpu, stream]:
            self.pending[gpu, stream].pop(0)()

    def accesses(self, work, most=1 << 21):
        """The `ACCESS` records of the launches that finish during `work`."""
        log = np.zeros(most, ACCESS)
        self._library.fake_log(c_uint64(log.ctypes.data), c_uint64(most))
        try:
            work()
        finally:
            self._library.fake_log(c_uint64(0), c_uint64(0))
        assert not log[-1]["size"], "the log is full"
        return log[log["size"] > 0]

    def _enqueue(self, stream, work):
        assert stream != 0, "stream 0 depends on how the bindings were set up"
        self.capturing.get((self.gpu, stream), self.pending[self.gpu, stream]).append(work)

    def _check_held(self, address, size):
        blocks = (self.memory | self.unpooled).items()
        assert any(at <= address <= at + len(data) - size for at, data in blocks), "not allocated"

    def cuInit(self, flags):
        assert flags == 0

    def cuDriverGetVersion(self, version):
        put(version, self.version, c_int)

    def cuDeviceGetCount(self, count):
        put(count, len(CAPABILITIES), c_int)

    def cuDeviceGet(self, device, number):
        put(device, range(len(CAPABILITIES))[number], c_int)

    def cuDeviceGetAttribute(self, value, attribute, device):
        major, minor = CAPABILITIES[device]
        put(value, {75: major, 76: minor, 115: device != WITHOUT_POOLS}[attribute], c_int)

    def cuDevicePrimaryCtxRetain(self, context, device):
        put(context, device + 1)

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent(self, context):
        put(context, self.contexts.pop())

    def cuMemPoolCreate(self, pool, properties):
        pinned, handles, on_device, number = (c_int * 4).from_address(properties)
        assert (pinned, handles, on_device) == (1, 0, 1) and not any(string_at(properties + 16, 72))
        assert number != WITHOUT_POOLS
        put(pool, number + 1)

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        assert attribute == 4 and 0 < c_uint64.from_address(value).value <= MEMORY

    def cuModuleLoadData(self, module, image):
        ir = self._ir[string_at(image)]
        self._modules.append((self.gpu, *retargeted(ir), bool(_WAITS.search(ir))))
        put(module, len(self._modules))

    def cuModuleGetFunction(self, function, module, name):
        assert string_at(name) == b"lanewise_kernel"
        put(function, module)

    def _allocate(self, blocks, pointer, size):
        assert size > 0
        if size > MEMORY:
            return OUT_OF_MEMORY
        data = np.full(size + 256, 0xA5, np.uint8)
        data = data[-data.ctypes.data % 256 :][:size]
        blocks[data.ctypes.data] = data
        return put(pointer, data.ctypes.data)

    def cuMemAlloc(self, pointer, size):
        assert not self.capturing or self.capture_mode == RELAXED_CAPTURE
        return self._allocate(self.unpooled, pointer, size)

    def cuMemFree(self, address):
        assert not self.capturing
        self.unpooled.pop(address).fill(0xA5)

    def cuMemAllocFromPoolAsync(self, pointer, size, pool, stream):
        assert pool - 1 == self.gpu
        assert (self.gpu, stream) not in self.capturing, "a graph that allocates cannot be cloned"
        return self._allocate(self.memory, pointer, size)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        usual, self.capture_mode = self.capture_mode, c_int.from_address(mode).value
        put(mode, usual, c_int)

    def cuStreamGetCaptureInfo(self, stream, status, number, graph):
        put(status, 1, c_int)
        put(graph, id(self.capturing[self.gpu, stream]))

    def cuUserObjectCreate(self, made, argument, destructor, references, flags):
        assert (references, flags) == (1, 1)
        self._user_objects.append((destructor, argument))
        put(made, len(self._user_objects))

    def cuGraphRetainUserObject(self, handle, user_object, references, flags):
        assert (references, flags) == (1, 1)
        (graph,) = (each for each in self.capturing.values() if id(each) == handle)
        graph.user_objects.append(self._user_objects[user_object - 1])

    def cuMemFreeAsync(self, address, stream):
        data = self.memory.pop(address)
        self._enqueue(stream, lambda: data.fill(0xA5))

    def cuMemsetD32Async(self, address, value, count, stream):
        self._check_held(address, 4 * count)
        assert count == 1 and address % 4 == 0
        self._enqueue(stream, lambda: put(address, value, ctypes.c_uint32))

    def cuMemcpyHtoDAsync(self, address, source, size, stream):
        """The source is read as late as the manual allows: when the stream reaches the copy."""
        assert (self.gpu, stream) not in self.capturing
        self._check_held(address, size)
        self._enqueue(stream, lambda: memmove(address, source, size))

    def cuMemcpyDtoHAsync(self, destination, address, size, stream):
        memset(destination, 0xA5, size)
        self._enqueue(stream, lambda: memmove(destination, address, size))

    def cuStreamIsCapturing(self, stream, status):
        put(status, (self.gpu, stream) in self.capturing, c_int)

    def cuStreamSynchronize(self, stream):
        assert (self.gpu, stream) not in self.capturing
        self.finish(self.gpu, stream)

    def cuLaunchKernel(self, function, x, y, z, width, height, depth, shared, stream, given, extra):
        gpu, code, count, waits = self._modules[function - 1]
        assert gpu == self.gpu and 0 < x < 2**31
        assert (y, z, width, height, depth, shared, extra) == (1, 1, 256, 1, 1, 0, 0)
        values = [c_uint64.from_address(at).value for at in (c_uint64 * count).from_address(given)]

        def work():
            words = np.array(values, np.uint64)
            addresses = (c_uint64 * count)(*(words.ctypes.data + 8 * n for n in range(count)))
            fault = self._library.fake_launch(c_uint64(code["thread"]), x, addresses, waits)
            assert not fault, _FAULTS[fault]

        self._enqueue(stream, work)


def pytest_configure():
    """As `pytest -p devices.simulator`, it is there before anything looks for a GPU."""
    with tempfile.TemporaryDirectory() as folder:
        Driver.installed = Driver(Path(folder))
    sys.modules["cupy"] = fake_cupy
