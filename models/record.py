"""Records a new case: runs a model in its own framework, and stores what that gives.

    python models/record.py models/darknet/my_layer --about "What the case tests."

The folder holds a `model.cfg`, `model.prototxt` or `model.onnx`. Weights and an `input.npz` beside it are used, and
seeded ones are written where they are missing. convchain need not read the model yet.

    Darknet      pjreddie's `libdarknet.so`, as in Debian's `darknet`. DARKNET_LIBRARY names another build of it.
    Caffe        CAFFE_PYTHON names a Python that has pycaffe, such as the one that `.ci/real-caffe` installs.
    ONNX         The onnxruntime that came with convchain.
"""

import argparse
import ctypes
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import chdir
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from convchain.errors import ConvchainError
from convchain.importers.darknet import cfg
from convchain.ir.signature import Arrays
from convchain.system.arrays import read_arrays, write_arrays
from convchain.zoo.cases import EXPECTED, INFO, INPUTS, Case

Info = dict[str, Any]  # keys for case.json


def own_or_seeded_inputs(shapes: dict[str, list[Any]]) -> Arrays:
    if not Path(INPUTS).exists():
        if not all(isinstance(extent, int) for shape in shapes.values() for extent in shape):
            raise ConvchainError(f"The model's input shapes are not fixed. Give the case an {INPUTS}.")
        rng = np.random.default_rng(0)
        write_arrays(Path(INPUTS), {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()})
    return read_arrays(Path(INPUTS))


def in_onnxruntime() -> Info:
    from convchain.system.onnx_runtime import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession("model.onnx", options, providers=["CPUExecutionProvider"])
    if not Path(INPUTS).exists() and any(x.type != "tensor(float)" for x in session.get_inputs()):
        raise ConvchainError(f"Only float32 inputs can be seeded. Give the case an {INPUTS}.")
    outputs = session.run(None, own_or_seeded_inputs({x.name: x.shape for x in session.get_inputs()}))
    write_arrays(Path(EXPECTED), {y.name: value for y, value in zip(session.get_outputs(), outputs, strict=True)})
    return {"oracle": f"onnxruntime {onnxruntime.__version__}"}


# It runs in pycaffe's Python, which may be as old as 3.6 and has no convchain.
CAFFE_PROGRAM = """
import os, caffe, numpy as np
net, rng = caffe.Net("model.prototxt", caffe.TEST), np.random.RandomState(0)
if os.path.exists("model.caffemodel"):
    net.copy_from("model.caffemodel")
elif net.params:
    for values in (blob.data for blobs in net.params.values() for blob in blobs):
        if values.ndim > 1:
            values[...] = rng.standard_normal(values.shape) / np.sqrt(values[0].size)
        else:  # positive, since it may be a variance
            values[...] = rng.uniform(0.2, 1, values.shape)
    net.save("model.caffemodel")
if not os.path.exists("input.npz"):
    np.savez("input.npz", **{name: rng.standard_normal(net.blobs[name].data.shape).astype("f4") for name in net.inputs})
for name, x in np.load("input.npz").items():
    net.blobs[name].reshape(*x.shape)
    net.blobs[name].data[...] = x
np.savez("expected.npz", **dict(sorted(net.forward().items())))
print(caffe.__version__)
"""


def in_caffe() -> Info:
    if not (python := shutil.which(os.environ.get("CAFFE_PYTHON", ""))):
        raise ConvchainError("Set CAFFE_PYTHON to the full path of a Python with pycaffe. .ci/real-caffe installs one.")
    environment = os.environ | {"GLOG_minloglevel": "2"}
    done = subprocess.run([python, "-c", CAFFE_PROGRAM], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise ConvchainError(f"Caffe failed:\n{done.stderr}")
    return {"oracle": f"Caffe {done.stdout.strip()}"}


class Image(ctypes.Structure):
    _fields_ = (("w", c_int), ("h", c_int), ("c", c_int), ("data", POINTER(c_float)))


class Detection(ctypes.Structure):
    _fields_ = (
        ("box", c_float * 4),
        ("classes", c_int),
        ("prob", POINTER(c_float)),
        ("mask", POINTER(c_float)),
        ("objectness", c_float),
        ("sort_class", c_int),
    )


DEFAULT_CLASSES = {"yolo": 20, "region": 20, "detection": 1}  # for each kind of head


class Darknet:
    """`model.cfg` in libdarknet, which ends the process on a cfg that it cannot read."""

    def __init__(self) -> None:
        path = os.environ.get("DARKNET_LIBRARY", "/usr/lib/darknet/libdarknet.so")
        try:
            self.lib = lib = ctypes.CDLL(path)
        except OSError as error:
            raise ConvchainError(f"{error}. Install Debian's darknet, or set DARKNET_LIBRARY.") from error
        if hasattr(lib, "network_predict_ptr"):
            raise ConvchainError(f"{path} is of AlexeyAB's fork, whose C interface differs. Use pjreddie's.")
        lib.load_network.restype, lib.network_predict.restype = c_void_p, POINTER(c_float)
        lib.get_network_image_layer.restype, lib.get_network_boxes.restype = Image, POINTER(Detection)
        self.layers = cfg.parse(Path("model.cfg"))[0][1:]
        self.net = net = c_void_p(lib.load_network(c_char_p(b"model.cfg"), None, 0))
        lib.set_batch_network(net, 1)
        height, width = lib.network_height(net), lib.network_width(net)
        self.input_shape = (lib.network_inputs(net) // (height * width), height, width)

    def load_own_or_seeded_weights(self) -> None:
        """Darknet draws its kernels at random. Biases, means, variances and scales start as 0 or 1, and hide faults."""
        path, header_bytes = Path("model.weights"), 20
        if not path.exists():
            self.lib.save_weights(self.net, bytes(path))
            stored = path.read_bytes()
            values = np.frombuffer(stored, "<f4", offset=header_bytes)
            positive = np.random.default_rng(0).uniform(0.2, 1, values.size).astype("<f4")
            path.write_bytes(stored[:header_bytes] + np.where(np.isin(values, [0, 1]), positive, values).tobytes())
        self.lib.load_weights(self.net, bytes(path))

    def run(self, sample: np.ndarray) -> Arrays:
        """`raw_k` is the input of the k-th head, or the output of a network that has none."""
        result = self.lib.network_predict(self.net, np.ascontiguousarray(sample, "f4").ctypes.data_as(c_void_p))
        heads = [index for index, layer in enumerate(self.layers) if layer.name in DEFAULT_CLASSES]
        if not heads:
            flat = np.ctypeslib.as_array(result, [self.lib.network_outputs(self.net)]).copy()
            last = self._result_of(len(self.layers) - 1)
            return {"raw_0": last if last.size == flat.size else flat}
        raw = {f"raw_{number}": self._result_of(index - 1) for number, index in enumerate(heads)}
        return raw | self._detections(self.layers[heads[-1]], raw["raw_0"][0].size)

    def _result_of(self, index: int) -> np.ndarray:
        """Empty if Darknet gives the layer no shape."""
        image = self.lib.get_network_image_layer(self.net, index)
        return np.ctypeslib.as_array(image.data, (image.c, image.h, image.w)).copy() if image.data else np.empty(0)

    def _detections(self, head: cfg.Block, cells: int) -> Arrays:
        """Before any threshold or NMS, in the order of head, cell and anchor."""
        classes = int(next((x.value for x in head.entries if x.key == "classes"), DEFAULT_CLASSES[head.name]))
        (_, height, width), count, keep_all = self.input_shape, c_int(), c_float(-np.inf)
        found = self.lib.get_network_boxes(self.net, width, height, keep_all, keep_all, None, 0, byref(count))
        rows = np.array([[*x.box, *x.prob[:classes]] for x in found[: count.value]], "f4")
        if head.name == "region":  # which alone goes by anchor first
            rows = rows.reshape(-1, cells, 4 + classes).swapaxes(0, 1).reshape(rows.shape)
        return {"boxes": rows[:, :4] / np.float32([width, height, width, height]), "scores": rows[:, 4:]}


def in_darknet() -> Info:
    darknet = Darknet()
    darknet.load_own_or_seeded_weights()
    batch = own_or_seeded_inputs({"input": [1, *darknet.input_shape]}).get("input")
    if batch is None or batch.shape[1:] != darknet.input_shape:
        raise ConvchainError(f"{INPUTS} must hold `input`, a batch of samples of {list(darknet.input_shape)}.")
    results = [darknet.run(sample) for sample in batch]
    write_arrays(Path(EXPECTED), {name: np.stack([result[name] for result in results]) for name in results[0]})
    options = {"dialect": "pjreddie"} | ({"batch": len(batch)} if len(batch) > 1 else {})
    return {"oracle": "pjreddie/darknet", "options": options}


FRAMEWORKS = {"model.cfg": in_darknet, "model.prototxt": in_caffe, "model.onnx": in_onnxruntime}


def record(folder: Path, about: str) -> list[str]:
    """Gives the names of the files that it wrote. It works in a copy, so that a failure leaves nothing."""
    framework = next((run for name, run in FRAMEWORKS.items() if (folder / name).exists()), None)
    if not framework:
        raise ConvchainError(f"{folder} holds no {' or '.join(FRAMEWORKS)}.")
    if (folder / EXPECTED).exists():
        raise ConvchainError(f"{folder} is recorded already. Delete its {EXPECTED} to record it again.")
    own = Case(folder).info
    with tempfile.TemporaryDirectory() as scratch:
        with chdir(shutil.copytree(folder, Path(scratch, "case"))):
            found = framework()
            if unfit := [name for name, y in read_arrays(Path(EXPECTED)).items() if not np.isfinite(y).all()]:
                raise ConvchainError(f"{unfit[0]} is not finite. Give the case its own weights or {INPUTS}.")
        new = [file for file in Path(scratch, "case").iterdir() if not (folder / file.name).exists()]
        for file in new:
            shutil.copy(file, folder)
    options = own.get("options", {}) | found.pop("options", {})
    info = own | {"about": about} | found | ({"options": options} if options else {})
    (folder / INFO).write_text(json.dumps(info, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    return sorted([INFO, *(file.name for file in new)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--about", required=True, help="one sentence on what the case tests")
    arguments = parser.parse_args()
    try:
        written = record(arguments.folder, arguments.about)
    except ConvchainError as error:
        raise SystemExit(f"Error: {error}") from error
    print(f"Wrote {', '.join(written)}. Check convchain against it with: convchain zoo {arguments.folder}")


if __name__ == "__main__":
    main()
