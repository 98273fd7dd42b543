"""Normalisations and softmax."""

import numpy as np

from convchain.errors import ConvchainError
from convchain.importers.onnx.call import Call, checked_axes, operator
from convchain.importers.onnx.operators.linear import with_channels
from convchain.importers.onnx.values import as_node, is_plain
from convchain.ir import Node, ops
from convchain.ir.build import along, per_channel, reshape
from convchain.ir.dims import shape_text, volume


@operator("BatchNormalization")
def batch_normalization(call: Call) -> Node:
    call.ignore("momentum")
    gives_statistics = any(call.step.outputs[1:]) and not call.integer("is_test", 0)
    if call.integer("training_mode", 0) or gives_statistics:
        raise ConvchainError("it is in training mode. Export the model for inference.")
    call.ignore("is_test")
    x, is_spatial = call.node(), call.integer("spatial", 1)
    parts = {name: call.weights(index, name) for index, name in enumerate(("scale", "B", "mean", "var"), start=1)}
    per_cell = not is_spatial and x.rank > 2 and all(part.shape == x.shape[1:] for part in parts.values())
    if not per_cell:
        if not is_spatial and x.rank > 2:
            call.repair("it says spatial=0, but holds one value per channel", "applied per channel")
        parts = {name: call.flattened(part, name) for name, part in parts.items()}
        x = with_channels(x, len(parts["scale"]))
        for name, part in parts.items():
            if part.shape != (x.shape[1:2] or (1,)):
                raise ConvchainError(f"its input {name} has {part.size} values for a tensor of {shape_text(x.shape)}.")
    scale, bias, mean, variance = (part.astype(np.float64) for part in parts.values())
    gain = scale / np.sqrt(variance + call.real("epsilon", 1e-5))
    if not np.isfinite(gain).all():
        raise ConvchainError("some of its variances are not positive: the weights are damaged.")
    shift = bias - mean * gain
    return x * gain + shift if per_cell or x.rank < 2 else x * per_channel(gain, x) + per_channel(shift, x)


def _standardised(x: Node, axes: tuple[int, ...], epsilon: float) -> tuple[Node, Node, Node]:
    """The result, the mean, and one over the standard deviation."""
    mean = ops.ReduceMean(axes)(x)
    centred = x - mean
    gain = 1 / ops.Sqrt()(ops.ReduceMean(axes)(centred * centred) + epsilon)
    return centred * gain, mean, gain


def _affine(call: Call, x: Node) -> Node:
    """Inputs 1 and 2, as a scale and a shift along axis 1."""
    scale, shift = (
        call.flattened(call.weights(index, name), name) if is_plain(call.value(index)) else call.node(index)
        for index, name in ((1, "scale"), (2, "B"))
    )
    return x * along(as_node(scale), 1, x.rank) + along(as_node(shift), 1, x.rank)


@operator("InstanceNormalization")
def instance_normalization(call: Call) -> Node:
    x = call.node()
    return _affine(call, _standardised(x, tuple(range(2, x.rank)), call.real("epsilon", 1e-5))[0])


@operator("GroupNormalization")
def group_normalization(call: Call) -> Node:
    call.ignore("stash_type")
    x, groups = call.node(), call.integer("num_groups")
    grouped = reshape(x, x.shape[0], groups, x.shape[1] // groups * volume(x.shape[2:]))
    y = _standardised(grouped, (2,), call.real("epsilon", 1e-5))[0]
    if call.value(1).shape == (groups,):  # opset 18 scales each group, and later ones each channel
        return reshape(_affine(call, y), *x.shape)
    return _affine(call, reshape(y, *x.shape))


@operator("LayerNormalization")
def layer_normalization(call: Call) -> list[Node]:
    call.ignore("stash_type")
    x = call.node()
    y, mean, gain = _standardised(x, tuple(range(call.axis(x.rank, -1), x.rank)), call.real("epsilon", 1e-5))
    y *= call.node(1)
    return [y + call.node(2) if call.has(2) else y, mean, gain]


@operator("RMSNormalization")
def rms_normalization(call: Call) -> Node:
    call.ignore("stash_type")
    x = call.node()
    mean = ops.ReduceMean(tuple(range(call.axis(x.rank, -1), x.rank)))
    return x / ops.Sqrt()(mean(x * x) + call.real("epsilon", 1e-5)) * call.node(1)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(call: Call) -> Node:
    x = call.node()
    mean = ops.ReduceMean(tuple(checked_axes(call.integers("axes", (0, 2, 3)), x.rank)))
    centred = x - mean(x)
    return centred / (ops.Sqrt()(mean(centred * centred)) + call.real("epsilon", 1e-9))


@operator("LpNormalization")
def lp_normalization(call: Call) -> Node:
    x, power = call.node(), call.integer("p", 2)
    if power not in (1, 2):
        raise ConvchainError(f"its p must be 1 or 2, not {power}.")
    total = ops.ReduceSum((call.axis(x.rank, -1),))
    norm = total(ops.Abs()(x)) if power == 1 else ops.Sqrt()(total(x * x))
    return x / ops.Where()(ops.Equal()(norm, 0), 1, norm)


@operator("LRN")
def lrn(call: Call) -> Node:
    x = call.node()
    op = ops.Lrn(call.integer("size"), call.real("alpha", 1e-4), call.real("beta", 0.75), call.real("bias", 1))
    return op(x) if x.rank == 4 else reshape(op(reshape(x, *x.shape[:2], volume(x.shape[2:]), 1)), *x.shape)


@operator("Softmax", "LogSoftmax")
def softmax(call: Call) -> Node:
    x = call.node()

    def nontrivial_axes(opset: int) -> list[int]:
        """Before opset 13 it spans all the axes from `axis` on."""
        axis = call.axis(x.rank, -1 if opset >= 13 else min(1, x.rank - 1))
        return [other for other in range(axis, axis + 1 if opset >= 13 else x.rank) if x.shape[other] != 1]

    axes = nontrivial_axes(call.version)
    if any(nontrivial_axes(opset) != axes for opset in call.context.opsets):
        raise ConvchainError(
            "its meaning changed with opset 13, and the model does not say its opset. "
            "Set opset_import to the one that it was exported at."
        )
    if len(axes) == 1:
        flat, axis = x, axes[0]
    else:
        axis = axes[0] if axes else x.rank
        flat = reshape(x, *x.shape[:axis], volume(x.shape[axis:]))
    if call.step.operator == "Softmax":
        return reshape(ops.Softmax(axis)(flat), *x.shape)
    shifted = flat - ops.ReduceMax((axis,))(flat)
    return reshape(shifted - ops.Log()(ops.ReduceSum((axis,))(ops.Exp()(shifted))), *x.shape)
