"""Runs a compiled Darknet detector with stock TVM alone. It needs apache-tvm, NumPy and Pillow, and no convchain.

convchain darknet models/shapes/shapes.cfg --head nms --to tvm
python examples/stock_tvm.py shapes.so models/shapes/sample.png
"""

import json
import sys
from pathlib import Path

import numpy as np
import tvm
from PIL import Image
from tvm import relax

module, photo_path = Path(sys.argv[1]), Path(sys.argv[2])

metadata = json.loads(module.read_bytes().partition(b"\0convchain-metadata:")[2].partition(b"\0")[0])
if metadata["head"] != "nms":
    sys.exit("This example reads the nms head. Convert with --head nms.")
_, _, height, width = metadata["inputs"][0]["shape"]

# Pillow smooths as it shrinks and Darknet does not, so scores differ a little from those of `convchain run`.
photo = Image.open(photo_path).convert("RGB")
x = np.asarray(photo.resize((width, height)), np.float32).transpose(2, 0, 1)[None].copy() / 255

machine = relax.VirtualMachine(tvm.runtime.load_module(str(module)), tvm.cpu())
detections = machine["main"](tvm.runtime.tensor(x)).numpy()[0]

for *corners, score, class_id in detections[detections[:, 4] > 0]:
    box = np.array(corners) * (photo.size * 2) / ((width, height) * 2)
    label = metadata["names"][int(class_id)] if metadata["names"] else int(class_id)
    print(f"{label} {score:.2f} at {box.round().astype(int).tolist()}")
