"""What consumers rely on in the written file. Its numbers are checked on the recorded cases and on random graphs."""

import numpy as np
import onnx
import onnxruntime
import pytest

import convchain
from convchain.emit.onnx import file
from convchain.ir import Window, ops
from tests.emit.samples import SAMPLES, assert_same, nms, sample
from tests.support import SHAPES, assert_close, cases, model_of, normal, opened, placeholder

SHAPE_ARITHMETIC = {"Shape", "Size", "Range", "ConstantOfShape", "Constant", "Unsqueeze"}


def detector(**options):
    return convchain.load(SHAPES / "shapes.cfg", **options)


def written(model, folder, **options):
    """The file's graph, checked, with the types that ONNX itself infers."""
    proto = onnx.load(model.to_onnx(folder / "model.onnx", **options))
    onnx.checker.check_model(proto, full_check=True)
    return onnx.shape_inference.infer_shapes(proto, strict_mode=True).graph


def types(graph):
    return {x.name: x.type.tensor_type for x in (*graph.input, *graph.value_info, *graph.output)}


@pytest.mark.parametrize("opset", [11, 12, 13, 16, 18, 19, 20, 21])
@pytest.mark.parametrize("build", [*SAMPLES.values(), lambda: nms(0.6)], ids=[*SAMPLES, "distance_nms"])
def test_every_op_at_each_opset(build, opset, tmp_path):
    model, inputs = sample(build)
    written(model, tmp_path, opset=opset, verify=False)
    assert [(x.domain, x.version) for x in onnx.load(tmp_path / "model.onnx").opset_import] == [("", opset)]
    assert_same(list(convchain.Runner(tmp_path / "model.onnx").run(inputs).values()), model.run(inputs))


@cases("darknet/*")
def test_the_default_output_is_plain(case, tmp_path):
    graph = written(case.load(), tmp_path, verify=False)
    constants, tensors = {x.name for x in graph.initializer}, types(graph)
    assert [x.name for x in graph.input] == ["input"]
    assert len({node.name for node in graph.node}) == len(graph.node)
    backbone = set()
    for node in reversed(graph.node):
        attributes = {attribute.name for attribute in node.attribute}
        assert node.op_type not in SHAPE_ARITHMETIC and not constants.issuperset(node.input)
        assert not attributes & {"auto_pad", "ceil_mode", "output_shape"}
        assert "pads" in attributes or "kernel_shape" not in attributes
        dims = tensors[node.output[0]].shape.dim
        assert all(dim.dim_value > 0 for dim in dims)
        assert len(dims) <= (5 if "boxes" in tensors and node.output[0] not in backbone else 4), node.name
        if node.op_type == "Conv" or node.output[0] in backbone:
            backbone.update(node.input)


def test_nodes_and_results_are_named_after_their_layers(tmp_path):
    model = detector()
    graph = written(model, tmp_path)
    layers = {node.origin.layer for node in model.graph.nodes}
    assert {node.name.split("/")[0] for node in graph.node} <= layers
    convolutions = {node.origin.layer for node in model.graph.nodes if isinstance(node.op, ops.Conv)}
    assert convolutions <= set(types(graph))


def test_the_opset_is_13_unless_an_op_needs_more(tmp_path):
    x = placeholder(1, 2, 3, 4)
    for y, opset in [(ops.Mish()(x), 13), (ops.GridSample()(x, normal(1, 2, 2, 2)), 16)]:
        assert onnx.load(model_of([x], [y]).to_onnx(tmp_path / "m.onnx")).opset_import[0].version == opset


@pytest.mark.parametrize(("opset", "words"), [(10, "11 or more"), (99, "too new")])
def test_opsets_out_of_range_are_refused(opset, words, tmp_path):
    with pytest.raises(convchain.ConvchainError, match=words):
        detector().to_onnx(tmp_path / "m.onnx", opset=opset)


def test_mish_avoids_softplus_and_holds_at_the_extremes(tmp_path):
    x = placeholder(2003)
    model, values = model_of([x], [ops.Mish()(x)]), np.float32([-1e4, 1e4, 1e30, *np.linspace(-100, 100, 2000)])
    assert not {"Softplus", "Mish"} & {node.op_type for node in written(model, tmp_path, opset=18).node}
    got = convchain.Runner(tmp_path / "model.onnx").run({"x": values})["y0"]
    np.testing.assert_allclose(got, model.run({"x": values})["y0"], rtol=1e-6, atol=1e-5)
    assert convchain.load(tmp_path / "model.onnx").graph.outputs["y0"].op == ops.Mish()


def test_padding_as_wide_as_a_dilated_kernel(tmp_path):
    """onnxruntime refuses that in a pooling."""
    x, window = placeholder(1, 2, 9), Window((2,), (1,), (2,), ((2, 2),))
    model, inputs = model_of([x], [ops.MaxPool(window)(x), ops.AvgPool(window)(x)]), {"x": normal(1, 2, 9) - 3}
    assert_same(list(opened(model, "onnx", tmp_path).run(inputs).values()), model.run(inputs))


@pytest.mark.parametrize("head", ["boxes", "nms"])
def test_fp16_keeps_box_decoding_in_fp32(head, tmp_path):
    graph = written(detector(head=head), tmp_path, precision="fp16")
    elements = {node.op_type: types(graph)[node.output[0]].elem_type for node in graph.node}
    assert (elements["Conv"], elements["Exp"]) == (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT)
    assert {x.type.tensor_type.elem_type for x in (*graph.input, *graph.output)} == {onnx.TensorProto.FLOAT}


@pytest.mark.parametrize("head", ["raw", "boxes", "packed", "nms"])
def test_a_dynamic_detector_imports_again(head, tmp_path):
    model = detector(head=head, batch="dynamic", size="dynamic")
    again = convchain.load(model.to_onnx(tmp_path / "m.onnx"))
    assert (again.names, again.metadata.head, again.notes) == (model.names, head, [])
    inputs = {"input": np.abs(normal(2, 3, 64, 96))}
    assert_same(list(again.run(inputs).values()), model.run(inputs))


def test_large_weights_go_to_a_file_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "MAX_INLINE_BYTES", 10_000)
    model = detector()
    for _ in range(2):  # the second replaces the first
        path, data = model.save(tmp_path / "m.onnx").files
    assert data.name == "m.onnx.data" and data.stat().st_size > path.stat().st_size
    inputs = {"input": normal(*model.inputs["input"].shape)}
    _, scores = onnxruntime.InferenceSession(path).run(None, inputs)
    assert_close(scores, model.run(inputs)["scores"])
    assert_close(convchain.load(path).run(inputs)["scores"], scores)
