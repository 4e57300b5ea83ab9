"""`Generator`: NumPy's, with its commonest distributions drawn by Lanewise's kernels."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from contextvars import copy_context
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from numbers import Number
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from lanewise.formats import FORMATS
from lanewise.kernels.descriptions import Sample, broadcast_shape
from lanewise.kernels.layout import Layout
from lanewise.kernels.sampling.binomial import Binomial
from lanewise.kernels.sampling.continuous import Gamma, Normal, ScaledExponential, Uniform
from lanewise.kernels.sampling.counts import CountSampler
from lanewise.kernels.sampling.poisson import Poisson
from lanewise.kernels.sampling.sampler import Constraint, Sampler
from lanewise.lang import Lanes, signbit
from lanewise.ops.arguments import real_array
from lanewise.ops.declaration import Declaration
from lanewise.ops.dispatch import TRACE, is_dynamo_tracing
from lanewise.ops.noise import tracer_in_use
from lanewise.ops.registry import with_dispatcher
from lanewise.ops.seeding import SEEDING, sample_of, seeds_of, shape_of
from lanewise.runtime.selection import CHOSEN

_ARRAY_OF: dict[type, Any] = {float: np.array, np.float64: np.array, int: real_array}
_ndarray, _trace, _chosen_target = np.ndarray, TRACE.get, CHOSEN.get
_OTHER_NUMBERS = Decimal, Fraction, np.longdouble
_ZERO, _ONE = np.array(0.0), np.array(1.0)


class Generator(np.random.Generator):
    """A `numpy.random.Generator` whose commonest distributions are fast, and can be fused.

    `poisson`, `binomial`, `normal`, `uniform`, `gamma`, `exponential`, `random` and the `standard_`
    forms take NumPy's arguments, and arrays of any library. Each call takes a new seed from the bit
    generator, so its numbers differ from NumPy's. The other methods are NumPy's own.
    """

    __slots__ = ("_next_seed",)

    def __init__(self, seed: Any = None) -> None:
        """`seed` is anything that `numpy.random.default_rng` takes."""
        super().__init__(np.random.default_rng(seed).bit_generator)
        self._next_seed = seeds_of(self.bit_generator)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.bit_generator,), getattr(self, "__dict__", None) or None

    def __setstate__(self, attributes: Any) -> None:
        """Only a subclass has any."""
        vars(self).update(attributes)

    # In a fused function these run on a stand-in for `self`, so they only hand it on as the seed.

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        return _POISSON.draw(self, (lam,), size)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        if type(n) is not int and issubclass(type(n), Number | list | tuple):
            n = np.asarray(n, np.int64)
        return _BINOMIAL.draw(self, (n, p), size)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return _NORMAL.draw(self, (loc, scale), size)

    def standard_normal(self, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
        return _NORMAL.draw(self, (_ZERO, _ONE), size, dtype, out)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return _UNIFORM.draw(self, (low, high), size)

    def random(self, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
        return _UNIFORM.draw(self, (_ZERO, _ONE), size, dtype, out)

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
        return _GAMMA.draw(self, (shape, scale), size)

    def standard_gamma(
        self, shape: Any, size: Any = None, dtype: Any = np.float64, out: Any = None
    ) -> Any:
        return _GAMMA.draw(self, (shape, _ONE), size, dtype, out)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        return _EXPONENTIAL.draw(self, (scale,), size)

    def standard_exponential(
        self, size: Any = None, dtype: Any = np.float64, method: str = "zig", out: Any = None
    ) -> Any:
        """Both of NumPy's methods give the same draws here."""
        return _EXPONENTIAL.draw(self, (_ONE,), size, dtype, out)


class _LikeNumPy(Sampler):
    """A sampler that refuses what NumPy's method does, with the same error."""

    method: ClassVar[str]
    unsigned: ClassVar[tuple[int, ...]] = ()
    """The parameters of which NumPy refuses -0, but lets NaN and infinity through."""

    @property
    def rules(self) -> Sequence[Constraint]:
        def holds(x: Any) -> Any:
            return ~(signbit(x) if isinstance(x, Lanes) else np.signbit(x)) | (x != x)

        own = [
            Constraint((n,), holds, f"{self.names[n]} must not be negative") for n in self.unsigned
        ]
        return own or super().rules

    def refusal(self, *inputs: NDArray[Any]) -> Exception:
        pairs = zip(inputs, self.widenings, strict=True)
        given = [x if x.dtype.kind in "biu" else x.astype(to.target.dtype) for x, to in pairs]
        try:
            getattr(np.random.default_rng(0), self.method)(*given)
        except (ValueError, OverflowError) as error:
            return error.with_traceback(None)
        except TypeError:
            pass  # NumPy has no such call to compare with.
        return super().refusal(*inputs)


def _itself(x: Any) -> Any:
    return x


class _NumPyPoisson(_LikeNumPy, Poisson):
    method, names = "poisson", ("lam",)


class _NumPyBinomial(_LikeNumPy, Binomial):
    method = "binomial"


class _NumPyUniform(_LikeNumPy, Uniform):
    method = "uniform"


class _NumPyNormal(_LikeNumPy, Normal):
    method, names, unsigned = "normal", ("loc", "scale"), (1,)


class _NumPyGamma(_LikeNumPy, Gamma):
    method, unsigned = "gamma", (0, 1)


class _NumPyExponential(_LikeNumPy, ScaledExponential):
    method, unsigned = "exponential", (0,)


class _Method:
    """The operator behind some of a Generator's methods."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        options = inspect.signature(lambda size, dtype: None)
        declaration = Declaration(
            sampler.method, options, sampler.names, self._describe, SEEDING, from_number=real_array
        )
        declaration.function = self.draw
        self._dispatcher = with_dispatcher(declaration).dispatcher
        self._latest = self._dispatcher.latest
        self._gives_counts = issubclass(sampler, CountSampler)

    def draw(
        self,
        generator: Generator,
        given: tuple[Any, ...],
        size: Any,
        dtype: Any = np.float64,
        out: Any = None,
    ) -> Any:
        """NumPy draws one number in under half a microsecond, so the usual path is kept short."""
        if is_dynamo_tracing():
            # The bit generator's state cannot be part of a graph, so the graph is broken here.
            eagerly = sys.modules["torch"].compiler.disable(self._draw_any)
            return eagerly(generator, given, size, dtype, out)
        first, last = given[0], given[-1]
        if type(first) is not _ndarray:
            first = _ARRAY_OF.get(type(first), _itself)(first)
        if type(last) is not _ndarray:
            last = first if len(given) == 1 else _ARRAY_OF.get(type(last), _itself)(last)
        is_plain = type(first) is type(last) is _ndarray and out is None
        if not is_plain or _trace() is not None or tracer_in_use():
            return self._draw_any(generator, given, size, dtype, out)
        (run, expected), words = self._latest[True], (generator._next_seed(), 0, 0)
        arrays = (first, last)[: len(given)]
        result = run(arrays, None, words, (_chosen_target(), size, dtype), expected)
        if result is None:
            result = self._dispatcher.call(arrays, None, (size, dtype), words)
        if size is not None and not result.size:
            # No kernel has read the parameters, but NumPy checks them even so.
            self._dispatcher.call(arrays, None, (None, dtype), words)
        return result.item() if size is None and not result.ndim else result

    def _draw_any(self, generator: Generator, given: Any, size: Any, dtype: Any, out: Any) -> Any:
        given = tuple(float(x) if issubclass(type(x), _OTHER_NUMBERS) else x for x in given)
        size = tuple(np.shape(out)) if size is None and out is not None else size
        trace = _trace()
        if trace is not None and size is None and not any(map(np.ndim, given)):
            return self._draw_number(trace, generator, given, dtype)
        result = self._dispatcher.call(given, out, (size, dtype), (generator, 0, 0))
        return (
            result.item()
            if size is None and type(result) is _ndarray and not result.ndim
            else result
        )

    def _draw_number(self, trace: Any, generator: Generator, given: Any, dtype: Any) -> Any:
        """In a fused function one number is drawn at once, since Python may branch on it."""
        from lanewise.ops.fusion.tracer import holds_a_tracer, refuse

        if holds_a_tracer(given):
            refuse("draw a Python number from an array's value", "give size=(), for an array")
        trace.drew_a_number(self._sampler.method, generator)
        untraced = copy_context()
        untraced.run(TRACE.set, None)
        return untraced.run(self.draw, generator, given, None, dtype)

    def _describe(self, size: Any, dtype: Any, **parameters: Layout) -> Sample:
        layouts, formats = list(parameters.values()), tuple(x.format for x in parameters.values())
        if "n" in parameters and formats[0].kind == "float":
            raise TypeError(f"n has type {formats[0]}, but it must be an integer")
        if self._gives_counts:
            sampler = self._sampler(formats, FORMATS["int64"], marks_invalid=False)
        elif np.dtype(dtype) in (np.float32, np.float64):
            sampler = self._sampler(formats, FORMATS[np.dtype(dtype).name])
        else:
            raise TypeError(f"Unsupported dtype {np.dtype(dtype)!r}; it must be float32 or float64")
        shape = broadcast_shape(layouts)
        whole = shape if size is None else shape_of(size, "size")
        leading = len(whole) - len(shape)
        if np.broadcast_shapes(whole, shape) != whole:
            raise ValueError(f"size={size!r} must hold the parameters, whose shape is {shape}")
        return replace(
            sample_of(sampler, whole[:leading], None, None, *layouts), spread=whole[leading:]
        )


_POISSON, _BINOMIAL, _NORMAL = map(_Method, (_NumPyPoisson, _NumPyBinomial, _NumPyNormal))
_UNIFORM, _GAMMA, _EXPONENTIAL = map(_Method, (_NumPyUniform, _NumPyGamma, _NumPyExponential))
