"""PyTorch tensors go in without a copy and come back as tensors."""

import numpy as np
import pytest
from ops.calls import EACH_CALL, image
from ops.judge import assert_same

import lanewise as lw
from lanewise import reference
from lanewise.formats import FORMATS
from lanewise.runtime.libraries import library_of

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")


def as_numpy(tensor):
    assert type(tensor) is torch.Tensor
    dtype = FORMATS[str(tensor.dtype).removeprefix("torch.")].dtype
    return (
        tensor.reshape(-1).contiguous().view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)
    )


@EACH_CALL
def test_each_operator_keeps_channels_last(call):
    x = torch.from_numpy(image()).contiguous(memory_format=torch.channels_last)
    y = call(x)
    assert_same(call(x.numpy()), as_numpy(y))
    assert y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("name", [name for name in FORMATS if hasattr(torch, name)])
def test_every_type_that_both_have(name):
    x = np.float32([0, 1, 2.5, 96])
    y = lw.cast(torch.from_numpy(x), getattr(torch, name))
    assert_same(reference.cast(x, name), as_numpy(y))
    assert_same(reference.cast(as_numpy(y), "float32"), as_numpy(lw.cast(y, "float32")))


def test_views_are_read_where_they_lie():
    base = torch.from_numpy(image()).bfloat16()
    for x in base, base[1:, ::2, :, 3:].mT, base[:1].expand(3, -1, -1, -1), base[0, 0, 0, 1]:
        assert library_of(x).view(x, "x").address == x.data_ptr()
        assert torch.equal(lw.cast(x, "float32"), x.float())
    assert lw.cast(base[:0], "int8").shape == base[:0].shape


def test_pairs_scalars_and_samples_are_tensors_too():
    x = torch.from_numpy(image())
    values, indices = lw.max_pool(x, 3, 2, return_indices=True)
    expected = torch.nn.functional.max_pool2d(x, 3, 2, return_indices=True)
    assert torch.equal(values, expected[0])
    assert torch.equal(indices, expected[1])
    assert torch.equal(lw.reduce_max(x), x.max())
    rates = np.float32([0.5, 40])
    counts = lw.poisson(torch.from_numpy(rates), samples=3, seed=1)
    assert_same(lw.poisson(rates, samples=3, seed=1), as_numpy(counts))


def test_out_and_libraries_may_be_mixed():
    x, slope = torch.tensor([-2.0, 4]), np.float32([0.5, 3])
    assert lw.prelu(x, slope, out=x) is x
    assert x.tolist() == [-1, 4]
    assert lw.prelu(-slope, x).tolist() == [0.5, -12]
    assert lw.cast(slope, "float32", out=x).tolist() == [0.5, 3]
    shifted = torch.arange(100.0)
    lw.cast(shifted[:-1], "float32", out=shifted[1:])
    assert shifted.tolist() == [0, *range(99)]


def test_lazy_views_are_resolved():
    z = torch.tensor([1 + 2j]).conj()
    assert lw.cast(z, "complex128").tolist() == [1 - 2j]
    assert lw.cast(z.imag, "float64").tolist() == [-2]
    with pytest.raises(ValueError, match="conjugate"):
        lw.cast(z, "complex64", out=z)


def test_gradients_are_never_dropped_silently():
    weight = torch.nn.Parameter(torch.ones(2))
    with pytest.raises(ValueError, match="requires gradients"):
        lw.cast(weight, "float16")
    with torch.no_grad():
        assert type(lw.cast(weight, "float16")) is torch.Tensor
    with torch.inference_mode():
        x = torch.tensor([-1.0])
        assert lw.prelu(x, 2.0, out=x).item() == -2
    saved = torch.ones(2)
    loss = (weight * saved).sum()
    lw.cast([3, 4], "float32", out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_that_cannot_be_read_and_types_that_pytorch_lacks():
    x = torch.ones(2, 2)
    for match, call in [
        ("sparse", lambda: lw.cast(x.to_sparse(), "int8")),
        ("meta", lambda: lw.cast(x.to("meta"), "int8")),
        ("vmap", lambda: torch.vmap(lambda row: lw.cast(row, "int8"))(x)),
        ("PyTorch lacks", lambda: lw.cast(x, "float6_e2m3fn")),
        ("overlaps itself", lambda: lw.cast(x, "float32", out=x[:1].expand(2, 2))),
    ]:
        with pytest.raises((TypeError, ValueError), match=match):
            call()


def test_a_plan_made_from_a_tensor_allocates_tensors():
    x = torch.from_numpy(image())
    plan = lw.plan(lw.cast, x, torch.bfloat16)
    out = plan.allocate()
    assert plan(x, out=out) is out
    assert torch.equal(out, x.bfloat16())
    assert torch.equal(lw.plan(lw.cast, lw.Spec(x.shape, x.dtype), "bfloat16")(x), out)


def test_an_option_that_is_a_tensor_is_read_at_every_call():
    x, size = np.ones((1, 1, 6, 6), "float32"), torch.tensor(2)
    for value in (2, 2, 2, 3, 3, 3, 2):
        size.fill_(value)
        assert lw.max_pool(x, size).shape == (1, 1, 6 // value, 6 // value)


def test_an_option_that_needs_a_gradient_is_refused():
    x, top = torch.ones(3), torch.tensor(0.5, requires_grad=True)
    for call in lambda: lw.prelu(x, 0.1, max=top), lambda: lw.reduce_max(x, initial=[top]):
        with pytest.raises(ValueError, match=r"(max|initial) requires gradients"):
            call()
    assert lw.prelu(x, 0.1, max=top.detach()).tolist() == [0.5] * 3
