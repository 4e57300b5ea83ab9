"""ONNX Runtime on the CPU: a small graph for each call, with its input and outputs bound."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from lanewise.formats import format_of
from lanewise.peers import Choice
from lanewise.peers.arguments import (
    EPSILON,
    CastArguments,
    DequantizeArguments,
    PoolArguments,
    PreluArguments,
    QuantizeArguments,
    ReadyMadeArguments,
    ReductionArguments,
    matrix_block,
)
from lanewise.peers.base import Array, NotCovered, Prepared, Result
from lanewise.peers.library import Peer, Ways, lacks, offers, then
from lanewise.peers.quantizers import LEAST_SCALE, TiledMatrix, as_stored
from lanewise.schemes import Scheme

_OPSETS = {"": 22, "com.microsoft": 1}
_PACKED_INTEGERS = ("int4", "uint4")
_Level = onnxruntime.GraphOptimizationLevel


class Chain:
    """Operators in a row, each taking the result of the one before."""

    def __init__(self, x: Array) -> None:
        self.x = _aligned(x.shape, x.dtype)
        self.x[...] = x
        self.types = [x.dtype]
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.results = ["x"]
        self.packed_type: int | None = None
        """The 4-bit type of the input, if its bytes hold two elements each."""

    def add(self, operator: str, *operands: Array | str, **attributes: Any) -> Chain:
        """An operand is a constant, or a name: "x" for the input, "" for one left out."""
        inputs = self.results[:1]
        inputs += [each if isinstance(each, str) else self.constant(each) for each in operands]
        self.results = [f"y{len(self.nodes)}.{index}" for index in range(len(self.types))]
        self.nodes.append(helper.make_node(operator, inputs, self.results, **attributes))
        return self

    def constant(self, array: Array) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def described_input(self) -> tuple[int, tuple[int, ...]]:
        """The element type and the shape."""
        if self.packed_type is None:
            return _element_type(self.x.dtype), self.x.shape
        return self.packed_type, (*self.x.shape[:-1], 2 * self.x.shape[-1])

    def serialize(self) -> bytes:
        x = helper.make_tensor_value_info("x", *self.described_input())
        outputs = [
            helper.make_tensor_value_info(name, _element_type(dtype), None)
            for name, dtype in zip(self.results, self.types, strict=True)
        ]
        graph = helper.make_graph(self.nodes, "call", [x], outputs, self.constants)
        opsets = [helper.make_opsetid(*opset) for opset in _OPSETS.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        return bytes(model.SerializeToString())


class OnnxRuntimePeer(Peer):
    name = "onnxruntime"
    refusals = (
        errors.Fail, errors.InvalidArgument, errors.InvalidGraph, errors.NotImplemented,
        errors.RuntimeException, RuntimeError,
    )  # fmt: skip

    def __init__(self, choice: Choice) -> None:
        self.version = onnxruntime.__version__
        self._threads = choice.threads or 0

    @offers(CastArguments)
    def cast(self, cast: CastArguments) -> Ways:
        is_float8 = cast.to.name.startswith("float8")
        lacks(saturate=cast.saturate and not is_float8, truncate=cast.truncate)
        chain = Chain(cast.x)
        chain.types = [cast.to.dtype]
        options = {"saturate": int(cast.saturate)} if is_float8 else {}
        yield self._bind(chain.add("Cast", to=_element_type(cast.to.dtype), **options))

    @offers(ReductionArguments)
    def reduce(self, reduce: ReductionArguments) -> Ways:
        lacks(initial=reduce.initial is not None)
        operator, axes = f"Reduce{reduce.kind.title()}", np.array(reduce.axes, np.int64)
        options = {"keepdims": int(reduce.keepdims), "noop_with_empty_axes": 1}
        yield self._bind(Chain(reduce.x).add(operator, axes, **options))

    @offers(ReadyMadeArguments)
    def ready_made(self, call: ReadyMadeArguments) -> Ways:
        operands = [array for array in call.others if array is not None]
        options = {}
        if call.operator == "layer_norm":
            lacks(absent_weight=call.others[0] is None)
            options = {"epsilon": EPSILON}
        names = {"layer_norm": "LayerNormalization", "matmul": "MatMul"}
        operator = names.get(call.operator, call.operator.title())
        yield self._bind(Chain(call.x).add(operator, *operands, **options))

    @offers(PreluArguments)
    def prelu(self, prelu: PreluArguments) -> Ways:
        chain = Chain(prelu.x).add("PRelu", prelu.slope)
        if prelu.low is not None or prelu.high is not None:
            chain.add(
                "Clip", *("" if bound is None else bound for bound in (prelu.low, prelu.high))
            )
        yield self._bind(chain)

    @offers(PoolArguments)
    def pool(self, pool: PoolArguments) -> Ways:
        lacks(integers=pool.is_integer_mean and (pool.kind == "l2" or pool.x.itemsize != 1))
        is_quantized = pool.channels_last or pool.is_integer_mean
        chain = _quantized_pooling(pool) if is_quantized else _pooling(pool)
        # Full optimisation moves the data to a blocked layout and back, which may not pay.
        for level in (_Level.ORT_ENABLE_BASIC, _Level.ORT_ENABLE_ALL):
            way = self._bind(chain, level)
            yield Prepared(way.run, partial(_indices_within_plane, pool, way))

    @offers(QuantizeArguments)
    def quantize(self, call: QuantizeArguments) -> Ways:
        scheme = call.scheme
        lacks(float64=call.x.dtype == np.float64)
        # With one block a row, it is the library's fast form: a scale for each index of an axis.
        chain = Chain(_block_rows(call.x, scheme, call.x.shape))
        if call.x.dtype != np.float32:
            chain.add("Cast", to=TensorProto.FLOAT)
        (wide,) = chain.results
        if call.scales is None:
            half_range = np.array(TiledMatrix.of(scheme, call.x.shape).half_range, np.float32)
            chain.add("Abs").add("ReduceMax", np.array([1]), keepdims=0).add("Div", half_range)
            chain.add("Max", np.array(LEAST_SCALE, np.float32))
        else:
            chain.results = [chain.constant(call.scales.ravel())]
        (scales,) = chain.results
        chain.results = [wide]
        zero_points = _zero_points(call.zero_points, scheme, len(chain.x))
        chain.add("QuantizeLinear", scales, zero_points, axis=0)
        chain.types = [zero_points.dtype]
        if call.scales is None:
            chain.results, chain.types = [*chain.results, scales], [*chain.types, np.dtype("f4")]
        way = self._bind(chain)
        yield Prepared(way.run, lambda returned: as_stored(way.collect(returned), call))

    @offers(DequantizeArguments)
    def dequantize(self, call: DequantizeArguments) -> Ways:
        q = call.q
        chain = Chain(_block_rows(q.codes, q.scheme, q.shape))
        if q.scheme.bits == 4:
            chain.packed_type = _element_type(_code_type(q.scheme))
        zero_points = _zero_points(q.zero_points, q.scheme, len(chain.x))
        chain.add("DequantizeLinear", q.scales.ravel(), zero_points, axis=0)
        chain.types = [call.to.dtype]
        if call.to.name != "float32":
            chain.add("Cast", to=_element_type(call.to.dtype))
        yield then(self._bind(chain), lambda y: y.reshape(q.shape))

    def _bind(self, chain: Chain, level: Any = _Level.ORT_ENABLE_ALL) -> Prepared:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.graph_optimization_level = level
        options.log_severity_level = 4
        session = onnxruntime.InferenceSession(chain.serialize(), options, ["CPUExecutionProvider"])
        binding = session.io_binding()
        binding.bind_input("x", "cpu", 0, *chain.described_input(), chain.x.ctypes.data)
        # One run with unbound outputs lets the library itself say what shape they have.
        for name in chain.results:
            binding.bind_output(name)
        session.run_with_iobinding(binding)
        shapes = [output.shape() for output in binding.get_outputs()]
        outputs = tuple(map(_aligned, shapes, chain.types))
        for name, output in zip(chain.results, outputs, strict=True):
            binding.bind_output(name, *_described(output))
        outputs = tuple(map(_as_stored_by_onnx, outputs))
        run = partial(session.run_with_iobinding, binding)
        # The binding holds bare pointers: it is this closure that keeps the input alive.
        return Prepared(run, lambda _: outputs if len(chain.types) > 1 else outputs[0])


def _block_rows(array: Array, scheme: Scheme, shape: tuple[int, ...]) -> Array:
    """The elements or the codes of an array of `shape`, with one block in each row."""
    lacks(
        scale_dtype=scheme.scale_dtype != "float32",
        element=scheme.bits < 8 and not scheme.is_integer,
    )
    rows, columns = matrix_block(scheme, shape)
    lacks(tiles=rows > 1 and columns < shape[1])
    return array.reshape(math.prod(scheme.scales_shape(shape)), -1)


def _code_type(scheme: Scheme) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, scheme.element, scheme.element))


def _zero_points(given: Array | None, scheme: Scheme, count: int) -> Array:
    """Their type is what tells the library the type of the codes."""
    return (np.zeros(count) if given is None else given.ravel()).astype(_code_type(scheme))


def _as_stored_by_onnx(output: Array) -> Array:
    """4-bit integers are packed in pairs, so they fill only the first half of their array."""
    if output.dtype.name not in _PACKED_INTEGERS:
        return output
    return output.view(np.uint8).ravel()[: output.size // 2]


def _element_type(dtype: np.dtype[Any]) -> int:
    name = dtype.name if dtype.name in _PACKED_INTEGERS else format_of(dtype).name
    if name.startswith(("float4_", "float6_")):
        raise NotCovered(f"ONNX packs {name} into less than a byte")
    try:
        return int(helper.np_dtype_to_tensor_dtype(dtype))
    except ValueError as error:
        raise NotCovered(f"ONNX has no {name}") from error


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An empty array on a cache line, as the library's own allocator would give."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, offset=-memory.ctypes.data % 64)


def _described(array: Array) -> tuple[Any, ...]:
    return "cpu", 0, _element_type(array.dtype), array.shape, array.ctypes.data


def _window(pool: PoolArguments) -> dict[str, Any]:
    return {
        "kernel_shape": pool.each("size"),
        "strides": pool.each("stride"),
        "pads": pool.each("before") + pool.each("after"),
        "ceil_mode": int(pool.axes[0].ceil_mode),
    }


def _pooling(pool: PoolArguments) -> Chain:
    """The standard operators, which take channels first."""
    chain = Chain(pool.x)
    operator = "MaxPool" if pool.kind == "max" else "AveragePool" if pool.mean else "LpPool"
    options = _window(pool) | {"dilations": pool.each("dilation")}
    if operator == "AveragePool":
        options["count_include_pad"] = int(pool.count_padding)
    if pool.return_indices:
        chain.types.append(np.dtype(np.int64))
    elif pool.is_global and not format_of(pool.x.dtype).is_integer:
        operator, options = f"Global{operator}", {}
    if pool.kind == "l2" and pool.mean:
        return chain.add("Mul", "x").add(operator, **options).add("Sqrt")
    return chain.add(operator, **options)


def _quantized_pooling(pool: PoolArguments) -> Chain:
    """The operators that its quantizer emits, which also take channels last."""
    lacks(channels_last=pool.x.itemsize != 1 or pool.return_indices)
    chain, options = Chain(pool.x), _window(pool) | {"domain": "com.microsoft"}
    if pool.kind == "max":
        return chain.add("NhwcMaxPool", dilations=pool.each("dilation"), **options)
    lacks(dilation=pool.is_dilated, rounding=not pool.may_round_to_even)
    scale = (np.array(1, np.float32), np.array(pool.zero_point, pool.x.dtype))
    options["count_include_pad"] = int(pool.count_padding)
    options["channels_last"] = int(pool.channels_last)
    return chain.add("QLinearAveragePool", *scale, *scale, **options)


def _indices_within_plane(pool: PoolArguments, way: Prepared, returned: Any) -> Result:
    result = way.collect(returned)
    if not isinstance(result, tuple):
        return result
    planes = np.arange(pool.x.shape[0] * pool.x.shape[1]) * np.prod(pool.each("extent"))
    return result[0], result[1] - planes.reshape(pool.x.shape[:2] + (1,) * len(pool.axes))
