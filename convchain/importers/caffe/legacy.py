"""Brings the `layers` blocks of the two older generations, V1 and V0, to the form of a `layer`."""

from dataclasses import replace

from convchain.importers.caffe.message import Message, Scalar

# In the order of their numbers, from 1.
_V1_TYPES = (
    "Accuracy BNLL Concat Convolution Data Dropout EuclideanLoss Flatten HDF5Data HDF5Output Im2col ImageData "
    "InfogainLoss InnerProduct LRN MultinomialLogisticLoss Pooling ReLU Sigmoid Softmax SoftmaxWithLoss Split TanH "
    "WindowData Eltwise Power SigmoidCrossEntropyLoss HingeLoss MemoryData ArgMax Threshold DummyData Slice MVN "
    "AbsVal Silence ContrastiveLoss Exp Deconvolution"
)
# Keys are old spellings in lower case and without underscores.
_TYPES = {
    **{key: name for number, name in enumerate(_V1_TYPES.split(), start=1) for key in (name.lower(), str(number))},
    "softmaxloss": "SoftmaxWithLoss",
    "conv": "Convolution",
    "pool": "Pooling",
    "images": "ImageData",
    "crop": "AutoCrop",  # BVLC's Crop came after V1
}

# V0 has no parameter blocks: its fields stand directly in the layer.
_V0_BLOCKS = {
    "Convolution": "convolution_param",
    "Im2col": "convolution_param",
    "InnerProduct": "inner_product_param",
    "Pooling": "pooling_param",
    "LRN": "lrn_param",
    "Dropout": "dropout_param",
    "Concat": "concat_param",
    "Data": "data_param",
    "ImageData": "image_data_param",
    "WindowData": "window_data_param",
    "HDF5Data": "hdf5_data_param",
}
_V0_FIELDS = {
    "kernelsize": "kernel_size",
    "biasterm": "bias_term",
    "batchsize": "batch_size",
    "cropsize": "crop_size",
    "meanfile": "mean_file",
}
_TRAINING_FIELDS = ("blobs_lr", "weight_decay")


def upgraded(layers: list[Message]) -> list[Message]:
    paddings: dict[str, Message] = {}  # V0's padding layers, by their top
    result = []
    for old in layers:
        if "layer" not in old:
            result.append(_from_v1(old))
        elif old.child("layer").string("type") == "padding":
            paddings[old.string("top")] = old
        else:
            result.append(_from_v0(old, paddings))
    return result


def _from_v1(old: Message) -> Message:
    fields = {key: values for key, values in old.fields.items() if key not in (*_TRAINING_FIELDS, "blob_share_mode")}
    modes = old.fields.get("blob_share_mode", [])
    fields["param"] = [
        Message("param", old.origin, {"name": [name], "share_mode": modes[index : index + 1]})
        for index, name in enumerate(old.fields.get("param", []))
    ]
    match old.fields.get("type"):
        case [Scalar(str(spelling), line)]:
            fields["type"] = [Scalar(_current_type(spelling).encode(), line)]
        case _:
            raise old.error("type", 'in `layers` the type is one word, such as RELU; `layer` takes type: "ReLU".')
    return replace(old, fields=fields)


def _from_v0(old: Message, paddings: dict[str, Message]) -> Message:
    old.check_fields(["layer", "bottom", "top"])
    inner = old.child("layer")
    kind = _current_type(inner.string("type"))
    settings = {_V0_FIELDS.get(key, key): values for key, values in inner.fields.items() if key not in _TRAINING_FIELDS}
    fields = {key: old.fields.get(key, []) for key in ("bottom", "top")}
    fields |= {key: settings.pop(key) for key in ("name", "type", "blobs") if key in settings}
    fields["type"] = [Scalar(kind.encode(), inner.line or 0)]
    for padding in (paddings[bottom] for bottom in old.strings("bottom") if bottom in paddings):
        if kind not in ("Convolution", "Pooling"):
            raise old.error("bottom", "only a conv or a pool layer can read a padding layer.")
        fields["bottom"] = padding.fields.get("bottom", [])
        settings["pad"] = padding.child("layer").fields.get("pad", [])
    if kind in _V0_BLOCKS:
        fields[_V0_BLOCKS[kind]] = [replace(inner, fields=settings)]
    else:
        fields |= settings
    return replace(old, fields=fields)


def _current_type(spelling: str) -> str:
    return _TYPES.get(spelling.replace("_", "").lower(), spelling)
