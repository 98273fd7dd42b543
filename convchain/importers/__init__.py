"""Each source format has a package with `read(path, options) -> Imported`. A file's quirks end there."""

from dataclasses import dataclass

from convchain.errors import ConvchainError
from convchain.options import DETECTION_OPTIONS, OPTIONS, Options, flag

_SHAPES = ("size", "batch", "input_shapes", "outputs")
_PHOTOS = tuple(name for name, option in OPTIONS.items() if option.group == "Photos")  # `load` applies these
_WEIGHTS = ("weights", "random_weights")


@dataclass(frozen=True)
class Importer:
    title: str
    suffix: str
    options: tuple[str, ...]  # all others are refused


IMPORTERS = {
    "darknet": Importer(
        "Darknet", ".cfg", (*_SHAPES, *_PHOTOS, *_WEIGHTS, "allow_extra_weights", "dialect", "head", *DETECTION_OPTIONS)
    ),
    "caffe": Importer("Caffe", ".prototxt", (*_SHAPES, *_PHOTOS, *_WEIGHTS, "blobs", "conf", "max_det")),
    "onnx": Importer("ONNX", ".onnx", (*_SHAPES, *_PHOTOS)),
}
SOURCE_FORMATS = {importer.suffix: name for name, importer in IMPORTERS.items()}


def check_options(format: str, options: Options) -> None:
    for name in options.given():
        if name not in IMPORTERS[format].options:
            takers = " and ".join(importer.title for importer in IMPORTERS.values() if name in importer.options)
            raise ConvchainError(f"{flag(name)} does not apply: it is for {takers} models.")
