"""A repeated call on tensors skips Python's checks, and must still notice whatever changed."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import lanewise as lw
from lanewise.runtime.guards import dlpack_reader
from lanewise.runtime.libraries import library_of
from lanewise.runtime.program import Program

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")


def numbers(*shape):
    return torch.arange(1.0, 1 + np.prod(shape)).reshape(shape or ())


def repeated(call, *arguments, **keywords):
    """The result of a call that has become so familiar that Python does not run its program."""
    call(*arguments, **keywords)
    call(*arguments, **keywords)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Program, "run")
        return call(*arguments, **keywords)


@pytest.fixture(params=["operator", "fused", "plan", "older PyTorch"])
def copy(request, monkeypatch):
    """It copies a tensor like `numbers(3, 3)`, and has done so before."""
    if request.param == "older PyTorch":
        monkeypatch.setattr("lanewise.runtime.libraries.torch.dlpack_reader", lambda view: None)
        monkeypatch.setattr("lanewise.runtime.libraries.torch._quick_allocator", lambda _: None)
    lw.cast.declaration.dispatcher.forget()
    call = {
        "fused": lw.fuse(lambda x: x.astype("float32")),
        "plan": lw.plan(lw.cast, numbers(3, 3), "float32"),
    }.get(request.param, lambda x, out=None: lw.cast(x, "float32", out=out))
    assert torch.equal(repeated(call, numbers(3, 3)), numbers(3, 3))
    return call


def test_a_tensor_that_differs_gets_its_own_program(copy):
    x = numbers(3, 3)
    turned = x.clone()
    copy(turned)
    others = [x.T, turned.t_(), x[:2], x[None], x[0], x.int(), x.half(), x[:1].expand(3, 3), x[:0]]
    for other in others:
        repeated(copy, x)
        if isinstance(copy, lw.Plan):
            with pytest.raises((TypeError, ValueError), match="the plan was made for"):
                copy(other)
        else:
            assert torch.equal(copy(other), other.float())


def test_a_tensor_with_the_same_layout_is_read_for_what_it_means(copy):
    x = numbers(3, 3)
    assert torch.equal(copy(torch._neg_view(x)), -x)
    assert torch.equal(copy(numbers(4, 3)[1:]), x + 3)
    assert type(copy(x.numpy())) is np.ndarray
    assert type(copy(x)) is torch.Tensor


def test_a_conjugate_view_is_resolved():
    z = torch.tensor([1 + 2j])
    assert repeated(lw.cast, z, "complex128").tolist() == [1 + 2j]
    assert lw.cast(z.conj(), "complex128").tolist() == [1 - 2j]


def test_a_type_that_only_shares_a_byte_is_refused():
    x = torch.ones(4, dtype=torch.uint8)
    repeated(lw.cast, x, "float32")
    with pytest.raises((TypeError, ValueError), match="uint3"):
        lw.cast(x.view(torch.uint3), "float32")


@pytest.mark.filterwarnings("ignore")
def test_what_a_first_call_refuses_is_still_refused(copy):
    x = numbers(3, 3)

    def with_tangent():
        with torch.autograd.forward_ad.dual_level():
            copy(torch.autograd.forward_ad.make_dual(x, x))

    for match, call in [
        ("requires gradients", lambda: copy(x.clone().requires_grad_())),
        ("forward-mode", with_tangent),
        (r"jit\.trace", lambda: torch.jit.trace(lambda x: copy(x), x)),
        ("sparse", lambda: copy(x.to_sparse())),
        ("sparse", lambda: copy(x.to_sparse_csr())),
        ("nested", lambda: copy(torch.nested.nested_tensor(list(x)))),
        ("meta", lambda: copy(x.to("meta"))),
        ("vmap", lambda: torch.vmap(lambda each: copy(each))(numbers(2, 3, 3))),
        ("no memory", lambda: copy(torch._efficientzerotensor(3, 3))),
        ("masked", lambda: copy(torch.masked.masked_tensor(x, x > 2))),
    ]:
        repeated(copy, x)
        with pytest.raises((TypeError, ValueError, RuntimeError), match=match):
            call()


def test_a_parameter_is_taken_only_without_gradients_and_units(copy):
    weight = torch.nn.Parameter(numbers(3, 3))
    with torch.no_grad():
        assert torch.equal(repeated(copy, weight), weight)
    with pytest.raises(ValueError, match="requires gradients"):
        copy(weight)
    weight.unit = "volt"
    with torch.no_grad(), pytest.raises(TypeError, match="volt"):
        copy(weight)


def test_out_is_checked_each_time(copy):
    x, out = numbers(3, 3), torch.zeros(3, 3)
    assert repeated(copy, x, out=out) is out
    with pytest.raises(ValueError, match="negative view"):
        copy(x, out=torch._neg_view(out))
    with pytest.raises(ValueError, match="requires gradients"):
        copy(x, out=torch.zeros(3, 3, requires_grad=True))
    version = out._version
    copy(x, out=out)
    assert out._version > version
    copy(-x, out=out._lazy_clone())
    assert torch.equal(out, x)
    with torch.inference_mode():
        assert torch.equal(copy(x, out=torch.zeros(3, 3)), x)
    read_only = np.zeros((3, 3), "float32")
    repeated(copy, x, out=read_only)
    read_only.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        copy(x, out=read_only)


def test_an_out_that_now_overlaps_the_input():
    x = numbers(1001)
    repeated(lw.cast, x[:-1], "float32", out=torch.empty(1000))
    lw.cast(x[:-1], "float32", out=x[1:])
    assert x.tolist() == [1, *range(1, 1001)]


def test_pairs_seeds_and_numbers():
    x = numbers(1, 1, 2, 2)
    values, indices = repeated(lw.max_pool, x, 2, return_indices=True)
    assert (values.item(), indices.item()) == (4, 3)
    assert repeated(lw.prelu, -x, 0.5).sum() == -5 and lw.prelu(-x, 2.0).sum() == -20
    repeated(lw.poisson, x, seed=1)
    assert lw.poisson(x, seed=2).tolist() == lw.poisson(x.numpy(), seed=2).tolist()
    with pytest.raises(ValueError, match="is -1"):
        lw.poisson(-x, seed=2)


def test_no_reference_is_kept(copy):
    x, out = numbers(3, 3), torch.zeros(3, 3)
    result = copy(x)
    counts = list(map(sys.getrefcount, (x, out, result)))
    for _ in range(3):
        copy(x, out=out)
        result = copy(x)
    assert list(map(sys.getrefcount, (x, out, result))) == counts


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_compiler_is_not_misled_by_a_familiar_call(copy):
    torch._dynamo.reset()
    compiled = torch.compile(lambda x: copy(x + 1) * 2, backend="eager")
    for x in numbers(3, 3), -numbers(3, 3):
        assert torch.equal(compiled(x), (x + 1) * 2)


def test_dlpack_is_used_only_where_it_agrees_with_python():
    x = numbers(2, 3)
    view = library_of(x).view(x, "x")
    assert bool(dlpack_reader(view)) == hasattr(x, "__dlpack_c_exchange_api__")
    for other in x.clone(), x.T, x[None], x.as_strided((2, 3), (1, 2)), SimpleNamespace():
        assert dlpack_reader(view._replace(array=other)) is None
