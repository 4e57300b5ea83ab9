"""Fused functions on the arrays of other libraries."""

import numpy as np
import pytest
from fuse.camera import centred, enhanced, exposure, frame, softplus
from ops.judge import assert_same

import lanewise as lw

pytestmark = pytest.mark.slow

PHOTONS, DARK = exposure((41, 70))


def test_dask_gives_the_noise_of_one_whole_call():
    da = pytest.importorskip("dask.array")
    lazy = frame(da.from_array(PHOTONS, chunks=(13, 25)), DARK, 1.5, 7)
    assert isinstance(lazy, da.Array) and lazy.npartitions > 1
    assert_same(frame(PHOTONS, DARK, 1.5, 7), lazy.compute())
    x = da.from_array(DARK, chunks=(20, 30))
    assert_same(softplus(DARK, 0.5), da.compute(*softplus(x, 0.5)))
    assert_same(centred(DARK), centred(x).compute())

    pooled = lw.fuse(lambda x, slope: lw.max_pool(lw.prelu(x - 2, slope, axis=0), 2, axes=1) * 3)
    assert_same(pooled(DARK, DARK[:, 0]), pooled(x, DARK[:, 0]).compute())


def test_xarray_lines_arrays_up_by_name_and_keeps_the_labels():
    xarray = pytest.importorskip("xarray")
    image = xarray.DataArray(DARK, {"y": np.arange(41)}, ("y", "x"), attrs={"units": "e"})
    y = lw.fuse(lambda a, b: a * b)(image, xarray.DataArray(DARK[:, 0], dims="y"))
    xarray.testing.assert_identical(y, image.copy(data=DARK * DARK[:, :1]).drop_attrs())


def test_what_xarray_would_line_up_otherwise_is_refused():
    xarray = pytest.importorskip("xarray")
    x = xarray.DataArray([[1.0, 2], [10, 20]], dims=("row", "column"))
    for function in (
        lambda a: a - lw.reduce_max(a, 0),
        lambda a: lw.reduce_max(a, 1) - lw.reduce_min(a, 1),
        lambda a: a - lw.reduce_sum(lw.reduce_max(a, 1)) + a,
    ):
        assert np.array_equal(function(x), lw.fuse(function)(x))
    for function in (
        lambda a: a - lw.reduce_max(a, 1) * 2,
        lambda a: lw.reduce_sum(lw.reduce_max(a, 0) + lw.reduce_max(a, 1)),
    ):
        with pytest.raises(TypeError, match="keepdims=True"):
            lw.fuse(function)(x)
    kept = lw.fuse(lambda a: a - lw.reduce_max(a, 1, keepdims=True))(x)
    assert np.array_equal(x - lw.reduce_max(x, 1), kept)
    with pytest.raises(TypeError, match="capture an xarray"):
        lw.fuse(lambda a: a * x)(x)


def test_an_axis_of_a_later_xarray_argument_keeps_its_meaning():
    xarray = pytest.importorskip("xarray")
    x = xarray.DataArray([[1.0, 2], [10, 20]], dims=("row", "column"))
    row, column = x[0], x[:, 0]
    for function, other in (
        (lambda a, b: a * b / lw.reduce_max(b, 0) / len(b), row),
        (lambda a, b: a * b / lw.reduce_max(b), column),
        (lambda a, b: lw.reduce_sum(a * b, 1), column),
        (lambda a, b: lw.prelu(-a, b, axis=1) * b, row),
        (lambda a, b: lw.reduce_sum(lw.poisson(a * b, samples=3, seed=1), 0) * b, row),
    ):
        assert np.array_equal(function(x, other), lw.fuse(function)(x, other))
    for function, other in (
        (lambda a, b: a / lw.reduce_max(b * 2, -1, keepdims=True), column),
        (lambda a, b: a + lw.normal(b, seed=1), x.T),
        (lambda a, b: lw.reduce_sum(b * a, 0), row),
    ):
        with pytest.raises(TypeError, match="transpose that argument"):
            lw.fuse(function)(x, other)
    stack = xarray.concat([x, x * 3], "time")
    weighted = lw.fuse(lambda a, w: lw.reduce_sum(a * w, -1) / lw.reduce_sum(w, -1))
    assert np.array_equal(weighted.__wrapped__(stack, x), weighted(stack, x))
    for function, other in (
        (lambda a, b: lw.prelu(a, b, axis=1), row),
        (lambda a, b: lw.reduce_sum(a, 1) + lw.reduce_sum(b, 1), x),
        (lambda a, b: lw.reduce_sum(a, (0, 2)) * b, column),
    ):
        with pytest.raises(TypeError, match="different names"):
            lw.fuse(function)(stack, other)
    rising, falling = (row.assign_coords(column=labels) for labels in ([0, 1], [1, 0]))
    with pytest.raises(ValueError, match="other coordinates"):
        lw.fuse(lambda a, b, c: a * b * c)(x, rising, falling)


def test_xarrays_names_are_followed_through_views_and_reductions():
    xarray = pytest.importorskip("xarray")
    bare = xarray.DataArray(np.arange(9.0).reshape(3, 3) ** 2, dims=("y", "x"))
    indexed = bare.assign_coords(y=[1, 2, 3], x=[4, 5, 6])
    for function, x in (
        (lambda a: a.T * 2, indexed),
        (lambda a: (a - a[0]).sum(axis=0), indexed),
        (lambda a: a[1:] - a[:-1], bare),
    ):
        xarray.testing.assert_equal(function(x).reset_coords(drop=True), lw.fuse(function)(x))
    for function, x in (
        (lambda a: a[1:] - a[:-1], indexed),
        (lambda a: a - a[:, 0], bare),
        (lambda a: a[1:, 1:] + a[1:, 1:].T, bare),
    ):
        with pytest.raises(TypeError, match="different names or coordinates"):
            lw.fuse(function)(x)


def test_arrays_of_any_library_may_be_held():
    torch, da = pytest.importorskip("torch"), pytest.importorskip("dask.array")

    class Scaling(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.full((70,), 2.0))

        @lw.fuse
        def forward(self, x):
            return x * self.gain

    assert_same(DARK * 2, Scaling()(torch.from_numpy(DARK)).numpy())
    frames = {"lazy": da.from_array(DARK), "eager": DARK}
    product = lw.fuse(lambda x, frames, name: x * frames[name])
    assert_same(DARK * DARK, product(DARK, frames, "lazy").compute())
    assert type(product(DARK, frames, "eager")) is np.ndarray


def test_pandas_arrays_must_have_the_same_labels():
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame(DARK[:2, :3], index=["a", "b"], columns=["x", "y", "z"])
    row = table.loc["a"]
    subtract = lw.fuse(lambda left, right: left - right)
    for left, right in (table, table * 2), (table, row), (row, row * 2):
        assert_same((left - right).to_numpy(), subtract(left, right))
    for left, right in (table, table[::-1]), (table, row[::-1]), (row, row[::-1]):
        for call in subtract, lw.plan(subtract, left.to_numpy(), right.to_numpy()):
            with pytest.raises(ValueError, match="right has other labels than left"):
                call(left, right)
    with pytest.raises(ValueError, match=r"captured array.* has other labels than x"):
        lw.fuse(lambda x: x - row)(row[::-1])


def test_pandas_methods_keep_their_own_meaning():
    pd = pytest.importorskip("pandas")
    series = pd.Series([1.0, np.nan, 4, 7, -2], index=[4, 3, 2, 1, 0])
    for function in (
        lambda s: (s - s.mean()) / s.std() + np.std(np.sqrt(abs(s))) + s[s > 0].var(),
        lambda s: s.clip(0, 5).sum() + s.argmax() + (s * 2).max() + np.fix(s).sum(),
        lambda s: np.asarray(s).sum(),
        lambda s: np.where(s > 0, s, 0).std() + s.values[2:].std() + s.to_numpy()[0],
        lambda s: (s.values if isinstance(s, pd.Series) else s)[2:].std(),
    ):
        np.testing.assert_allclose(lw.fuse(function)(series), function(series), rtol=1e-14)
    for function, x in (
        (lambda s: s * s[0], series),
        (lambda s: s[1:] - s[:-1], series),
        (lambda s: s.cumsum(), series),
        (lambda s: s.clip(np.nan, 2), series),
        (lambda table: table - table.mean(), series.to_frame()),
    ):
        with pytest.raises(TypeError, match="other rules than NumPy's"):
            lw.fuse(function)(x)


def test_xarrays_reductions_leave_nan_out():
    xarray = pytest.importorskip("xarray")
    x = xarray.DataArray([[1.0, np.nan, 4], [2, 3, 8]], dims=("y", "x"))
    centred = lw.fuse(lambda a: a - lw.cast(a * 2, "float32").mean(axis=0) + np.max(a))
    for given in x.data, x, x.data, x:
        assert_same(np.asarray(centred.__wrapped__(given)), np.asarray(centred(given)))
    with pytest.raises(TypeError, match="other rules than NumPy's"):
        lw.fuse(lambda a: a[[0, 1], [0, 2]])(x)


def test_torch_tensors_are_promoted_as_numpy_arrays_are():
    torch = pytest.importorskip("torch")
    weights = torch.arange(70)
    function = lw.fuse(lambda x: weights * x + 1)
    y = function(torch.from_numpy(DARK))
    assert_same(np.arange(70) * DARK + 1, y.numpy())
    compiled = torch.compile(lambda x: function(x.abs()) * 2, backend="eager")
    assert torch.equal(compiled(torch.from_numpy(DARK)), y * 2)


def test_views_writes_and_tables_on_each_library():
    torch, da = pytest.importorskip("torch"), pytest.importorskip("dask.array")
    expected, tensor = enhanced(DARK), torch.from_numpy(DARK)
    assert_same(expected, enhanced(da.from_array(DARK, (13, 25))).compute())
    assert_same(expected, lw.plan(enhanced, DARK)(DARK))
    assert_same(expected, enhanced(tensor).numpy())
    compiled = torch.compile(lambda x: enhanced(x.abs()), backend="eager")
    assert_same(expected, compiled(tensor).numpy())


def test_jax_arrays():
    jax = pytest.importorskip("jax")
    y = frame(jax.numpy.asarray(PHOTONS), DARK, 1.5, 7)
    assert isinstance(y, jax.Array)
    assert_same(frame(PHOTONS, DARK, 1.5, 7), np.asarray(y))


def test_a_tensor_that_changes_under_another_name_gives_the_values_that_it_had():
    buffer = pytest.importorskip("torch").ones(4)

    @lw.fuse
    def function(x):
        y = x * 2
        buffer.zero_()
        return y

    assert function(buffer[1:]).tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.std(),
        lambda x: (x + 1).var(axis=1),
        lambda x: lw.cast(x, "float64").std(),
        lambda x: x.transpose(0, 1) * 2,
        lambda x: x.max(1)[0],
        lambda x: x.min(axis=0)[1],
        lambda x: x[0].repeat(2),
    ],
)
def test_a_method_that_means_something_else_to_pytorch_is_refused_on_a_tensor(function):
    torch = pytest.importorskip("torch")
    x, fused = np.float32([[1, 2], [4, 8]]), lw.fuse(function)
    for _ in range(2):
        np.testing.assert_allclose(fused(x), function(x), rtol=1e-6)
    with pytest.raises(TypeError, match="other rules than NumPy's"):
        fused(torch.from_numpy(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.var(x, axis=1) + x.std(ddof=1) + np.asarray(x).std(),
        lambda x: (x - x.max(axis=1, keepdims=True))[0],
        lambda x: x - x.max(axis=1)[:, None],
        lambda x: x.transpose(1, 0).flatten() + np.repeat(x[0], 2),
    ],
)
def test_numpys_own_spellings_take_a_tensor(function):
    torch = pytest.importorskip("torch")
    x = np.float32([[1, 2], [4, 8]])
    np.testing.assert_allclose(lw.fuse(function)(torch.from_numpy(x)), function(x), rtol=1e-6)
