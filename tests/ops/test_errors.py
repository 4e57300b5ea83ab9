"""Bad arguments are refused by name and value, before anything is written."""

import numpy as np
import pytest
from ops.calls import EACH_CALL, image

import lanewise as lw
from lanewise import reference

X = np.ones((1, 2, 6, 6), np.float32)
Q = X.astype(np.int8)
REFUSED = (TypeError, ValueError)


def arm(**options):
    return {"arithmetic": lw.ArmQ(3), **options}


# The operator, its arguments, and the words that the message must have.
BAD_VALUES = [
    (lw.cast, (X, "float8"), {}, ["dtype", "float8", "float8_e4m3fn", "float8_e5m2"]),
    (lw.cast, (X, "float16"), {"rounding": "nearest"}, ["rounding", "'nearest'", "nearest_even"]),
    (lw.reduce_max, (X, 4), {}, ["axis", "4"]),
    (lw.reduce_max, (X, (1, -3)), {}, ["axis"]),
    (lw.reduce_max, (X[:0],), {}, ["initial"]),
    (lw.reduce_min, (X[:0], 0), {}, ["initial"]),
    (lw.reduce_max, (Q,), {"initial": 128}, ["initial", "128", "int8"]),
    (lw.reduce_max, (Q,), {"initial": np.nan}, ["initial", "nan"]),
    (lw.reduce_max, (Q > 0,), {"initial": 2}, ["initial", "2"]),
    (lw.prelu, (X, np.ones(6)), {}, ["axis"]),
    (lw.prelu, (X, np.ones(5)), {"axis": 1}, ["slope", "5"]),
    (lw.prelu, (X, np.ones(2)), {"axis": -5}, ["axis", "-5"]),
    (lw.prelu, (X, np.ones((3, 6))), {}, ["slope", "(3, 6)"]),
    (lw.prelu, (X, np.ones((3, 1, 1, 1))), {}, ["slope"]),
    (lw.prelu, (X, 0.1), {"min": 2, "max": 1}, ["min", "max", "2", "1"]),
    (lw.max_pool, (X[0, 0], 2), {}, ["x", "(6, 6)"]),
    (lw.max_pool, (X[None, None], 1), {}, ["x"]),
    (lw.max_pool, (X[0], 2), {}, ["size", "(2,)"]),
    (lw.max_pool, (X, 0), {}, ["size", "0"]),
    (lw.max_pool, (X, (2, 2, 2)), {}, ["size", "(2, 2, 2)"]),
    (lw.max_pool, (X, "all"), {}, ["size", "all"]),
    (lw.max_pool, (X, 7), {}, ["7"]),
    (lw.max_pool, (X, 2, -1), {}, ["stride", "-1"]),
    (lw.max_pool, (X, 2), {"dilation": 0}, ["dilation", "0"]),
    (lw.max_pool, (X, 2, 2, -1), {}, ["padding", "-1"]),
    (lw.max_pool, (X, 2, 2, "full"), {}, ["padding", "full"]),
    (lw.max_pool, (X, 2, 2, (1, 1, 1, 1)), {}, ["padding"]),
    (lw.max_pool, (X, 2, 2, 2), {}, ["window"]),
    (lw.avg_pool, (X[:, :, :0], "global"), {}, []),
    (lw.avg_pool, (X[:, :, :0], 2, 2, 1), {}, []),
    (lw.avg_pool, (X, 2), {"rounding": "up"}, ["rounding", "up"]),
    (lw.l2_pool, (X, 2), {"zero_point": 3}, ["zero_point", "3"]),
    (lw.avg_pool, (Q, 2), {"zero_point": 128}, ["zero_point", "128"]),
    (lw.avg_pool, (Q, 2), {"rounding": "even"}, ["rounding", "even"]),
    (lw.avg_pool, (Q, 2), {"arithmetic": lw.ArmQ(7)}, ["fractional_bits", "7"]),
    (lw.avg_pool, (X, 2), arm(), ["float32"]),
    (lw.avg_pool, (Q.view("uint8"), 2), arm(), ["uint8"]),
    (lw.avg_pool, (Q[0], (2,)), arm(), []),
    (lw.avg_pool, (Q, 2), arm(dilation=2), ["dilation"]),
    (lw.avg_pool, (Q, 2), arm(rounding="up"), ["rounding"]),
    (lw.avg_pool, (Q, 2), arm(zero_point=1), ["zero_point"]),
    (lw.l2_pool, (Q, 2), arm(mean=False), ["mean"]),
]

BAD_TYPES = [
    (lw.cast, (X, None), {}, ["dtype"]),
    (lw.cast, (X, "float8_e8m0fnu"), {}, ["dtype", "float8_e8m0fnu"]),
    (lw.cast, (["a"], "int8"), {}, ["x"]),
    (lw.cast, (None, "int8"), {}, ["x"]),
    (lw.reduce_max, (X.astype("complex64"),), {}, ["complex64"]),
    (lw.reduce_max, (Q,), {"initial": 2**70}, ["initial"]),
    (lw.reduce_max, (X, 1.0), {}, ["axis", "1.0"]),
    (lw.reduce_max, (X,), {"initial": "1"}, ["initial"]),
    (lw.reduce_max, (X,), {"initial": [1, 2]}, ["initial"]),
    (lw.reduce_max, (X,), {"initial": [1, [2]]}, ["initial"]),
    (lw.reduce_max, (X,), {"initial": np.ma.masked}, ["initial", "masked"]),
    (lw.reduce_max, (1.0,), {"keepdims": "yes"}, ["keepdims", "yes"]),
    (lw.prelu, (Q, 0.1), {}, ["int8"]),
    (lw.prelu, (X, "a"), {}, ["slope"]),
    (lw.prelu, (X, np.ma.masked_array([1.0])), {}, ["slope", "masked"]),
    (lw.prelu, (X, 0.1), {"min": [0, 1]}, ["min"]),
    (lw.max_pool, (X.astype("complex64"), 2), {}, ["complex64"]),
    (lw.max_pool, (X, 2.0), {}, ["size", "2.0"]),
    (lw.avg_pool, (Q, 2), {"zero_point": 0.5}, ["zero_point", "0.5"]),
    (lw.avg_pool, (Q, 2), {"arithmetic": 3}, ["arithmetic", "3"]),
]


def assert_refused(errors, words, function, *args, **options):
    with pytest.raises(errors) as caught:
        function(*args, **options)
    assert [word for word in words if word not in str(caught.value)] == [], caught.value


@pytest.mark.parametrize(("operator", "args", "options", "words"), BAD_VALUES)
def test_bad_values(operator, args, options, words):
    assert_refused(ValueError, words, operator, *args, **options)
    assert_refused(ValueError, words, lw.plan, operator, *args, **options)
    assert_refused(ValueError, [], getattr(reference, operator.__name__), *args, **options)


@pytest.mark.parametrize(("operator", "args", "options", "words"), BAD_TYPES)
def test_bad_types(operator, args, options, words):
    assert_refused(REFUSED, words, operator, *args, **options)


@pytest.mark.parametrize(("good", "bad"), [(2, 2.0), ((2, 3), (2, 3.0))])
def test_a_good_call_does_not_let_an_equal_bad_one_through(good, bad):
    for operator, argument in [(lw.max_pool, "size"), (lw.reduce_max, "axis")]:
        operator(X, good)
        assert_refused(REFUSED, [argument], operator, X, bad)


@EACH_CALL
def test_masked_arrays(call):
    out = call(image())
    assert_refused(REFUSED, ["masked"], call, np.ma.masked_array(image()))
    assert_refused(REFUSED, ["masked"], call, image(), out=np.ma.masked_array(out))


@EACH_CALL
def test_a_bad_out_is_left_as_it_was(call):
    memory = np.full_like(call(image()), 7)
    view, size = np.lib.stride_tricks.as_strided, memory.itemsize
    for out, words in [
        (view(memory, writeable=False), ["read-only"]),
        (view(memory, strides=(0, *memory.strides[1:])), ["overlap"]),
        (view(memory, strides=(size,) * 4), ["overlap"]),
        (memory[:1], [str(memory.shape)]),
        (memory[None], [str(memory.shape)]),
        (memory.view(f"i{size}"), [memory.dtype.name]),
        (memory.tolist(), []),
    ]:
        assert_refused(REFUSED, ["out", *words], call, image(), out=out)
    assert (memory == 7).all()


def test_an_out_whose_rows_interleave_does_not_overlap_itself():
    out = np.lib.stride_tricks.as_strided(np.zeros(8, "float16"), (2, 3), (6, 4))
    assert lw.cast(np.arange(6).reshape(2, 3), "float16", out=out).sum() == 15


def test_the_out_of_indices_is_a_pair_of_separate_arrays():
    x = X.astype("float64")
    values, indices = lw.max_pool(x, 2, return_indices=True)
    values[...] = 7
    for out in [values, (values,), (values, indices.astype("int32")), (values, values.view("i8"))]:
        assert_refused(REFUSED, ["out"], lw.max_pool, x, 2, return_indices=True, out=out)
    assert (values == 7).all()


def test_bad_settings():
    assert_refused(ValueError, ["avx3", "scalar"], lambda: lw.use_target("avx3").__enter__())
    assert_refused(ValueError, ["0"], lw.set_num_threads, 0)
    assert_refused(REFUSED, ["operator"], lw.plan, np.max, X)
    assert_refused(ValueError, ["shape"], lw.Spec, (-1,), "float32")
    assert_refused(ValueError, ["strides"], lw.Spec, (2, 2), "float32", strides=(4,))
    assert_refused(
        ValueError, ["fractional_bits"], lambda: lw.avg_pool(Q, 2, arithmetic=lw.ArmQ(0))
    )


def test_a_keyword_only_option_cannot_be_given_by_position():
    for operator, *arguments in (lw.cast, X, "int8", "up"), (lw.poisson, X, 3):
        with pytest.raises(TypeError, match="positional"):
            operator(*arguments)
