"""Small Darknet models written on the spot. In their text a space starts a new line, and `~` is a space."""

import struct

import numpy as np
import pytest

import convchain
from tests.support import normal

ONE = "[convolutional] filters=1 size=1 activation=linear"


def write(folder, layers, shape=(1, 4, 4), weights=None, version=(0, 2, 0), seen="q"):
    """A cfg for inputs of channels, height and width, and beside it the `weights` if any are given."""
    channels, height, width = shape
    text = layers if "[net]" in layers else f"[net] width={width} height={height} channels={channels} {layers}"
    cfg = folder / "m.cfg"
    cfg.write_text(text.replace(" ", "\n").replace("~", " "), encoding="utf-8")
    if weights is not None:
        values = np.asarray(weights, "<f4").tobytes()
        cfg.with_suffix(".weights").write_bytes(struct.pack(f"<3i{seen}", *version, 0) + values)
    return cfg


def anchors(cfg, **options):
    """The box sizes in pixels that a head on a 1x1 input of zeros gives."""
    model = convchain.load(cfg, **options)
    return model.run({"input": np.zeros(model.inputs["input"].shape, "f4")})["boxes"][0, :, 2:].ravel().tolist()


def run(cfg, x=None, **options):
    """The first output, for one sample."""
    model = convchain.load(cfg, **options)
    shape = model.inputs["input"].shape
    x = normal(*shape) if x is None else np.float32(x).reshape(shape)
    return next(iter(model.run({"input": x}).values()))[0]


def refusal(cfg, **options):
    with pytest.raises(convchain.ConvchainError) as caught:
        convchain.load(cfg, **options)
    return str(caught.value)


def notes(cfg, **options):
    return "\n".join(map(str, convchain.load(cfg, **options).notes))
