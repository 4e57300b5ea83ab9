"""Calls that between them reach every schedule and every kind of arithmetic."""

from functools import partial
from inspect import Parameter, Signature
from typing import NamedTuple

import numpy as np
from fuse.camera import centred, enhanced, exposure, frame
from ops.inputs import FLOATS, POOLED, POOLED_INTEGERS, REDUCIBLE, any_bits, noise
from ops.quantizing import PARTS, arrays_of, tame, weights

import lanewise as lw
from lanewise import reference
from lanewise.formats import FORMATS, ROUNDINGS
from lanewise.ops.registry import declare
from lanewise.schemes import SCHEMES
from lanewise.testing.families.reduce import cancelling


class Case(NamedTuple):
    operator: object
    arrays: tuple
    options: dict

    def __call__(self, wrap=lambda array: array):
        return self.operator(*map(wrap, self.arrays), **self.options)

    def plan(self):
        return lw.plan(self.operator, *self.arrays, **self.options)

    def __repr__(self):
        x = self.arrays[0]
        return f"{self.operator.__name__}({x.dtype}{list(x.shape)} {x.strides}, {self.options})"


def case(operator, *arrays, **options):
    return Case(operator, arrays, options)


def rates(size, dtype="float32"):
    """From tiny to huge, so that every pass of the sampler has work."""
    top = {"float16": 4, "uint8": 2, "int32": 9}.get(dtype, 14)
    return (10 ** np.random.default_rng(0).uniform(-2, top, size)).astype(dtype)


def one_of_each():
    """A call of each family, and of each of the device's two reductions."""
    image = noise((2, 19, 9, 37), "float32", special=0.01)
    yield case(lw.cast, image, dtype="float16")
    yield case(lw.reduce_max, noise(70_001, "float32"))
    yield case(lw.reduce_min, image, axis=1)
    yield case(lw.prelu, image, noise(37, "float32"), axis=3, max=2)
    yield case(lw.avg_pool, image, size=3, stride=2, padding=1)
    yield case(lw.poisson, rates(3001), seed=7, offset=2)


def casts():
    """A cast decodes, rounds and encodes, so each format is met as a source and as a target."""
    for number, name in enumerate(FORMATS):
        rounding = ROUNDINGS[number % len(ROUNDINGS)]
        yield case(lw.cast, any_bits(1501, name), dtype="float32")
        x = noise(1501, ("float32", "float64")[number % 2], special=0.1)
        yield case(lw.cast, x, dtype=name, rounding=rounding, saturate=number % 3 == 0)
    for name in ("float16", "bfloat16", "float8_e4m3fn", "int64", "uint8"):
        yield case(lw.cast, any_bits(1501, "float32"), dtype=name)
    for rounding in ROUNDINGS:
        yield case(lw.cast, any_bits(1501, "int64"), dtype="bfloat16", rounding=rounding)
    yield case(lw.cast, any_bits(1501, "uint64"), dtype="float64", rounding="up")
    yield case(lw.cast, any_bits(1501, "int64"), dtype="uint8", saturate=True)
    yield case(lw.cast, any_bits(1501, "complex128"), dtype="complex64", truncate=True)
    yield case(lw.cast, any_bits(1501, "int16").astype(">i2"), dtype=">f8")
    yield case(lw.cast, noise((40, 9, 31), "float32")[::-1, 1:, ::2], dtype="int8")


def reductions():
    for number, name in enumerate(REDUCIBLE):
        reduce = (lw.reduce_max, lw.reduce_min)[number % 2]
        yield case(reduce, noise(150_003, name))
        yield case(reduce, noise((31, 1027), name, special=0.002), axis=int(number % 3 == 0))
    block = noise((50, 7, 90, 5), "float32")
    for axis in ((0, 2), (1, 3), 3, ()):
        yield case(lw.reduce_max, block, axis=axis, initial=1.5)
    yield case(lw.reduce_max, noise((3, 40, 9), "int16"), axis=(0, 2))  # rows at each alignment
    yield case(lw.reduce_min, block[::-1, :, ::3])
    yield case(lw.reduce_min, block[:0], axis=0, initial=-0.0)
    for name in ("float32", "float64"):
        in_doubt = cancelling(np.random.default_rng(0), (3, 20_001), FORMATS[name])
        yield case(lw.reduce_sum, in_doubt, axis=1)
        yield case(lw.reduce_sum, noise((31, 1027), name, special=0.002), axis=0, dtype="float32")
    yield case(lw.reduce_sum, noise(150_003, "int8"))


def prelus():
    for name in FLOATS:
        x = noise((23, 67), name, special=0.05)
        yield case(lw.prelu, x, noise(67, name))
        yield case(lw.prelu, x, noise(23, "float64"), axis=0, min=-1, max=6)
    yield case(lw.prelu, noise((700, 3), "float32"), noise(3, "float32"))


def pools():
    window = {"size": 3, "stride": 2, "padding": 1}
    for number, name in enumerate(POOLED):
        first, last = (noise(s, name, special=0.01) for s in [(2, 3, 5, 139), (2, 5, 6, 67)])
        for turn, pool in enumerate((lw.max_pool, lw.avg_pool, lw.l2_pool), number):
            yield case(pool, last if turn % 2 else first, **window, channels_last=turn % 2 == 1)
        if number % 2:
            yield case(lw.avg_pool, noise((1, 70, 60, 9), name), size="global", channels_last=True)
        else:
            yield case(lw.max_pool, first, size=2, return_indices=True)
    for name, rounding in zip(POOLED_INTEGERS, ROUNDINGS[2:], strict=True):
        x = noise((1, 2, 9, 70), name)
        yield case(lw.avg_pool, x, **window, rounding=rounding, zero_point=3)
        yield case(lw.l2_pool, x, **window, rounding=rounding, zero_point=3, mean=False)
    for name, bits in (("int8", 4), ("int16", 9)):
        x = noise((1, 2, 9, 70), name) >> 2
        for pool in (lw.avg_pool, lw.l2_pool):
            yield case(pool, x, **window, arithmetic=lw.ArmQ(bits))
    yield case(lw.avg_pool, noise((2, 3, 150), "float32"), size=(4,), stride=3, ceil_mode=True)
    yield case(lw.sum_pool, noise((9, 70, 3), "uint16"), size=2, axes=(0, 1), dtype="uint16")
    yield case(lw.avg_pool, noise((2, 3, 9, 20), "int64"), output_size=(4, 7))
    yield case(lw.l2_pool, noise((2, 5, 7, 7), "float32", special=0.002), size="global")
    yield case(lw.avg_pool, noise((1, 2, 300, 9), "float32"), size="global")
    ties = noise((1, 3, 20, 40), "int8") >> 6
    yield case(lw.max_pool, ties, size=(9, 16), padding=2, return_indices=True)
    volume = noise((1, 5, 6, 7, 20), "float16")
    yield case(lw.max_pool, volume, size=2, dilation=2, channels_last=True, return_indices=True)
    yield case(lw.l2_pool, volume, size=(2, 3, 2), padding="same", count_padding=False)


def samplers():
    for source, result in [
        ("float32", "int64"),
        ("float64", "float32"),
        ("float16", "uint8"),
        ("int32", "int32"),
    ]:
        yield case(lw.poisson, rates(2003, source), seed=2**63 + 5, stream=3, dtype=result)
    yield case(lw.binomial, np.floor(rates(2003)), rates(2003)[::-1] % 1, seed=3, offset=1)
    yield case(lw.gamma, rates(2003), rates(1), seed=3, offset=1)
    yield case(lw.uniform, -rates(2003), rates(1), seed=3, dtype="float64")
    yield case(lw.cast, rates(2003), dtype="bfloat16", rounding="stochastic", seed=3)
    yield case(lw.poisson, rates(37), samples=(5,), seed=1, offset=2**40 + 1)
    yield case(lw.poisson, rates((30, 41)).T, seed=1, tile=lw.Tile((2, 3), (50, 50)))
    yield case(lw.poisson, noise(501, "float32", special=0.1), seed=1, invalid="mark")
    yield case(lw.normal, noise(40_003, "float16"), noise(1, "float32"), seed=1, offset=3)
    yield case(lw.normal, rates((30, 41)).T, rates(30), seed=1, dtype="float64")


def flat(operator, inputs):
    """The operator's flat call with these inputs, as an operator of its own."""
    variant = operator.declaration.variants[inputs]
    arrays = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in inputs]

    def describe(**arguments):
        return variant.describer(**arguments)

    describe.__name__ = variant.name
    describe.__signature__ = Signature([*arrays, *variant.signature.parameters.values()])
    return declare(*inputs)(describe)


def quantizers():
    """The flat operators give tuples of arrays, as every other operator here does."""
    flat_quantize, flat_dequantize = (partial(flat, f) for f in (lw.quantize, lw.dequantize))
    others = lw.Scheme("uint4", (2, 5), scale_dtype="float16", symmetric=False)
    named = [SCHEMES[name] for name in ("mxfp8", "mxfp4", "nvfp4", "fp8_block", "int8")]
    for number, scheme in enumerate([*named, others]):
        x = (weights if number < 3 else tame)((5, 333), FLOATS[number % 3])
        yield case(flat_quantize(("x",)), x, scheme=scheme)
        q = reference.quantize(x, scheme)
        names = tuple(name for name in PARTS if getattr(q, name) is not None)
        options = {"scheme": scheme, "padded": scheme.bits == 4, "dtype": x.dtype.name}
        yield case(flat_dequantize(names), *arrays_of(q), **options)
    guided, importance = flat_quantize(("x", "importance")), rates(512)
    for name in ("int4_asym", "q4_k"):
        yield case(guided, tame((3, 512)), importance, scheme=name, search=True)
    codes = reference.quantize(tame((3, 96)), "q5_0").codes
    yield case(flat_dequantize(("codes",)), codes, scheme="q5_0", padded=False, dtype="float16")
    for name, x in [
        ("nvfp4", weights((7, 48), "bfloat16")),
        ("int4_asym", tame((3, 320), "float16")),
        ("int8", tame((3, 4104))),
        ("fp8_block", weights((130, 200), "bfloat16")),
        ("mxfp4", weights((96, 70), "bfloat16").T),
    ]:
        yield case(flat_quantize(("x",)), x, scheme=SCHEMES[name])
    given = flat_quantize(("x", "scales"))
    yield case(given, weights((5, 333)), np.float32([0.3]), scheme=SCHEMES["fp8"])


def instructions():
    """Each instruction that only some GPUs have, on every 16-bit value and at every tie."""
    every = np.arange(1 << 16, dtype="uint16")
    # A tie of any format is a bfloat16 or a float16, or half way between two of them.
    ties = [every.astype("uint32") << 16 | low for low in (0, 0x1000, 0x3000, 0x8000)]
    ties.append(every.view("float16").astype("float32").view("uint32"))
    near = np.concatenate([tie + np.uint32(step % 2**32) for tie in ties for step in (-1, 0, 1)])
    near = np.append(near, np.float32([65520, -65519.996]).view("uint32")).view("float32")
    for name in "float16", "bfloat16":
        x = every.view(FORMATS[name].dtype)
        yield case(lw.cast, near, dtype=name)
        yield case(lw.cast, near[::7], dtype=name, rounding="toward_zero")
        yield case(lw.cast, near[::5], dtype=name, saturate=True)
        yield case(lw.prelu, x, np.random.default_rng(0).permutation(x))
    for name in "float16", "bfloat16", "float32":
        special = np.array([0, -0.0, np.nan, -np.inf, np.inf, 1, -1], FORMATS[name].dtype)
        x = np.concatenate([special, np.int32([1, -(2**31) + 1]).view("float32").astype(name)])
        rows = x[np.random.default_rng(0).integers(len(x), size=(200, 2))].repeat(40, axis=1)
        for reduce in lw.reduce_max, lw.reduce_min:
            yield case(reduce, rows, axis=1)
            yield case(reduce, np.ascontiguousarray(rows.T), axis=0)
        yield case(lw.max_pool, rows[None, None], size=(2, 3), stride=2)
    for name in "8_e4m3fn", "8_e5m2", "6_e2m3fn", "6_e3m2fn", "4_e2m1fn":
        format = FORMATS[f"float{name}"]
        yield case(lw.cast, near[: 3 << 16], dtype=format.name)
        yield case(lw.cast, near[1 : 3 << 16], dtype=format.name, saturate=True)
        yield case(lw.cast, np.arange(259).astype("uint8").view(format.dtype), dtype="float32")
    for name in "mxfp8", "mxfp4", "nvfp4":
        x = weights((5, 384), "bfloat16")
        yield case(flat(lw.quantize, ("x",)), x, scheme=SCHEMES[name])


def fused():
    """The camera, a reduction between two passes, and each kind of elementwise arithmetic."""
    yield case(frame, *exposure((21, 70)), gain=1.5, seed=7)
    yield case(centred, noise((9, 300), "float32"))
    yield case(enhanced, exposure((21, 70))[1])
    for name in ("float16", "int64"):
        arrays = (noise(301, name, seed, special=0.1) for seed in range(2))
        yield case(every_kind_of_arithmetic, *arrays)
    yield case(with_rare_branches, np.r_[any_bits(150, "float64"), noise(151, "float64")])
    for shape, name in ((2, 70, 45), "float32"), ((3, 700), "complex64"), ((700, 3), "int8"):
        x = noise(shape, name)
        yield case(
            difference, x, np.ascontiguousarray(np.flip(x).swapaxes(-1, -2)).swapaxes(-1, -2)
        )


def row_functions():
    """A group holds a tile of each: some rows, or one. The last tile may have fewer."""
    yield case(softmax, noise((5, 4096), "bfloat16"))
    yield case(softmax, noise((3, 53, 100), "float32", special=0.001))
    yield case(quantized_norm, noise((9, 2048), "bfloat16"), noise(2048, "float32"))
    yield case(softmax, noise((1, 4096), "bfloat16"))
    yield case(span, noise((4, 0), "float32"))
    yield case(span, noise((1, 50), "int16").astype(">i2")[:, ::-2])
    yield case(less_its_sum, cancelling(np.random.default_rng(0), (7, 3001), FORMATS["float32"]))


@lw.fuse
def difference(a, b):
    return lw.cast(a, "float32") - lw.cast(b, "float32")


@lw.fuse
def span(x):
    return lw.reduce_max(x, -1, initial=0) - lw.reduce_min(x, -1, initial=0)


@lw.fuse
def less_its_sum(x):
    return x - lw.reduce_sum(x, -1, keepdims=True)


@lw.fuse
def softmax(x):
    wide = x.astype("float32")
    raised = np.exp(wide - lw.reduce_max(wide, -1, keepdims=True))
    return (raised / lw.reduce_sum(raised, -1, keepdims=True)).astype(x.dtype)


@lw.fuse
def quantized_norm(x, weight):
    x = x.astype("float32")
    scale = np.sqrt(lw.reduce_sum(x * x, -1, keepdims=True) / x.shape[-1] + 1e-6)
    q = lw.quantize(x / scale * weight, "mxfp8")
    return q.codes, q.scales


@lw.fuse
def every_kind_of_arithmetic(a, b):
    shifted = (a >> b, a << 3, ~a) if a.dtype.kind in "iu" else (np.exp(a), np.log(a), np.tanh(a))
    chosen = np.where((a < b) ^ np.isnan(a), np.maximum(a, b), np.clip(abs(a), 1, 9))
    power = a ** (np.maximum(b, 0) if a.dtype.kind == "i" else b)
    return *shifted, *divmod(a, b), power, np.trunc(a / 3), chosen, a != b


@lw.fuse
def with_rare_branches(x):
    return np.sin(x), np.cbrt(x), np.log10(x), np.expm1(x), x**3


_FAMILIES = casts, fused, row_functions, reductions, prelus, pools, samplers, quantizers
FAMILIES = {family.__name__: family for family in _FAMILIES}
