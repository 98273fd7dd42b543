"""Operators that change a tensor's shape or the order of its axes."""

from convchain.errors import ConvchainError
from convchain.importers.onnx.assumptions import NeedsFixedShape, require
from convchain.importers.onnx.call import Call, checked_axes, operator
from convchain.importers.onnx.values import Listed, Value, as_node, moved, reshaped
from convchain.ir import Dim, Node, ops
from convchain.ir.build import reshape, transpose
from convchain.ir.dims import exact_quotient, is_static, shape_text, volume
from convchain.ir.ops.checks import broadcast_equalities, broadcast_shape


@operator("Identity")
def identity(call: Call) -> Value | Listed:
    return call.input()


def with_chosen_batch(call: Call, shape: list[Dim]) -> list[Dim]:
    """Exporters write the batch that they saw into shapes, where it would defeat `--batch`."""
    x = call.value()
    if isinstance(x, Node) and shape and x.shape and call.context.rebatched == (shape[0], x.shape[0]):
        call.repair(f"it fixes the batch at {shape[0]}", f"changed to {x.shape[0]}")
        return [x.shape[0], *shape[1:]]
    return shape


@operator("Reshape")
def reshape_to(call: Call) -> Value:
    x, shape = call.value(), with_chosen_batch(call, call.dims(1, "shape"))
    misfit = ConvchainError(f"a tensor of {shape_text(x.shape)} cannot be reshaped to {shape_text(shape)}.")
    if not call.integer("allowzero", 0):
        if 0 in shape[len(x.shape) :]:
            raise misfit
        shape = [x.shape[axis] if dim == 0 else dim for axis, dim in enumerate(shape)]
    if shape.count(-1) > 1 or any(isinstance(dim, int) and dim < -1 for dim in shape):
        raise misfit
    if -1 in shape:
        shape[shape.index(-1)] = _rest(x.shape, [dim for dim in shape if dim != -1])
    if isinstance(excess := volume(shape) - volume(x.shape), int) and excess:
        raise misfit
    return reshaped(x, shape)


def _rest(whole: tuple[Dim, ...], parts: list[Dim]) -> Dim:
    """What -1 stands for. If the division leaves a remainder for some sizes, Reshape checks that at run time."""
    rest = volume(whole)
    for part in sorted(parts, key=lambda dim: isinstance(dim, int)):
        quotient = exact_quotient(rest, part)
        if quotient is None and not isinstance(part, int):
            raise NeedsFixedShape("the -1 in its shape")
        rest = rest // part if quotient is None else quotient  # type: ignore[operator]
    return rest


@operator("Flatten")
def flatten(call: Call) -> Value:
    x, axis = call.value(), call.integer("axis", 1)
    if abs(axis) > len(x.shape):
        raise ConvchainError(f"a tensor of rank {len(x.shape)} has no axis {axis}.")
    return reshaped(x, (volume(x.shape[:axis]), volume(x.shape[axis:])))


@operator("Squeeze")
def squeeze(call: Call) -> Value:
    x, given = call.value(), call.fixed(1, "axes", [])
    if not given and not is_static(x.shape):
        if not call.context.rebatched:
            raise NeedsFixedShape("which axes it removes")
        for dim in x.shape[1:]:  # a symbolic extent must not be 1; the batch axis is always kept
            require(0 if dim == 1 else dim - 2)
    axes = checked_axes(given, len(x.shape)) if given else [axis for axis, dim in enumerate(x.shape) if dim == 1]
    return reshaped(x, (dim for axis, dim in enumerate(x.shape) if axis not in axes))


@operator("Unsqueeze")
def unsqueeze(call: Call) -> Value:
    x, axes = call.value(), call.fixed(1, "axes")
    shape: list[Dim] = list(x.shape)
    for axis in sorted(checked_axes(axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
    return reshaped(x, shape)


@operator("Transpose")
def permute(call: Call) -> Value:
    x = call.value()
    return moved(ops.Transpose(call.integers("perm", range(len(x.shape))[::-1])), x)


@operator("Concat")
def concat(call: Call) -> Value:
    parts = [x for x in call.values() if 0 not in x.shape] or call.values()
    return moved(ops.Concat(call.axis(len(parts[0].shape), 1)), *parts)


@operator("Expand")
def expand(call: Call) -> Value:
    x, target = call.value(), tuple(call.dims(1, "shape"))
    if any(a != b for a, b in broadcast_equalities([x.shape, target]) if is_static((a, b))):
        raise ConvchainError(f"a tensor of {shape_text(x.shape)} cannot be stretched to {shape_text(target)}.")
    shape = broadcast_shape([x.shape, target])
    return moved(ops.Expand(shape), reshaped(x, (*[1] * (len(shape) - len(x.shape)), *x.shape)))


@operator("Tile")
def tile(call: Call) -> Value:
    x, repeats = call.value(), call.dims(1, "repeats")
    if call.has(2):  # opset 1 repeats along one axis
        (chosen,) = checked_axes(call.fixed(2, "axis"), len(x.shape))
        repeats = [repeats[0] if axis == chosen else 1 for axis in range(len(x.shape))]
    if len(repeats) != len(x.shape):
        raise ConvchainError(f"it has {len(repeats)} repeats for a tensor of rank {len(x.shape)}.")
    for axis, count in enumerate(repeats):
        if count != 1:
            before, (extent, *after) = x.shape[:axis], x.shape[axis:]
            copies = moved(ops.Expand((*before, count, extent, *after)), reshaped(x, (*before, 1, extent, *after)))
            x = reshaped(copies, (*before, count * extent, *after))
    return x


@operator("DepthToSpace")
def depth_to_space(call: Call) -> Node:
    return ops.DepthToSpace(call.integer("blocksize"), call.choice("mode", "DCR", "CRD") == "CRD")(call.node())


@operator("SpaceToDepth")
def space_to_depth(call: Call) -> Node:
    x, block = as_node(call.value()), call.integer("blocksize")
    y = ops.SpaceToDepth(block)(x)
    if call.choice("mode", "DCR", "CRD") == "DCR":
        return y
    by_offset = reshape(y, x.shape[0], block * block, x.shape[1], volume(y.shape[2:]))
    return reshape(transpose(by_offset, 0, 2, 1, 3), *y.shape)
