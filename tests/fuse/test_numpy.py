"""NumPy's functions in a fused function, each against the undecorated one."""

import numpy as np
import pytest
from fuse.programs import assert_fuses, assert_obeys, define
from ops.inputs import noise
from ops.judge import mostly_slow

import lanewise as lw

# A is 6×8×3, B is 6×8, and V is a vector of 8.
FORMS = {
    "views": """
        A[1:, ::-2]; A[..., 0] + B; A[None, 2, :, None]; A[-1, -1, -1]; A[:0]; A[::-1, 7:1:-3, 1:]
        B.T; A.transpose(2, 0, 1); np.swapaxes(A, 0, 2); np.moveaxis(A, -1, 0)[1]
        np.flip(A, (0, 2)); np.squeeze(A[:1]); np.expand_dims(B, 1); np.broadcast_to(V, (2, 8))
        np.rot90(B); B.mT; np.split(B, 2, axis=1)[1]; np.atleast_3d(B); sum(row for row in B)
        np.meshgrid(V, V[:3])[1]; np.lib.stride_tricks.sliding_window_view(B, (2, 3))[..., 1, :]
        np.flipud(B) + np.fliplr(B)
    """,
    "reshapes": """
        A.reshape(3, 2, 4, 2, 3)[:, 1]; A.reshape(-1, 3); B.ravel()[5:]; B.T.flatten()
        B.reshape(8, 6); np.reshape(abs(A), (4, -1)); B.reshape(4, 12, order='F')
        A[:1, :1, :1].reshape(()); V[:0].ravel(); np.repeat(B, 2, axis=0); B.repeat(3)
        np.repeat(V, [0, 1, 2, 0, 1, 0, 3, 1]); np.tile(V, (2, 3))
    """,
    "neighbours": """
        np.diff(B); np.diff(A, 2, 0); np.diff(V, prepend=V[0], append=V[:2]); np.roll(B, 3)
        np.roll(A, (1, -2), (0, 1)); np.roll(V, 8); np.pad(B, 1)
        np.pad(V, (0, 2), constant_values=1)
        np.pad(B, ((1, 0), (2, 3)), constant_values=((1, 0), (0, 1))); np.pad(B, 2, 'edge')
        np.pad(B, (2, 9), 'reflect'); np.pad(V, 11, 'symmetric'); np.pad(B, (7, 1), 'wrap')
        np.stack([B, A[..., 1]], -1); np.concatenate([B, V[None]]); np.concatenate((B, V), None)
        np.hstack([V, V[:0], [1]]); np.vstack([V, B]); np.dstack([B, B]); np.column_stack([V, B.T])
        np.append(V, 1); np.insert(V, 2, 1); np.insert(B, -1, V, 0); np.array([V[0], V[1]])
        np.gradient(B)[0]; np.gradient(V, 0.3, edge_order=2); np.cross(A[0], A[1]); np.tril(B, 1)
    """,
    "sums": """
        A.sum(); np.sum(A, (0, 2), keepdims=True); A.sum(-1); B[:2].sum(0)
        B.sum(1, dtype='float32'); A[:0].sum(0); np.sum(B, where=V > 0); np.nansum(B, 0)
        np.add.reduce(B); np.count_nonzero(A, 1); np.trapezoid(B, V); np.linalg.norm(B)
        np.linalg.norm(A, axis=-1); np.linalg.norm(V, 1); np.linalg.norm(B, np.inf, 0)
        np.average(B, 1, np.arange(8)); B[B > 0].sum(); A[B > 0].sum(0)
    """,
    "moments": """
        A.mean(); np.mean(B, 0); B.var(); np.var(A, 1, ddof=1, keepdims=True); B.std(1)
        np.nanmean(B, 1); np.nanvar(B, 0, ddof=5); np.nanstd(B); B.mean(1, where=V > 0)
        B[B > 0].mean(); B[B > 0].std()
    """,
    "extremes": """
        A.max(); np.min(A, (0, 1)); A.max(-1); B.min(0, initial=1); np.ptp(B, 1); np.nanmax(B, 0)
        A.any(-1); np.all(B, 0); A[:0].all(); B.argmax(); np.argmin(B, 0)
        A.argmax(-1, keepdims=True); np.nanargmax(B, 1); np.maximum.reduce([B, B[::-1]])
        B[B > 0].min(); np.nanmin(V)
    """,
    "scans": """
        np.cumsum(V); B.cumsum(0); np.cumsum(A, 1); B.cumsum(); np.cumprod(B, 1); np.nancumsum(B, 0)
        np.maximum.accumulate(B) + 0; np.prod(B, 0); A[:0].prod(0); np.nanprod(V)
    """,
    "tables": """
        V[K]; B[K[0] % 6]; B[:, K[0]]; A[K % 6, K]; A[1, :, K[0] % 3]; A[..., [2, 1, 0]]
        V[[-1, 0, 3]]; V[K - 8]; np.take(B, K); V.take(K * 3, mode='wrap')
        np.take(A, K, 1, mode='clip'); np.take_along_axis(B, K, 1); V[K[0, 0]]; (V * V)[K].max(0)
        B[np.arange(6), K[:, 0]]; B[:, np.arange(8) % 3 == 0]; np.searchsorted([-3, 0, 0, 5], B)
        np.searchsorted(np.arange(-9, 9), B, 'right'); np.digitize(B, [5, 1, -2], True)
        np.isin(K, [1, 5]); np.interp(B, [-4, -1, 0.5, 3], [1, 0, 7.1, 2], right=9)
        np.interp(V, [0], [3], -1)
    """,
    "others": """
        np.diagonal(A, 1); B.trace(-2); np.delete(B, [0, 5], 1); np.choose(K % 3, [B, V, 1])
        np.searchsorted(np.linspace(-9, 9, 77), B)
        np.interp(B, np.arange(-40, 40), np.arange(80) % 7)
        np.interp(B, [-np.inf, -2, 0, 1, 3, np.inf], [1, 2, np.inf, np.inf, 4, 4])
        np.unravel_index(B.argmax(), B.shape); np.unwrap(B); K.view('f8') > 0
        B[:, 1] * np.ones((40, 1), B.dtype) + B[:, 1]
    """,
    "exact": """
        np.round(B, 2); B.round(); np.around(B, -1); np.fix(B); np.nan_to_num(B, posinf=7)
        np.real(V); np.polyval([0.3, -2, 1], B); np.polyval(V[:3], B); np.polyval([V[0], V[1]], B)
        np.select([B > 1, B < 0], [V, 2], 5); np.isclose(B, V, atol=1); np.isposinf(B)
        np.outer(V, V); np.subtract.outer(K[0], K[1]); np.zeros_like(B)
        np.ones_like(V, 'int8', shape=(2, 2)); np.full_like(B, 1) + B; np.copy(B)
        np.multiply(B, 2, dtype='float64')
        np.divide(B, V, out=np.zeros_like(B, float), where=V != 0); B.astype(np.result_type(B, 1.0))
        np.allclose(B, B)
    """,
}
TYPES = ["float32", "int16", "float64", "bool", "uint8", "float16", "int64", "bfloat16"]


def arrays(dtype):
    found = [noise(shape, dtype, n, special=0.04) for n, shape in enumerate([(6, 8, 3), (6, 8), 8])]
    indices = np.random.default_rng(0).integers(8, size=(6, 8))
    return [*(x != 0 if dtype == "bool" else x for x in found), indices]


@pytest.mark.parametrize("dtype", mostly_slow(TYPES, "float32"))
@pytest.mark.parametrize("kind", FORMS)
def test_each_form(kind, dtype):
    for form in filter(None, map(str.strip, FORMS[kind].replace("\n", ";").split(";"))):
        assert_obeys(
            define(f"def program(A, B, V, K): return {form}"), *arrays(dtype), context=form
        )


WRITES = """
    y[y > 0] = 0; y[B < 0] += 2; y[B > 0] = B[B > 0] * 2; y[1:-1, ::2] = V[:4]; y[0] = y[-1]
    y[2, 3] = 1; y[1:] += y[:-1]; y[::-1] = y; y.T[2] *= 3; y[:, V > 0] = 7; y[B[:, 0] > 0] = V
    y[[0, -1]] = 5; z = y[1:3]/ y += 1/ y = z; z = y[::2]/ z[z > 0] = 1
    z = y[0, 0]/ y[0] = 9/ y = y + z; y.fill(3); np.add(y, B, out=y); np.sqrt(abs(B[0]), out=y[1])
    np.clip(y, 0, 1, out=y); np.copyto(y, V, where=B > 0); y.reshape(6, 2, 4)[:, 0] = 0
    y = y.ravel()/ y[::7] = 0; y[y > 0] = y[y > 0].mean(); y[...] = [[1] * 8]
    y[0::2] = 1/ y[1::2] = B[:3]; y[B > 0] = V[K[B > 0] * (B[B > 0] > 0) + 9 * (B[B > 0] <= 0)]
    np.fill_diagonal(y, -1); y[1:-1, 1:] = 1; y = np.pad(y, 9)/ y[1:-1, 1:] += 1
    for i in range(1, 6): y[i] = y[i - 1] * 0.5 + B[i]; y = A * 1/ y[B > 0] = [1, 2, 3]
    z = np.float32(y)/ z[0] = 0; np.fix(B, out=y); np.concatenate([B[3:], B[:3]], out=y)
    np.stack([V] * 6, out=y); y[:, V > 0] = B[:, :1]; y[0, V > 0] = [1]
    y = y[V[:6].argmax()]/ y += 1
    m = np.eye(6, 8) > 0/ y[m] = B[m] * 3; y[np.arange(6) > 3] = B[:2]; y[np.arange(6) > 9] = B[:0]
    y = np.arange(8.0)/ y[V > 0] = 0; y = np.linspace(0, 1, 8) * 2/ z = y[2:]/ z += V[2:]
    y = np.array([1.0, 2])/ z = np.eye(2)/ z[0] = V[:2]/ np.asarray(y)[0] = V[0]/ y = y * z
    z = np.arange(8.0)/ y = np.broadcast_arrays(z, B)[0]/ z[0] = 9/ y = y + B
    y = V.max().reshape(()).T/ z = y/ z += 1; y = np.ascontiguousarray(V[V > 0]).max()
    y = np.ones_like(V[V > 0]).sum() * float(np.zeros(2).sum() + 1); y = B.any().any(0)
    y = np.fmax.reduce(y, initial=np.nan); y = np.pad(V, 1, constant_values=(V[0], V[1]))
    y = np.array([K[0, 0] * 0.5, 2**60 + 1], 'int64')
    y = np.var(K[:3], 0, out=np.empty(8, 'int16'))
    y = np.mean(K[:3].astype('float32'), 0, out=np.empty(8))
    y = y * (1 + hasattr(y.sum(), '__len__') + 2 * hasattr(y, 'flags'))
    y = A * 1/ y[B > 0, 1] = 0; y = A * 1/ y[B > 0] /= B[B > 0][:, None]
"""


@pytest.mark.parametrize("lines", [x.strip() for x in WRITES.strip().replace("\n", ";").split(";")])
def test_a_write_is_seen_through_every_view(lines):
    body = "\n    ".join(["y = B * 2", *lines.split("/ "), "return y"])
    assert_obeys(define(f"def program(A, B, V, K):\n    {body}"), *arrays("float32"), context=lines)


@pytest.mark.parametrize(
    ("lines", "error", "message"),
    [
        ("B[0] = 1", TypeError, "out="),
        ("np.negative(B, out=B)", TypeError, "out="),
        ("z = B.ravel(); z += 1", TypeError, "out="),
        ("z = y.ravel(); z[0] = 1", TypeError, "another form"),
        ("z = y.ravel(); y[0] = 1; y = z", TypeError, "another form"),
        ("z = y[V[:6].argmax()]; z[0] = 1", TypeError, "another form"),
        ("z = y[V[:6].argmax()]; y[:] = 1; y = z", TypeError, "another form"),
        ("z = y.astype(y.dtype, 'F', copy=False); z[0] = 1", TypeError, "another form"),
        ("y = np.add(V[V > 0], 1, out=V[V < 0]).sum()", TypeError, "length depends"),
        ("y = np.full_like(V[V > 0], V[V < 0]).sum()", TypeError, "length depends"),
        ("y = np.clip(y, 0, 1, dtype='f8')", TypeError, "<string>:3: .* np.clip with dtype="),
        ("y.shape = 48", TypeError, "reshape"),
        ("np.broadcast_to(y, (2, 6, 8))[0] = 1", ValueError, "read-only"),
        ("y = y[y > 0]", TypeError, "length depends"),
        ("y[y > 0] = B[B > 1]", TypeError, "length depends"),
        ("y[y > 0] = V", TypeError, "length depends"),
        ("y[K] = 0", TypeError, "array of indices"),
        ("y = y[y > np.inf].max()", ValueError, "no elements"),
        ("y = V[K + 1]", IndexError, r"<string>:3: an index is out of range .* \(8,\)"),
        ("y = V[K - 9 * (K == 0)][:1, :1]", IndexError, "out of range"),
        ("y = V[K * 2**60]", IndexError, "out of range"),
        ("y = V[B]", IndexError, "integer"),
        ("y = y[6]", IndexError, "out of bounds"),
        ("y = np.sort(y)", TypeError, "<string>:3: a fused function cannot call np.sort"),
        ("y = np.fft.fft(y)", TypeError, "np.fft.fft"),
        ("y = y @ V", TypeError, "multiply matrices"),
    ],
)
def test_what_cannot_be_followed_is_refused(lines, error, message):
    function = define(f"def program(A, B, V, K):\n    y = B * 2\n    {lines}\n    return y")
    with pytest.raises(error, match=message):
        lw.fuse(function)(*arrays("float32"))


def test_a_refusal_can_be_shown_by_pytest():
    with pytest.raises(TypeError) as caught:
        lw.fuse(lambda x: np.sort(x))(np.ones(3))
    assert "np.sort" in str(caught.getrepr(tbfilter=lambda error: error.traceback.filter(error)))


def test_moving_elements_keeps_their_byte_order():
    def moving(B):
        y = np.zeros_like(B)
        y[1:] = B[:-1]
        moved = np.pad(B, 1), np.roll(B, 1), B.ravel(), B[[3, 0, 1, 5, 2, 2, 4, 0, 5, 1]]
        return y, *moved, np.insert(B, 1, 0, 0), np.nan_to_num(B), np.pad(B, 1)[1:] + 1

    B = np.arange(48, dtype=">f4").reshape(6, 8)
    for expected, actual in zip(moving(B), lw.fuse(moving)(B), strict=True):
        assert (actual.dtype, actual.tobytes()) == (expected.dtype, expected.tobytes())


def test_an_index_out_of_range_leaves_out_as_it_was():
    function, out = lw.fuse(lambda at, table: table[at] + 1), np.zeros(300_000, "float32")
    at = np.arange(out.size) % 7
    at[-1] = 7
    with pytest.raises(IndexError):
        function(at, np.ones(7, "float32"), out=out)
    assert not out.any()


def test_a_view_costs_no_pass():
    x = noise((600, 700), "float32")
    for function in (
        lambda x: x[1:, ::2].T * 2 + x[:-1, 1::2].T,
        lambda x: (x * 2)[::-1, None][3:],
        lambda x: x.reshape(300, 2, 350, 2).max((1, 3)),
        lambda x: x.ravel().max(),
    ):
        (only,) = lw.plan(assert_fuses(function, x), x).passes
        assert "|" not in only


def test_making_arrays():
    def making(A, B, V, K):
        weights = np.array([0.25, 0.5, 0.25]) / np.ones(3).sum()
        total = np.zeros(B.shape, B.dtype)
        for channel, weight in zip(np.asarray(A).T, weights, strict=True):
            total += np.float32(channel.T * weight)
        levels = np.full((2, 8), V[0])
        levels[1] = np.array(V, np.float16)
        return total, levels, (np.arange(9) ** 2)[K], np.maximum.reduce([B, -B]), np.ptp([K, -K], 0)

    def reading_its_own(A, B, V, K):
        kernel = np.zeros(4)
        kernel[[0, 3]] = 2, 1
        return B * float(np.sort(kernel)[2])

    assert_obeys(making, *arrays("float32"))
    assert_fuses(reading_its_own, *arrays("float32"))
