"""The default ONNX in other runtimes, if the `peers` extra is installed."""

import numpy as np
import pytest

from tests.support import assert_as_recorded, cases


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
