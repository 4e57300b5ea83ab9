"""Options are read by their values, whatever holds them and whatever call came before."""

import signal
from collections import namedtuple

import numpy as np
import pytest
from platforms import needs

import lanewise as lw

Size = namedtuple("Size", "height width")


def test_a_float_in_a_named_tuple_is_refused_after_an_int():
    x = np.ones((1, 1, 4, 4), "float32")
    for _ in range(3):
        assert lw.max_pool(x, Size(2, 2)).shape == (1, 1, 2, 2)
    for size in Size(2, 2.0), Size(2, True), [2, 2.0], (2, np.float32(2)):
        with pytest.raises(TypeError, match="size"):
            lw.max_pool(x, size)


def test_equal_bounds_with_different_bits_are_told_apart():
    x = np.float32([-1])
    for _ in range(3):
        for low in 0.0, -0.0, np.float32(0), np.float32(-0.0), np.array([-0.0]):
            assert np.signbit(lw.prelu(x, 1.0, min=low)) == np.signbit(low)


def test_a_list_is_read_at_every_call():
    x, axes = np.float32([[1, 2], [3, 0]]), [0]
    assert [lw.reduce_max(x, axes).tolist() for _ in range(3)] == [[3, 2]] * 3
    axes[0] = 1
    assert lw.reduce_max(x, axes).tolist() == [2, 3]


def test_a_masked_option_is_refused():
    with pytest.raises(TypeError, match=r"initial.*mask"):
        lw.reduce_max(np.float32([1]), initial=np.ma.array([9.0], mask=[True]))


@pytest.mark.slow
def test_a_bfloat16_tensor_is_a_bound():
    torch = pytest.importorskip("torch")
    bound = torch.tensor(1.5, dtype=torch.bfloat16)
    assert lw.prelu(np.float32([1, 2]), 0.5, max=bound).tolist() == [1, 1.5]


def test_a_seed_sequence_seeds_as_its_generator_would():
    rates, sequence = np.full(50, 20.0), np.random.SeedSequence(1)
    expected = lw.poisson(rates, seed=np.random.default_rng(1))
    for seed in sequence, sequence, np.random.PCG64(1):
        assert (lw.poisson(rates, seed=seed) == expected).all()
    assert (lw.poisson(rates, seed=sequence.spawn(1)[0]) != expected).any()


@pytest.mark.parametrize("axis", [None, (5, 6, 7, 8, 9), (0, 1, 2, 3, 5, 6, 7, 8, 9)])
@needs.posix("SIGALRM")
def test_a_signal_is_heard_in_a_reduction_of_many_short_axes(axis):
    """The whole call would take minutes, so returning at all shows that it was heard."""
    windows = np.lib.stride_tricks.sliding_window_view(np.ones((30,) * 5, "uint8"), (15,) * 5)
    plan = lw.plan(lw.reduce_max, windows, axis)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            plan(windows)
    finally:
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.slow
def test_dask_refuses_a_graph_of_too_many_samples():
    da = pytest.importorskip("dask.array")
    with pytest.raises(ValueError, match=r"shape .* limit is 100,000"):
        lw.poisson(da.ones(3), samples=10**13)


def test_a_repeated_call_goes_straight_to_its_compiled_entry(monkeypatch):
    x = np.float32([1, 2])
    for call in lambda: lw.cast(x, "int8"), lambda: lw.poisson(x, seed=1):
        expected = [call().tolist() for _ in range(2)][-1]
        with monkeypatch.context() as patched:
            patched.delattr("lanewise.ops.dispatch.Dispatcher.call")
            assert call().tolist() == expected
