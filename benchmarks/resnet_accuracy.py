"""What integers cost trained networks of dense 3x3 layers: the logits' dB against fp32, and top-1 agreement.

    python benchmarks/resnet_accuracy.py photos/

Needs `huggingface_hub` and `safetensors`, and downloads timm's weights. The first 32 photos are for `--calibrate`,
and the others are judged.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
from cpu import decibels
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import convchain
from convchain.artifact.metadata import Metadata
from convchain.ir import Graph, Origin, TensorType, Window, at, ops

MODELS = "resnet18.a1_in1k", "resnet50.a1_in1k"
KINDS = {"int16 module": ("int16", ".so"), "int8 module": ("int8", ".so"), "int8 ONNX": ("int8", ".onnx")}
CALIBRATED, SIZE, EPSILON = 32, 224, 1e-5
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RELU = ops.LeakyRelu(0)


def resnet(path):
    weights = load_file(path)

    def conv(x, name, norm, stride=1, then=RELU):
        weight = weights[f"{name}.weight"]
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + EPSILON)
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
        window = Window.square(weight.shape[2], stride, weight.shape[2] // 2)
        with at(Origin(name)):
            return then(ops.Conv(weight * scale[:, None, None, None], bias, window)(x))

    def block(x, name, stride):
        y, shortcut, count = x, x, 3 if f"{name}.conv3.weight" in weights else 2
        if f"{name}.downsample.0.weight" in weights:
            shortcut = conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride, then=lambda y: y)
        for n in range(1, count):
            y = conv(y, f"{name}.conv{n}", f"{name}.bn{n}", stride if n == count - 1 else 1)
        return conv(y, f"{name}.conv{count}", f"{name}.bn{count}", then=lambda y: RELU(y + shortcut))

    x = ops.Input("x", TensorType((1, 3, SIZE, SIZE)))()
    y = conv(x, "conv1", "bn1", 2, then=lambda y: ops.MaxPool(Window.square(3, 2, 1))(RELU(y)))
    for stage, number in itertools.product(range(1, 5), range(6)):
        if f"layer{stage}.{number}.conv1.weight" in weights:
            y = block(y, f"layer{stage}.{number}", 2 if stage > 1 and number == 0 else 1)
    with at(Origin("fc")):
        y = ops.Dense(weights["fc.weight"], weights["fc.bias"])(ops.Reshape(y.shape[:2])(ops.ReduceMean((2, 3))(y)))
    graph = Graph({"x": x}, {"logits": y})
    return convchain.Model(graph, Metadata("benchmark").describing(graph), [path])


def prepared(photo):
    pixels = np.asarray(ImageOps.fit(Image.open(photo).convert("RGB"), (SIZE, SIZE)))
    return ((pixels / 255 - MEAN) / DEVIATION).transpose(2, 0, 1).astype("f4")


def logits(path, samples):
    runner = convchain.Runner(path)
    return np.concatenate([runner.run({"x": x[None]})["logits"] for x in samples])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    samples = np.stack([prepared(photo) for photo in sorted(parser.parse_args().photos.glob("*.jpg"))])
    judged = samples[CALIBRATED:]
    print("| Model | Artifact | Multiply-adds in int8 | dB | Same top-1 |\n|---|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(calibrating := Path(folder, "samples.npz"), x=samples[:CALIBRATED])
        for name in MODELS:
            model = resnet(Path(hf_hub_download(f"timm/{name}", "model.safetensors")))
            want = logits(model.to_onnx(Path(folder, "fp32.onnx")), judged)
            for kind, (precision, suffix) in KINDS.items():
                calibrate = calibrating if precision == "int8" else None
                made = model.save(Path(folder, precision + suffix), precision=precision, calibrate=calibrate)
                got, share = logits(made.path, judged), made.calibration.share_of_work if calibrate else 0
                same = np.count_nonzero(got.argmax(1) == want.argmax(1))
                print(
                    f"| {name} | {kind} | {share:.0%} | {decibels(got, want):.1f} | {same} of {len(got)} |", flush=True
                )


if __name__ == "__main__":
    main()
