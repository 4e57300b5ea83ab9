"""What ptxas makes of large calls. `python -m devices.census` prints the table in docs/devices.md.

That needs ptxas and nvdisasm on the PATH.
"""

import math
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from devices.catalogue import quantized_norm, softmax

import lanewise as lw
from lanewise.kernels.launch import trace
from lanewise.targets.cuda import GPU_TARGETS

SHAPE = (8192, 4096)
GPUS = ("sm_75", "sm_90", "sm_100")
BF16, F32, FP8 = (lw.Spec(SHAPE, name) for name in ("bfloat16", "float32", "float8_e4m3fn"))
IMAGES = lw.Spec((64, 112, 112, 64), "bfloat16")
TRANSPOSED = lw.Spec(SHAPE, "bfloat16", strides=(2, 2 * SHAPE[0]))
CALLS = {
    "`cast`, float32 to bfloat16": (lw.cast, (F32, "bfloat16"), {}),
    "`cast`, bfloat16 to e4m3fn": (lw.cast, (BF16, "float8_e4m3fn"), {}),
    "the same, saturating": (lw.cast, (BF16, "float8_e4m3fn"), {"saturate": True}),
    "`cast`, e4m3fn to bfloat16": (lw.cast, (FP8, "bfloat16"), {}),
    "`cast`, bfloat16 to e2m1fn": (lw.cast, (BF16, "float4_e2m1fn"), {}),
    "`cast` of a transpose to float32": (lw.cast, (TRANSPOSED, "float32"), {"out": F32}),
    "`prelu`": (lw.prelu, (BF16, lw.Spec(SHAPE[1], "bfloat16")), {}),
    "`reduce_max` of rows": (lw.reduce_max, (BF16, 1), {}),
    "`reduce_sum` of rows": (lw.reduce_sum, (BF16, 1), {}),
    "`max_pool` 3×3, stride 2": (lw.max_pool, (IMAGES, 3, 2), {"channels_last": True}),
    **{
        f"`quantize` to `{name}`": (lw.quantize, (BF16, name), {})
        for name in ("mxfp8", "mxfp4", "int4", "int8", "fp8_block")
    },
    "softmax": (softmax, (BF16,), {}),
    "RMSNorm, then `mxfp8`": (quantized_norm, (BF16, lw.Spec(SHAPE[1], "float32")), {}),
}


def first_kernel(name, gpu):
    """Its PTX, and how many elements of the first input there are for each thread."""
    operator, arguments, options = CALLS[name]
    target = GPU_TARGETS[gpu]
    launch = lw.plan(operator, *arguments, **options)._program.launches(target)[0]
    ptx = target.binary(trace(target, launch.kernel, launch.signature))
    return ptx, math.prod(arguments[0].shape) / launch.items


def cell(name, gpu, folder):
    ptx, elements = first_kernel(name, gpu)
    Path(folder, "kernel.ptx").write_bytes(ptx)
    options = {"cwd": folder, "text": True, "stderr": subprocess.STDOUT}
    assemble = ["ptxas", "-v", f"-arch={GPU_TARGETS[gpu].cpu}", "kernel.ptx", "-o", "kernel.cubin"]
    report = subprocess.check_output(assemble, **options)
    listing = subprocess.check_output(["nvdisasm", "-c", "kernel.cubin"], **options)
    instructions = len(re.findall(r"/\*[0-9a-f]{4,}\*/ +(?!NOP)\S", listing))
    registers, spilled = (re.search(x, report)[1] for x in (r"Used (\d+)", r"(\d+) bytes spill st"))
    spills = f", {spilled} bytes spilled" if int(spilled) else ""
    return f"{instructions / elements:.0f} ({registers}{spills})"


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        for name in CALLS:
            print("|", " | ".join([name, *(cell(name, gpu, folder) for gpu in GPUS)]), "|")
