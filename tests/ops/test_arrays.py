"""What every operator promises about NumPy arrays and `out`."""

import typing

import numpy as np
import pytest
from ops.calls import CALLS, EACH_CALL, STORAGE, image, peak_bytes
from ops.inputs import noise
from ops.judge import assert_right, assert_same, mostly_slow

import lanewise as lw
from lanewise import reference

MIB = 1 << 20


EACH_STORAGE = pytest.mark.parametrize("store", STORAGE.values(), ids=STORAGE)


@EACH_CALL
@EACH_STORAGE
def test_any_storage_gives_the_same_bits(call, store):
    expected, x = call.right(image()), store(image())
    assert_same(expected, call(x))
    assert_same(image(), x, "the input")
    out = store(np.zeros_like(expected, order="C"))
    assert call(image(), out=out) is out
    assert_same(expected, out)


@pytest.mark.parametrize("dtype", ["int16", "uint64", "float16", "float64", "complex64"])
def test_the_other_byte_order_of_each_width(dtype):
    x = noise(75, dtype) * (1 + 2j if dtype == "complex64" else 1)
    swapped = STORAGE["swapped"](x)
    assert_same(reference.cast(x, "complex128"), lw.cast(swapped, "complex128"))
    assert_same(x, lw.cast(x, dtype, out=np.zeros_like(swapped)))


@EACH_CALL
@pytest.mark.parametrize("axis", range(4))
def test_zero_strides(call, axis):
    call.right(np.broadcast_to(image().take([0], axis), image().shape))


@EACH_CALL
def test_memory_maps(call, tmp_path):
    expected = call(image())
    np.save(tmp_path / "x.npy", image())
    out = np.memmap(tmp_path / "y", expected.dtype, "w+", shape=expected.shape)
    call(np.load(tmp_path / "x.npy", mmap_mode="r"), out=out)
    out.flush()
    assert (tmp_path / "y").read_bytes() == expected.tobytes()


@EACH_CALL
def test_lists_and_empty_batches(call):
    call.right(image()[:1, :2, :3, :4].tolist())
    assert call.right(image()[:0]).size == 0


@pytest.mark.parametrize("x", [-1.5, np.float32(-1.5), np.array(-1.5), np.full((1,) * 40, -1.5)])
def test_single_values(x):
    assert assert_right(lw.cast, x, "int8").item() == -1
    assert assert_right(lw.reduce_max, x).item() == -1.5
    assert assert_right(lw.prelu, x, 2).item() == -3


def test_many_axes_that_cannot_be_merged():
    x = noise((3,) * 11, "float32")[(slice(2),) * 11]
    assert_right(lw.cast, x, "float16")
    assert_right(lw.reduce_max, x, (0, 2, 4, 6, 8, 10))
    assert_right(lw.prelu, x, noise((2, 1) * 5, "float32"))


@EACH_CALL
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0)])
def test_the_result_is_new_and_in_the_memory_order_of_the_input(call, order):
    x = np.ascontiguousarray(image().transpose(order)).transpose(np.argsort(order))
    y = call(x)
    assert y.transpose(order).flags.c_contiguous
    assert y.flags.writeable
    assert not np.shares_memory(x, y)


@EACH_CALL
def test_only_the_elements_of_out_are_written(call):
    expected = np.pad(call(image()), 2, constant_values=7)
    frame = np.full_like(expected, 7)
    call(image(), out=frame[2:-2, 2:-2, 2:-2, 2:-2])
    assert_same(expected, frame)


@EACH_CALL
@pytest.mark.parametrize("shift", [-4000, -4, 0, 1, 4, 64, 4000])
@pytest.mark.parametrize("step", [1, -1])
def test_out_may_overlap_the_input(call, shift, step):
    expected, memory = call(image()), np.zeros(2 * image().nbytes, np.uint8)
    x = np.ndarray(image().shape, "float32", memory, 4000)
    x[...] = image()
    out = np.ndarray(expected.shape, expected.dtype, memory, 4000 + shift)[:, :, ::step]
    assert_same(expected, call(x, out=out))


def test_out_may_be_the_input_transposed_or_widened():
    x = noise((70, 70), "float32")
    assert_same(reference.prelu(x, 0.5), lw.prelu(x, 0.5, out=x.T))
    halves = x.view("float16")[:35].reshape(70, 70)
    assert_same(reference.cast(halves, "float32"), lw.cast(halves, "float32", out=x))


def test_out_may_overlap_the_slope_or_hold_the_indices():
    x, out = noise((9, 70), "float32"), noise((9, 70), "float32", seed=1)
    assert_same(reference.prelu(x, out[0]), lw.prelu(x, out[0], out=out))
    x = noise((1, 2, 9, 70), "float64")
    expected = reference.max_pool(x, 3, 1, 1, return_indices=True)
    pair = np.empty_like(x), x.view("int64")
    assert_same(expected, lw.max_pool(x, 3, 1, 1, return_indices=True, out=pair))


@pytest.mark.parametrize("dtype", ["uint8", ">f2", "float32", "complex64"])
def test_a_transposed_input_into_a_row_major_out(dtype):
    for shape in (17, 16), (263, 517), (16, 3, 19):
        x = (abs(noise(shape, "float32", special=0)) % 200).astype(dtype).T[..., ::-1]
        out = np.empty(x.shape, "complex64")
        assert_same(x.astype("complex64"), lw.cast(x, "complex64", out=out))


def test_a_heavy_body_in_place_at_every_alignment():
    """The tiles at the ends of its rows pass through a buffer."""
    heavy = lw.fuse(lambda x: np.tanh(x) + x)
    for skipped in range(17):
        x = noise(1100 + 5 * skipped, "float32")[skipped:]
        with lw.use_target("scalar"):
            expected = heavy(x)
        assert_same(expected, heavy(x, out=x))


def test_in_place_at_every_length():
    for n in range(1, 140):
        x = noise(n, "float32")
        assert_same(reference.prelu(x, 0.3), lw.prelu(x, 0.3, out=x))
        assert_same(reference.cast(x, "int32"), lw.cast(x, "int32", out=x.view("int32")))


@pytest.fixture(scope="module")
def large():
    """48 MiB, so that a copy would show, even in a narrower type."""
    return np.tile(noise((1, 6, 64, 64), "float32"), (2, 4, 8, 8))


@EACH_CALL
@pytest.mark.parametrize("storage", mostly_slow(STORAGE, "swapped"))
def test_extra_memory_is_small(call, storage, large):
    x = STORAGE[storage](large)
    y = call(x)
    assert peak_bytes(lambda: call(x)) < y.nbytes + 16 * MIB
    out = STORAGE[storage](y)
    assert peak_bytes(lambda: call(x, out=out)) < 16 * MIB
    assert_same(call(large), out)


def test_extra_memory_is_small_in_place_and_for_other_shapes(large):
    x = large.copy()
    row, slope = x.reshape(1, 1, -1), x.astype("float64")
    pooled = lw.avg_pool(row, (2,))
    for function in [
        lambda: CALLS["prelu"](x, out=x),
        lambda: lw.cast(x, "int32", out=x.view("int32")),
        lambda: lw.prelu(x, slope, out=x),
        lambda: lw.avg_pool(row, (2,), out=pooled),
        lambda: lw.l2_pool(row, "global"),
        lambda: lw.reduce_max(x.reshape(2, -1), 0, out=pooled[0, 0]),
    ]:
        function()
        assert peak_bytes(function) < 16 * MIB


@EACH_CALL
def test_any_number_of_threads_gives_the_same_bits(call, set_threads):
    x = noise((1, 13, 151, 301), "float32", special=0.0001)
    set_threads(1)
    expected = call.right(x)
    for threads in (2, 3, 7):
        set_threads(threads)
        assert_same(expected, call(x))


def test_threads_do_not_split_a_sum(set_threads):
    x = noise((1, 1, 1000, 1000), "float64")
    set_threads(1)
    expected = lw.avg_pool(x, "global")
    set_threads(4)
    assert_same(expected, lw.avg_pool(x, "global"))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "int64"])
@pytest.mark.parametrize("skew", [0, 1, 8])
def test_results_too_large_for_the_cache_at_any_alignment(dtype, skew):
    block = noise(4099, "float32")
    expected = np.tile(reference.cast(block, dtype), 8200)
    out = np.empty(expected.nbytes + skew, np.uint8)[skew:].view(dtype)
    lw.cast(np.tile(block, 8200), dtype, out=out)
    assert np.array_equal(out, expected)


@pytest.mark.parametrize(
    "out",
    [np.empty((4, 3)).T, np.empty((3, 4), ">f8"), np.empty((3, 40))[::-1, ::10]],
    ids=["transposed", "swapped", "sliced"],
)
def test_a_new_result_is_not_laid_out_like_an_earlier_out(out):
    x = np.ones((3, 4), np.float32)
    for _ in range(3):
        lw.cast(x, "float64", out=out)
    y = lw.cast(x, "float64")
    assert y.dtype.isnative and y.flags.c_contiguous


def test_an_operator_is_not_annotated_as_returning_its_description():
    assert lw.cast.__annotations__["return"] is typing.Any


def test_a_list_of_integers_is_never_rounded():
    assert lw.cast([[2**63 + 1, 1]], "uint64").tolist() == [[2**63 + 1, 1]]
    assert lw.cast([2.0**63, 1], "float32").tolist() == [2.0**63, 1]
    with pytest.raises(ValueError, match="x holds integers"):
        lw.cast([2**63 + 1, -1], "uint64")
