"""Plans of fused functions."""

from __future__ import annotations

import copy
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from lanewise.kernels.planner.pipeline import PipelineConfig, PipelineSchedule
from lanewise.ops.fusion.captured import getters_of, is_constant
from lanewise.ops.fusion.recording import Recording, is_array, record
from lanewise.ops.plan import Plan, spec_of_example
from lanewise.runtime.libraries import module_for_device, module_of
from lanewise.runtime.libraries.containers import refuse_unaligned
from lanewise.runtime.selection import target_for
from lanewise.runtime.spec import Spec


class FusedPlan(Plan):
    """Call it with the function's arrays. Any of its other arguments may follow as keywords."""

    def __init__(
        self,
        function: Any,
        names: Sequence[str],
        given: dict[str, Any],
        positional: int,
        outs: Sequence[Spec] | None,
        target: str,
        library: str,
    ) -> None:
        """`given` holds every argument by name, a `Spec` for each array."""
        self._function, self._names, self._given = function.undecorated, names, given
        self._positional = positional
        self._arrays = sum(map(is_array, given.values()))
        self._getters = getters_of(function) if all(map(_is_fixed, given.values())) else None
        self._variables = self._read_variables()
        self._recording = self._record(copy.deepcopy(given))  # A Generator must not be advanced.
        trace, self._fused = self._recording.trace, self._recording.operator(checks_first=True)
        inputs = list(map(spec_of_example, trace.arrays, trace.names))
        super().__init__(self._fused, inputs, outs, {}, {"words": trace.words}, target, library)
        self._is_repeatable = self._getters is not None and self._recording.is_repeatable
        self._constants, self._traced_words = (
            tuple(trace.arrays[self._arrays :]),
            tuple(trace.words),
        )
        is_plain = self._recording.has_plain_results
        self._skips_function = self._is_repeatable and is_plain
        self._own_pickled = function, names, given, positional, outs, target, library

    @staticmethod
    def of(
        function: Any,
        names: Sequence[str],
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        tune: bool,
    ) -> FusedPlan:
        function.__signature__.bind(*arguments, **keywords)
        names = [*names, *(f"argument {n}" for n in range(len(names), len(arguments)))]
        given = dict(zip(names, arguments, strict=False)) | dict(keywords)
        out = given.pop("out", None)
        outs = out if isinstance(out, tuple | list) else [out]
        examples = {name: value for name, value in given.items() if is_array(value)}
        specs = {name: spec_of_example(value, name) for name, value in examples.items()}
        first = next(iter(examples.values()), Spec((), bool))
        device = spec_of_example(first, "the first array").device
        made = FusedPlan(
            function,
            names,
            given | specs,
            len(arguments),
            None if out is None else [spec_of_example(example, "out") for example in outs],
            target_for(device).name,
            module_for_device(device) if isinstance(first, Spec) else module_of(type(first)),
        )
        if not tune:
            return made
        made._tuned([*examples.values(), *made._recording.trace.arrays[len(examples) :]])
        return FusedPlan(*made._own_pickled)

    @property
    def passes(self) -> tuple[str, ...]:
        """What each pass over memory computes. Kernels that share a tile have "|" between them."""
        program = self._program
        schedule, config = program.schedule(program.target), program.config
        if isinstance(schedule, PipelineSchedule) and isinstance(config, PipelineConfig):
            return tuple(map(str, schedule.passes(config)))
        return tuple(", ".join(step.names) for step in self._fused.pipeline.steps)

    def __call__(self, *arrays: Any, out: Any = None, **per_call: Any) -> Any:
        if self._skips_function and not per_call:
            inputs, variables = arrays + self._constants, self._read_variables()
            entry = self._latest[out is None]
            result = entry(inputs, out, self._traced_words, variables, self._variables)
            if result is not None:
                return result
        if len(arrays) != self._arrays:
            names = ", ".join(name for name, value in self._given.items() if is_array(value))
            raise TypeError(f"this plan takes {names or 'no arrays'}, and then keywords")
        recording = self._recording
        is_same = self._is_repeatable and not per_call
        if not (is_same and all(map(operator.is_, self._read_variables(), self._variables))):
            recording = self._record_again(per_call)
        arrays += tuple(recording.trace.arrays[len(arrays) :])
        refuse_unaligned(arrays, recording.trace.names)
        run, words = super().__call__, recording.trace.noise.filled(recording.trace.words)
        return recording.run(lambda out: run(*arrays, out=out, words=words), arrays, out)

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedPlan, self._own_pickled

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}: {'; '.join(self.passes)}>"

    def _read_variables(self) -> tuple[Any, ...]:
        return tuple(map(operator.call, self._getters or ()))

    def _record(self, given: Mapping[str, Any]) -> Recording:
        items = list(given.items())
        arguments = [value for _, value in items[: self._positional]]
        return record(self._function, self._names, arguments, dict(items[self._positional :]))

    def _record_again(self, changed: Mapping[str, Any]) -> Recording:
        for name, value in changed.items():
            if is_array(value) or is_array(self._given.get(name)):
                raise TypeError(f"{name} cannot be an array that is given to a plan by keyword")
        recording = self._record(self._given | dict(changed))
        fused = recording.operator(checks_first=True)
        if fused is not self._fused and fused.pipeline != self._fused.pipeline:
            raise ValueError(
                f"{recording.name} now makes other calls, or on other types, than it did when the "
                "plan was made; make a new plan, or call the function itself"
            )
        return recording


def _is_fixed(argument: Any) -> bool:
    return is_array(argument) or is_constant(argument)
