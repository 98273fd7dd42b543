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
from convchain.verification.reading_back import Interpreted
from tests.importers.onnx.files import assert_like_onnxruntime, built, in_onnxruntime, loaded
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
    "signed operators": ({"quant_format": quantization.QuantFormat.QOperator}, "QLinearConv"),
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
        verify(model.graph, model.metadata, artifact.run, trace=artifact.trace, is_onnx=True)


def test_weights_alone_are_judged_without_the_rounding_that_onnxruntime_would_add(tmp_path):
    levels = (normal(128, 64) * 40).clip(-127, 127).astype("i1")
    proto = built("w = DequantizeLinear(levels, scale) y = MatMul(x, w)", (4, 128), levels=levels, scale=0.01)
    assert loaded(proto, tmp_path).save(tmp_path / "model.onnx").verification.checked


def test_a_right_trace_does_not_excuse_wrong_outputs(tmp_path):
    model = loaded(built("y = Round(x)", (4, 9)), tmp_path)
    artifact = Interpreted(model.graph, model.metadata)
    with pytest.raises(Mismatch, match="output 'y'"):
        verify(model.graph, model.metadata, lambda x: {"y": artifact.run(x)["y"] + 1}, trace=artifact.trace)


def test_a_lone_product_of_bytes_is_judged_by_kernels_that_do_not_overflow(tmp_path):
    proto = built("y = MatMulInteger(x, w)", (4, 8), w=np.full((8, 5), 127, "i1"))
    proto.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    assert loaded(proto, tmp_path).save(tmp_path / "model.onnx").verification.checked


@pytest.mark.parametrize("operator", ["ArgMax", "ArgMin"])
def test_the_first_extreme_among_levels(operator, tmp_path):
    proto = built(f"q = QuantizeLinear(x, scale, zero) y = {operator}<axis=1>(q)", (9, 7), scale=2.0, zero=np.uint8(9))
    assert_like_onnxruntime(loaded(proto, tmp_path), proto, {"x": normal(9, 7)})


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_lstm(per_channel, tmp_path):
    """The rows differ in magnitude, so that a misplaced scale shows. With 7 bits, onnxruntime does not overflow."""
    magnitudes = np.linspace(0.1, 0.4, 2 * 24, dtype="f4").reshape(2, 24, 1)
    weights = {"w": normal(2, 24, 5) * magnitudes, "r": normal(2, 24, 6, seed=1) * magnitudes / 2, "b": normal(2, 48)}
    proto = built('y = LSTM<hidden_size=6, direction="bidirectional">(x, w, r, b)', ("t", 3, 5), outputs="", **weights)
    proto.graph.output.append(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ("t", 2, 3, 6)))
    quantization.quantize_dynamic(proto, path := tmp_path / "source.onnx", per_channel=per_channel, reduce_range=True)
    model, inputs = convchain.load(path), {"x": normal(7, 3, 5)}
    (want,) = in_onnxruntime(onnx.load(path), inputs)
    np.testing.assert_allclose(opened(model, "onnx", tmp_path).run(inputs)["y"], want, atol=0.01)
    assert "DynamicQuantizeLSTM" in model.notes[0].place
