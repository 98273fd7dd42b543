"""Times detection from a decoded photo to boxes: Runner.detect beside OpenCV 4's DetectionModel.

    python -m venv opencv4 && opencv4/bin/pip install 'opencv-python-headless<5'  # 5 reads no Darknet
    python benchmarks/detect.py --opencv opencv4/bin/python --photo dog.jpg yolo-fastest-1.1.cfg yolov4-tiny.cfg

Each cfg needs its weights beside it. Each engine has a process of its own, the same threads and the same thresholds.
They take turns, so that a change in the machine's load falls on both.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONF, IOU = 0.25, 0.45
TURNS = 25


def median_ms(call, seconds):
    taken, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(taken) < 8:
        call()
        taken.append(time.perf_counter() - start)
    return 1e3 * statistics.median(taken[len(taken) // 4 :])  # the first quarter warms up


def time_convchain(job):
    import numpy as np
    from PIL import Image

    from convchain import Runner
    from convchain.options import Options
    from convchain.runtime.photo_inputs import photo_inputs

    runner, pixels = Runner(job["module"], job["threads"]), np.asarray(Image.open(job["photo"]).convert("RGB"))
    inputs, _ = photo_inputs(runner.metadata, pixels, Options())
    # In short turns, since their difference is wanted and the machine's speed drifts.
    calls = (lambda: runner.detect(pixels, conf=CONF, iou=IOU), lambda: runner.run(inputs))
    turns = [[median_ms(call, job["seconds"] / TURNS) for call in calls] for _ in range(TURNS)]
    detect, network = np.median(turns, axis=0).tolist()
    return {"detect": detect, "network": network, "found": len(calls[0]())}


def time_opencv(job):
    import cv2

    cv2.setNumThreads(job["threads"])
    model, pixels = cv2.dnn.DetectionModel(job["weights"], job["cfg"]), cv2.imread(job["photo"])
    model.setInputParams(scale=1 / 255, size=job["size"], swapRB=True)
    return {
        "detect": median_ms(lambda: model.detect(pixels, CONF, IOU), job["seconds"]),
        "found": len(model.detect(pixels, CONF, IOU)[0]),
    }


def compare(cfg, args, folder):
    import convchain

    model = convchain.load(cfg)
    job = {name: getattr(args, name) for name in ("photo", "threads", "seconds")}
    job |= {"cfg": str(cfg), "weights": str(model.files[1]), "size": model.inputs["input"].shape[:1:-1]}
    job["module"] = str(model.to_tvm(folder / "model.so"))
    rounds = {"convchain": [], "opencv": []}
    for _ in range(args.rounds):
        for engine, python in (("convchain", sys.executable), ("opencv", args.opencv)):
            printed = subprocess.check_output([python, __file__, "--engine", engine, json.dumps(job)])
            rounds[engine].append(json.loads(printed))
    ours, theirs = (min(results, key=lambda result: result["detect"]) for results in rounds.values())
    print(
        f"| {cfg} | {theirs['detect']:.2f} | {ours['detect']:.2f} | {ours['network']:.2f} "
        f"| {ours['detect'] - ours['network']:.2f} | {theirs['detect'] / ours['detect']:.2f} "
        f"| {theirs['found']}, {ours['found']} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cfgs", nargs="+", type=Path)
    parser.add_argument("--opencv", required=True, help="a Python that has OpenCV 4")
    parser.add_argument("--photo", required=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each timing")
    parser.add_argument("--rounds", type=int, default=3, help="the best median counts")
    args = parser.parse_args()
    print("| Model | OpenCV 4, ms | convchain, ms | its network | its photo and NMS | Speed-up | Boxes of each |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for cfg in args.cfgs:
            compare(cfg, args, Path(folder))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--engine"]:
        print(json.dumps({"convchain": time_convchain, "opencv": time_opencv}[sys.argv[2]](json.loads(sys.argv[3]))))
    else:
        main()
