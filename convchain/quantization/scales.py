"""From the values that the photos give each tensor, to its scale."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from convchain.errors import ConvchainError
from convchain.ir import Graph, Node, ops, reference
from convchain.ir.ops.quantized import HIGHEST_LEVEL, LOWEST_LEVEL
from convchain.ir.signature import Arrays
from convchain.quantization.layers import SELECTING, SMALLEST_SCALE, candidates, rounded_tensors
from convchain.system.progress import Progress

# A range holds the values of all photos, since clipping costs a detector its strongest answers. But one freak must not
# make the steps coarse for all others, so it ends at this multiple of what the usual photo reaches.
_HEADROOM = 4

type Ranges = Mapping[Node, tuple[float, float]]  # how far each tensor reaches below zero, and above
type Roundings = Mapping[Node, ops.Quantize]


def measure_ranges(graph: Graph, batches: Sequence[Arrays], progress: Progress) -> Ranges:
    """For each tensor that int8 could round."""
    wanted, ends = rounded_tensors(graph, candidates(graph)), defaultdict(list)

    def observe(node: Node, value: np.ndarray) -> np.ndarray:
        if node in wanted:
            ends[node].append((max(-float(value.min()), 0), max(float(value.max()), 0)))
            if not np.isfinite(ends[node][-1]).all():
                raise ConvchainError(
                    f"{node.origin}: calibration gives infinity or NaN here, which int8 cannot hold. "
                    "Check the weights and the inputs, or use --precision fp32."
                )
        return value

    for done, inputs in enumerate(batches):
        progress("Measuring the layers' ranges", done, len(batches))
        for name, node in graph.inputs.items():
            observe(node, inputs[name])
        reference.run(graph, inputs, observe)
    return {node: (_reach(below), _reach(above)) for node in ends for below, above in [zip(*ends[node], strict=True)]}


def roundings(graph: Graph, ranges: Ranges, symmetric: bool) -> Roundings:
    """Unless all must be `symmetric`, a tensor without negative values spends no levels on them."""
    found: dict[Node, ops.Quantize] = {}
    for node in filter(ranges.__contains__, graph.nodes):
        below, above = ranges[node]
        source = node.inputs[0] if node.inputs else None
        if source in found and isinstance(node.op, SELECTING):
            found[node] = found[source]
        elif (
            source in found
            and isinstance(node.op, ops.LeakyRelu)
            and graph.uses(source) == 1
            and abs(node.op.slope) < 1
        ):
            found[node] = found[source]  # so that positive values are rounded only once
        else:
            match graph.readers[node] if graph.uses(node) == 1 else ():
                case [Node(ops.LeakyRelu(slope))] if abs(slope) < 1:
                    below *= abs(slope) ** 0.5  # it shrinks the harm of clipping, but not to nothing
                case [Node(ops.Clip(low, high))]:
                    below, above = min(below, max(-low, 0)), min(above, max(high, 0))
            found[node] = _rounding(below, above, symmetric)
    return found


def _reach(peaks: Sequence[float]) -> float:
    """Photos on which the tensor stays at zero say nothing about its range."""
    active = [peak for peak in peaks if peak]
    return min(max(active), _HEADROOM * float(np.quantile(active, 0.75))) if active else 0.0


def _rounding(below: float, above: float, symmetric: bool) -> ops.Quantize:
    zero_point = 0 if symmetric or below else LOWEST_LEVEL
    scale = (max(below, above) or 1) / (HIGHEST_LEVEL - zero_point)
    return ops.Quantize(float(np.float32(max(scale, SMALLEST_SCALE))), zero_point)
