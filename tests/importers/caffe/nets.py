"""Small prototxts, written in the tests."""

import numpy as np

import convchain
from convchain.artifact.caffe_schema import net_message


def data(*shape, name="data"):
    dims = " ".join(f"dim: {dim}" for dim in shape)
    return f'layer {{ name: "{name}" type: "Input" top: "{name}" input_param {{ shape {{ {dims} }} }} }}'


def layer(type, bottoms="data", top="out", rest="", name=None):
    wiring = [*(f'bottom: "{blob}"' for blob in bottoms.split()), *(f'top: "{blob}"' for blob in top.split())]
    return f'layer {{ name: "{name or top}" type: "{type}" {" ".join(wiring)} {rest} }}'


def load(folder, *lines, blobs=None, given=None, **options):
    """`blobs` are the arrays of each layer, by its name, in the caffemodel. `given` are those of `--blob`."""
    (folder / "net.prototxt").write_text("\n".join(lines), encoding="utf-8")
    if blobs:
        net = net_message()()
        for name, arrays in blobs.items():
            stored = [{"shape": {"dim": np.shape(x)}, "data": [np.asarray(x, "<f4").tobytes()]} for x in arrays]
            net.layer.add(name=name.encode(), blobs=stored)
        (folder / "net.caffemodel").write_bytes(net.SerializeToString())
    return convchain.load(folder / "net.prototxt", blobs=given, **options)


def run(model, values):
    """The outputs as lists, for a model of one input."""
    (name,) = model.inputs
    return {key: y.tolist() for key, y in model.run({name: np.array(values, "f4")}).items()}
