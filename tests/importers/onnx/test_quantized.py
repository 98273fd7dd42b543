"""Files as onnxruntime's quantiser writes them, and the verification of a model that rounds."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import convchain
from convchain.importers.onnx.operators import quantized
from convchain.ir import ops
from convchain.ir.rewrites.driver import map_nodes, with_inputs
from convchain.verification import Mismatch, verify
from tests.importers.onnx.files import built, loaded
from tests.support import IS_LONG, normal, opened

# The average of four levels is often an exact tie.
NET = """a = Conv<pads=[1, 1, 1, 1]>(x, w1, b1) r = Relu(a) p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
    c = Conv<pads=[1, 1, 1, 1]>(p, w2, b1) l = LeakyRelu<alpha=0.1>(c) s = Sigmoid(c) m = Mul(l, s) d = Add(m, p)
    u = Resize(d, "", scales) e = Concat<axis=1>(u, r) v = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(e)
    g = GlobalAveragePool(v) f = Flatten(g) h = Gemm<transB=1>(f, w3, b1) k = MatMul(h, w4) y = Softmax(k)"""
SHAPE = (2, 3, 12, 12)
FORMS = {
    "qdq": ({"per_channel": True}, "DequantizeLinear"),
    "operators": (
        {"quant_format": quantization.QuantFormat.QOperator, "activation_type": quantization.QuantType.QUInt8},
        "QLinearConv",
    ),
    "dynamic": ({"weight_type": quantization.QuantType.QUInt8}, "ConvInteger"),
}


class Photos(quantization.CalibrationDataReader):
    def __init__(self):
        self._inputs = ({"x": np.random.default_rng(seed).random(SHAPE, "f4")} for seed in range(4))

    def get_next(self):
        return next(self._inputs, None)


def quantised(form, folder):
    shapes = {"w1": (8, 3, 3, 3), "w2": (8, 8, 3, 3), "w3": (8, 16), "w4": (8, 5), "b1": (8,)}
    weights = {name: normal(*shape, seed=seed) / 4 for seed, (name, shape) in enumerate(shapes.items())}
    proto = built(NET, SHAPE, outputs="", scales=[1.0, 1, 2, 2], **weights)
    for name, shape in {"y": (2, 5), "v": (2, 16, 6, 6)}.items():
        proto.graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    onnx.save(proto, source := folder / "float.onnx")
    options, operator = FORMS[form]
    if form == "dynamic":
        quantization.quantize_dynamic(source, path := folder / "source.onnx", **options)
    else:
        quantization.quantize_static(source, path := folder / "source.onnx", Photos(), **options)
    assert operator in {node.op_type for node in onnx.load(path).graph.node}
    return convchain.load(path)


@pytest.mark.parametrize("suffix", [".onnx", ".so"] if IS_LONG else [".onnx"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_agrees_with_onnxruntime(form, suffix, tmp_path):
    verification = quantised(form, tmp_path).save(tmp_path / f"model{suffix}").verification
    assert verification.errors
    assert any("the import against onnxruntime" in check for check in verification.checked)


@pytest.mark.parametrize("form", FORMS)
def test_a_fault_of_one_level_in_the_import_shows(form, monkeypatch, tmp_path):
    rounded = quantized._rounded
    monkeypatch.setattr(quantized, "_rounded", lambda x, scale, *rest: rounded(x + scale * 0.2, scale, *rest))
    with pytest.raises(convchain.ConvchainError, match=r"onnxruntime reads .* differently"):
        quantised(form, tmp_path).save(tmp_path / "model.onnx")


def test_a_small_fault_in_the_artifact_shows(tmp_path):
    def damaged(node, inputs):
        is_second = isinstance(node.op, ops.Conv) and node.op.weight.shape[1] == 8
        return replace(node.op, weight=node.op.weight * 1.002)(*inputs) if is_second else with_inputs(node, inputs)

    model = quantised("qdq", tmp_path)
    artifact = opened(replace(model, graph=map_nodes(model.graph, damaged)), "onnx", tmp_path, verify=False)
    with pytest.raises(Mismatch, match="on its own inputs"):
        verify(model.graph, model.metadata, artifact.run, trace=artifact.trace)


def test_weights_alone_are_judged_without_the_rounding_that_onnxruntime_would_add(tmp_path):
    levels = (normal(128, 64) * 40).clip(-127, 127).astype("i1")
    proto = built("w = DequantizeLinear(levels, scale) y = MatMul(x, w)", (4, 128), levels=levels, scale=0.01)
    assert loaded(proto, tmp_path).save(tmp_path / "model.onnx").verification.checked
