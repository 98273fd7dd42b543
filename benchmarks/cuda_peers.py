"""What people would run a graph with on a GPU instead: PyTorch with cuDNN, and TensorRT."""

import itertools
import statistics
import sys
import time
from collections import Counter

import torch
from torch.nn import functional

from convchain.ir import ops

ROUNDS = 5
LAYER_REPEATS = 10  # in one graph, since a single layer takes less time than a launch
PLAIN_OPS = {
    ops.Add: torch.add,
    ops.Mul: torch.mul,
    ops.Mish: functional.mish,
    ops.Sigmoid: torch.sigmoid,
}


def timed(work, wait, seconds):
    """The median of several rounds, in ms for one call."""

    def round_of(calls):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        return (time.perf_counter() - start) / calls

    round_of(2)
    calls = max(round(seconds / ROUNDS / round_of(2)), 1)
    return 1e3 * statistics.median(round_of(calls) for _ in range(ROUNDS))


def recorded(work):
    """A function that replays the work from a CUDA graph."""
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):  # torch.cuda.graph would collect garbage for every layer
        graph.capture_begin()
        work()
        graph.capture_end()
    return graph.replay


class Torch:
    def __init__(self, graph, inputs, device, memory_format):
        self.graph, self.device = graph, device

        def tensor(array):
            on_device = torch.tensor(array, device=device)
            return on_device.contiguous(memory_format=memory_format) if array.ndim == 4 else on_device

        self.values = {node: tensor(inputs[name]) for name, node in graph.inputs.items()}
        self.steps = {node: self._function(node, tensor) for node in graph.nodes if node not in self.values}

    def run(self, nodes=None):
        for node in nodes or self.steps:
            self.values[node] = self.steps[node](*(self.values[x] for x in node.inputs))
        return [self.values[node] for node in self.graph.outputs.values()]

    def wait(self):
        if self.device == "cuda":
            torch.cuda.synchronize()

    def recorded(self, work):
        self.run()  # cuDNN must have chosen its kernels by then
        return recorded(work) if self.device == "cuda" else work

    def from_host(self, inputs):
        """A call from arrays to new arrays, as lean as PyTorch allows: pinned buffers around a CUDA graph."""
        replay, pinned = self.recorded(self.run), self.device == "cuda"
        sources = {name: torch.empty(x.shape, pin_memory=pinned) for name, x in inputs.items()}
        targets = {node: torch.empty(node.shape, pin_memory=pinned) for node in self.graph.outputs.values()}

        def call():
            for name, node in self.graph.inputs.items():
                sources[name].numpy()[:] = inputs[name]
                self.values[node].copy_(sources[name], non_blocking=True)
            replay()
            for node, target in targets.items():
                target.copy_(self.values[node], non_blocking=True)
            self.wait()
            return [target.numpy().copy() for target in targets.values()]

        return call

    def layer_times(self, seconds):
        times = Counter()
        for layer, group in itertools.groupby(self.steps, key=lambda node: node.origin.layer):
            nodes = list(group) * LAYER_REPEATS
            times[layer] += (
                timed(self.recorded(lambda nodes=nodes: self.run(nodes)), self.wait, seconds) / LAYER_REPEATS
            )
        return times

    @staticmethod
    def _function(node, tensor):
        match op := node.op:
            case ops.Conv(weight, bias, window, groups) if all(before == after for before, after in window.pads):
                settings = tensor(weight), tensor(bias), window.strides, [pad for pad, _ in window.pads]
                return lambda x: functional.conv2d(x, *settings, window.dilations, groups)
            case ops.MaxPool(window):
                # PyTorch pads both sides alike. Rounding up and cropping make up for that without a copy.
                settings, (height, width) = (window.kernel, window.strides, [p for p, _ in window.pads]), node.shape[2:]
                if window.strides == (1, 1) and any(before != after for before, after in window.pads):
                    pads = [*window.pads[1], *window.pads[0]]
                    return lambda x: functional.max_pool2d(functional.pad(x, pads, value=-torch.inf), window.kernel, 1)
                return lambda x: functional.max_pool2d(x, *settings, ceil_mode=True)[:, :, :height, :width]
            case ops.LeakyRelu(slope):
                return lambda x: functional.leaky_relu(x, slope)
            case ops.Upsample(factors):
                return lambda x: functional.interpolate(x, scale_factor=factors)
            case ops.Concat(axis):
                return lambda *parts: torch.cat(parts, axis)
            case ops.Slice(axis, start, length, 1):
                return lambda x: x.narrow(axis, start, length)
            case ops.Cast(dtype):
                return lambda x: x.to(getattr(torch, dtype))
            case ops.Constant(value):
                return lambda constant=tensor(value): constant  # noqa: B008
        return PLAIN_OPS.get(type(op)) or sys.exit(f"{node.origin}: this script has no PyTorch form of this {node}.")


class TensorRt:
    """An engine that computes in the types that an ONNX file states, without TF32. It needs TensorRT 10 or later."""

    def __init__(self, plan, graph, inputs):
        import tensorrt

        self._engine = tensorrt.Runtime(tensorrt.Logger()).deserialize_cuda_engine(plan.read_bytes())
        self._context = self._engine.create_execution_context()
        self._tensors = {name: torch.tensor(x, device="cuda") for name, x in inputs.items()}
        self._tensors |= {name: torch.empty(node.shape, device="cuda") for name, node in graph.outputs.items()}
        for name, tensor in self._tensors.items():
            self._context.set_tensor_address(name, tensor.data_ptr())
        self.run()  # a first call may not be recorded

    @staticmethod
    def build(onnx_file, plan):
        import tensorrt

        logger = tensorrt.Logger()
        builder = tensorrt.Builder(logger)
        network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser, config = tensorrt.OnnxParser(network, logger), builder.create_builder_config()
        config.clear_flag(tensorrt.BuilderFlag.TF32)
        if not parser.parse_from_file(str(onnx_file)):
            raise RuntimeError(f"TensorRT cannot read {onnx_file}: {parser.get_error(0)}")
        plan.write_bytes(builder.build_serialized_network(network, config))

    def run(self):
        self._context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
