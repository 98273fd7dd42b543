"""Times exact spellings of Mish in ONNX, on one thread, between convolutions like those of YOLOv4.

python benchmarks/mish.py  # needs the `peers` extra
"""

import re
import time

import cv2
import numpy as np
import onnx
import openvino

from convchain.system.onnx_runtime import onnxruntime

# Each computes y from x. Names that start with t are temporary.
FORMS = {
    "Relu, for scale": "y = Relu(x)",
    "Mish operator": "y = Mish(x)",
    "x tanh(softplus x)": "t1 = Softplus(x) t2 = Tanh(t1) y = Mul(x, t2)",
    "x tanh(log(1 + exp x))": "t1 = Exp(x) t2 = Add(t1, one) t3 = Log(t2) t4 = Tanh(t3) y = Mul(x, t4)",
    "x (2 / (1 + sigmoid(-x)^2) - 1)": (
        "t1 = Neg(x) t2 = Sigmoid(t1) t3 = Mul(t2, t2) t4 = Add(t3, one) t5 = Div(two, t4) t6 = Sub(t5, one) "
        "y = Mul(x, t6)"
    ),
    "x (1 - 2 / ((1 + exp x)^2 + 1))": (
        "t1 = Exp(x) t2 = Add(t1, one) t3 = Mul(t2, t2) t4 = Add(t3, one) t5 = Div(two, t4) t6 = Sub(one, t5) "
        "y = Mul(x, t6)"
    ),
}
SHAPE, LAYERS, REPEATS = (1, 128, 52, 52), 6, 15


def network(form):
    rng, channels = np.random.default_rng(0), SHAPE[1]
    lines, weights = [], []
    for layer in range(LAYERS):
        size = 3 if layer % 2 else 1
        kernel = rng.standard_normal((channels, channels, size, size), np.float32) * 1.5 / (size * channels**0.5)
        weights.append(onnx.numpy_helper.from_array(kernel, f"w{layer}"))
        pads = [size // 2] * 4
        lines.append(f"x{layer} = Conv<pads = {pads}>(y{layer}, w{layer})")
        lines.append(re.sub(r"\b(x|t\d)\b", rf"\g<1>{layer}", form).replace("y =", f"y{layer + 1} ="))
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 18]> net (float{list(SHAPE)} y0) => (float{list(SHAPE)} y{LAYERS})'
        f"<float one = {{1}}, float two = {{2}}> {{ {' '.join(lines)} }}"
    )
    model.graph.initializer.extend(weights)
    return model.SerializeToString()


def in_onnxruntime(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model, options)
    return lambda x: session.run(None, {"y0": x})


def in_openvino(model):
    core = openvino.Core()
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    return core.compile_model(core.read_model(model), "CPU", settings)


def in_opencv(model):
    cv2.setNumThreads(1)
    net = cv2.dnn.readNetFromONNX(np.frombuffer(model, np.uint8))
    return lambda x: (net.setInput(x), net.forward())


def milliseconds(run):
    x, times = np.random.default_rng(0).standard_normal(SHAPE, np.float32), []
    for _ in range(REPEATS):
        start = time.process_time()
        run(x)
        times.append(time.process_time() - start)
    return min(times) * 1000


if __name__ == "__main__":
    print("| Form | onnxruntime | OpenVINO | OpenCV |\n|---|---|---|---|")
    for name, form in FORMS.items():
        times = [milliseconds(load(network(form))) for load in (in_onnxruntime, in_openvino, in_opencv)]
        print(f"| {name} | {' | '.join(f'{value:.1f} ms' for value in times)} |")
