"""Plans: an operator validated and compiled once, for arrays of known layouts."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from lanewise.kernels.launch import trace
from lanewise.kernels.planner.pipeline import PipelineConfig, PipelineSchedule, StepRefused
from lanewise.lang import Module
from lanewise.ops.arguments import flag, frozen_options
from lanewise.ops.declaration import CheckedCall, Declaration, FlatCall, PerCallArguments
from lanewise.ops.dispatch import Dispatcher
from lanewise.ops.noise import fresh_seed, is_fresh
from lanewise.ops.registry import OPERATORS, is_fused, operator_of
from lanewise.runtime.arrays import cause_of_refusal, output_views, results
from lanewise.runtime.libraries import (
    Library,
    is_array,
    library_named,
    library_of,
    module_for_device,
    module_of,
)
from lanewise.runtime.libraries.containers import is_labelled
from lanewise.runtime.program import Program, program_for
from lanewise.runtime.selection import target_for, target_named, usable_target
from lanewise.runtime.spec import Spec, layout_of, spec_of, spec_of_example
from lanewise.runtime.view import View
from lanewise.targets import TARGETS, Target
from lanewise.targets.cuda import GPU_TARGETS

# A plan checks its per-call arguments itself, and gives its dispatcher their words.
_CHECKED_WORDS = PerCallArguments({"words": None}, lambda description, outputs: tuple)  # type: ignore[dict-item]


def plan(
    operator: Callable[..., Any], /, *arguments: Any, tune: bool = False, **keywords: Any
) -> Plan:
    """Validates and compiles a call of `operator`, for the target in use now.

    The arguments are the operator's own, with a `Spec` or an example for each array. Give one
    for `out` if the output will have strides of its own.

    With `tune`, every way to run the call is timed on the examples. The fastest is then used by
    this plan, and by later calls and processes with the same layouts. The bits stay the same.
    """
    if inspect.ismethod(operator):
        arguments, operator = (operator.__self__, *arguments), operator.__func__
    if not (is_fused(operator) or operator_of(operator)):
        raise TypeError(f"operator={operator!r} must be one of lanewise's {', '.join(OPERATORS)}")
    declaration: Declaration = vars(operator)["declaration"]
    if (special := declaration.chosen_by(keywords)) is not declaration:
        operator, declaration = special.function, special
    declaration.signature.bind(*arguments, **keywords)
    given = declaration.named(arguments, keywords)
    out = given.pop("out", None)
    taken = declaration.inputs or tuple(name for name, value in given.items() if is_array(value))
    examples = {name: given[name] for name in taken if name in given}
    if declaration.inputs:
        call = declaration.flatten(arguments, keywords)
        examples, out = call.inputs, call.out
        given = frozen_options({x: given[x] for x in given if x in declaration.options})
        request = _Request(operator, given, 0, taken)
    else:
        given |= {name: spec_of_example(example, name) for name, example in examples.items()}
        request = _Request(operator, given, len(arguments), taken)
        call = request.flatten({}, is_trial=True)
        examples = call.inputs | examples

    specs = {name: spec_of_example(example, name) for name, example in examples.items()}
    lead = declaration.operator_for(call).lead(arrays := list(examples.values()))
    first, device = arrays[lead], [*specs.values()][lead].device
    outs = [] if out is None else out if isinstance(out, tuple | list) else [out]
    state = (
        request,
        call._replace(inputs=specs, options=frozen_options(call.options), out=None),
        [spec_of_example(example, "out") for example in outs],
        target_for(device).name,
        device,
        module_for_device(device) if isinstance(first, Spec) else module_of(type(first)),
    )
    if flag(tune, "tune"):
        Plan(*state)._tune(examples)
    return Plan(*state)


class _Request(NamedTuple):
    """The arguments that a plan was made with."""

    function: Any
    given: dict[str, Any]
    positional: int
    """How many of them go by position."""
    taken: tuple[str, ...]
    """The arrays that each call of the plan gives anew."""

    def flatten(self, changed: dict[str, Any], is_trial: bool = False) -> FlatCall:
        items, declaration = list((self.given | changed).items()), self.function.declaration
        arguments = [value for _, value in items[: self.positional]]
        call: FlatCall = declaration.flatten(arguments, dict(items[self.positional :]), is_trial)
        return call


class Plan:
    """Made by `plan`. Call it with the operator's arrays, from any number of threads."""

    def __init__(
        self,
        request: _Request,
        planned: FlatCall,
        outs: Sequence[Spec],
        target: str,
        device: str,
        library: str,
    ) -> None:
        """`planned` has a `Spec` for each input."""
        declaration = request.function.declaration
        if not declaration.inputs and planned.recording is None:  # It has been unpickled.
            planned = request.flatten({}, is_trial=True)._replace(inputs=planned.inputs)
        self._request, self._planned, self._library = request, planned, library
        self._rest = outs, target, device, library
        self._operator = declaration.operator_for(planned)
        # One program serves the calls that have an `out`, and those that have none.
        options = planned.options | ({"checks_first": True} if planned.recording else {})
        checked = self._operator.check(list(map(layout_of, planned.inputs.values())), **options)
        self._words_of, self._per_call = checked.words, dict(planned.per_call)
        words = self._trial_words()
        self._words = None if is_fresh(self._per_call.get("seed", 0)) else words
        layouts = tuple(map(layout_of, outs)) or checked.outputs
        self._program = program_for(
            checked.description, checked.inputs, layouts, usable_target(target), device
        )
        self._outputs = tuple(spec_of(layout, device) for layout in layouts)
        self._dispatcher = _PlanDispatcher(self._operator, planned, checked, self._program)
        self._latest, self._repeated = self._dispatcher.latest, self._matcher()
        self._is_flat = declaration is self._operator

    @property
    def output(self) -> Any:
        """The result, with a `Spec` in place of each array."""
        outputs = self._outputs if len(self._outputs) > 1 else self._outputs[0]
        return self._planned.result(outputs)

    @property
    def target(self) -> str:
        return self._program.target.name

    @property
    def passes(self) -> tuple[str, ...]:
        """What each pass over memory computes. Kernels that share a tile have "|" between them."""
        program, recording = self._program, self._planned.recording
        schedule, config = program.schedule(program.target), program.config
        if isinstance(schedule, PipelineSchedule) and isinstance(config, PipelineConfig):
            return tuple(map(str, schedule.passes(config)))
        if recording is None:
            return (self._operator.name,)
        return tuple(", ".join(step.names) for step in recording.pipeline.steps)

    def allocate(self) -> Any:
        """Uninitialised memory to pass as `out`: NumPy's for JAX, whose own cannot be written."""
        name, program = self._library, self._program
        library = library_named(module_for_device(program.device) if name == "jax" else name)
        outputs = output_views(None, program.outputs, library, program.device)
        return self._planned.result(results(None, outputs, library, None))

    def __call__(self, *arrays: Any, out: Any = None, **changed: Any) -> Any:
        """Runs on arrays that match the plan. Arguments such as `seed` may follow as keywords."""
        inputs, words = arrays, self._words
        if self._is_flat:
            if changed or words is None:
                words = self._new_words(self._per_call, changed, arrays)
        elif changed or (found := self._repeated(arrays)) is None:
            return self._call_anew(arrays, out, changed)
        else:
            inputs, words = found
        result = self._latest[out is None][0](inputs, out, words, (), ())
        return self._run(inputs, out, words) if result is None else result

    def ir(self, target: str | None = None) -> str:
        """The optimised LLVM IR of its kernels, for any target, usable here or not."""
        return self._listing(target, Target.optimised_ir)

    def assembly(self, target: str | None = None) -> str:
        """The assembly of its kernels: PTX for "cuda" or such as "sm_90", SPIR-V for "sycl"."""
        return self._listing(target, Target.assembly)

    def __reduce__(self) -> tuple[Any, ...]:
        planned = self._planned
        if planned.recording:
            planned = FlatCall(planned.inputs, {}, None)
        return Plan, (self._request, planned, *self._rest)

    def __repr__(self) -> str:
        inputs = ", ".join(map(repr, self._planned.inputs.values()))
        passes = f": {'; '.join(self.passes)}" if self._planned.recording else ""
        return f"<Plan of {self._operator.name}({inputs}) on {self.target}{passes}>"

    def _matcher(self) -> Callable[[tuple[Any, ...]], Any]:
        """What gives a fused function's inputs and words, or None if it must be flattened again."""
        request, recording = self._request, self._planned.recording
        if (
            recording is None
            or recording.match is None
            or self._planned.wrap
            or self._words is None
        ):
            return lambda arrays: None
        # The recording's guards take all the arguments, in their order.
        match, count, others = recording.match, len(request.taken), tuple(request.given.values())
        if list(request.given)[:count] == list(request.taken):
            rest = others[count:]
            return lambda arrays: match(arrays + rest)
        places = {name: count + n for n, name in enumerate(request.given)}
        places |= {name: n for n, name in enumerate(request.taken)}
        pick = itemgetter(*places.values())
        return lambda arrays: match(pick(arrays + others)) if len(arrays) == count else None

    def _call_anew(self, arrays: tuple[Any, ...], out: Any, changed: dict[str, Any]) -> Any:
        """Flattens the call, which must come to the same work as the planned one."""
        request, planned = self._request, self._planned
        self._check_count(arrays, request.taken)
        if planned.recording is None:
            declaration = request.function.declaration
            if changed:
                self._check_keywords(changed, declaration.optional)
            call = declaration.flattener(arrays, {**request.given, **changed, "out": out}, False)
            if call.inputs.keys() != planned.inputs.keys():
                wanted, found = (", ".join(each.inputs) for each in (planned, call))
                raise TypeError(f"the plan was made for {wanted}, but is given {found}")
            if call.options != planned.options:
                name = next(x for x in call.options if call.options[x] != planned.options[x])
                found, wanted = call.options[name], planned.options[name]
                raise ValueError(f"{name} is {found}, but the plan has {wanted}")
            return call.result(self._run(tuple(call.inputs.values()), call.out, ()), out)

        given = dict(zip(request.taken, arrays, strict=True))
        for name, value in changed.items():
            if is_array(value) or name in given:
                raise TypeError(f"{name} cannot be an array that is given to a plan by keyword")
        # A `Spec` cannot show that two arguments are one array, which the function may ask.
        shown = given if planned.recording.compares_identities else {}
        call = request.flatten(changed | shown | {"out": out})
        is_same = call.recording.operator is self._operator
        if not is_same and call.recording.pipeline != planned.recording.pipeline:
            raise ValueError(
                f"{self._operator.name} now makes other calls, or on other types, than it did when "
                "the plan was made; make a new plan, or call the function itself"
            )
        inputs = tuple((call.inputs | given).values())
        words = self._new_words(dict(call.per_call), {}, inputs)
        return call.result(self._run(inputs, call.out, words))

    def _run(self, inputs: tuple[Any, ...], out: Any, words: Any) -> Any:
        if (result := self._latest[out is None][0](inputs, out, words, (), ())) is not None:
            return result
        self._check_count(inputs, self._operator.inputs)
        try:
            return self._dispatcher.call(inputs, out, (), (words,))
        except StepRefused:
            raise cause_of_refusal(self._planned.recording.pipeline, inputs, words) from None

    def _check_count(self, arrays: Sequence[Any], names: Sequence[str]) -> None:
        if len(arrays) != len(names):
            raise TypeError(f"this plan takes {', '.join(names) or 'no arrays'}, and then keywords")

    def _check_keywords(self, changed: dict[str, Any], allowed: Any) -> None:
        if unknown := [name for name in changed if name not in allowed]:
            raise TypeError(f"{', '.join(unknown)} cannot be given when a plan is called")

    def _new_words(
        self, usual: dict[str, Any], changed: dict[str, Any], inputs: Sequence[Any]
    ) -> Any:
        values = usual | changed
        if len(values) > len(usual):
            self._check_keywords(changed, usual)
        if type(seed := values.get("seed", 0)) is not int and is_fresh(seed):
            values["seed"] = fresh_seed(seed, inputs)
        return self._words_of(*values.values())

    def _trial_words(self) -> tuple[int, ...]:
        """Checks the per-call arguments, without advancing a Generator."""
        if recording := self._planned.recording:
            return tuple(recording.trace.words)
        words: tuple[int, ...] = self._words_of(*copy.deepcopy(self._per_call).values())
        return words

    def _tune(self, examples: dict[str, Any]) -> None:
        from lanewise.runtime.autotune import tune

        pairs = examples.items()
        views = [None if isinstance(x, Spec) else library_of(x).view(x, name) for name, x in pairs]
        tune(self._program, views, self._trial_words())
        self._operator.dispatcher.forget()

    def _listing(self, name: Any, render: Callable[[Target, Module], str]) -> str:
        program = self._program
        is_own = name in (None, program.target.name)
        target = program.target if is_own else target_named(name, "target", TARGETS | GPU_TARGETS)
        launches = program.launches(target)
        kernels = dict.fromkeys(each for launch in launches for each in launch.kernels)
        return "\n".join(render(target, trace(target, *kernel)) for kernel in kernels)


class _PlanDispatcher(Dispatcher):
    """It has one program, and refuses the arrays that would need another."""

    def __init__(
        self, operator: Declaration, planned: FlatCall, checked: CheckedCall, program: Program
    ) -> None:
        bare = Declaration(
            operator.name, inspect.Signature(), operator.inputs, None, _CHECKED_WORDS
        )
        bare.lead, bare.from_number = operator.lead, operator.from_number  # type: ignore[method-assign]
        super().__init__(bare)
        self._planned, self._only_program = planned, program
        self._only_check = CheckedCall(checked.description, checked.inputs, checked.outputs, tuple)

    def _delegate_for(self, inputs: tuple[Any, ...]) -> None:
        if sum(map(is_labelled, inputs)) > 1:
            from lanewise.ops.labelled import refuse_for_plan

            refuse_for_plan(self._declaration.inputs, inputs, self._planned.options.get("axis"))

    def _check(self, views: list[View], options: Any) -> CheckedCall:
        for view, (name, spec) in zip(views, self._planned.inputs.items(), strict=True):
            _check_match(view, spec, name)
        return self._only_check

    def _program(
        self, checked: CheckedCall, out: Any, library: Library, device: str
    ) -> tuple[Program, list[View]]:
        program = self._only_program
        outputs = output_views(out, program.outputs, library, device)
        for view, layout in zip(outputs, program.outputs, strict=True):
            _check_match(view, spec_of(layout, device), "out")
        return program, outputs


def _check_match(view: View, spec: Spec, argument: str) -> None:
    if (view.layout, view.device) == (layout_of(spec), spec.device):
        return
    if (given := spec_of(view.layout, view.device)) != spec:
        error = ValueError if view.layout.format is layout_of(spec).format else TypeError
        raise error(f"{argument} is {given}, but the plan was made for {spec}")
