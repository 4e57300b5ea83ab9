"""No graph or trace keeps the noise of an unseeded draw."""

import numpy as np
import pytest

import lanewise as lw

pytestmark = pytest.mark.slow

noisy = lw.fuse(lambda x: lw.normal(x) - lw.normal(x) + x)
DRAWS = {"operator": lw.normal, "fused": noisy}


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module._dynamo.reset()
    return module


@pytest.mark.parametrize("name", DRAWS)
def test_pytorch_seeds_a_draw_on_tensors(torch, name):
    x = torch.zeros(50)
    for draw in (
        DRAWS[name],
        lw.plan(DRAWS[name], x, **{"std": x + 1} if name == "operator" else {}),
    ):
        arrays = [x, x + 1] if name == "operator" else [x]
        torch.manual_seed(1)
        first, second = draw(*arrays), draw(*arrays)
        torch.manual_seed(1)
        assert torch.equal(first, draw(*arrays)) and (first != second).all()


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_checkpoint_draws_the_same_noise_again(torch, name, is_compiled):
    from torch.utils.checkpoint import checkpoint

    def step(w, zeros):
        return checkpoint(lambda w: w * DRAWS[name](zeros), w, use_reentrant=False)

    w = torch.ones(50, requires_grad=True)
    y = (torch.compile(step, backend="aot_eager") if is_compiled else step)(w, torch.zeros(50))
    y.sum().backward()
    assert torch.equal(w.grad, y.detach())


@pytest.mark.parametrize("name", DRAWS)
def test_compiled_draws_are_independent_beside_a_gradient(torch, name):
    def twice(w, x):
        return w * DRAWS[name](x), w * DRAWS[name](x)

    function = torch.compile(twice, backend="aot_eager_decomp_partition", fullgraph=True)
    w, x = torch.ones(50, requires_grad=True), torch.zeros(50)
    draws = [*function(w, x), *function(w, x)]
    assert len({tuple(each.tolist()) for each in draws}) == 4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [None, np.random.default_rng(1)])
def test_pytorch_cannot_keep_a_draw_that_has_no_tensor(torch, seed):
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return x + torch.from_numpy(lw.normal(samples=4, seed=seed))

    x = torch.zeros(4)
    with pytest.raises(TypeError, match="PyTorch graph would keep the noise"):
        torch.export.export(Noisy(), (x,), strict=False)
    with pytest.raises(TypeError, match="PyTorch trace would keep the noise"):
        torch.jit.trace(Noisy(), x)
    compiled = torch.compile(Noisy(), backend="eager")
    assert (compiled(x) != compiled(x)).all()


def test_an_exported_draw_is_new_at_each_run(torch):
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return lw.normal(x), noisy(x)

    x = torch.zeros(50)
    module = torch.export.export(Noisy(), (x,)).module()
    assert all((a != b).all() for a, b in zip(module(x), module(x), strict=True))


def test_jax_cannot_keep_an_unseeded_draw():
    jax = pytest.importorskip("jax")
    zeros = np.zeros(4, "float32")
    for draw in lw.normal, noisy, lambda x, plan=lw.plan(noisy, zeros): plan(x):  # noqa: B008
        draw(zeros), draw(zeros)
        with pytest.raises(TypeError, match="JAX trace would keep the noise"):
            jax.jit(lambda x, draw=draw: x + draw(zeros))(zeros)
    assert (
        jax.jit(lambda x: x + lw.normal(zeros, seed=1))(zeros) == lw.normal(zeros, seed=1)
    ).all()


def test_an_operator_refuses_series_whose_labels_differ():
    pd = pytest.importorskip("pandas")
    mean = pd.Series([1.0, 2.0], ["a", "b"])
    for call in lw.normal, lw.plan(lw.normal, mean, mean), lw.prelu:
        call(mean, mean)
        with pytest.raises(ValueError, match="has other labels than"):
            call(mean, mean.set_axis(["b", "a"]))
    table = pd.DataFrame(-np.ones((2, 2)), ["a", "b"], ["b", "a"])
    assert lw.prelu(table, mean, axis=0).tolist() == [[-1, -1], [-2, -2]]
    with pytest.raises(ValueError, match="slope has other labels than x"):
        lw.prelu(table, mean, axis=1)
