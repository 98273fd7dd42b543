"""A file that holds one blob, as `compute_image_mean` writes it."""

from pathlib import Path

import numpy as np
from google.protobuf import message_factory
from google.protobuf.message import DecodeError

from convchain.artifact.caffe_schema import net_message
from convchain.errors import ConvchainError, file_errors
from convchain.importers.caffe.caffemodel import unpack


def read_binaryproto(path: Path) -> np.ndarray:
    schema = net_message(floats_as_bytes=False).DESCRIPTOR.file.message_types_by_name["Blob"]
    packed = net_message().DESCRIPTOR.file.message_types_by_name["Blob"]
    try:
        with file_errors("read", path):
            content = message_factory.GetMessageClass(schema).FromString(path.read_bytes()).SerializeToString()
        blob = unpack(message_factory.GetMessageClass(packed).FromString(content), path.name)
        return blob.values.reshape([extent or 1 for extent in blob.shape])
    except (DecodeError, ValueError) as error:
        raise ConvchainError(
            f"{path} is not a valid binaryproto: it is truncated, damaged, or another kind of file. Download it again."
        ) from error
