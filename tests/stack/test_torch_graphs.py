"""The operators under torch.compile and torch.export."""

import io
import subprocess
import sys

import numpy as np
import pytest

import lanewise as lw

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow


def image(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


class Pipeline(torch.nn.Module):
    def forward(self, x, slope):
        y = lw.prelu(lw.prelu(x, slope, axis=1, max=float("inf")), 0.3, min=-0.0)
        values, indices = lw.max_pool(y, [3, 3], 2, "same", return_indices=True)
        small = lw.cast(values * 20, torch.int8, saturate=True)
        arm = lw.avg_pool(small, 2, arithmetic=lw.ArmQ(4))
        counts = lw.poisson(values.abs(), seed=2**63 + 5, dtype=np.int32, samples=2)
        return arm, indices, counts, lw.reduce_min(lw.l2_pool(y, "global"), (1, 2))


def assert_equal(expected, actual):
    for want, got in zip(expected, actual, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert torch.equal(want, got)


def compiled(function, backend="aot_eager", **keywords):
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **keywords)


def test_compile_has_no_graph_break_and_takes_new_shapes():
    function, slope = compiled(Pipeline()), image(4)
    for side in (12, 17):
        x = image(2, 4, side, side + 3)
        assert_equal(Pipeline()(x, slope), function(x, slope))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = image(2, 4, 15, 21)
        assert_equal(Pipeline()(x, slope), function(x, slope))


class Quantizing(torch.nn.Module):
    def forward(self, x):
        scheme = lw.Scheme("uint4", (8,), symmetric=False)
        q, given = lw.quantize(x, "nvfp4"), lw.quantize(x, "int8", scales=0.05, zero_points=3)
        decoded = lw.dequantize(q, torch.bfloat16), lw.dequantize(lw.quantize(x, scheme))
        noisy = lw.sum_pool(lw.normal(x, 0.1, seed=3), 2, axes=(0, 1))
        return q.codes, q.global_scale, given.codes, *decoded, lw.reduce_sum(noisy, 0)


def test_quantizing_normal_and_sums_compile_and_export():
    x = image(6, 48)
    assert_equal(Quantizing()(x), compiled(Quantizing())(x))
    program = torch.export.export(Quantizing(), (x,))
    assert_equal(Quantizing()(x), program.module()(x))
    assert_opcheck_passes(program)


def assert_opcheck_passes(program):
    nodes = [node for node in program.graph.nodes if str(node.target).startswith("lanewise.")]
    assert len(nodes) >= 8
    for node in nodes:
        arguments = torch.fx.node.map_arg(node.args, _ones_like_example)
        checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        # The schema test compares its inputs with `allclose`, which PyTorch lacks for float8.
        if not any("float8" in str(each.dtype) for each in arguments[0]):
            checks.append("test_schema")
        torch.library.opcheck(node.target, arguments, test_utils=checks)


def test_inductor_keeps_strides_seeds_and_out():
    def noisy(rates, seed, out):
        tile = lw.Tile((0, 1), (40, 40))
        lw.poisson(rates.T, seed=seed, tile=tile, out=out)
        return lw.poisson(rates), lw.poisson(rates)

    function, rates = compiled(noisy, "inductor"), image(20, 30).abs() * 50
    out = torch.empty(30, 20, dtype=torch.int64)
    for seed in range(12):  # More than Dynamo would compile for.
        first, second = function(rates, seed, out)
        assert torch.equal(out, lw.poisson(rates.T, seed=seed, tile=lw.Tile((0, 1), (40, 40))))
        assert not torch.equal(first, second)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_a_dynamic_batch(strict):
    dynamic = {"x": {0: torch.export.Dim("batch", max=1000)}, "slope": None}
    arguments = image(2, 4, 12, 15), image(4)
    program = torch.export.export(Pipeline(), arguments, dynamic_shapes=dynamic, strict=strict)
    arguments = image(5, 4, 12, 15), image(4)
    assert_equal(Pipeline()(*arguments), program.module()(*arguments))
    if strict:
        return
    assert_opcheck_passes(program)
    torch.export.save(program, saved := io.BytesIO())
    script = (
        "import io, sys, torch, lanewise.torch;"
        "program = torch.export.load(io.BytesIO(sys.stdin.buffer.read()));"
        "print(program.module()(torch.full((3, 4, 12, 15), 2.0), torch.ones(4))[-1].tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], input=saved.getvalue())
    assert printed.split() == b"[[2.0], [2.0], [2.0]]".split()


@lw.fuse
def camera(photons, gain, window, seed):
    electrons = lw.poisson(abs(photons) * gain, seed=seed, dtype="float32")
    return lw.sum_pool(lw.prelu(electrons - 3, 0.5), window), electrons > 2


def test_a_fused_function_is_one_node_that_takes_new_numbers():
    scaled = lw.fuse(lambda x, gain, seed: lw.normal(x * gain, 0.5, seed=seed + 1))

    def both(x, gain, seed, out):
        scaled(x + 1, gain, seed=seed, out=out)
        return *camera(out, 2.0, (2, 2), seed), out.clone()

    function, x = compiled(both), image(1, 2, 4, 6).contiguous(memory_format=torch.channels_last)
    for seed, stance in enumerate(["default", "default", "fail_on_recompile"], start=2):
        arguments = x, 0.1 + seed, seed, torch.empty_like(x)
        with torch.compiler.set_stance(stance):
            assert_equal(both(*arguments), function(*arguments))


def test_a_seed_stays_an_input_where_a_window_must_be_built_in():
    def frame(x, seed):
        return camera(x, 2.0, 2, seed)

    function, x = compiled(frame), image(1, 2, 4, 6)
    for seed, stance in enumerate(["default", "default", "fail_on_recompile"], start=2):
        with torch.compiler.set_stance(stance):
            assert_equal(frame(x, seed), function(x, seed))


def test_new_scales_widths_and_large_seeds_share_a_graph():
    @lw.fuse
    def noisy(x, seed, *, gain=2.0):
        y = lw.dequantize(lw.quantize(x * gain, lw.Scheme("int8", None)))
        return lw.cast(lw.normal(y, seed=seed), torch.float16)

    def changing_numbers(x, number, seed):
        codes = lw.quantize(x, lw.Scheme("int8", None), scales=number).codes
        return codes, lw.normal(x, number, seed=1), noisy(x, seed)

    def four_bits(x):
        return (lw.dequantize(lw.quantize(x, "mxfp4")),)

    first, second, x = compiled(changing_numbers), compiled(four_bits), image(4, 64)
    for step in range(12):  # More than Dynamo would compile for.
        arguments = x, 0.1 + step, 2**63 + step
        assert_equal(changing_numbers(*arguments), first(*arguments))
        wide = image(4, 70 + step)
        assert_equal(four_bits(wide), second(wide))


def test_each_fused_function_has_its_own_node():
    run, x = compiled(lambda function, x: function(x)), image(4)
    for factor in 2, 3:
        assert torch.equal(run(lw.fuse(lambda x, factor=factor: x * factor), x), x * factor)


def test_a_fused_function_whose_result_changes_type_is_refused():
    dtype = "float32"
    narrow = lw.fuse(lambda x: x.astype(dtype))
    function = compiled(lambda x: narrow(x))
    function(image(4))
    dtype = "float16"
    with pytest.raises(RuntimeError, match="other shapes or types"):
        function(image(4))


GAIN = 2.0


def test_compiled_code_may_assign_what_a_fused_function_reads(monkeypatch):
    scaled = lw.fuse(lambda x: x * GAIN)

    def function(x):
        global GAIN
        GAIN = 3.0
        return scaled(x + 1)

    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert torch.compile(function, backend="eager")(torch.zeros(2)).tolist() == [3, 3]


def test_a_fused_function_cannot_take_another_path_for_a_number_that_is_an_input():
    @lw.fuse
    def scaled(x, gain, other):
        try:
            return x * float(gain) * (other if isinstance(other, float) else 0)
        except TypeError:
            return x.astype("int8")

    assert compiled(lambda x: scaled(x, 2.5, 2.0))(torch.ones(2)).tolist() == [5, 5]


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x, 2.5, 2, seed=2**63 + 5)


@pytest.mark.parametrize("strict", [False, True])
def test_a_fused_function_is_exported(strict):
    x, saved = image(1, 2, 4, 6), io.BytesIO()
    torch.export.save(torch.export.export(Calling(camera), (x,), strict=strict), saved)
    program = torch.export.load(io.BytesIO(saved.getvalue()))
    assert_equal(Calling(camera)(-2 * x), program.module()(-2 * x))
    (node,) = (node for node in program.graph.nodes if str(node.target).startswith("lanewise."))
    torch.library.opcheck(node.target, torch.fx.node.map_arg(node.args, _ones_like_example))


def test_a_fused_function_that_captures_an_array_is_refused_by_name():
    weights = image(6)
    module = Calling(lw.fuse(lambda x, *numbers, seed: x * weights))
    with pytest.raises(Exception, match="fused_function_with_more_than_tensors_and_constants"):
        compiled(module)(image(6))
    with pytest.raises(TypeError, match="may read only constants"):
        torch.export.export(module, (image(6),), strict=False)
    with pytest.raises(Exception, match="requires gradients"):
        compiled(Calling(camera))(image(1, 2, 4, 6).requires_grad_())


def _ones_like_example(node):
    example = node.meta["val"]
    shape = [getattr(getattr(extent, "node", None), "hint", extent) for extent in example.shape]
    return torch.ones(shape, dtype=example.dtype)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_what_is_not_supported_is_refused_by_name():
    x = image(4)

    def top(x):
        return lw.reduce_max(x)

    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace"):
        torch.jit.trace(top, x)
    with pytest.raises(ValueError, match="forward-mode"):
        torch.func.jvp(top, (x,), (x,))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="forward-mode"):
        top(torch.autograd.forward_ad.make_dual(x, x))
    with pytest.raises(Exception, match="requires gradients"):
        compiled(top)(x.clone().requires_grad_())
    with pytest.raises(Exception, match="axis=3 is out of range"):
        compiled(lambda x: lw.reduce_max(x, 3))(x)
