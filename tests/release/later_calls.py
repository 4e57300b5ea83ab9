"""Calls of the operators that release 2dcc9dc added, and its checkpoints decoded.

`later_digests.json` holds what that release gave, and `checkpoints` what its `convert` wrote.
Neither may be written again with a later version.
"""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from release.calls import BFLOAT16, IMAGE, bits, call, digest, numbers, rates, with_specials
from safetensors.numpy import load_file

import lanewise as lw
from lanewise.cli import main

CHECKPOINTS = Path(__file__).parent / "checkpoints"
SCHEMES = "mxfp8 mxfp8_e5m2 mxfp6_e2m3 mxfp6_e3m2 mxfp4 nvfp4 fp8 fp8_block int8 int4"


def quantized(x, scheme):
    """Every part of the result, and what it decodes to."""

    def run():
        q = lw.quantize(x, scheme)
        parts = q.codes, q.scales, q.zero_points, q.global_scale, lw.dequantize(q)
        return tuple(part for part in parts if part is not None)

    return run


def decoded(checkpoint):
    def run():
        with tempfile.TemporaryDirectory() as folder:
            with suppress(SystemExit):
                main(["convert", str(checkpoint), f"{folder}/wide", "--to", "float32"])
            tensors = load_file(f"{folder}/wide/model.safetensors")
        return tuple(tensors[name] for name in sorted(tensors))

    return run


@lw.fuse
def camera(photons, dark, gain, seed):
    electrons = lw.poisson(photons * 0.8 + dark, seed=seed, dtype="float32")
    volts = lw.normal(electrons * gain + 100, 2.5, seed=seed)
    counts = lw.cast(np.clip(volts, 0, 4095), "uint16", rounding="nearest_even")
    return lw.sum_pool(counts, 2, axes=(-2, -1), dtype="uint16")


@lw.fuse
def softmax(x):
    raised = np.exp(x - lw.reduce_max(x, -1, keepdims=True))
    return raised / lw.reduce_sum(raised, -1, keepdims=True)


@lw.fuse
def layer_norm(x, weight):
    centred = x - lw.reduce_sum(x, -1, keepdims=True) / x.shape[-1]
    variance = lw.reduce_sum(centred * centred, -1, keepdims=True) / x.shape[-1]
    return centred / np.sqrt(variance + 1e-5) * weight


@lw.fuse
def elementary(x):
    return np.exp(x), np.log(abs(x)), np.tanh(x), abs(x) ** 2.4, x % 0.37, x // 0.37


@lw.fuse
def integers(a, b):
    return a // b, a % b, (a << 3) ^ b, np.where(a > b, a, b * 0.5)


@lw.fuse
def pooled(x, slope):
    return lw.cast(lw.avg_pool(lw.prelu(x, slope, axis=1), 3, padding=1) * 2, "float16")


@lw.fuse
def requantized(x):
    return lw.dequantize(lw.quantize(x * 1.5, "mxfp4")) - x


FRAME, WEIGHTS = (258, 514), (130, 384)

LATER_CALLS = {
    "normal": call(lw.normal, numbers((20_011,)), 2.5, seed=1),
    "normal of numbers": call(lw.normal, samples=(3, 1021), seed=2, stream=7, offset=2**40),
    "normal in float64": call(lw.normal, numbers((4099,), "float64"), seed=3, dtype="float64"),
    "normal of uint16": call(lw.normal, bits((5, 37), "uint16"), numbers((37,)), seed=4),
    "normal tile": call(lw.normal, numbers((5, 37)), seed=5, tile=lw.Tile((2, 3), (9, 101))),
    "reduce_sum of all": call(lw.reduce_sum, rates((70_001,)) * numbers((70_001,))),
    "reduce_sum of rows": call(lw.reduce_sum, with_specials((131, 67), "float64"), axis=1),
    "reduce_sum of columns": call(lw.reduce_sum, numbers((131, 67), BFLOAT16), axis=0),
    "reduce_sum of integers": call(lw.reduce_sum, bits(IMAGE, "int16"), (0, 2), keepdims=True),
    "sum_pool": call(lw.sum_pool, with_specials(IMAGE), 3, stride=2, padding=1),
    "sum_pool binned": call(lw.sum_pool, bits(FRAME, "uint16"), 2, axes=(-2, -1), dtype="uint16"),
    **{f"{name} of float32": quantized(numbers(WEIGHTS), name) for name in SCHEMES.split()},
    **{
        f"{name} of bfloat16": quantized(numbers(WEIGHTS, BFLOAT16), name)
        for name in SCHEMES.split()
    },
    "asymmetric": quantized(numbers(WEIGHTS) + 3, lw.Scheme("uint4", (32,), symmetric=False)),
    "fused camera": call(camera, abs(numbers(FRAME)) * 90, abs(numbers(FRAME[1:])), 2.0, seed=1),
    "fused softmax": call(softmax, numbers(FRAME)),
    "fused layer norm": call(layer_norm, numbers(FRAME), numbers(FRAME[1:])),
    "fused float32 functions": call(elementary, with_specials((20_011,))),
    "fused float64 functions": call(elementary, with_specials((20_011,), "float64")),
    "fused integers": call(integers, bits((4099,), "int32"), bits((4099,), "int8")),
    "fused pooling": call(pooled, numbers((2, 5, 131, 133)), numbers((5,))),
    "fused quantizing": call(requantized, numbers(WEIGHTS)),
    **{f"{each.name} checkpoint": decoded(each) for each in sorted(CHECKPOINTS.iterdir())},
}

if __name__ == "__main__":
    digests = {name: digest(run()) for name, run in LATER_CALLS.items()}
    Path(__file__).with_name("later_digests.json").write_text(json.dumps(digests, indent=1) + "\n")
