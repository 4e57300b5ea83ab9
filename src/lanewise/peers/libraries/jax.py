"""JAX on the CPU, every call compiled by `jax.jit`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import jax
import numpy as np
from jax import lax, random
from jax import numpy as jnp
from jax.scipy import special

from lanewise.formats import format_of
from lanewise.peers import Choice, pipelines
from lanewise.peers.arguments import (
    EPSILON,
    CastArguments,
    DrawArguments,
    PoolArguments,
    PreluArguments,
    ReadyMadeArguments,
    ReductionArguments,
)
from lanewise.peers.arrays import KINDS
from lanewise.peers.base import Call, Prepared
from lanewise.peers.everyday import EVERYDAY
from lanewise.peers.library import Peer, Ways, hold_xla, lacks, offers

# From this many bytes on, mapping a new result's pages can cost more than handing the last back.
_WORTH_REUSING = 1 << 20


class JaxPeer(Peer):
    name = "jax"
    refusals = (
        AttributeError,
        IndexError,
        TypeError,
        ValueError,
        NotImplementedError,
        jax.errors.JaxRuntimeError,
    )

    def __init__(self, choice: Choice) -> None:
        self.version = jax.__version__
        if choice.threads is not None:
            # XLA has no call for this. It sizes its pool from the variable when it starts.
            os.environ["PJRT_NPROC"] = str(choice.threads)
            jax.config.update("jax_cpu_enable_async_dispatch", False)
        if choice.target == "avx2":
            hold_xla()
            self.beyond_avx2 = "the code that XLA generates is, but not the libraries that it calls"
        self._cpu = jax.devices("cpu")[0]
        self._latest: tuple[object, Any] = (None, None)

    @contextmanager
    def selected(self) -> Iterator[None]:
        with (
            jax.enable_x64(True),
            jax.default_device(self._cpu),
            warnings.catch_warnings(action="ignore"),
        ):
            yield

    @offers(*EVERYDAY)
    def everyday(self, call: Call) -> Ways:
        """The same code on JAX's modules. It refuses a function that writes to an array."""
        original = EVERYDAY[call.operator].undecorated  # type: ignore[attr-defined]
        names = original.__globals__ | {"np": jnp, "special": special}
        jitted = jax.jit(partial(FunctionType(original.__code__, names), **call.options))
        arrays = [jax.device_put(array) for array in call.arrays]
        yield Prepared(lambda: jax.block_until_ready(jitted(*arrays)), KINDS["numpy"].collect)

    @offers(CastArguments)
    def cast(self, cast: CastArguments) -> Ways:
        lacks(saturate=cast.saturate, truncate=cast.truncate)
        yield from self._compiled(("cast", cast.to), lambda x: x.astype(cast.to.dtype), cast.x)

    @offers(ReductionArguments, *ReductionArguments.operators, "reduce_sum")
    def reduce(self, reduce: ReductionArguments) -> Ways:
        options = {"axis": reduce.axes, "keepdims": reduce.keepdims, "initial": reduce.initial}
        # Given a 16-bit dtype it would add in that type, which by default it does not.
        if reduce.kind == "sum" and (reduce.to.dtype != reduce.x.dtype or reduce.to.is_integer):
            options["dtype"] = reduce.to.dtype
        function = partial(getattr(jnp, reduce.kind), **options)
        yield from self._compiled((reduce.kind, repr(options)), function, reduce.x)

    @offers(ReadyMadeArguments)
    def ready_made(self, call: ReadyMadeArguments) -> Ways:
        def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
            centred = x - x.mean(-1, keepdims=True)
            y = centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + EPSILON)
            y = y if weight is None else y * weight
            return y if bias is None else y + bias

        functions: dict[str, Callable[..., Any]] = {
            "softmax": jax.nn.softmax,
            "layer_norm": layer_norm,
            "matmul": jnp.matmul,
            "gelu": lambda x: jax.nn.gelu(x, approximate=False),
            "exp": jnp.exp,
        }
        yield from self._compiled(call.operator, functions[call.operator], call.x, *call.others)

    @offers(PreluArguments)
    def prelu(self, prelu: PreluArguments) -> Ways:
        def clamped(x: Any, slope: Any) -> Any:
            return jnp.clip(jax.nn.leaky_relu(x, slope), prelu.low, prelu.high)

        key = ("prelu", *(None if b is None else b.tobytes() for b in (prelu.low, prelu.high)))
        yield from self._compiled((*key, prelu.x.dtype), clamped, prelu.x, prelu.slope)

    @offers(PoolArguments)
    def pool(self, pool: PoolArguments) -> Ways:
        lacks(return_indices=pool.return_indices, integers=pool.is_integer_mean)
        format = format_of(pool.x.dtype)

        def fold(x: Any, start: float, combine: Any) -> Any:
            return lax.reduce_window(
                x,
                np.asarray(start, x.dtype),
                combine,
                pool.around(pool.each("size"), 1),
                pool.around(pool.each("stride"), 1),
                pool.around(pool.each("margins"), (0, 0)),
                window_dilation=pool.around(pool.each("dilation"), 1),
            )

        def pooled(x: Any) -> Any:
            if pool.kind == "max":
                return fold(x, -np.inf if format.kind == "float" else format.lowest, lax.max)
            y = fold(x * x if pool.kind == "l2" else x, 0, lax.add)
            y = y / pool.divisors().astype(x.dtype) if pool.mean else y
            return jnp.sqrt(y) if pool.kind == "l2" else y

        yield from self._compiled(vars(pool) | {"x": (pool.x.shape, format)}, pooled, pool.x)

    @offers(DrawArguments)
    def draw(self, draw: DrawArguments) -> Ways:
        name, shape, dtype, given = draw.operator, draw.shape, draw.to.dtype, draw.parameters
        lacks(dtype=name == "poisson" and not draw.to.is_integer)
        lacks(dtype=name == "binomial" and given[0].dtype == np.int32)
        lacks(scale=name == "gamma" and (given[1] < 0).any())  # JAX never sees it.
        samplers: dict[str, Callable[..., Any]] = {
            "poisson": lambda key, rate: random.poisson(key, rate, shape, dtype),
            "binomial": lambda key, n, p: random.binomial(key, n, p, shape, p.dtype),
            "normal": lambda key, mean, std: mean + std * random.normal(key, shape, dtype),
            "uniform": lambda key, low, high: random.uniform(key, shape, dtype, low, high),
            "gamma": lambda key, a, scale: scale * random.gamma(key, a, shape, dtype),
        }
        key = random.key(draw.seed)
        yield from self._compiled((name, shape, dtype), samplers[name], key, *given)

    @offers(pipelines.CAMERA)
    def camera(self, call: Call) -> Ways:
        def frame(key: Any, photons: Any, dark: Any) -> Any:
            shot, read = random.split(key)
            electrons = random.poisson(shot, photons * 0.8 + dark).astype("float32")
            noise = random.normal(read, photons.shape, "float32")
            volts = electrons * call.options["gain"] + 100 + 2.5 * noise
            counts = jnp.rint(jnp.clip(volts, 0, 4095)).astype("uint16")
            return lax.reduce_window(counts, np.uint16(0), lax.add, (2, 2), (2, 2), "VALID")

        key = random.key(call.options["seed"])
        # The time is all in the sampler, so handing the last result back would gain nothing.
        yield next(self._compiled(repr(call.options), frame, key, *call.arrays))

    @offers(pipelines.GATED)
    def gated(self, call: Call) -> Ways:
        yield from self._compiled("gated", lambda gate, x: jax.nn.silu(gate) * x, *call.arrays)

    @offers(pipelines.AFFINE)
    def affine(self, call: Call) -> Ways:
        def affine(x: Any) -> Any:
            y = x * call.options["scale"] + call.options["shift"]
            return jnp.clip(y, 0, 255).astype("uint8")

        yield from self._compiled(repr(call.options), affine, *call.arrays)

    @offers(pipelines.PRELU_POOL)
    def prelu_pool(self, call: Call) -> Ways:
        size, padding = call.options["size"], call.options["padding"]

        def pooled(x: Any, slope: Any) -> Any:
            y, margins = jax.nn.leaky_relu(x, slope[:, None, None]), [(padding, padding)] * 2
            window = (1, 1, size, size), (1, 1, 2, 2), [(0, 0), (0, 0), *margins]
            return lax.reduce_window(y, -np.inf, lax.max, *window).astype("float16")

        yield from self._compiled(repr(call.options), pooled, *call.arrays)

    def _compiled(self, key: object, function: Callable[..., Any], *arrays: Any) -> Ways:
        """Calls in a row with equal keys are the same function, and are compiled once."""
        if key != self._latest[0]:
            self._latest = key, jax.jit(function)
        arguments = [jax.device_put(array) for array in arrays]
        fresh = self._latest[1]
        yield Prepared(lambda: fresh(*arguments).block_until_ready(), np.array)
        last = fresh(*arguments)
        if last.nbytes >= _WORTH_REUSING:
            into = jax.jit(lambda _, *rest: function(*rest), donate_argnums=0, keep_unused=True)

            def reusing() -> Any:
                nonlocal last
                last = into(last, *arguments).block_until_ready()
                return last

            yield Prepared(reusing, np.array)
