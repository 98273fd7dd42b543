"""What reading and writing Caffe models share: the caffemodel's schema, and how Caffe pools."""

from dataclasses import replace
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from convchain.ir import Window

# Protobuf reads no larger message, and Caffe counts a blob's values in an int.
MAX_CAFFEMODEL_BYTES = MAX_BLOB_ELEMENTS = 2**31 - 1
# Caffe keeps indices in float32, which holds every whole number up to this one.
MAX_INDEX = 1 << 24
# A prototxt that convchain wrote ends in a comment with what Caffe has no fields for.
METADATA_COMMENT = "# convchain-metadata:"

# Names and blobs alone: forks give the other field numbers conflicting meanings. "[]" marks a repeated field.
_MESSAGES = {
    "Net": {"name": (1, "bytes"), "layers": (2, "V1Layer[]"), "layer": (100, "Layer[]")},
    "Layer": {"name": (1, "bytes"), "type": (2, "bytes"), "blobs": (7, "Blob[]")},
    "V1Layer": {"layer": (1, "V0Layer"), "name": (4, "bytes"), "blobs": (6, "Blob[]")},
    "V0Layer": {"name": (1, "bytes"), "blobs": (50, "Blob[]")},
    "Shape": {"dim": (1, "int64[]")},
    "Blob": {
        "num": (1, "int32"),
        "channels": (2, "int32"),
        "height": (3, "int32"),
        "width": (4, "int32"),
        "data": (5, "float[]"),
        "shape": (7, "Shape"),
        "double_data": (8, "double[]"),
        "raw_data_type": (10, "int32"),  # NVCaffe's, like raw_data
        "raw_data": (12, "bytes"),
    },
}


@cache
def net_message(floats_as_bytes: bool = True) -> Any:
    """The protobuf class of a caffemodel.

    A packed run of floats looks on the wire just like bytes. Declared so, it needs no Python object for each weight.
    """
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="caffemodel.proto", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declaration) in fields.items():
            kind = declaration.removesuffix("[]")
            if floats_as_bytes and kind in ("float", "double"):
                kind = "bytes"
            label = field.LABEL_REPEATED if declaration.endswith("[]") else field.LABEL_OPTIONAL
            entry = message.field.add(name=name, number=number, label=label)
            if kind in _MESSAGES:
                entry.type, entry.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                entry.type = field.Type.Value(f"TYPE_{kind.upper()}")
                entry.options.packed = label == field.LABEL_REPEATED and kind != "bytes"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Net"))


def rounded_up(window: Window) -> Window:
    """The window with which rounding down gives what a Pooling layer gets by rounding up.

    If either axis is padded, Caffe drops a last window that would start beyond the input.
    """
    pads = tuple(
        (pad, min(pad + stride - 1, kernel - 1) if window.is_padded else stride - 1)
        for (pad, _), kernel, stride in zip(window.pads, window.kernel, window.strides, strict=True)
    )
    return replace(window, pads=pads)
