"""What a conversion to ONNX costs, beside a process that only loads and saves the result.

    python benchmarks/conversion.py yolov3.cfg vgg16.prototxt  # each with its weights beside it

It also converts generated networks of 500 and 5,000 layers. Each figure is the best of three fresh processes.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from processes import cost

REPEATS = 3
DEPTHS = (500, 5000)
FORMATS = {".cfg": ("darknet", ".weights"), ".prototxt": ("caffe", ".caffemodel")}
COPY = "import onnx, sys; onnx.save(onnx.load(sys.argv[1]), sys.argv[2])"
# Timed from within, so that starting Python does not flatter the ratio.
CONVERT = """
import sys, time, convchain, convchain.emit.onnx, convchain.importers.caffe, convchain.importers.darknet
start = time.process_time()
convchain.load(sys.argv[1], random_weights=True).to_onnx(sys.argv[2], verify=False)
print(time.process_time() - start)
"""


def against_copying(model, folder):
    source_format, suffix = FORMATS[model.suffix]
    command = [Path(sys.executable).with_name("convchain"), source_format, model, "--no-verify", "--quiet"]
    result = folder / "result.onnx"
    rounds = [
        (cost(*command, "-o", result), cost(sys.executable, "-c", COPY, result, folder / "copy.onnx"))
        for _ in range(REPEATS)
    ]
    ours, copy = map(min, zip(*rounds, strict=True))
    weights = model.with_suffix(suffix).stat().st_size
    return (
        f"| {model} | {ours.seconds:.2f} s | {copy.seconds:.2f} s | {ours.seconds / copy.seconds:.2f} "
        f"| {ours.cpu_seconds / copy.cpu_seconds:.2f} | {ours.peak_bytes / 1e6:.0f} MB "
        f"| {ours.peak_bytes / weights:.2f} |"
    )


def deep_cfg(layers):
    conv = "[convolutional]\nfilters=8\nsize=3\npad=1\nbatch_normalize=1\nactivation=leaky\n"
    block = f"{conv * 3}[shortcut]\nfrom=-3\n"
    return "[net]\nwidth=8\nheight=8\nchannels=8\n" + block * (layers // 4)


def deep_prototxt(layers):
    block = """
        layer {{ name: "c{0}" type: "Convolution" bottom: "x{0}" top: "c{0}"
                 convolution_param {{ num_output: 8 kernel_size: 3 pad: 1 }} }}
        layer {{ name: "n{0}" type: "BatchNorm" bottom: "c{0}" top: "c{0}" }}
        layer {{ name: "r{0}" type: "ReLU" bottom: "c{0}" top: "c{0}" }}
        layer {{ name: "s{0}" type: "Eltwise" bottom: "c{0}" bottom: "x{0}" top: "x{1}" }}"""
    blocks = (block.format(index, index + 1) for index in range(layers // 4))
    return 'input: "x0" input_shape { dim: 1 dim: 8 dim: 8 dim: 8 }' + "".join(blocks)


def against_depth(model, text_of):
    seconds = []
    for layers in DEPTHS:
        model.write_text(text_of(layers))
        command = [sys.executable, "-c", CONVERT, model, model.with_suffix(".onnx")]
        seconds.append(min(float(subprocess.check_output(command)) for _ in range(REPEATS)))
    return f"| {model.suffix} | {seconds[0]:.2f} s | {seconds[1]:.2f} s | {seconds[1] / seconds[0]:.1f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path)
    models = parser.parse_args().models
    with tempfile.TemporaryDirectory() as scratch:
        print("| Model | Convert | Load and save | Ratio | Ratio of CPU time | Peak memory | Over the weights |")
        print("|---" * 7 + "|")
        for model in models:
            print(against_copying(model, Path(scratch)), flush=True)
        print(f"\n| Format | CPU time, {DEPTHS[0]:,} layers | {DEPTHS[1]:,} layers | Ratio |\n" + "|---" * 4 + "|")
        print(against_depth(Path(scratch, "deep.cfg"), deep_cfg), flush=True)
        print(against_depth(Path(scratch, "deep.prototxt"), deep_prototxt))
