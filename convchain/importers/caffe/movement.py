"""Layers that move values without changing them."""

from itertools import pairwise

from convchain.importers.caffe.kinds import kind
from convchain.importers.caffe.layer import CaffeLayer, channels, image
from convchain.ir import Dim, Node, ShapeError, ops
from convchain.ir.build import concat, narrow, reshape, shuffle_channels, transpose
from convchain.ir.dims import exact_quotient, shape_text, volume


@kind("Split")
def split(layer: CaffeLayer, x: Node) -> list[Node]:
    """Every top is the bottom."""
    layer.is_view = True
    return [x] * layer.top_count


@kind("Silence")
def silence(layer: CaffeLayer, x: Node, *others: Node) -> list[Node]:
    """Keeps its bottoms from being outputs."""
    return []


@kind("Concat", "concat_param", "axis concat_dim")
def concatenate(layer: CaffeLayer, x: Node, *others: Node) -> Node:
    """Along one axis."""
    layer.is_view = not others
    return concat([x, *others], _axis_or_dim(layer, x, "concat_dim"))


@kind("Slice", "slice_param", "axis slice_dim slice_point")
def cut(layer: CaffeLayer, x: Node) -> list[Node]:
    """At the given points, or into equal parts."""
    axis, parts = _axis_or_dim(layer, x, "slice_dim"), max(layer.top_count, 1)
    layer.is_view = parts == 1
    points: list[Dim] = [*layer.param.integers("slice_point", least=1)]
    if points and len(points) != parts - 1:
        raise layer.param.error("slice_point", f"{parts} tops need {parts - 1} slice points, not {len(points)}.")
    if not points:
        length = _divided(x.shape[axis], parts)
        x = reshape(x, *x.type.with_extent(axis, length * parts).shape)  # for a dynamic size, this is the check
        points = [length * part for part in range(1, parts)]
    return [narrow(x, axis, start, end - start) for start, end in pairwise([0, *points, x.shape[axis]])]


@kind("Flatten", "flatten_param", "axis end_axis")
def flatten(layer: CaffeLayer, x: Node) -> Node:
    """Merges a range of axes."""
    layer.is_view = True
    first, last = layer.axis(x), layer.axis(x, -1, "end_axis")
    if last < first:
        raise layer.param.error("end_axis", f"end_axis must not come before axis, but they are {last} and {first}.")
    return reshape(x, *x.shape[:first], volume(x.shape[first : last + 1]), *x.shape[last + 1 :])


@kind("Reshape", "reshape_param", "shape axis num_axes")
def reshaped(layer: CaffeLayer, x: Node) -> Node:
    """0 copies an extent, and -1 is worked out."""
    layer.is_view = True
    param, dims = layer.param, layer.param.child("shape").dims(least=-1)
    axis, count = param.integer("axis", 0, least=-(2**31)), param.integer("num_axes", -1, least=-1)
    start = axis if axis >= 0 else x.rank + 1 + axis
    end = x.rank if count == -1 else start + count
    if not 0 <= start <= end <= x.rank or 0 in dims[x.rank - start :] or dims.count(-1) > 1:
        raise param.error("shape", f"{shape_text(x.shape)} cannot be reshaped by {list(dims)} from axis {axis}.")
    shape = [*x.shape[:start], *(dim or x.shape[start + index] for index, dim in enumerate(dims)), *x.shape[end:]]
    if -1 in shape:
        shape[shape.index(-1)] = _divided(volume(x.shape), -volume(shape))
    return reshape(x, *shape)


@kind("Tile", "tile_param", "axis tiles")
def tile(layer: CaffeLayer, x: Node) -> Node:
    """Whole copies along one axis."""
    axis, tiles = layer.axis(x), layer.param.integer("tiles", least=1)
    outer, inner = volume(x.shape[:axis]), volume(x.shape[axis:])
    copies = ops.Expand((outer, tiles, inner))(reshape(x, outer, 1, inner))
    return reshape(copies, *x.type.with_extent(axis, x.shape[axis] * tiles).shape)


@kind("Permute", "permute_param", "order", fork="SSD")
def permute(layer: CaffeLayer, x: Node) -> Node:
    """Axes that are not listed follow in order."""
    order = layer.param.integers("order")
    order += [axis for axis in range(x.rank) if axis not in order]
    layer.is_view = order == sorted(order)
    return transpose(x, *order)


@kind("ShuffleChannel", "shuffle_channel_param", "group", fork="ShuffleNet")
def shuffle_channel(layer: CaffeLayer, x: Node) -> Node:
    """Interleaves the groups of channels."""
    groups = layer.param.integer("group", 1, least=1)
    _divided(channels(x), groups)
    return shuffle_channels(x, groups)


@kind("Reorg", "reorg_param", "stride reverse", fork="YOLOv2")
def reorg(layer: CaffeLayer, x: Node) -> Node:
    """Darknet's permutation, which is not space-to-depth."""
    (batch, depth, height, width), stride = image(x), layer.param.integer("stride", least=1)
    if layer.param.flag("reverse"):
        return ops.DepthToSpace(stride)(x)
    reread = reshape(x, batch, _divided(depth, stride**2), height * stride, width * stride)
    shape = batch, depth * stride**2, _divided(height, stride), _divided(width, stride)
    return reshape(ops.SpaceToDepth(stride)(reread), *shape)


def _axis_or_dim(layer: CaffeLayer, x: Node, old_key: str) -> int:
    if "axis" in layer.param and old_key in layer.param:
        raise layer.param.error(old_key, f"give axis or {old_key}, not both.")
    return layer.axis(x, 1, old_key if old_key in layer.param else "axis")


def _divided(total: Dim, parts: Dim) -> Dim:
    """If only some sizes leave no remainder, the reshape that follows checks that at run time."""
    quotient = exact_quotient(total, parts)
    if quotient is not None:
        return quotient
    if isinstance(total, int) or not isinstance(parts, int):
        raise ShapeError(
            f"{total} values cannot be divided evenly by {parts}. Check its fields and the sizes in front."
        )
    return total // parts
