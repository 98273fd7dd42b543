"""Picks the kernels for a step."""

from functools import partial

from convchain.emit.tvm.cuda import bundles, conv, costs, depthwise, elementwise, nms, tiles, top_k
from convchain.emit.tvm.cuda.kernel import Context, Writer
from convchain.emit.tvm.cuda.schedule import Bundle
from convchain.emit.tvm.cuda.winograd import Winograd
from convchain.emit.tvm.planning.plan import Step
from convchain.emit.tvm.planning.prepare import is_depthwise
from convchain.ir import ops

# Winograd's form takes more memory and rounds more, so it must be expected to save at least this share of the time.
_WORTHWHILE = 0.1


def kernels(step: Step, context: Context, exact: bool) -> list[Writer]:
    """`exact` rules out Winograd's form, for a layer whose rounding a threshold would magnify."""
    if isinstance(step, Bundle):
        return [bundles.writer(step, context)]
    match op := step.op:
        case ops.Conv() if not is_depthwise(op):
            return _convolution(conv.ConvLayer(op, step.main_inputs[0].channels_last()), context, exact)
        case ops.Conv() | ops.Pool():
            return [partial(depthwise.write, op=op)]
        case ops.TopK():
            return top_k.kernels(step, op, context)
        case ops.Nms():
            return [partial(nms.write, op=op)]
    return [elementwise.write]


def _convolution(layer: conv.ConvLayer, context: Context, exact: bool) -> list[Writer]:
    cycles, tile = costs.choose(layer.product(context), context.gpu, tiles.units(layer.x.dtype, context.gpu, exact))
    options = [(cycles * (1 - _WORTHWHILE), partial(conv.kernels, layer, tile))]
    for winograd in () if exact else Winograd.options(layer):
        cycles, tile = winograd.choose(context)
        options.append((cycles, partial(winograd.kernels, tile)))
    return min(options, key=lambda option: option[0])[1]()
