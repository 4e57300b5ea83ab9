"""TensorFlow on the CPU: its raw operators, and compiled functions where it takes several."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from lanewise.formats import format_of
from lanewise.peers import Choice
from lanewise.peers.arguments import (
    CastArguments,
    DrawArguments,
    PoolArguments,
    PreluArguments,
    ReadyMadeArguments,
    ReductionArguments,
)
from lanewise.peers.base import Array, Prepared
from lanewise.peers.library import Peer, Ways, hold_onednn, hold_xla, lacks, offers, then

# Read on import. Without it, TensorFlow logs all over a report.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
tf: Any = importlib.import_module("tensorflow")
ops = tf.raw_ops


class TensorFlowPeer(Peer):
    name = "tensorflow"
    refusals = (tf.errors.OpError, TypeError, ValueError)
    takes_channels_first = False

    def __init__(self, choice: Choice) -> None:
        self.version = tf.__version__
        if choice.target == "avx2":
            # Its other kernels are compiled for AVX, with no wider variant to choose at run time.
            hold_onednn()
            hold_xla()
            self.beyond_avx2 = None
        if choice.threads is not None:
            try:
                tf.config.threading.set_intra_op_parallelism_threads(choice.threads)
                tf.config.threading.set_inter_op_parallelism_threads(1)
            except RuntimeError as error:
                raise ValueError("TensorFlow has started already, with other threads") from error

    def selected(self) -> AbstractContextManager[Any]:
        on_cpu: AbstractContextManager[Any] = tf.device("/CPU:0")
        return on_cpu

    @offers(CastArguments)
    def cast(self, cast: CastArguments) -> Ways:
        x, dtype = _tensor(cast.x), tf.as_dtype(cast.to.name)
        if cast.saturate:
            lacks(saturate=not cast.to.is_integer)
            yield Prepared(partial(tf.saturate_cast, x, dtype), _array)
        else:
            yield Prepared(partial(ops.Cast, x=x, DstT=dtype, Truncate=cast.truncate), _array)

    @offers(ReductionArguments)
    def reduce(self, reduce: ReductionArguments) -> Ways:
        lacks(initial=reduce.initial is not None)
        names = {"max": "Any", "min": "All"} if reduce.x.dtype == bool else {}
        operator = getattr(ops, names.get(reduce.kind, reduce.kind.title()))
        x, axes = _tensor(reduce.x), tf.constant(reduce.axes, tf.int32)
        yield Prepared(partial(operator, input=x, axis=axes, keep_dims=reduce.keepdims), _array)

    @offers(ReadyMadeArguments)
    def ready_made(self, call: ReadyMadeArguments) -> Ways:
        lacks(layer_norm=call.operator == "layer_norm")
        arrays = [_tensor(array) for array in (call.x, *call.others) if array is not None]
        library = tf.nn if call.operator in ("softmax", "gelu") else tf
        function = getattr(library, call.operator)
        yield Prepared(partial(function, *arrays), _array)
        if call.operator == "gelu":  # It takes several operators, which XLA fuses.
            yield Prepared(_compiled(function, *arrays), _array)

    @offers(PreluArguments)
    def prelu(self, prelu: PreluArguments) -> Ways:
        def clamped(y: Any) -> Any:
            y = y if prelu.low is None else tf.maximum(y, _tensor(prelu.low))
            return y if prelu.high is None else tf.minimum(y, _tensor(prelu.high))

        x, slope = _tensor(prelu.x[None]), _tensor(prelu.slope)
        layer = tf.keras.layers.PReLU(dtype=prelu.x.dtype.name)
        layer.alpha = slope  # in place of the weight that building it would make

        def by_selection(x: Any) -> Any:
            return clamped(tf.where(x < 0, x * slope, x))

        yield then(Prepared(lambda: clamped(layer.call(x)), _array), lambda y: y[0, ...])
        yield then(Prepared(_compiled(by_selection, x), _array), lambda y: y[0, ...])

    @offers(PoolArguments)
    def pool(self, pool: PoolArguments) -> Ways:
        lacks(dilation=pool.is_dilated, integers=pool.is_integer_mean, mean=not pool.mean)
        if len(pool.axes) == 1:
            yield from pool.as_row_of_image(self.pool)
            return
        x = _tensor(pool.x)
        window = {
            "ksize": pool.around(pool.each("size"), 1),
            "strides": pool.around(pool.each("stride"), 1),
        }
        if pool.return_indices:
            run = partial(ops.MaxPoolWithArgmax, input=x, padding=pool.named_padding(), **window)
            channels = pool.x.shape[-1]  # its indices count them too
            yield Prepared(run, lambda pair: (_array(pair[0]), _array(pair[1]) // channels))
            return
        operators = [_pooling(pool, window)]
        if pool.is_global:
            reduction = ops.Max if pool.kind == "max" else ops.Mean
            axes = tf.constant(pool.space)
            operators.append(lambda x: reduction(input=x, axis=axes, keep_dims=True))
        for operator in operators:
            pooled = partial(_root_mean_square, operator) if pool.kind == "l2" else operator
            yield Prepared(partial(pooled, x), _array)

    @offers(DrawArguments, "poisson")
    def poisson(self, poisson: DrawArguments) -> Ways:
        tf.random.set_seed(None)  # forgets the kernels of earlier calls, with their counters
        run = partial(
            ops.RandomPoissonV2,
            shape=tf.constant(poisson.samples, tf.int64),
            rate=_tensor(*poisson.parameters),
            seed=poisson.seed,
            dtype=tf.as_dtype(poisson.to.name),
        )
        yield Prepared(run, _array)

    @offers(DrawArguments, "binomial", "uniform", "gamma")
    def stateless(self, draw: DrawArguments) -> Ways:
        first, second = draw.parameters
        if draw.operator == "binomial":  # It takes n in p's type.
            lacks(dtype=first.dtype == np.int32)
            first = first.astype(second.dtype)
        if draw.operator == "gamma":  # It takes a rate in place of the scale.
            with np.errstate(all="ignore"):
                first, second = np.broadcast_arrays(first, 1 / second)
        sampler = getattr(tf.random, f"stateless_{draw.operator}")
        given = tf.constant(divmod(draw.seed, 2**32), tf.int64), _tensor(first), _tensor(second)
        yield Prepared(partial(sampler, draw.shape, *given, draw.to.name), _array)


def _tensor(array: Array) -> Any:
    return tf.constant(array, tf.as_dtype(format_of(array.dtype).name))


def _array(tensor: Any) -> Array:
    return np.asarray(tensor.numpy())


def _compiled(function: Callable[[Any], Any], x: Any) -> Callable[[], Any]:
    return partial(tf.function(function, autograph=False, jit_compile=True), x)


def _pooling(pool: PoolArguments, window: dict[str, Any]) -> Callable[[Any], Any]:
    is_planar, is_max = len(pool.axes) == 2, pool.kind == "max"
    if is_planar and is_max and not pool.is_inside:
        margins = np.ravel(pool.around(pool.each("margins"), (0, 0))).tolist()
        options = window | {"padding": "EXPLICIT", "explicit_paddings": margins}
    else:
        options = window | {"padding": pool.named_padding()}
    operator = getattr(ops, ("MaxPool" if is_max else "AvgPool") + ("" if is_planar else "3D"))
    argument = "value" if is_planar and not is_max else "input"
    return lambda x: operator(**{argument: x}, **options)


def _root_mean_square(average: Callable[[Any], Any], x: Any) -> Any:
    return ops.Sqrt(x=average(ops.Square(x=x)))
