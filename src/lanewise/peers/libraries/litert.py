"""LiteRT (TensorFlow Lite), whose interpreter hands what it can to XNNPACK."""

from __future__ import annotations

from importlib.metadata import version
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from lanewise.formats import format_of
from lanewise.peers import Choice
from lanewise.peers.arguments import (
    CastArguments,
    PoolArguments,
    PreluArguments,
    ReductionArguments,
)
from lanewise.peers.base import Array, NotCovered, Prepared
from lanewise.peers.library import Peer, Ways, lacks, offers

_POOLS = {"max": "MAX_POOL_2D", "avg": "AVERAGE_POOL_2D", "l2": "L2_POOL_2D"}


class _AlignedBuffer(schema.BufferT):  # type: ignore[misc]
    """The schema asks for 16-byte alignment, which its Python classes leave out."""

    def Pack(self, builder: Any) -> Any:
        builder.Prep(16, len(self.data))
        return super().Pack(builder)


class LiteRtModel:
    """Builtin operators in a row, each taking the result of the one before."""

    def __init__(self, x: Array, zero_point: int | None = None) -> None:
        """With a `zero_point`, its tensors of the type of `x` are quantized, with scale 1."""
        self.x = np.asarray(x, order="C")
        self._zero_point = zero_point
        self._graph = schema.SubGraphT(tensors=[], operators=[])
        self._model = schema.ModelT(
            version=3, operatorCodes=[], subgraphs=[self._graph], buffers=[schema.BufferT()]
        )
        self._graph.inputs = self._graph.outputs = [self._tensor(x.shape, x.dtype)]

    def add(
        self,
        builtin: str,
        shape: tuple[int, ...],
        *constants: Array,
        dtype: np.dtype[Any] | None = None,
        options: Any = None,
    ) -> LiteRtModel:
        """`shape` and `dtype` describe the result."""
        code = getattr(schema.BuiltinOperator, builtin)
        operator = schema.OperatorT(
            opcodeIndex=len(self._model.operatorCodes),
            inputs=self._graph.outputs + [self._constant(array) for array in constants],
            outputs=[self._tensor(shape, self.x.dtype if dtype is None else dtype)],
        )
        if options is not None:
            union_member = type(options).__name__.removesuffix("T")
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, union_member)
            operator.builtinOptions = options
        old_code = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
        self._model.operatorCodes.append(schema.OperatorCodeT(old_code, builtinCode=code))
        self._graph.operators.append(operator)
        self._graph.outputs = operator.outputs
        return self

    def serialize(self) -> bytes:
        builder = flatbuffers.Builder()
        builder.Finish(self._model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def _constant(self, array: Array) -> int:
        self._model.buffers.append(_AlignedBuffer(np.frombuffer(array.tobytes(), np.uint8)))
        return self._tensor(array.shape, array.dtype, buffer=len(self._model.buffers) - 1)

    def _tensor(self, shape: tuple[int, ...], dtype: np.dtype[Any], buffer: int = 0) -> int:
        code = getattr(schema.TensorType, dtype.name.upper(), None)
        if code is None:
            raise NotCovered(f"LiteRT has no {dtype.name}")
        tensor = schema.TensorT(list(shape), code, buffer, f"t{len(self._graph.tensors)}")
        if self._zero_point is not None and dtype == self.x.dtype:
            tensor.quantization = schema.QuantizationParametersT(
                scale=[1.0], zeroPoint=[self._zero_point]
            )
        self._graph.tensors.append(tensor)
        return len(self._graph.tensors) - 1


class LiteRtPeer(Peer):
    name = "litert"
    refusals = (RuntimeError, ValueError)
    takes_channels_first = False

    def __init__(self, choice: Choice) -> None:
        self.version = version("ai-edge-litert")
        self._threads = choice.threads

    @offers(CastArguments)
    def cast(self, cast: CastArguments) -> Ways:
        lacks(saturate=cast.saturate, truncate=cast.truncate)
        model = LiteRtModel(cast.x).add("CAST", cast.x.shape, dtype=cast.to.dtype)
        yield self._load(model, cast.to.dtype)

    @offers(ReductionArguments)
    def reduce(self, reduce: ReductionArguments) -> Ways:
        lacks(initial=reduce.initial is not None)
        names = {"max": "ANY", "min": "ALL"} if reduce.x.dtype == bool else {}
        builtin = f"REDUCE_{names.get(reduce.kind, reduce.kind.upper())}"
        model = LiteRtModel(reduce.x, 0 if _is_quantizable(reduce.x) else None)
        yield self._load(_reduced(model, builtin, reduce.axes, reduce.keepdims))

    @offers(PreluArguments)
    def prelu(self, prelu: PreluArguments) -> Ways:
        model = LiteRtModel(prelu.x).add("PRELU", prelu.x.shape, prelu.slope)
        for builtin, bound in (("MAXIMUM", prelu.low), ("MINIMUM", prelu.high)):
            if bound is not None:
                model.add(builtin, prelu.x.shape, bound)
        yield self._load(model)

    @offers(PoolArguments)
    def pool(self, pool: PoolArguments) -> Ways:
        lacks(
            three_spatial_axes=len(pool.axes) > 2,
            dilation=pool.is_dilated,
            return_indices=pool.return_indices,
            mean=not pool.mean,
            rounding=pool.rounding != "nearest_away",
        )
        if len(pool.axes) == 1:
            yield from pool.as_row_of_image(self.pool)
            return
        rows, columns = pool.axes
        padding = getattr(schema.Padding, pool.named_padding())
        options = schema.Pool2DOptionsT(
            padding, columns.stride, rows.stride, columns.size, rows.size
        )
        shape = (len(pool.x), rows.outputs, columns.outputs, pool.x.shape[-1])
        zero_point = pool.zero_point if _is_quantizable(pool.x) else None
        yield self._load(
            LiteRtModel(pool.x, zero_point).add(_POOLS[pool.kind], shape, options=options)
        )
        if pool.is_global and pool.kind != "l2":
            builtin = "REDUCE_MAX" if pool.kind == "max" else "MEAN"
            yield self._load(_reduced(LiteRtModel(pool.x, zero_point), builtin, pool.space, True))

    def _load(self, model: LiteRtModel, dtype: np.dtype[Any] | None = None) -> Prepared:
        interpreter = Interpreter(model_content=model.serialize(), num_threads=self._threads)
        interpreter.allocate_tensors()
        (x,), (y,) = interpreter.get_input_details(), interpreter.get_output_details()
        # It passes the types that NumPy lacks as other types of the same size.
        interpreter.set_tensor(x["index"], model.x.view(x["dtype"]))
        result_type = model.x.dtype if dtype is None else dtype
        return Prepared(
            interpreter.invoke, lambda _: interpreter.get_tensor(y["index"]).view(result_type)
        )


def _is_quantizable(x: Array) -> bool:
    return format_of(x.dtype).name in ("int8", "uint8", "int16")


def _reduced(
    model: LiteRtModel, builtin: str, axes: tuple[int, ...], keepdims: bool
) -> LiteRtModel:
    shape = tuple(
        1 if axis in axes else extent
        for axis, extent in enumerate(model.x.shape)
        if keepdims or axis not in axes
    )
    options = schema.ReducerOptionsT(keepdims)
    return model.add(builtin, shape, np.array(axes, np.int32), options=options)
