"""Upsample, Resize and GridSample."""

import math
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np

from convchain.errors import ConvchainError
from convchain.importers.onnx.assumptions import NeedsFixedShape
from convchain.importers.onnx.call import Call, Unsupported, checked_axes, operator
from convchain.importers.onnx.extents import Ratio, ratio, scaled
from convchain.importers.onnx.operators.layout import with_chosen_batch
from convchain.importers.onnx.operators.quantized import also_on_bytes
from convchain.importers.onnx.repairs import EXPORT_AGAIN
from convchain.ir import Dim, Node, constant, ops, sampling
from convchain.ir.bounds import bounds
from convchain.ir.build import along, ceil, concat, extents, filled, reshape, transpose
from convchain.ir.dims import is_static, volume
from convchain.ir.ops.resampling import Coordinates

_OLD_MODE_NAMES = {"bilinear": "linear", "bicubic": "cubic"}
_RARE_COORDINATES = ("half_pixel_symmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize")
_MAX_FILTER_WIDTH = 64


@dataclass(frozen=True)
class Target:
    """What becomes of one axis. Without a scale, it is the ratio of the sizes."""

    size: Dim
    scale: float | None = None
    region: tuple[float, float] = (0.0, 1.0)


def _mode(call: Call, default: str) -> Any:
    mode = call.choice("mode", default, "nearest", "linear", "cubic", *_OLD_MODE_NAMES)
    return _OLD_MODE_NAMES.get(mode, mode)


@operator("Upsample")
def upsample(call: Call) -> Node:
    x, scales = call.node(), call.vector(1, "scales")
    if scales is None:
        scales = [1.0, 1.0, call.real("height_scale"), call.real("width_scale")]
    return _legacy(call, x, scales)


def _legacy(call: Call, x: Node, scales: list[Any]) -> Node:
    """Before opset 11 coordinates are asymmetric, and nearest rounds down to enlarge and up to shrink."""
    mode, targets = _mode(call, "nearest"), _scaled(call, x, list(range(x.rank)), scales)
    if not (changed := _changed(x, targets)):
        return x
    growths = [bounds(target.size - x.shape[axis]) for axis, target in changed.items()]
    if mode != "nearest" or all(least >= 0 for least, _ in growths):
        return _resized(x, changed, ops.Resize((), mode, "asymmetric"))
    if all(most < 0 for _, most in growths):
        return _resized(x, changed, ops.Resize((), mode, "asymmetric", "ceil"))
    for axis, place in _places(x, changed, "asymmetric").items():
        shrinks = ops.Greater()(extents(x.shape[axis]), extents(changed[axis].size))
        cell = ops.Where()(shrinks, ceil(place), ops.Floor()(place))
        x = sampling.resampled(x, axis, [sampling.Tap(cell, constant([1]))])
    return x


@operator("Resize")
@also_on_bytes
def resize(call: Call) -> Node:
    x = call.node()
    has_two_inputs = call.has(1) and not call.has(2) and not call.has(3)
    if has_two_inputs and call.version >= 11:
        call.repair("it has two inputs, as in opset 10", "the second is read as its scales")
    if has_two_inputs and set(call.step.attributes) <= {"mode"}:
        return _legacy(call, x, call.vector(1, "scales") or [])

    mode = _mode(call, "nearest")
    coordinates = call.choice(
        "coordinate_transformation_mode", "half_pixel", *get_args(Coordinates), *_RARE_COORDINATES
    )
    rounding = call.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    op = ops.Resize((), mode, coordinates, rounding, cubic_a=call.real("cubic_coeff_a", -0.75))
    axes = checked_axes(call.integers("axes", range(x.rank)), x.rank)
    targets = _targets(call, x, axes, call.vector(1 if has_two_inputs else 2, "scales"))
    if coordinates == "tf_crop_and_resize":
        targets = _cropped(targets, call.vector(1, "roi") or [])

    antialias = bool(call.integer("antialias", 0)) and mode != "nearest"
    excludes = bool(call.integer("exclude_outside", 0)) and (antialias or mode == "cubic")
    outside = call.real("extrapolation_value", 0)
    if not (changed := _changed(x, targets)):
        return x
    if coordinates not in _RARE_COORDINATES and not antialias and not excludes:
        return _resized(x, changed, op)
    masks = []
    for axis, place in _places(x, changed, coordinates).items():
        masks.append(along(sampling.is_inside(place, x.shape[axis]), axis, x.rank))
        x = _filtered(x, axis, place, op, _filter_width(x, axis, changed[axis]) if antialias else 1, excludes)
    for mask in masks if coordinates == "tf_crop_and_resize" else ():
        x = ops.Where()(ops.Greater()(mask, 0), x, outside)
    return x


def _cropped(targets: dict[int, Target], roi: list[float]) -> dict[int, Target]:
    if len(roi) != 2 * len(targets):
        raise ConvchainError(f"its roi has {len(roi)} values, and needs {2 * len(targets)}.")
    regions = zip(roi, roi[len(targets) :], strict=False)
    return {axis: replace(targets[axis], region=region) for axis, region in zip(targets, regions, strict=True)}


def _targets(call: Call, x: Node, axes: list[int], scales: list[Any] | None) -> dict[int, Target]:
    sizes = call.dims(3, "sizes", [])
    policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if not sizes:
        return _scaled(call, x, axes, scales or [])
    if len(sizes) != len(axes):
        raise ConvchainError(f"it has {len(sizes)} sizes for {len(axes)} axes.")
    if scales:
        if [target.size for target in _scaled(call, x, axes, scales).values()] != sizes:
            raise ConvchainError(f"its scales contradict its sizes. {EXPORT_AGAIN}")
        call.repair("it has both scales and sizes", "they agree, and the sizes are used")
    sizes = with_chosen_batch(call, sizes) if axes[0] == 0 else sizes
    if policy == "stretch":
        return {axis: Target(size) for axis, size in zip(axes, sizes, strict=True)}
    olds = [x.shape[axis] for axis in axes]
    if not is_static([*olds, *sizes]):
        raise NeedsFixedShape("the aspect ratio that it keeps")
    old_sizes = np.array(olds, np.float32)
    scale = (np.min if policy == "not_larger" else np.max)(np.array(sizes, np.float32) / old_sizes)
    return {axis: Target(int(new + 0.5), float(scale)) for axis, new in zip(axes, old_sizes * scale, strict=True)}


def _scaled(call: Call, x: Node, axes: list[int], scales: list[Any]) -> dict[int, Target]:
    if len(scales) != len(axes):
        raise ConvchainError(f"it has {len(scales)} scales for {len(axes)} axes, and needs one for each.")
    targets = {}
    for axis, scale in zip(axes, scales, strict=True):
        old = x.shape[axis]
        if not isinstance(scale, int | float):  # computed from shapes, as the wanted size over the old one
            wanted = Ratio(old) * ratio(scale)
            if wanted.bottom != 1:
                raise NeedsFixedShape("its scale")
            call.repair("its computed scales would lose a cell to rounding at some sizes", "they are taken as exact")
            targets[axis] = Target(wanted.top)
        elif not 0 < (scale := float(np.float32(scale))) < math.inf:
            raise ConvchainError(f"its scales must be positive, not {scale}.")
        else:
            size = int(np.float32(old * scale)) if isinstance(old, int) else scaled(old, scale)
            targets[axis] = Target(size, scale)
    return targets


def _changed(x: Node, targets: dict[int, Target]) -> dict[int, Target]:
    """The axes to resample. None if all keep their size: onnxruntime and PyTorch then copy, whatever the scales."""
    kept = [axis for axis, target in targets.items() if target.size == x.shape[axis] and target.region == (0, 1)]
    if len(kept) == len(targets):
        return {}
    return {axis: target for axis, target in targets.items() if axis not in kept or target.scale not in (None, 1)}


def _resized(x: Node, targets: dict[int, Target], op: ops.Resize) -> Node:
    """`op` leaves the first two axes alone, so any others that change are moved behind them."""
    changed, given = sorted(targets), [axis for axis, target in targets.items() if target.scale]
    if 0 < len(given) < len(changed):  # `op` has a scale for every axis or for none
        for axis, place in _places(x, targets, op.coordinates).items():
            x = _filtered(x, axis, place, op, 1, excludes_outside=False)
        return x
    if changed[0] < 2:
        kept = [axis for axis in range(x.rank) if axis not in changed]
        order, spare = kept + changed, (1,) * max(2 - len(kept), 0)
        y = transpose(x, *order)
        moved_targets = {len(spare) + order.index(axis): targets[axis] for axis in changed}
        y = _resized(reshape(y, *spare, *y.shape), moved_targets, op)
        return transpose(reshape(y, *y.shape[len(spare) :]), *np.argsort(order).tolist())
    spatial = [targets[axis] if axis in changed else Target(x.shape[axis]) for axis in range(2, x.rank)]
    scales = tuple(target.scale or 1.0 for target in spatial) if given else None
    return replace(op, size=tuple(target.size for target in spatial), scales=scales)(x)


def _places(x: Node, targets: dict[int, Target], coordinates: Any) -> dict[int, Node]:
    """For each axis, where its new cells lie among the old ones."""
    changes = {axis: target.size - x.shape[axis] for axis, target in targets.items()}
    places = {}
    for axis, target in targets.items():
        place = _positions(coordinates, x.shape[axis], target)
        deciding = [*changes.values()] if target.scale else [changes[axis]]  # a scale of new / old is then 1
        places[axis] = sampling.unless_copied(place, deciding) if target.region == (0, 1) else place
    return places


def _positions(coordinates: Any, old: Dim, target: Target) -> Node:
    new, (start, end) = target.size, target.region
    if coordinates == "tf_crop_and_resize":
        last, steps = extents(old - 1), extents(new - 1)
        spread = last * start + ops.Range(0, new)() * (constant(end) - start) * last / ops.Max()(steps, 1)
        return ops.Where()(ops.Greater()(steps, 0), spread, last * (0.5 * (start + end)))
    scale = constant(target.scale) if target.scale else extents(new) / extents(old)
    if coordinates == "tf_half_pixel_for_nn":
        return (ops.Range(0, new)() + 0.5) / scale
    if coordinates == "half_pixel_symmetric":
        offset = extents(old) / 2 * (1 - extents(new) / (scale * extents(old)))
        return offset + sampling.positions("half_pixel", old, new, target.scale)
    return sampling.positions(coordinates, old, new, target.scale)


def _filter_width(x: Node, axis: int, target: Target) -> float:
    """Antialiasing stretches the filter by as much as the axis shrinks."""
    scale = target.scale or (Ratio(target.size) / Ratio(x.shape[axis])).simplified()
    if isinstance(scale, Ratio):
        raise NeedsFixedShape("the width of its antialiasing filter")
    width = max(1 / scale, 1)
    if width > _MAX_FILTER_WIDTH:
        raise Unsupported(f"antialiasing is supported for shrinking by up to {_MAX_FILTER_WIDTH} times.")
    return float(width)


def _filtered(x: Node, axis: int, place: Node, op: ops.Resize, width: float, excludes_outside: bool) -> Node:
    if op.mode == "nearest":
        return sampling.resampled(x, axis, [sampling.nearest_tap(place, op.rounding)])
    taps = sampling.blended_taps(place, op.mode, op.cubic_a, width)
    if excludes_outside:
        taps = [tap._replace(weight=tap.weight * sampling.is_inside(tap.cell, x.shape[axis])) for tap in taps]
    total = sum((tap.weight for tap in taps[1:]), taps[0].weight)
    return sampling.resampled(x, axis, [tap._replace(weight=tap.weight / total) for tap in taps])


@operator("GridSample")
def grid_sample(call: Call) -> Node:
    padding = call.choice("padding_mode", "zeros", "border", "reflection")
    op = ops.GridSample(_mode(call, "linear"), padding, bool(call.integer("align_corners", 0)))
    return op(call.node(), call.node(1))


@operator("AffineGrid")
def affine_grid(call: Call) -> Node:
    theta, (batch, _, *size) = call.node(), call.dims(1, "size")
    aligned, columns = call.integer("align_corners", 0), list[Node]()
    for axis, extent in enumerate(size):
        doubled = ops.Range(0, extent)() * 2
        line = doubled / ops.Max()(extents(extent - 1), 1) if aligned else (doubled + 1) / extents(extent)
        columns.insert(0, reshape(ops.Expand(tuple(size))(along(line - 1, axis, len(size))), volume(size), 1))
    points = concat([*columns, filled(1, (volume(size), 1))], 1)
    return reshape(ops.MatMul()(points, transpose(theta, 0, 2, 1)), batch, *size, len(size))
