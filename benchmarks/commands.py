"""Times every command from start to exit, with its peak memory, on each of some Darknet models.

    python benchmarks/commands.py --photo dog.jpg yolo-fastest-1.1.cfg yolov3.cfg

Each cfg needs its weights beside it. Run it on a quiet machine.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from processes import cost

PHOTOS = 100
# In order, since later ones read what earlier ones wrote.
COMMANDS = [
    "inspect zoo/m.cfg",
    "darknet zoo/m.cfg -o m.onnx",
    "darknet zoo/m.cfg -o m.prototxt",
    "darknet zoo/m.cfg -o m.relay",
    "darknet zoo/m.cfg -o m.so",
    "caffe m.prototxt -o again.onnx",
    "onnx m.onnx -o again.onnx",
    "inspect m.onnx",
    "inspect m.so",
    "run m.so photos/0.jpg",
    "run m.so photos -o found.json",
    "run m.so photos -o drawn",
    "verify zoo/m.cfg --against m.onnx",
    "verify zoo/m.cfg --against m.so",
    "bench m.so",
    "zoo zoo --record",
    "zoo zoo",
]


def column(cfg, photo, rounds):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "zoo").mkdir()
        (folder / "photos").mkdir()
        for suffix in (".cfg", ".weights"):
            shutil.copy(cfg.with_suffix(suffix), folder / f"zoo/m{suffix}")
        for number in range(PHOTOS):
            shutil.copy(photo, folder / f"photos/{number}.jpg")
        commands = ([sys.executable, "-m", "convchain", *command.split()] for command in COMMANDS)
        return [min(cost(*words, folder=folder) for _ in range(rounds)) for words in commands]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cfgs", nargs="+", type=Path)
    parser.add_argument("--photo", required=True, help="a JPEG")
    parser.add_argument("--rounds", type=int, default=2, help="the fastest counts")
    args = parser.parse_args()
    columns = [column(cfg, args.photo, args.rounds) for cfg in args.cfgs]
    print("| Command |", *(f"{cfg.stem} |" for cfg in args.cfgs))
    print("|---|" + "---:|" * len(columns))
    for command, *cells in zip(COMMANDS, *columns, strict=True):
        print(f"| `{command}` |", *(f"{cell.seconds:.1f} s, {cell.peak_bytes / 1e6:,.0f} MB |" for cell in cells))


if __name__ == "__main__":
    main()
