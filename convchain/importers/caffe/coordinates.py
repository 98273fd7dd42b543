"""Coordinate maps: where the cells of a feature map lie in the image that it was computed from."""

from dataclasses import dataclass, replace
from fractions import Fraction

from convchain.ir import Node, ops


@dataclass(frozen=True)
class AxisMap:
    """Cell `i` is centred on `scale * i + shift` in `source`."""

    source: Node
    scale: Fraction = Fraction(1)
    shift: Fraction = Fraction(0)
    is_overpadded: bool = False  # whether some convolution on the way has windows that see nothing but padding

    def then(self, scale: Fraction | int, shift: Fraction | int) -> AxisMap:
        return replace(self, scale=self.scale * scale, shift=self.shift + self.scale * shift)


class Coordinates:
    """Follows each layer's first bottom, as do the forks whose Crop aligns its bottoms."""

    def __init__(self) -> None:
        self._maps: dict[tuple[Node, int], AxisMap] = {}

    def offsets(self, x: Node, like: Node) -> list[int] | None:
        """The row and column of `x` on which the corner of `like` lies. None if it lies on no cell."""
        if x.rank != 4 or like.rank != 4:
            return None
        offsets = []
        for axis in (2, 3):
            whole, part = self._map(x, axis), self._map(like, axis)
            offset = (part.shift - whole.shift) / whole.scale
            if whole.source is not part.source or whole.scale != part.scale or offset < 0 or offset % 1:
                return None
            offsets.append(int(offset))
        return offsets

    def is_overpadded(self, x: Node) -> bool:
        return any(self._map(x, axis).is_overpadded for axis in (2, 3))

    def _map(self, x: Node, axis: int) -> AxisMap:
        path = []
        while (x, axis) not in self._maps and x.inputs and x.inputs[0].rank == 4:
            path.append(x)
            x = x.inputs[0]
        known = self._maps.get((x, axis), AxisMap(x))
        for node in reversed(path):
            known = self._maps[node, axis] = _through(node, axis, known)
        return known


def _through(node: Node, axis: int, before: AxisMap) -> AxisMap:
    match op := node.op:
        case ops.Conv() | ops.ConvTranspose() | ops.MaxPool() | ops.AvgPool():
            window, index = op.window, axis - 2
            span, stride, (pad, _) = window.spans[index], window.strides[index], window.pads[index]
            centre = Fraction(span - 1, 2) - pad
            if isinstance(op, ops.ConvTranspose):
                return before.then(Fraction(1, stride), -centre / stride)
            return replace(before.then(stride, centre), is_overpadded=before.is_overpadded or pad >= span)
        case ops.Pad():
            return before.then(1, -op.pads[axis][0])
        case ops.Slice(start=int(start)) if op.axis == axis:
            return before.then(op.step, start)
    return before if node.shape[axis] == node.inputs[0].shape[axis] else AxisMap(node)
