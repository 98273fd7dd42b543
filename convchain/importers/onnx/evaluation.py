"""Runs through the steps, turning each into nodes or a constant, and gathers all refusals into one."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from onnx import TensorProto

from convchain.errors import ConvchainError, some_of
from convchain.importers.onnx import operators  # noqa: F401  (they register themselves)
from convchain.importers.onnx.assumptions import NeedsFixedShape
from convchain.importers.onnx.call import OPERATORS, Call, Context, Unsupported
from convchain.importers.onnx.remedies import how_to_cut, how_to_fix_sizes
from convchain.importers.onnx.steps import Step
from convchain.importers.onnx.values import Value, computed, is_plain
from convchain.importers.onnx.versions import most_inputs, version_of
from convchain.ir import Node, Origin, at
from convchain.ir.dims import is_static

# The most bytes of computed constants in all, beyond twice the weights that were read.
MAX_COMPUTED_BYTES = 2 << 30
_MAX_RANK = 16
_CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap")
_CAUSES_NAMED = 50


class Evaluation:
    def __init__(
        self, file: str, initializers: Mapping[str, TensorProto], context: Context, cuts: Mapping[str, str]
    ) -> None:
        """`cuts` has the tensor for each name that `--outputs` takes."""
        self._file, self._initializers, self._context, self._cuts = file, initializers, context, cuts
        self._values: dict[str, Value] = {}
        self._failed: set[str] = set()
        self._budget = MAX_COMPUTED_BYTES

    def run(self, steps: Sequence[Step], inputs: Mapping[str, Node], results: Collection[str]) -> dict[str, Value]:
        """Every tensor's value."""
        self._values.update(inputs)
        readers = Counter([*results, *(name for step in steps for name in step.inputs if name)])
        refusals: dict[str, list[Step]] = defaultdict(list)
        kinds: set[type] = set()
        for step in steps:
            try:
                self._convert(step, [name in readers for name in step.outputs])
            except ConvchainError as error:
                refusals[str(error).removeprefix(f"{Origin(step.name, self._file)}: ")].append(step)
                kinds.add(type(error))
                self._failed.update(filter(None, step.outputs))
        if refusals:
            remedies = [how_to_fix_sizes(inputs)] if NeedsFixedShape in kinds else []
            remedies += [how_to_cut(self._last_good(steps, results), self._cuts)] if Unsupported in kinds else []
            raise ConvchainError((" " if len(refusals) == 1 else "\n").join([_listed(refusals), *remedies]))
        return {**self._values, **{name: self._value(name) for name in results}}

    def _last_good(self, steps: Sequence[Step], results: Collection[str]) -> list[str]:
        """The layers' results that are outputs, or that a failed step reads."""
        failed = (step for step in steps if not self._failed.isdisjoint(step.outputs))
        ends = {*results, *(name for step in failed for name in step.inputs)}
        return [x for step in steps for x in step.outputs if x in ends and isinstance(self._values.get(x), Node)]

    def _convert(self, step: Step, wanted: list[bool]) -> None:
        if step.operator not in OPERATORS:
            kind = "control flow" if step.operator in _CONTROL_FLOW else f"the operator {step.operator}"
            raise Unsupported(f"{kind} is not supported.")
        if not self._failed.isdisjoint(step.inputs):
            self._failed.update(filter(None, step.outputs))
            return
        if (most := most_inputs(step.operator)) is not None and any(step.inputs[most:]):
            raise ConvchainError(f"no version of it takes {len(step.inputs)} inputs.")
        inputs = [self._value(name) if name else None for name in step.inputs]
        version = version_of(step, self._context.opsets[-1], self._context.repairs)
        call = Call(step, version, inputs, wanted, self._context)
        try:
            with at(Origin(step.name, self._file)), np.errstate(all="ignore"):
                result = OPERATORS[step.operator](call)
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:  # NumPy's checks of constants
            raise ConvchainError(f"its inputs and attributes do not fit together ({error}).") from error
        call.check_all_was_read()

        outputs = [result] if isinstance(result, Node | np.ndarray | np.generic) else result
        if any(wanted[len(outputs) :]):
            raise Unsupported(f"its output {wanted.index(True, len(outputs)) + 1} is not supported.")
        is_constant = all(x is None or is_plain(x) for x in inputs)
        for name, value in zip(step.outputs, outputs, strict=False):
            self._values[name] = self._kept(value, is_constant)

    def _kept(self, value: Value, is_constant: bool) -> Value:
        if len(value.shape) > _MAX_RANK:
            raise ConvchainError(f"a tensor of rank {len(value.shape)} exceeds the limit of {_MAX_RANK}.")
        if isinstance(value, Node) and not (is_constant and is_static(value.shape)):
            return value
        array = computed(value) if isinstance(value, Node) else np.asarray(value)
        self._budget -= array.nbytes if array.flags.owndata or 0 in array.strides else 0
        if self._budget < 0:
            raise ConvchainError(f"the computed constants exceed the limit of {MAX_COMPUTED_BYTES:,} bytes.")
        return array

    def _value(self, name: str) -> Value:
        if name not in self._values:
            if name not in self._initializers:
                raise ConvchainError(f"no node, input or initializer gives the tensor {name!r}. Export it again.")
            self._values[name] = array = self._context.tensors.read(self._initializers[name])
            self._budget += 2 * array.nbytes
        return self._values[name]


def _listed(refusals: Mapping[str, Sequence[Step]]) -> str:
    lines = [f"{some_of(steps)}: {cause}" for cause, steps in list(refusals.items())[:_CAUSES_NAMED]]
    if len(refusals) > _CAUSES_NAMED:
        lines.append(f"and {len(refusals) - _CAUSES_NAMED:,} more")
    return lines[0] if len(lines) == 1 else "\n  ".join(["these nodes cannot be converted:", *lines])
