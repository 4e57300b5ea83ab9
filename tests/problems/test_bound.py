"""The derived bound passes every sound way to compute a function, and little else."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402

from lanewise.peers.arrays import from_torch  # noqa: E402
from lanewise.testing.problems import Precision, bound  # noqa: E402
from lanewise.testing.problems.steps import NoRule  # noqa: E402

pytestmark = pytest.mark.slow


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def passes(function, inputs, result, **precision):
    expected = bound.together(bound.bounds(function, inputs, Precision(**precision)))
    with np.errstate(all="ignore"):
        return not expected.missed(tuple(map(from_torch, bound.tensors_of(result)))).any()


def written_in_place(x, w):
    y = x * 1.1
    y[:, 1::2] += x[:, ::2].exp()
    y[0].mul_(3).tanh_()
    return y.transpose(1, 2)


def masked_attention(x, w):
    is_later = torch.ones(12, 12, dtype=torch.bool).triu(1)
    return (x @ x.mT / 4).masked_fill(is_later, -torch.inf).softmax(-1) @ x


# x is 3×4×12×12, and w is 4×4×3×3.
FUNCTIONS = {
    "activations": lambda x, w: F.gelu(x) + F.mish(x) * F.silu(x) - F.hardswish(x) + F.selu(x),
    "more activations": lambda x, w: F.logsigmoid(x) + F.celu(x, 0.7) + F.softsign(x) * 3,
    "glu and prelu": lambda x, w: F.prelu(F.glu(x, -1), w[0, :, 0, 0]),
    "layer norm": lambda x, w: F.layer_norm(x, (12,), x[0, 0, 0], x[0, 0, 1]),
    "group norm": lambda x, w: F.group_norm(F.conv2d(x, w), 2),
    "batch norm": lambda x, w: F.batch_norm(x, None, None, training=True),
    "instance norm": lambda x, w: F.instance_norm(x),
    "rms norm": lambda x, w: F.rms_norm(x, (12,), eps=1e-5) + F.normalize(x, dim=1),
    "moments": lambda x, w: torch.std_mean(x * 1.1, (1, 2)),
    "log softmax": lambda x, w: x.log_softmax(1) + x.logsumexp(2, True),
    "scans": lambda x, w: x.cumsum(-1) + (1 + x / 9).cumprod(2) + x.cummax(1).values,
    "product": lambda x, w: (1 + x / 9).prod(-1),
    "pools": lambda x, w: F.avg_pool2d(F.max_pool2d(x * 1.1, 3, 1, 1), 3, 2, 1, True, False),
    "adaptive pool": lambda x, w: F.adaptive_avg_pool2d(x, 5),
    "interpolation": lambda x, w: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "transposed": lambda x, w: F.conv_transpose2d(x, w, w[0, :, 0, 0], 2, 1),
    "grouped": lambda x, w: F.conv2d(F.pad(x * 1.1, (1,) * 4, "reflect"), w[:, :2], groups=2),
    "einsum": lambda x, w: torch.einsum("bchw,dc->bdhw", x, w[..., 0, 0]),
    "attention": lambda x, w: F.scaled_dot_product_attention(x, x.flip(0), x, is_causal=True),
    "masked attention": masked_attention,
    "cross entropy": lambda x, w: F.cross_entropy(x[0, 0], torch.arange(12), label_smoothing=0.1),
    "losses": lambda x, w: F.huber_loss(x[0], x[1]) + F.l1_loss(x[0], x[2]) + F.mse_loss(x, -x),
    "logits": lambda x, w: F.binary_cross_entropy_with_logits(x[0], x[1].sigmoid()),
    "divergence": lambda x, w: F.kl_div(x[0].log_softmax(-1), x[1].softmax(-1), reduction="sum"),
    "cosine": lambda x, w: F.cosine_similarity(x[0], x[1], -1),
    "sorted": lambda x, w: (x * 1.1).topk(3).values,
    "joined": lambda x, w: torch.cat([x.exp(), x.sin()], 1).roll(1, 2).tril(),
    "in place": written_in_place,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_pytorch_passes_and_narrower_inputs_do_not(name):
    function, inputs = FUNCTIONS[name], [draw(3, 4, 12, 12), draw(4, 4, 3, 3, seed=1)]
    assert passes(function, inputs, function(*inputs))
    assert not passes(function, inputs, function(*(x.bfloat16().float() for x in inputs)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_in_16_bits_pytorch_passes_and_zeros_do_not(name, dtype):
    inputs = [x.to(getattr(torch, dtype)) for x in (draw(3, 4, 12, 12), draw(4, 4, 3, 3, seed=1))]
    results = bound.tensors_of(FUNCTIONS[name](*inputs))
    assert passes(FUNCTIONS[name], inputs, results, dtype=dtype)
    assert not passes(FUNCTIONS[name], inputs, [x * 0 for x in results], dtype=dtype)


def one_by_one(terms, dtype=np.float32):
    """The least accurate of the sound orders."""
    sums = np.cumsum(terms.numpy().astype(dtype), -1, dtype=dtype)
    return torch.from_numpy(sums[..., -1].astype(np.float32))


ROWS = {
    "constant": lambda x: x[:, :1].expand_as(x),
    "nearly constant": lambda x: x + 1000,
    "few levels": lambda x: (x * 4).round().div(7).exp(),
    "one dwarfs the rest": lambda x: (x * 4).exp().sort(descending=True).values,
    "ascending": lambda x: x.sort().values,
    "squares": lambda x: x * x,
}


@pytest.mark.parametrize("length", [40, 1024, 65536])
@pytest.mark.parametrize("kind", ROWS)
def test_a_sequential_sum_passes_though_its_errors_are_alike(kind, length):
    x = ROWS[kind](draw(16, length)).contiguous()
    assert passes(lambda x: x.sum(-1), [x], one_by_one(x))
    b = torch.full((length, 1), 0.7)
    assert passes(torch.mm, [x, b], one_by_one(x * 0.7)[:, None])


def test_the_accumulator_and_tf32_are_options():
    x, b = draw(8, 256), draw(256, 8, seed=1)
    narrow = one_by_one(x, np.float16)
    assert not passes(lambda x: x.sum(-1), [x], narrow)
    assert passes(lambda x: x.sum(-1), [x], narrow, accumulator="float16")
    for inputs in ([x, b], [x.abs(), b.abs()]):
        left, right = ((each.view(torch.int32) & -8192).view(torch.float32) for each in inputs)
        assert not passes(torch.mm, inputs, left @ right)
        assert passes(torch.mm, inputs, left @ right, tf32=True)


def test_a_chain_of_eight_layers_keeps_a_useful_bound():
    def network(x, w):
        for layer in w:
            x = F.gelu(x @ layer)
        return x

    inputs = [draw(4, 64), draw(8, 64, 64, seed=1) / 6]
    assert passes(network, inputs, network(*inputs))
    assert not passes(network, inputs, network(*inputs) * 1.01)


def test_an_index_is_open_only_where_rounding_could_move_it():
    x = torch.tensor([[1.0, 3.0, 3.0], [1.0, 3.0, 2.0]])
    assert not passes(lambda x: x.argmax(1), [x], torch.tensor([2, 1]))
    assert passes(lambda x: x.exp().argmax(1), [x], torch.tensor([2, 1]))
    assert not passes(lambda x: x.exp().argmax(1), [x], torch.tensor([1, 2]))


def test_either_side_of_a_jump_within_reach_passes():
    x = torch.tensor([0.1, 0.5])

    def step(x):
        return torch.where(x * 10 > 1, 5.0, 0.0)

    assert passes(step, [x], torch.tensor([0.0, 5.0]))
    assert passes(step, [x], torch.tensor([5.0, 5.0]))
    assert not passes(step, [x], torch.tensor([5.0, 0.0]))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (torch.lgamma, "lgamma"),
        (lambda x: torch.fft.fft(x).real, "fft"),
        (torch.linalg.inv, "linalg_inv"),
        (lambda x: x + torch.rand_like(x), "random numbers"),
        (lambda x: x * x.mean().item(), "inexact value to Python"),
    ],
)
def test_what_has_no_rule_is_named(function, words):
    with pytest.raises(NoRule, match=words):
        bound.bounds(function, [draw(4, 4)], Precision())
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("scale", [1e-6, 1e-3, 1, 3e4])
@pytest.mark.parametrize(
    ("function", "formula"),
    [
        (F.softsign, lambda x: x.sign() * (1 - 1 / (1 + x.abs()))),
        (lambda x: x / (1 + torch.abs(x)), lambda x: x.sign() - x.sign() / (1 + x.abs())),
        (F.hardtanh, lambda x: ((x + 1).abs() - (x - 1).abs()) / 2),
        (F.hardtanh, lambda x: (x + 1).relu() - (x - 1).relu() - 1),
        (F.relu6, lambda x: (x.abs() - (x - 6).abs() + 6) / 2),
        (lambda x: x.clamp(max=0.3), lambda x: x - (x - 0.3).relu()),
        (F.leaky_relu, lambda x: 0.505 * x + 0.495 * x.abs()),
    ],
)
def test_a_usual_formula_that_cancels_passes_and_a_greater_error_does_not(function, formula, scale):
    x = draw(64, 1024) * scale
    assert passes(function, [x], formula(x))
    assert not passes(function, [x], formula(x) + 1e-5 * max(scale, 1))


def test_other_quotients_and_far_limits_get_no_such_allowance():
    x = draw(8, 64) * 1e-6
    for function in (lambda x: x / (1 + x.exp()), lambda x: x.clamp(max=1e9), torch.relu):
        assert not passes(function, [x], function(x) * 1.0001)
