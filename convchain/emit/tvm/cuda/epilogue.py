"""The shared epilogue, run on registers, between vector loads of its operands and a vector store."""

from collections.abc import Callable, Sequence

from convchain.emit.tvm.codegen.epilogue import Epilogue
from convchain.emit.tvm.codegen.tir import Index, Pointer, Tensor, Value
from convchain.emit.tvm.cuda.arithmetic import ACTIVATIONS
from convchain.emit.tvm.cuda.kernel import CudaKernel, Vectors, unrolled
from convchain.emit.tvm.planning.views import View
from convchain.ir import Node

# Computes and stores one run of results, given the main op's in registers.
type Finish = Callable[[Pointer | None], None]


class _OnRegisters(Epilogue):
    def apply(self, node: Node, *inputs: Value) -> Value:
        activation = ACTIVATIONS.get(type(node.op))
        return activation(*inputs) if activation else super().apply(node, *inputs)


class VectorEpilogue:
    def __init__(self, kernel: CudaKernel, views: Sequence[View], width: int) -> None:
        """`views` are the step's `results`, with their axes in the kernel's loop order."""
        self._group, self.width = kernel.step.group, width
        self._out, *self._operands = (Vectors(kernel, view, width) for view in views)

    def begin(self, coordinates: Sequence[Index]) -> Finish:
        """Loads the operands. Begin several runs before finishing any, to overlap the latency of their loads."""
        operands = [operand.read(coordinates) for operand in self._operands]

        def finish(main: Pointer | None) -> None:
            results = Pointer.local(self.width, self._out.dtype)
            out, *others = (Tensor(registers, [self.width], [1]) for registers in (results, *operands))
            for lane in unrolled(self.width):
                _OnRegisters(self._group, out, others).finish([lane], 1, main and (main + lane).load())
            self._out.write(coordinates, results)

        return finish
