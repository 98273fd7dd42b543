"""Runs through the steps, turning each into nodes or a constant, and gathers all refusals into one."""

from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import GraphProto, TensorProto

from convchain.errors import ConvchainError, some_of
from convchain.importers.files import MAX_LAYERS
from convchain.importers.onnx import operators
from convchain.importers.onnx.assumptions import NeedsFixedShape
from convchain.importers.onnx.call import OPERATORS, Body, Call, Context, Unsupported
from convchain.importers.onnx.file import text
from convchain.importers.onnx.remedies import how_to_cut, how_to_fix_sizes
from convchain.importers.onnx.steps import Step, needed_for, steps_of
from convchain.importers.onnx.values import Listed, Value, computed, is_plain
from convchain.importers.onnx.versions import most_inputs, version_of
from convchain.ir import Node, Origin, at
from convchain.ir.dims import is_static

# The most bytes of computed constants in all, beyond twice the weights that were read.
MAX_COMPUTED_BYTES = 2 << 30
_MAX_RANK = 16
_CAUSES_NAMED = 50


@dataclass
class _Budget:
    """What is left. A model and its subgraphs share it."""

    bytes: int
    steps: int = MAX_LAYERS

    def spend(self, size: int = 0, steps: int = 0) -> None:
        self.bytes, self.steps = self.bytes - size, self.steps - steps
        if self.bytes < 0:
            raise ConvchainError(f"the computed constants exceed the limit of {MAX_COMPUTED_BYTES:,} bytes.")
        if self.steps < 0:
            raise ConvchainError(f"unrolled, the subgraphs exceed the limit of {MAX_LAYERS:,} nodes.")


class Evaluation:
    def __init__(
        self, file: str, initializers: Mapping[str, TensorProto], context: Context, cuts: Mapping[str, str]
    ) -> None:
        """`cuts` has the tensor for each name that `--outputs` takes."""
        self._file, self._initializers, self._context, self._cuts = file, initializers, context, cuts
        self._values: dict[str, Value | Listed] = {}
        self._failed: set[str] = set()
        self._budget = _Budget(MAX_COMPUTED_BYTES)

    def run(self, steps: Sequence[Step], inputs: Mapping[str, Node], results: Collection[str]) -> dict[str, Value]:
        """Every tensor's value."""
        self._values.update(inputs)
        readers = {*results, *(name for step in steps for name in step.reads)}
        refusals: dict[str, list[Step]] = defaultdict(list)
        kinds: set[type] = set()
        for step in steps:
            try:
                self._convert(step, readers, step.name)
            except ConvchainError as error:
                refusals[str(error).removeprefix(f"{Origin(step.name, self._file)}: ")].append(step)
                kinds.add(type(error))
                self._failed.update(filter(None, step.outputs))
        if refusals:
            remedies = [how_to_fix_sizes(inputs)] if NeedsFixedShape in kinds else []
            remedies += [how_to_cut(self._last_good(steps, results), self._cuts)] if Unsupported in kinds else []
            raise ConvchainError((" " if len(refusals) == 1 else "\n").join([_listed(refusals), *remedies]))
        if listed := [name for name in results if isinstance(self._value(name), Listed)]:
            raise ConvchainError(f"its output {listed[0]!r} is a sequence. Choose tensors with --outputs.")
        return {name: value for name, value in self._values.items() if not isinstance(value, Listed)}

    def _last_good(self, steps: Sequence[Step], results: Collection[str]) -> list[str]:
        """The layers' results that are outputs, or that a failed step reads."""
        failed = (step for step in steps if not self._failed.isdisjoint(step.outputs))
        ends = {*results, *(name for step in failed for name in step.reads)}
        return [x for step in steps for x in step.outputs if x in ends and isinstance(self._values.get(x), Node)]

    def _convert(self, step: Step, read: Container[str], layer: str) -> None:
        if step.operator == "NonMaxSuppression":
            raise Unsupported(operators.nms.REFUSAL)
        if step.operator not in OPERATORS:
            raise Unsupported(f"the operator {step.operator} is not supported.")
        if not self._failed.isdisjoint(step.reads):
            self._failed.update(filter(None, step.outputs))
            return
        if (most := most_inputs(step.operator)) is not None and any(step.inputs[most:]):
            raise ConvchainError(f"no version of it takes {len(step.inputs)} inputs.")
        inputs = [self._value(name) if name else None for name in step.inputs]
        version = version_of(step, self._context.opsets[-1], self._context.repairs)
        wanted = [name in read for name in step.outputs]
        call = Call(step, version, inputs, wanted, self._context, partial(self._body, step, layer))
        try:
            with at(Origin(layer, self._file)), np.errstate(all="ignore"):
                result = OPERATORS[step.operator](call)
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:  # NumPy's checks of constants
            raise ConvchainError(f"its inputs and attributes do not fit together ({error}).") from error
        call.check_all_was_read()

        outputs = [result] if isinstance(result, Node | Listed | np.ndarray | np.generic) else result
        if any(wanted[len(outputs) :]):
            raise Unsupported(f"its output {wanted.index(True, len(outputs)) + 1} is not supported.")
        is_constant = not step.captured and all(x is None or is_plain(x) for x in inputs)
        for name, value in zip(step.outputs, outputs, strict=False):
            self._values[name] = value if isinstance(value, Listed) else self._kept(value, is_constant)

    def _body(self, owner: Step, layer: str, graph: GraphProto) -> Body:
        """Its nodes become part of the layer of the node that owns it."""
        initializers, names = {text(x.name): x for x in graph.initializer}, [text(x.name) for x in graph.input]
        steps, latest = steps_of(graph, {*initializers, *names}, self._context.repairs)
        results = [latest.get(name, name) for name in (text(x.name) for x in graph.output)]
        steps, fed = needed_for(results, steps), [name for name in names if name not in initializers]
        read = {*results, *(name for step in steps for name in step.reads)}
        inner = Evaluation(self._file, initializers, self._context, self._cuts)
        inner._budget = self._budget
        inner._values = {name: self._value(x) for name, x in owner.captured.items() if name not in initializers}

        def run(inputs: Sequence[Value | Listed]) -> list[Value | Listed]:
            inner._values.update(zip(fed, inputs, strict=True))
            # Each pass makes its own copy of the weights that it reads.
            weights = sum(x.nbytes for name in read if isinstance(x := inner._values.get(name), np.ndarray))
            self._budget.spend(weights, len(steps) + 1)
            for step in steps:
                try:
                    inner._convert(step, read, layer)
                except ConvchainError as error:
                    error.args = (f"in its {step}: {str(error).removeprefix(f'{Origin(layer, self._file)}: ')}",)
                    raise
            return [inner._value(name) for name in results]

        return run

    def _kept(self, value: Value, is_constant: bool) -> Value:
        if len(value.shape) > _MAX_RANK:
            raise ConvchainError(f"a tensor of rank {len(value.shape)} exceeds the limit of {_MAX_RANK}.")
        if isinstance(value, Node) and not (is_constant and is_static(value.shape)):
            return value
        array = computed(value) if isinstance(value, Node) else np.asarray(value)
        self._budget.spend(array.nbytes if array.flags.owndata or 0 in array.strides else 0)
        return array

    def _value(self, name: str) -> Value | Listed:
        if name not in self._values:
            if name not in self._initializers:
                raise ConvchainError(f"no node, input or initializer gives the tensor {name!r}. Export it again.")
            self._values[name] = array = self._context.tensors.read(self._initializers[name])
            self._budget.bytes += 2 * array.nbytes
        return self._values[name]


def _listed(refusals: Mapping[str, Sequence[Step]]) -> str:
    lines = [f"{some_of(steps)}: {cause}" for cause, steps in list(refusals.items())[:_CAUSES_NAMED]]
    if len(refusals) > _CAUSES_NAMED:
        lines.append(f"and {len(refusals) - _CAUSES_NAMED:,} more")
    return lines[0] if len(lines) == 1 else "\n  ".join(["these nodes cannot be converted:", *lines])
