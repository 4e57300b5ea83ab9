"""The fused functions of `lanewise bench fuse`. Each peer's adapter has its own form of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from lanewise.ops.cast import cast
from lanewise.ops.fusion.function import fuse
from lanewise.ops.pooling import max_pool, sum_pool
from lanewise.ops.prelu import prelu
from lanewise.ops.sampling import normal, poisson
from lanewise.peers.arguments import EPSILON

CAMERA, GATED, AFFINE, PRELU_POOL = (
    f"{__name__}:{name}" for name in ("camera", "gated", "affine", "prelu_pool")
)
UNARY, BINARY = f"{__name__}:unary", f"{__name__}:binary"
"""What a `Call` names them by."""
ROW_FUNCTIONS = {f"{__name__}:{name}": name for name in ("softmax", "layer_norm", "rms_norm")}
"""Those that are timed beside PyTorch's own kernels."""


@fuse
def camera(photons: Any, dark: Any, gain: float, seed: int) -> Any:
    """Shot noise, gain, read noise, a 12-bit converter and 2×2 binning."""
    electrons = poisson(photons * 0.8 + dark, seed=seed, dtype="float32")
    volts = normal(electrons * gain + 100, 2.5, seed=seed)
    counts = cast(np.clip(volts, 0, 4095), "uint16", rounding="nearest_even")
    return sum_pool(counts, 2, axes=(-2, -1), dtype="uint16")


@fuse
def gated(gate: Any, x: Any) -> Any:
    """SwiGLU."""
    return gate / (1 + np.exp(-gate)) * x


@fuse
def affine(x: Any, scale: float, shift: float) -> Any:
    return np.clip(x * scale + shift, 0, 255).astype(np.uint8)


@fuse
def prelu_pool(x: Any, slope: Any, size: int, padding: int) -> Any:
    """`x` is (batch, channels, height, width), and the windows are two cells apart."""
    return cast(max_pool(prelu(x, slope, axis=1), size, 2, padding), "float16")


@fuse
def unary(x: Any, function: str) -> Any:
    return ufunc_of(function)(x)


@fuse
def binary(x: Any, y: Any, function: str) -> Any:
    return ufunc_of(function)(x, y)


def ufunc_of(function: str) -> Any:
    """A fused function that called `import_module` would be run again at each call."""
    if hasattr(np, function):
        return getattr(np, function)
    from scipy import special

    return getattr(special, function)


@fuse
def softmax(x: Any) -> Any:
    terms = np.exp(x - x.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


@fuse
def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + EPSILON) * weight + bias


@fuse
def rms_norm(x: Any, weight: Any) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * weight
