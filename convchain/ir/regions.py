"""Pooling over regions, for targets that lack it."""

from convchain.ir import ops
from convchain.ir.build import along, cast, extents, narrow, reshape, step, transpose
from convchain.ir.dims import static
from convchain.ir.graph import Node, ShapeError
from convchain.ir.ops.regions import Maths

_COARSE_STEP = 2.0**-12


def _divide(length: Node, bins: float) -> Node:
    """Rounds as a true division even in OpenVINO, which multiplies by the reciprocal and so would move bins' edges.

    The coarse quotient leaves an exact remainder, so small that the error in dividing it is lost in the sum.
    """
    coarse = ops.Floor()(length / (bins * _COARSE_STEP)) * _COARSE_STEP
    return coarse + (length - coarse * bins) / bins


_NODES = Maths(ops.Floor(), ops.Max(), ops.Min(), _divide)


def refused(op: ops.RoiMaxPool, x: Node, rois: Node) -> Node:
    """Other ops could only take the maximum over the whole map for each bin."""
    raise ShapeError(
        "this target has no ROI max-pooling. Use --to onnx, or --to tvm for an x86-64 or AArch64 processor, "
        "or stop before this layer with --outputs."
    )


def decomposed(op: ops.PsRoiPool, x: Node, rois: Node) -> Node:
    """A mean over each bin is two matrix products, with weights for its columns and for its rows.

    A summed-area table would be less work, but in float32 it loses the digits of a small bin in a large map.
    """
    (batch, _, height, width), (down, across) = x.shape, op.bins
    count, channels = rois.shape[0], op.channels(*static(x.shape[1:2]))
    sample, left, top, right, bottom = (reshape(narrow(rois, 1, index, 1), 1, count, 1) for index in range(5))

    def weights(axis: int, first: Node, last: Node) -> Node:
        """[bins, R, cells]. The samples lie side by side, so the columns are those of all."""
        extent, index = x.shape[2 + axis], along(ops.Range(0, op.bins[axis])(), 0, 3)
        start, stop = op.cells(axis, first, last, index, extents(extent), _NODES)
        cells = along(ops.Range(0, extent * (batch if axis else 1))(), 2, 3)
        if axis and batch != 1:
            cells -= _NODES.within(ops.Floor()(sample), extents(batch - 1)) * extents(extent)
        is_inside = step(cells - start, -0.5, 1, 0) * step(stop - cells, 0.5, 1, 0)
        return cast(is_inside / ops.Max()(stop - start, 1), x.dtype)

    maps = transpose(reshape(x, batch, down, across, channels, height, width), 2, 0, 5, 1, 4, 3)
    lines = ops.MatMul()(weights(1, left, right), reshape(maps, across, batch * width, down * height * channels))
    rows = reshape(transpose(weights(0, top, bottom), 1, 0, 2), 1, count, down, 1, height)
    means = ops.MatMul()(rows, reshape(lines, across, count, down, height, channels))
    return transpose(reshape(means, across, count, down, channels), 1, 3, 2, 0)
