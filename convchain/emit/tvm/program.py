"""What every target's program has in common: its kernels' functions, and the memory that they are called on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.tirx.script.builder import ir as T

from convchain.emit.tvm.codegen import tir
from convchain.emit.tvm.codegen.epilogue import ELEMENTWISE_OPS
from convchain.emit.tvm.codegen.pointwise import POINTWISE_OPS
from convchain.emit.tvm.codegen.tir import Index
from convchain.emit.tvm.planning.fusion import PLACED_OPS
from convchain.emit.tvm.planning.memory import Arena, Constants
from convchain.emit.tvm.planning.plan import Plan, Step
from convchain.emit.tvm.planning.views import Buffer, View
from convchain.ir import Graph, ops
from convchain.ir.dims import substitute
from convchain.ir.graph import SizeRules
from convchain.ir.rewrites import decompose

ENTRY = "network"  # the TIR function that calls the kernels in order
WRONG_SIZE = "The network cannot take this size: its maps would be empty or not line up."

_KERNEL_OPS = {*PLACED_OPS, *ELEMENTWISE_OPS, *POINTWISE_OPS, ops.Conv, ops.MaxPool, ops.AvgPool, ops.TopK, ops.Nms}


def in_kernel_ops(graph: Graph, *own_ops: type) -> Graph:
    """Decomposes every op that has no kernel. `own_ops` have one on this target alone."""
    return decompose(graph, lambda node: type(node.op) not in _KERNEL_OPS and type(node.op) not in own_ops)


class Functions(dict[ir.GlobalVar, tirx.PrimFunc]):
    def __init__(self) -> None:
        super().__init__()
        self._by_hash: dict[int, list[ir.GlobalVar]] = {}

    def define(self, function: tirx.PrimFunc, step: Step) -> ir.GlobalVar:
        """Layers of one shape share a function."""
        similar = self._by_hash.setdefault(tvm_ffi.structural_hash(function), [])
        for name in similar:
            if tvm_ffi.structural_equal(self[name], function):
                return name
        name = ir.GlobalVar(f"{step.group.name.lower().replace('+', '_')}_{len(self)}")
        self[name] = function
        similar.append(name)
        return name


class Storage:
    """Where every buffer is: in an input or an output, among the weights, or in the workspace."""

    def __init__(self, plan: Plan, rules: SizeRules, typical_sizes: Mapping[str, int]) -> None:
        self.plan, self._rules, self.typical_sizes = plan, rules, typical_sizes
        self.constants = Constants()
        self.passed = [*plan.inputs.values(), *plan.outputs.values()]
        self._uses: list[list[Buffer]] = []
        self.labels: list[str] = []

    def use(self, views: Sequence[View], label: str = "") -> None:
        """Records the views of the next kernel, and its label in a profile."""
        self.labels.append(label)
        buffers = dict.fromkeys(view.buffer for view in views)
        for buffer in buffers:
            if buffer.value is not None:
                self.constants.offset(buffer)
        passed = {view.buffer for view in self.passed}
        self._uses.append([buffer for buffer in buffers if buffer.value is None and buffer not in passed])

    def offsets(self, sizes: Mapping[str, Index]) -> tuple[dict[Buffer, Index], Index]:
        """Where each buffer lies in the workspace, and the bytes of the whole."""
        return Arena(self._uses, self.typical_sizes).offsets(sizes)

    def fixed_workspace(self) -> View:
        """For a graph without symbolic sizes, whose caller may allocate it."""
        return View.dense((self.offsets({})[1] + 1,), "uint8")  # never empty

    def conditions(self, sizes: Mapping[str, Index]) -> list[tir.Condition]:
        """What the sizes must satisfy."""
        holds = [substitute(dim, sizes) > 0 for dim in self._rules.positive]
        return holds + [tirx.EQ(*(tir.index(substitute(dim, sizes)) for dim in pair)) for pair in self._rules.equal]

    def declare_tensors(self) -> tuple[dict[str, ir.Var], dict[Buffer, tir.Value]]:
        """The inputs and outputs, as parameters of a function that TVM calls. Gives the sizes and the addresses."""
        sizes = {name: ir.Var(f"size_{number}", "int64") for number, name in enumerate(self.typical_sizes)}
        bases = {}
        for number, view in enumerate(self.passed):
            shape = [tir.index(substitute(dim, sizes)) for dim in view.shape]
            bases[view.buffer] = T.arg(f"tensor_{number}", T.buffer(shape, view.dtype, align=1, layout=None)).data
        return sizes, bases

    def enter(self, weights: tir.Value, workspace: tir.Value = None) -> Frame:
        """Writes the prologue of a GPU's entry function.

        It declares the last parameters (inputs, outputs, clock), checks the sizes, and allocates the workspace
        unless one is given.
        """
        sizes, bases = self.declare_tensors()
        timestamps = ir.Var("timestamps", "int64")
        clock = tir.Pointer.to(T.arg("clock", T.buffer([timestamps, tir.index(2)], "int64", layout=None)).data, "int64")
        for condition in self.conditions(sizes):
            with T.Assert(condition, WRONG_SIZE):
                T.evaluate(0)

        offsets, size = self.offsets(sizes)
        if workspace is None:
            workspace = T.alloc_buffer([tir.index(size + 1)], "uint8", layout=None).data
        return Frame(sizes, bases, tir.let(weights), self.constants, workspace, offsets, clock, timestamps > 0)


@dataclass(frozen=True)
class Frame:
    """The memory of one call of the entry function."""

    sizes: Mapping[str, ir.Var]
    bases: Mapping[Buffer, tir.Value]
    weights: tir.Value
    constants: Constants
    workspace: tir.Value
    offsets: Mapping[Buffer, Index]
    clock: Any = None  # a GPU's pointer to seconds and nanoseconds, before each kernel and after the last
    is_profiled: tir.Value = False

    def address(self, view: View) -> tir.Value:
        buffer = view.buffer
        if buffer.value is not None:
            base, start = self.weights, self.constants.offset(buffer)
        else:
            base, start = (self.bases[buffer], 0) if buffer in self.bases else (self.workspace, self.offsets[buffer])
        return tir.argument_address(base, start + substitute(view.offset, self.sizes) * buffer.item_size, view.dtype)
