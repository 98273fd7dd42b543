"""Our ONNX in other runtimes, if the `peers` extra is installed, and within the limits of TensorRT."""

import numpy as np
import onnx
import pytest

import convchain
from tests.support import SHAPES, TWO_HEADS, assert_as_recorded, cases, normal


def in_openvino(path, x, names):
    compiled = pytest.importorskip("openvino").Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    outputs = compiled(x)
    return [outputs[name] for name in names]


def in_opencv(path, x, names):
    net = pytest.importorskip("cv2").dnn.readNetFromONNX(str(path))
    net.setInput(x)
    return net.forward(names)


@pytest.mark.parametrize("run", [in_openvino, in_opencv])
@cases("darknet/yolo_*", "darknet/region_softmax", "darknet/act_mish", "darknet/maxpool_s*", "darknet/route_groups")
def test_matches_darknet(case, run, tmp_path):
    model = case.load()
    outputs = run(model.to_onnx(tmp_path / "m.onnx", verify=False), case.inputs["input"], list(model.outputs))
    outputs = dict(zip(model.outputs, map(np.asarray, outputs), strict=True))
    assert [y.shape for y in outputs.values()] == [y.shape for y in model.outputs.values()]
    assert_as_recorded(outputs, case)


def with_nms_kind(cfg, kind, folder, **options):
    (folder / "m.cfg").write_text(f"{cfg.read_text()}\nnms_kind={kind}\n")
    return convchain.load(folder / "m.cfg", cfg.with_suffix(".weights"), head="nms", **options)


@pytest.mark.parametrize("run", [in_openvino, in_opencv])
@pytest.mark.parametrize("kind", ["default", "greedynms"])
@pytest.mark.parametrize("batch", [1, 2])
def test_the_nms_gives_the_references_rows(run, kind, batch, tmp_path):
    model, x = with_nms_kind(TWO_HEADS, kind, tmp_path, batch=batch, conf=0.3, iou=0.2), normal(batch, 3, 16, 24)
    (got,) = run(model.to_onnx(tmp_path / "m.onnx", verify=False), x, ["detections"])
    want = model.run({"input": x})["detections"]
    assert len(np.unique(want[..., 5])) > 1
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "largest"), [({"size": 416}, 3840), ({"size": "dynamic"}, 3840), ({"size": 416, "max_det": 5000}, 5000)]
)
def test_tensorrt_gets_no_loop_and_no_top_k_above_its_limit_unless_asked(options, largest, tmp_path):
    model = with_nms_kind(SHAPES / "shapes.cfg", "greedynms", tmp_path, nms="iou", **options)
    graph = onnx.load(model.to_onnx(tmp_path / "m.onnx", verify=False)).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    assert max(constants[node.input[1]].item() for node in graph.node if node.op_type == "TopK") == largest
    assert "Loop" not in {node.op_type for node in graph.node}
