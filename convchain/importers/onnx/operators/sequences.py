"""Sequences of tensors, which PyTorch writes for Python's lists. They exist only during import."""

from collections.abc import Sequence

from convchain.errors import ConvchainError
from convchain.importers.onnx.assumptions import NeedsFixedShape
from convchain.importers.onnx.call import Call, operator
from convchain.importers.onnx.operators.indexing import parts_of
from convchain.importers.onnx.values import Listed, Value, array_of, moved, reshaped
from convchain.ir import Dim, ops

_MAX_ITEMS = 2048


def stacked(items: Sequence[Value], axis: int) -> Value:
    return moved(ops.Concat(axis), *(reshaped(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in items))


def _items(call: Call) -> tuple[Value, ...]:
    if not isinstance(sequence := call.input(), Listed):
        raise ConvchainError("its input 1 must be a sequence, not a tensor.")
    return sequence.items


@operator("SequenceEmpty")
def empty(call: Call) -> Listed:
    call.ignore("dtype")
    return Listed()


@operator("SequenceConstruct")
def construct(call: Call) -> Listed:
    return Listed(tuple(call.values()))


@operator("SequenceInsert")
def insert(call: Call) -> Listed:
    items = _items(call)
    (place,) = call.fixed(2, "position", [len(items)])
    _check_length(len(items) + 1)
    if abs(place) > len(items):
        raise ConvchainError(f"a sequence of {len(items)} has no position {place}.")
    return Listed((*items[:place], call.value(1), *items[place:]))


@operator("SequenceAt")
def item(call: Call) -> Value:
    (place,) = call.fixed(1, "position")
    return _items(call)[place]


@operator("SequenceLength")
def length(call: Call) -> Value:
    return array_of([len(_items(call))], ())


@operator("ConcatFromSequence")
def join(call: Call) -> Value:
    items = _items(call)
    if call.integer("new_axis", 0):
        return stacked(items, call.axis(len(items[0].shape) + 1))
    return moved(ops.Concat(call.axis(len(items[0].shape))), *items)


@operator("SplitToSequence")
def split(call: Call) -> Listed:
    """Its second input lists the lengths, or as a scalar is that of every part but the last."""
    x, keeps_axis = call.value(), call.integer("keepdims", 1) or call.has(1)
    axis, lengths = call.axis(len(x.shape), 0), call.dims(1, "split", [1])
    if not call.has(1) or not call.value(1).shape:
        lengths = _equal_lengths(x.shape[axis], lengths[0])
    parts = parts_of(x, axis, lengths)
    return Listed(tuple(parts if keeps_axis else (reshaped(p, (*p.shape[:axis], *p.shape[axis + 1 :])) for p in parts)))


def _equal_lengths(extent: Dim, length: Dim) -> list[Dim]:
    if not isinstance(extent, int) or not isinstance(length, int):
        raise NeedsFixedShape("the number of its parts")
    _check_length(len(starts := range(0, extent, length)))
    return [min(length, extent - start) for start in starts]


def _check_length(length: int) -> None:
    if length > _MAX_ITEMS:
        raise ConvchainError(f"a sequence of {length:,} tensors exceeds the limit of {_MAX_ITEMS:,}.")
