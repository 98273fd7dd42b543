"""Darknet to Caffe to ONNX to TVM."""

from dataclasses import fields

import numpy as np

import convchain
from convchain.ir import Window, ops
from tests.support import SHAPES, Case, assert_close, cases, opened


def through_caffe_and_onnx(model, folder):
    from_caffe = convchain.load(model.to_caffe(folder / "chain.prototxt"))
    return convchain.load(from_caffe.to_onnx(folder / "chain.onnx"))


def work(model):
    """Each op with its settings. Of a window's padding only the start matters, once the result's shape is known."""

    def setting(value):
        if isinstance(value, Window):
            return value.kernel, value.strides, value.dilations, [before for before, _ in value.pads]
        return np.float32(value) if isinstance(value, float) else getattr(value, "shape", value)

    return [
        (type(node.op), node.shape, [setting(getattr(node.op, each.name)) for each in fields(node.op)])
        for node in model.graph.nodes
        if not isinstance(node.op, ops.Constant)
    ]


@cases(
    *(f"darknet/act_{name}" for name in ("mish", "relu6", "swish_hard_mish")),
    *(f"darknet/maxpool_{name}" for name in ("2x2_odd", "3x3_stride2", "padding", "size2_stride1", "spp")),
    *(f"darknet/{name}" for name in ("route_groups*", "upsample", "scale_channels", "sam", "yolo_two_heads")),
)
def test_the_detour_adds_no_work(case, tmp_path):
    """The same ops compile to the same kernels, so the chain's module is as fast as the direct one."""
    model = case.load(head="raw" if "boxes" in case.expected else None)
    assert work(through_caffe_and_onnx(model, tmp_path)) == work(model)


def test_the_whole_chain(tmp_path):
    model = convchain.load(SHAPES / "shapes.cfg", head="raw", size=(96, 64))
    inputs = Case(SHAPES).inputs
    at_the_end = through_caffe_and_onnx(model, tmp_path)
    assert work(at_the_end) == work(model)
    outputs = opened(at_the_end, "tvm", tmp_path).run(inputs)
    for name, want in model.run(inputs).items():
        assert_close(outputs[name], want)
