"""Exact, fast tensor kernels: the same bits on every target, for any strides and threads."""

import sys as _sys
from types import ModuleType as _ModuleType
from typing import TYPE_CHECKING

from lanewise.ops import BUILT_IN as _BUILT_IN
from lanewise.system import shield as _shield

__version__ = "0.1.0"

__all__ = [
    "ArmQ",
    "Generator",
    "Plan",
    "Quantized",
    "Scheme",
    "SharedSeed",
    "Spec",
    "Tile",
    "avg_pool",
    "binomial",
    "cast",
    "dequantize",
    "fuse",
    "gamma",
    "get_num_threads",
    "l2_pool",
    "max_pool",
    "normal",
    "plan",
    "poisson",
    "prelu",
    "quantize",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "set_num_threads",
    "sum_pool",
    "targets",
    "uniform",
    "use_target",
]

if TYPE_CHECKING:
    from lanewise.ops.cast import cast
    from lanewise.ops.fusion.function import fuse
    from lanewise.ops.generator import Generator
    from lanewise.ops.noise import SharedSeed
    from lanewise.ops.plan import Plan, plan
    from lanewise.ops.pooling import ArmQ, avg_pool, l2_pool, max_pool, sum_pool
    from lanewise.ops.prelu import prelu
    from lanewise.ops.quantize import dequantize, quantize
    from lanewise.ops.reduce import reduce_max, reduce_min, reduce_sum
    from lanewise.ops.sampling import binomial, gamma, normal, poisson, uniform
    from lanewise.ops.seeding import Tile
    from lanewise.runtime.cpu.threads import get_num_threads, set_num_threads
    from lanewise.runtime.selection import targets, use_target
    from lanewise.runtime.spec import Spec
    from lanewise.schemes import Quantized, Scheme
else:
    # Each module is imported when one of its names is first used, so that a program pays only
    # for the operators that it calls.
    _NAMES_IN = _BUILT_IN | {
        "lanewise.ops.fusion.function": ("fuse",),
        "lanewise.ops.noise": ("SharedSeed",),
        "lanewise.ops.generator": ("Generator",),
        "lanewise.ops.plan": ("Plan", "plan"),
        "lanewise.ops.seeding": ("Tile",),
        "lanewise.runtime.cpu.threads": ("get_num_threads", "set_num_threads"),
        "lanewise.runtime.selection": ("targets", "use_target"),
        "lanewise.runtime.spec": ("Spec",),
        "lanewise.schemes": ("Quantized", "Scheme"),
    }

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_IN.items():
            if name in names:
                globals()[name] = getattr(_shield.import_module(module), name)
                return globals()[name]
        raise AttributeError(f"module 'lanewise' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

    class _Package(_ModuleType):
        def __setattr__(self, name: str, value: object) -> None:
            # Importing the subpackage `targets` would otherwise hide the function of that name.
            if not (name in __all__ and isinstance(value, _ModuleType)):
                super().__setattr__(name, value)

    _sys.modules[__name__].__class__ = _Package
