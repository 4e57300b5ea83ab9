"""A Dask result has the bits of the in-memory one, for any chunking."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ops.inputs import noise
from ops.judge import assert_same, results

import lanewise as lw

pytestmark = pytest.mark.slow
da = pytest.importorskip("dask.array")
dask = pytest.importorskip("dask")

SHAPE = (2, 5, 9, 11)
CHUNKINGS = [-1, (1, 2, 4, 3), ((2,), (0, 4, 1), (1, 0, 1, 7), (10, 1, 0))]


def image(dtype="float32"):
    return noise(SHAPE, dtype)


def rates():
    return np.random.default_rng(0).exponential(30, SHAPE)


def assert_lazy_equals_eager(operator, x, chunks, *args, **options):
    lazy = results(operator(da.from_array(x, chunks), *args, **options))
    expected = results(operator(x, *args, **options))
    for y, want in zip(lazy, expected, strict=True):
        assert isinstance(y, da.Array)
        assert (y.shape, y.dtype) == (want.shape, want.dtype)
    assert_same(expected, tuple(map(np.asarray, dask.compute(*lazy, scheduler="sync"))))
    return lazy[0]


CALLS = {
    "cast": (lw.cast, image, ("bfloat16",), {"rounding": "up"}),
    "reduce all": (lw.reduce_max, image, (), {}),
    "reduce some": (lw.reduce_min, image, ((1, -1),), {"keepdims": True, "initial": -1}),
    "reduce none": (lw.reduce_max, image, ((),), {"initial": 0.5}),
    "prelu one": (lw.prelu, image, (0.1,), {"max": 1}),
    "prelu vector": (lw.prelu, image, ([1, 2, 3, 4, 5],), {"axis": 1}),
    "prelu broadcast": (lw.prelu, image, (noise((5, 1, 11), "float64"),), {}),
    "max_pool": (lw.max_pool, image, (3, 2, 1), {"return_indices": True}),
    "avg_pool": (lw.avg_pool, image, (3, 2, "same"), {"count_padding": False}),
    "global": (lw.l2_pool, image, ("global",), {"channels_last": True}),
    "binning": (lw.sum_pool, lambda: image("uint16"), (2,), {"axes": (3, 1)}),
    "adaptive": (lw.max_pool, image, (), {"output_size": (4, 13), "return_indices": True}),
    "fixed point": (lw.avg_pool, lambda: image("int8"), (3, 2), {"arithmetic": lw.ArmQ(4)}),
    "poisson": (lw.poisson, rates, (), {"seed": 1, "stream": 2, "offset": 3, "samples": (2, 3)}),
    "tile": (lw.poisson, rates, (), {"seed": 1, "tile": lw.Tile((1, 2, 3, 4), (9, 9, 20, 20))}),
}


@pytest.mark.parametrize("chunks", CHUNKINGS, ids=["whole", "even", "ragged"])
@pytest.mark.parametrize("name", CALLS)
def test_each_operator(name, chunks):
    operator, make, args, options = CALLS[name]
    assert_lazy_equals_eager(operator, make(), chunks, *args, **options)


@st.composite
def chunkings(draw, shape):
    edges = (sorted(draw(st.lists(st.integers(0, n), max_size=4))) for n in shape)
    return tuple(
        tuple(np.diff([0, *cuts, n]).tolist()) for cuts, n in zip(edges, shape, strict=True)
    )


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_pooling_of_any_geometry_and_chunking(data):
    def per_axis(values):
        return data.draw(st.tuples(*[values] * len(space)))

    space = data.draw(st.lists(st.integers(4, 13), min_size=1, max_size=3))
    last, counted = data.draw(st.booleans()), data.draw(st.booleans())
    shape = (2, *space, 3) if last else (2, 3, *space)
    x = noise(shape, data.draw(st.sampled_from(["float32", "int8"])))
    operator = data.draw(st.sampled_from([lw.max_pool, lw.avg_pool, lw.l2_pool]))
    side = st.integers(0, 2)
    options = {
        "size": per_axis(st.integers(1, 4)),
        "stride": per_axis(st.integers(1, 5)),
        "padding": data.draw(st.sampled_from([per_axis(st.tuples(side, side)), "same_lower"])),
        "dilation": per_axis(st.integers(1, 2)),
        "ceil_mode": data.draw(st.booleans()),
        "channels_last": last,
        "return_indices" if operator is lw.max_pool else "count_padding": counted,
    }
    try:
        operator(x, **options)
    except ValueError:
        assume(False)
    assert_lazy_equals_eager(operator, x, data.draw(chunkings(shape)), **options)


def test_a_window_that_hangs_past_the_padding_keeps_its_divisor():
    x = noise((1, 2, 12), "float32")
    assert_lazy_equals_eager(lw.avg_pool, x, (1, 2, 3), (4,), 3, 1, ceil_mode=True)


def test_a_window_larger_than_a_chunk_thins_the_channels_instead_of_splitting_its_sum():
    x = noise((2, 8, 32, 32), "float32")
    with dask.config.set({"array.chunk-size": 2 * 32 * 32 * 4}):
        y = assert_lazy_equals_eager(lw.avg_pool, x, (2, 8, 4, 4), "global")
    assert y.chunksize == (1, 2, 1, 1)


def test_many_samples_are_chunked_too():
    with dask.config.set({"array.chunk-size": 800}):
        y = assert_lazy_equals_eager(lw.poisson, np.float32([3, 40]), 2, samples=500, seed=5)
    assert y.numblocks[0] > 1


def test_a_reduction_is_a_tree():
    x = noise(300, "float32")
    x[[7, 200]] = 0.0, -0.0
    y = assert_lazy_equals_eager(lw.reduce_max, -np.abs(x), 3)
    assert max(map(len, y.dask.get_all_dependencies().values())) <= 4


def test_scalars_and_empty_arrays():
    scalar, empty = np.array(-2.5), np.zeros((3, 0), "float32")
    assert_lazy_equals_eager(lw.cast, scalar, (), "int8")
    assert_lazy_equals_eager(lw.prelu, scalar, (), 0.5)
    assert_lazy_equals_eager(lw.reduce_max, scalar, ())
    assert_lazy_equals_eager(lw.poisson, -scalar, (), seed=1)
    assert_lazy_equals_eager(lw.poisson, -scalar, (), seed=1, samples=4)
    assert_lazy_equals_eager(lw.cast, empty, 2, "int8")
    assert_lazy_equals_eager(lw.reduce_max, empty, 2, 1, initial=4)
    assert_lazy_equals_eager(lw.reduce_max, empty.T, 1, 0, initial=4)
    assert_lazy_equals_eager(lw.reduce_sum, np.zeros((0, 2, 3)), 1, (0, 2))
    assert_lazy_equals_eager(lw.max_pool, image()[:0], 2, 2, return_indices=True)


def test_a_lazy_slope_makes_a_lazy_result():
    slope = noise(11, "float32")
    for x in image(), da.from_array(image(), 4):
        y = lw.prelu(x, da.from_array(slope, 3), axis=-1)
        assert_same(lw.prelu(image(), slope, axis=-1), y.compute())


def test_calls_that_differ_only_in_an_option_stay_apart_in_one_graph():
    x = da.from_array(rates(), 5)
    calls = [lambda x, n=n: lw.poisson(x, seed=n) for n in range(2)]
    calls += [lambda x, low=low: lw.prelu(-x, 1, min=low) for low in (0.0, -0.0)]
    for call, y in zip(calls, dask.compute(*(call(x) for call in calls)), strict=True):
        assert_same(call(rates()), y)
    assert calls[0](x).name == calls[0](x).name


def test_the_seed_is_drawn_once_when_the_graph_is_built():
    x = da.from_array(rates(), 5)
    y = lw.poisson(x)
    assert_same(y.compute(), y.compute())
    assert (y != lw.poisson(x)).any().compute()
    lazy, eager = (lw.poisson(r, seed=np.random.default_rng(3)) for r in (x, rates()))
    assert_same(eager, lazy.compute())


def test_nothing_is_computed_until_asked_for():
    def fail():
        raise RuntimeError("computed")

    for operator, make, args, options in CALLS.values():
        x = da.from_delayed(dask.delayed(fail)(), SHAPE, make().dtype)
        y = results(operator(x, *args, **options))[0]
        with pytest.raises(RuntimeError, match="computed"):
            y.compute()


def test_a_bad_rate_is_reported_with_its_place():
    x = np.ones((6, 6))
    x[4, 5] = -1
    with pytest.raises(ValueError, match=r"starts at \[3, 3\], rate\[1, 2\] is -1"):
        lw.poisson(da.from_array(x, 3), samples=2).compute()


def test_chunks_of_another_type_than_declared_are_not_misread():
    def total(values, dtype):
        x = da.from_array(np.array(values), chunks=1).map_blocks(np.copy, dtype=dtype)
        return lw.reduce_sum(x).compute()

    assert total([1, 2, 7], "float32") == 10
    assert total([0.1, 0], "float32") == np.float32(0.1)
    assert total([np.inf, 0.1], "float32") == np.inf
    misfits = [2**24 + 1], [1e300], [-1], [np.nan]
    for values, dtype in zip(misfits, ("float32", "float32", "uint64", "int8"), strict=True):
        with pytest.raises(TypeError, match=f"x is a Dask array of {dtype}, but one of its chunks"):
            total(values, dtype)


def test_only_cast_takes_chunks_of_unknown_size():
    x = da.from_array(image().ravel(), 100)
    assert_same(lw.cast(image()[image() > 0], "int8"), lw.cast(x[x > 0], "int8").compute())
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        lw.poisson(x[x > 0])


def test_bad_calls_are_refused_at_once():
    x = da.from_array(image(), 3)
    for error, match, call in [
        (ValueError, "size=20", lambda: lw.max_pool(x, 20)),
        (TypeError, "x has type int8", lambda: lw.prelu(x.astype("int8"), 0.1)),
        (TypeError, "out", lambda: lw.cast(x, "float32", out=image())),
        (TypeError, "Dask", lambda: lw.cast(image(), "float32", out=x)),
        (TypeError, "Dask", lambda: lw.plan(lw.cast, x, "int8")),
        (TypeError, "Delayed", lambda: lw.cast(dask.delayed(image()), "int8")),
        (TypeError, "masked", lambda: lw.cast(da.ma.masked_less(x, 0), "int8")),
    ]:
        with pytest.raises(error, match=match):
            call()
