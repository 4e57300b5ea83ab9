"""Plans: an operator validated and compiled once, for arrays of known layouts."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lanewise.kernels.launch import trace
from lanewise.lang import Module
from lanewise.ops.arguments import flag
from lanewise.ops.dispatch import CallCache, key_of_call, no_entry
from lanewise.ops.keys import frozen_options
from lanewise.ops.registry import OPERATORS, is_fused, operator_of
from lanewise.ops.structured import FlatCall, StructuredDeclaration, structured_result
from lanewise.runtime.arrays import input_views, output_views, results
from lanewise.runtime.guards import NativeCall
from lanewise.runtime.libraries import library_named, library_of, module_for_device, module_of
from lanewise.runtime.libraries.containers import is_labelled
from lanewise.runtime.program import program_for
from lanewise.runtime.selection import listed_target, target_for, usable_target
from lanewise.runtime.spec import Spec, layout_of, spec_of
from lanewise.runtime.view import View
from lanewise.targets import Target


def plan(
    operator: Callable[..., Any], /, *arguments: Any, tune: bool = False, **keywords: Any
) -> Plan:
    """Validates and compiles a call of `operator`, for the target in use now.

    The arguments are the operator's own, with a `Spec` or an example for each array. Give one
    for `out` if the output will have strides of its own.

    With `tune`, every way to run the call is timed on the examples. The fastest is then used by
    this plan, and by later calls and processes with the same layouts. The bits stay the same.
    """
    if is_fused(operator):
        if inspect.ismethod(operator):
            arguments = operator.__self__, *arguments
        fused: Plan = vars(operator)["plan_fused"](arguments, keywords, flag(tune, "tune"))
        return fused
    declaration = operator_of(operator)
    if declaration is None:
        raise TypeError(f"operator={operator!r} must be one of lanewise's {', '.join(OPERATORS)}")
    bound = declaration.signature.bind(*arguments, **keywords)
    bound.apply_defaults()
    if isinstance(declaration, StructuredDeclaration):
        call = declaration.flatten(*arguments, **keywords)
        flat = declaration.flat(tuple(call.inputs))
        inner = plan(flat, *call.inputs.values(), **call.options, out=call.out, tune=tune)
        fixed = {name: bound.arguments[name] for name in declaration.options}
        without_arrays = call._replace(inputs=dict.fromkeys(call.inputs), out=None)
        return StructuredPlan(operator, fixed, without_arrays, inner._pickled[1:])
    given, out = bound.arguments, bound.arguments["out"]
    if declaration.usual_dtype and given["dtype"] is None:
        given["dtype"] = declaration.usual_dtype(*(given[name] for name in declaration.inputs))
    inputs = [spec_of_example(given[name], name) for name in declaration.inputs]
    outs = None if out is None else out if isinstance(out, tuple | list) else [out]
    lead = declaration.lead([given[name] for name in declaration.inputs])
    device, first = inputs[lead].device, given[declaration.inputs[lead]]
    made = Plan(
        operator,
        inputs,
        outs and [spec_of_example(example, "out") for example in outs],
        frozen_options({name: given[name] for name in declaration.options}),
        {name: given[name] for name in declaration.per_call},
        target_for(device).name,
        module_for_device(device) if isinstance(first, Spec) else module_of(type(first)),
        lead,
    )
    return made._tuned([given[name] for name in declaration.inputs]) if flag(tune, "tune") else made


class Plan:
    """Made by `plan`. Call it with the operator's arrays, from any number of threads."""

    def __init__(
        self,
        operator: Any,
        inputs: Sequence[Spec],
        outs: Sequence[Spec] | None,
        options: Mapping[str, Any],
        per_call: dict[str, Any],
        target: str,
        library: str,
        lead: int = 0,
    ) -> None:
        self._pickled = operator, inputs, outs, options, per_call, target, library, lead
        self._operator, self._inputs, self._library = operator.declaration, inputs, library
        checked = self._operator.check([layout_of(spec) for spec in inputs], **options)
        self._per_call, self._words_of, self._axis = per_call, checked.words, options.get("axis")
        checked.words(*copy.deepcopy(per_call).values())  # A Generator must not be advanced.
        layouts = checked.outputs if outs is None else tuple(map(layout_of, outs))
        device = inputs[lead].device
        self._program = program_for(
            checked.description, checked.inputs, layouts, usable_target(target), device
        )
        self._outputs = tuple(spec_of(layout, device) for layout in layouts)
        self._entries: CallCache[NativeCall] = CallCache()
        # The latest entries for calls with an `out` and without, which may be of other libraries.
        self._latest: list[NativeCall] = [no_entry, no_entry]
        self._expected = [(layout_of(spec), spec.device) for spec in (*inputs, *self._outputs)]

    @property
    def output(self) -> Any:
        """The result's `Spec`, or a pair of them where the operator returns a pair."""
        return self._outputs if len(self._outputs) > 1 else self._outputs[0]

    @property
    def target(self) -> str:
        return self._program.target.name

    def allocate(self) -> Any:
        """Uninitialised memory to pass as `out`: NumPy's for JAX, whose own cannot be written."""
        name, program = self._library, self._program
        library = library_named(module_for_device(program.device) if name == "jax" else name)
        outputs = output_views(None, program.outputs, library, program.device)
        return results(None, outputs, library, None)

    def __call__(self, *arrays: Any, out: Any = None, **per_call: Any) -> Any:
        """Runs on arrays that match the plan. Per-call arguments, such as `seed`, may follow."""
        words = self._words(per_call) if per_call or self._per_call else ()
        result = self._latest[out is None](arrays, out, words, (), ())
        return self._call_anew(arrays, out, words) if result is None else result

    def _call_anew(self, arrays: tuple[Any, ...], out: Any, words: tuple[int, ...]) -> Any:
        """A call that the latest entry has not taken. Another may, or else Python makes it."""
        if len(arrays) != len(self._inputs):
            names = ", ".join(self._operator.inputs)
            raise TypeError(f"this plan takes {names}, and then keywords")
        if sum(map(is_labelled, arrays)) > 1:
            from lanewise.ops.labelled import refuse_for_plan

            refuse_for_plan(self._operator.inputs, arrays, self._axis)
        arrays = tuple([np.array(x) if type(x) in (int, float) else x for x in arrays])
        key = key_of_call(arrays, out, options_key=())
        if entry := self._entries.get(key):
            self._latest[out is None] = entry
            if (result := entry(arrays, out, words, (), ())) is not None:
                return result
        lead = self._operator.lead(arrays)
        program, library = self._program, library_of(arrays[lead])
        inputs = input_views(arrays, self._operator.inputs, lead)
        outputs = output_views(out, program.outputs, library, program.device)
        if [(view.layout, view.device) for view in inputs + outputs] != self._expected:
            for view, spec, name in zip(inputs, self._inputs, self._operator.inputs, strict=True):
                _check_match(view, spec, name)
            for view, spec in zip(outputs, self._outputs, strict=True):
                _check_match(view, spec, "out")
        program.run(inputs, outputs, words, fresh=out is None)
        if key is not None and entry is None:
            self._latest[out is None] = entry = program.shortcut(inputs, outputs) or no_entry
            self._entries.put(key, entry)
        return results(out, outputs, library, arrays[lead])

    def ir(self, target: str | None = None) -> str:
        """The optimised LLVM IR of its kernels, for any target, usable here or not."""
        return self._listing(target, Target.optimised_ir)

    def assembly(self, target: str | None = None) -> str:
        """The assembly of its kernels: PTX for "cuda" or such as "sm_90", SPIR-V for "sycl"."""
        return self._listing(target, Target.assembly)

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, self._pickled

    def __repr__(self) -> str:
        inputs = ", ".join(map(repr, self._inputs))
        return f"<Plan of {self._operator.name}({inputs}) on {self.target}>"

    def _tuned(self, examples: Sequence[Any]) -> Plan:
        from lanewise.runtime.autotune import tune

        pairs = zip(examples, self._operator.inputs, strict=True)
        views = [None if isinstance(x, Spec) else library_of(x).view(x, name) for x, name in pairs]
        tune(self._program, views, self._words_of(*copy.deepcopy(self._per_call).values()))
        self._operator.function.forget()
        return Plan(*self._pickled)

    def _words(self, given: dict[str, Any]) -> tuple[int, ...]:
        values = self._per_call | given
        if len(values) > len(self._per_call):
            unknown = ", ".join(name for name in given if name not in self._per_call)
            raise TypeError(f"{unknown} cannot be given when a plan is called")
        words: tuple[int, ...] = self._words_of(*values.values())
        return words

    def _listing(self, name: str | None, render: Callable[[Target, Module], str]) -> str:
        program = self._program
        target = listed_target(name, program.target)
        launches = program.launches(target)
        kernels = dict.fromkeys(each for launch in launches for each in launch.kernels)
        return "\n".join(render(target, trace(target, *kernel)) for kernel in kernels)


class StructuredPlan(Plan):
    """The plan of an operator that has optional inputs or records, around that of its flat call."""

    def __init__(
        self, operator: Any, fixed: dict[str, Any], planned: FlatCall, flat: tuple[Any, ...]
    ) -> None:
        super().__init__(operator.declaration.flat(tuple(planned.inputs)), *flat)
        self._structured, self._fixed, self._planned = operator, fixed, planned

    @property
    def output(self) -> Any:
        """The result, with a `Spec` in place of each array."""
        return structured_result(self._planned, super().output)

    def allocate(self) -> Any:
        return structured_result(self._planned, super().allocate())

    def __call__(self, *arrays: Any, out: Any = None, **optional: Any) -> Any:
        """Takes the inputs that the plan was made with, and the optional ones by keyword."""
        declaration, planned = self._structured.declaration, self._planned
        if len(arrays) != len(declaration.inputs):
            raise TypeError(f"this plan takes {', '.join(declaration.inputs)}, and then keywords")
        call = declaration.flatten(*arrays, **self._fixed, **optional, out=out)
        if call.inputs.keys() != planned.inputs.keys():
            wanted, given = (", ".join(each.inputs) for each in (planned, call))
            raise TypeError(f"the plan was made for {wanted}, but is given {given}")
        for name, value in call.options.items():
            if value != planned.options[name]:
                raise ValueError(f"{name} is {value}, but the plan has {planned.options[name]}")
        return structured_result(call, super().__call__(*call.inputs.values(), out=call.out), out)

    def __reduce__(self) -> tuple[Any, ...]:
        return StructuredPlan, (self._structured, self._fixed, self._planned, self._pickled[1:])


def spec_of_example(example: Any, argument: str) -> Spec:
    if isinstance(example, Spec):
        return example
    view = library_of(example).view(example, argument)
    return spec_of(view.layout, view.device)


def _check_match(view: View, spec: Spec, argument: str) -> None:
    given = spec_of(view.layout, view.device)
    if given != spec:
        error = ValueError if view.layout.format is layout_of(spec).format else TypeError
        raise error(f"{argument} is {given}, but the plan was made for {spec}")
