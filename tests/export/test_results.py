"""Exported code against the references: natively, and on the other architecture under QEMU.

Every call runs with flush-to-zero on and its arrays against guard pages.
"""

import itertools

import numpy as np
import pytest
from devices.catalogue import rates
from export.linked import HOST, linked
from ops.inputs import FLOATS, POOLED, POOLED_INTEGERS, REDUCIBLE, any_bits, cast_inputs, noise
from ops.judge import DEFAULT_TARGET, assert_same, results

import lanewise as lw
from lanewise import reference
from lanewise.formats import FORMATS, ROUNDINGS
from lanewise.testing.families.reduce import cancelling

EMULATED = ["neon"] if HOST == "x86_64" else ["sse4", "avx2"]
LENGTHS = [0, 1, 2, 3, 7, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129, 255, 257, 1023, 1025, 5003]
WINDOW = {"size": 3, "stride": 2, "padding": 1}
POOLS = ("max_pool", "avg_pool", "l2_pool")


def poisoned(like):
    return any_bits(like.shape, like.dtype.name, seed=9)


def check_cast(call, dtype, options):
    every = cast_inputs(dtype, options["dtype"])
    for x in [every.copy(), *(np.resize(every, n) for n in LENGTHS)]:
        expected = reference.cast(x, **options)
        y = poisoned(expected)
        assert call("", x, y, x.size) == 0
        assert_same(expected, y, f"{x.size} of {dtype} with {options}", x)


def check_reduce(name, call, dtype, options):
    for n, special in itertools.product([*LENGTHS[not options :], 300_001], (0, 0.02)):
        x = noise(n, dtype, seed=n, special=special)
        expected = np.asarray(getattr(reference, name)(x, **options))
        y = poisoned(expected)
        assert call("", x, y, n) == 0
        assert_same(expected, y, f"{name} of {n} {dtype}")


def check_sum(call, dtype, options):
    for n in [*LENGTHS, 300_001]:
        is_hard = n % 2 and dtype in FLOATS
        x = (
            cancelling(np.random.default_rng(n), (n,), FORMATS[dtype])
            if is_hard
            else noise(n, dtype)
        )
        expected = reference.reduce_sum(x, **options)
        y = poisoned(expected)
        assert call("", x, y, n) == 0
        assert_same(expected, y, f"the sum of {n} {dtype}")


def check_prelu(call, dtype, options):
    for rows, channels in itertools.product((0, 1, 3, 70), (1, 3, 16, 37, 256, 257, 1100)):
        x, slope = noise((rows, channels), dtype, special=0.05), noise(channels, dtype, seed=1)
        expected = reference.prelu(x, slope, **options)
        y = poisoned(x)
        assert call("", x, slope, y, rows, channels) == 0
        assert_same(expected, y, f"{x.shape} of {dtype} with {options}", x)


def check_pool(name, call, dtype, options):
    size, last = options["size"], options.get("channels_last")
    leading = {1: (), 2: (5,), 3: (4, 5)}[len(size) if isinstance(size, tuple) else 2]
    bounded = name != "max_pool" and dtype in FLOATS
    for channels, width in [(1, 9), (3, 141), (7, 8), (8, 11), (19, 37), (64, 7), (139, 10)]:
        space = (*leading, width)
        x = noise((2, *space, channels) if last else (2, channels, *space), dtype, special=0.01)
        with lw.use_target("scalar"):
            expected = getattr(lw if bounded else reference, name)(x, **options)
        ys = tuple(map(poisoned, results(expected)))
        assert call("", x, *ys, 2, channels, *space) == 0
        assert_same(expected, ys, f"{name} of {x.shape} {dtype} with {options}")
        assert not bounded or getattr(reference, f"{name}_exact")(x, **options).accepts(*ys).all()
        extents = np.zeros(len(space), np.int64)
        assert call("_shape", extents, *space) == 0
        assert tuple(extents) == (ys[0].shape[1:-1] if last else ys[0].shape[2:])


def check_poisson(call, dtype, options):
    for n in [*LENGTHS[::3], 20_011]:
        rate, words = rates(n, dtype), {"seed": 2**63 + n, "stream": 2**31 + 1, "offset": 2**40 + n}
        if "invalid" in options:
            rate[::5] = -1
        expected = lw.poisson(rate, **words, **options)
        y = poisoned(expected)
        assert call("", rate, y, n, *words.values()) == 0
        assert_same(expected, y, f"{n} of {dtype} with {options}", rate)
        assert reference.poisson_accepts(y[:300], rate[:300], **words, **options).all()


def check_draws(name, call, dtype, options):
    for n in [*LENGTHS[::3], 40_003]:
        x, y = noise(n, dtype), noise(n, dtype, seed=1)
        given = {
            "normal": (x, y),
            "uniform": (-abs(x), abs(y)),
            "gamma": (abs(x), abs(y)),
            "binomial": (np.floor(abs(x) % 1 * 999), abs(y) % 1),
            "cast": (x,),
        }[name]
        words = {"seed": 2**63 + n, "stream": 2**31 + 1, "offset": 2**40 + n}
        expected = getattr(lw, name)(*given, **words, **options)
        result = poisoned(expected)
        assert call("", *given, result, n, *words.values()) == 0
        assert_same(expected, result, f"{n} of {dtype} with {options}")


def check(folder, target, recipes):
    with linked(folder, target, recipes) as program:
        for number, (name, dtype, options) in enumerate(recipes):

            def call(suffix, *arguments, function=f"k{number}_{name}"):
                return program(function + suffix, *arguments)

            if name in POOLS:
                check_pool(name, call, dtype, options)
            elif name == "reduce_sum":
                check_sum(call, dtype, options)
            elif (
                name in ("normal", "uniform", "gamma", "binomial")
                or "stochastic" in options.values()
            ):
                check_draws(name, call, dtype, options)
            elif name.startswith("reduce"):
                check_reduce(name, call, dtype, options)
            else:
                checks = {"cast": check_cast, "prelu": check_prelu, "poisson": check_poisson}
                checks[name](call, dtype, options)


def casts():
    for number, name in enumerate(FORMATS):
        yield "cast", name, {"dtype": "float32"}
        yield "cast", "float32", {"dtype": name}
        options = {"rounding": ROUNDINGS[number % 5], "saturate": number % 2 == 0}
        yield "cast", "float64", {"dtype": name, **options}
    for rounding in ROUNDINGS:
        yield "cast", "int64", {"dtype": "bfloat16", "rounding": rounding}
        yield "cast", "uint64", {"dtype": "float64", "rounding": rounding}
    yield "cast", "int64", {"dtype": "uint8", "saturate": True}
    yield "cast", "float32", {"dtype": "float16", "truncate": True}


def reductions():
    for dtype in REDUCIBLE:
        yield "reduce_max", dtype, {}
        yield "reduce_min", dtype, {"initial": 1}
    for dtype in ("float32", "float64", "int8"):
        yield "reduce_sum", dtype, {}


def prelus():
    for dtype in FLOATS:
        yield "prelu", dtype, {}
        yield "prelu", dtype, {"min": -1, "max": 6}


def pools():
    for number, (dtype, name) in enumerate(itertools.product(POOLED, POOLS)):
        for last in (False, True) if dtype == "float32" else (number % 2 == 0,):
            yield name, dtype, {**WINDOW, "channels_last": last}
    for dtype, name in zip(POOLED_INTEGERS, ("avg_pool", "l2_pool", "avg_pool"), strict=True):
        yield name, dtype, {**WINDOW, "rounding": "down", "zero_point": 3, "ceil_mode": True}
    yield "avg_pool", "int8", {**WINDOW, "arithmetic": lw.ArmQ(4), "count_padding": False}
    yield "l2_pool", "int16", {**WINDOW, "arithmetic": lw.ArmQ(9)}
    yield "max_pool", "float16", {"size": 2, "return_indices": True, "channels_last": True}
    yield "max_pool", "float32", {"size": (2, 2, 3), "dilation": 2, "return_indices": True}
    yield "avg_pool", "float32", {"size": (40,), "stride": 3, "padding": "same_lower"}
    yield "l2_pool", "float64", {"size": (3, 2), "padding": "same", "mean": False}


def samplers():
    yield "poisson", "float32", {}
    yield "poisson", "float64", {"dtype": "float32", "invalid": "mark"}
    yield "poisson", "int32", {"dtype": "uint8"}
    yield "normal", "float32", {}
    yield "normal", "float16", {"dtype": "float64"}
    yield "binomial", "float32", {}
    yield "gamma", "float64", {}
    yield "uniform", "float32", {}
    yield "cast", "float32", {"dtype": "float16", "rounding": "stochastic"}


@pytest.mark.slow
@pytest.mark.parametrize("family", [casts, reductions, prelus, pools, samplers])
@pytest.mark.parametrize("target", EMULATED)
def test_the_other_architecture(tmp_path, target, family):
    check(tmp_path, target, list(family()))


@pytest.mark.parametrize(
    "target", [*DEFAULT_TARGET, pytest.param("scalar", marks=pytest.mark.slow)]
)
def test_this_architecture(tmp_path, target):
    recipes = [
        ("cast", "float32", {"dtype": "bfloat16"}),
        ("reduce_max", "float32", {}),
        ("reduce_min", "uint8", {"initial": 200}),
        ("prelu", "float32", {"max": 6}),
        ("max_pool", "float32", {**WINDOW, "return_indices": True}),
        ("avg_pool", "int8", {**WINDOW, "channels_last": True, "ceil_mode": True}),
        ("poisson", "float32", {}),
    ]
    check(tmp_path, target, recipes)


@pytest.mark.slow
@pytest.mark.parametrize("target", DEFAULT_TARGET)
def test_sums_and_draws_on_this_architecture(tmp_path, target):
    sums = [("reduce_sum", "float32", {}), ("reduce_sum", "float64", {"dtype": "float32"})]
    check(tmp_path, target, [*sums, *list(samplers())[-6:]])


def test_binning_with_named_axes(tmp_path):
    options = {"size": 2, "axes": (0, 1), "dtype": "uint16"}
    with linked(tmp_path, "scalar", [("sum_pool", "uint16", options)]) as program:
        for channels in (1, 3):
            x = noise((7, 11, channels), "uint16") >> 1
            expected = reference.sum_pool(x, **options)
            y = poisoned(expected)
            assert program("k0_sum_pool", x, y, channels, 7, 11) == 0
            assert_same(expected, y)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("avg_pool", "int8", {"channels_last": True}),
        pytest.param("avg_pool", "float32", {}, marks=pytest.mark.slow),
        pytest.param("l2_pool", "float64", {"channels_last": True}, marks=pytest.mark.slow),
        pytest.param("max_pool", "float16", {"return_indices": True}, marks=pytest.mark.slow),
    ],
)
def test_a_global_pool_has_the_bits_of_python_at_each_size(tmp_path, name, dtype, options):
    """The planes lie on both sides of each size at which floats are summed in another way."""
    options = {"size": "global", **options}
    planes = [(1, 1), (7, 7), (15, 15), (15, 16), (2, 40), (31, 2), (32, 2), (61, 61), (61, 62)]
    shapes = [*itertools.product((3, 19), planes), (1, (1023, 1025)), (1, (1024, 1024))]
    with linked(tmp_path, DEFAULT_TARGET[0], [(name, dtype, options)]) as program:
        for channels, plane in shapes:
            shape = (1, *plane, channels) if "channels_last" in options else (1, channels, *plane)
            x = noise(shape, dtype)
            with lw.use_target("scalar"):
                expected = getattr(lw, name)(x, **options)
            ys = tuple(map(poisoned, results(expected)))
            assert program(f"k0_{name}", x, *ys, 1, channels, *plane) == 0
            assert_same(expected, ys, f"{shape}")
        extents = np.zeros(2, np.int64)
        assert program(f"k0_{name}_shape", extents, 4095, 4097) == 0
        assert extents.tolist() == [1, 1]
        for refused in (0, 5), (4096, 4096):
            assert program(f"k0_{name}_shape", extents, *refused) == 1
