"""The layer that turns a text recogniser's scores into characters."""

from convchain.importers.caffe.kinds import kind
from convchain.importers.caffe.layer import CaffeLayer, require_shape
from convchain.ir import Node, ShapeError, ops
from convchain.ir.build import along, cast, narrow, pad_axis, reshape, transpose
from convchain.ir.detection import best
from convchain.ir.dims import is_static, shape_text, static

_where, _equal, _greater = ops.Where(), ops.Equal(), ops.Greater()


@kind("CTCGreedyDecoder", "ctc_decoder_param", "blank_index ctc_merge_repeated", fork="Intel")
def ctc_greedy_decoder(layer: CaffeLayer, scores: Node, continues: Node) -> Node:
    """Each step's best class, without blanks and repeats, and then -1. Needs a fixed number of steps."""
    if scores.rank != 3 or not is_static(scores.shape[::2]):
        raise ShapeError(f"it needs scores of [T, N, classes] with a fixed T, not {shape_text(scores.shape)}.")
    (steps, classes), batch = static(scores.shape[::2]), scores.shape[1]
    require_shape(continues.shape, (steps, batch))
    blank = layer.param.integer("blank_index", -1, least=-1)
    chosen = transpose(reshape(cast(ops.TopK(2, 1)(scores), "float32"), steps, batch), 1, 0)

    # A step's rank is the higher the earlier it is, and 0 once it is dropped.
    rank = steps - along(ops.Range(0, steps)(), 1, 2)
    # A sequence ends before the first 0 in `continues`, apart from the one that starts it.
    stops = _where(_equal(transpose(continues, 1, 0), 0), _where(_greater(steps, rank), rank, 0), 0)
    rank = _where(_greater(rank, ops.ReduceMax((1,))(stops)), rank, 0)
    rank = _where(_equal(chosen, classes - 1 if blank < 0 else blank), 0, rank)
    if layer.param.flag("ctc_merge_repeated", True):
        rank = _where(_equal(chosen, narrow(pad_axis(chosen, 1, 1, 0, -1), 1, 0, steps)), 0, rank)
    rank, order = best(rank, steps, 0)
    return reshape(_where(_greater(rank, 0), ops.GatherElements(1)(chosen, order), -1), batch, steps, 1, 1)
