"""From a Darknet training run to checked artifacts: an ONNX file, a module for this CPU, and the boxes on a photo.

python examples/train_to_deploy.py yolo.cfg photo.jpg --data obj.data   # trains first; needs `darknet`
python examples/train_to_deploy.py yolo.cfg photo.jpg --data obj.data --weights yolo_best.weights   # trained already
python examples/train_to_deploy.py models/shapes/shapes.cfg models/shapes/sample.png   # takes shapes.weights
"""

import argparse
import subprocess
import sys
from pathlib import Path

import convchain


def train(cfg: Path, data: Path) -> Path:
    """The final weights, in the .data file's backup folder."""
    lines = (line.partition("=") for line in data.read_text(encoding="utf-8").splitlines())
    settings = {key.strip(): value.strip() for key, _, value in lines}
    backup = Path(settings.get("backup") or sys.exit(f"{data} does not say where weights go. Add `backup = backup`."))
    backup.mkdir(parents=True, exist_ok=True)  # Darknet would train to the end, and only then miss it
    weights = backup / f"{cfg.stem}_final.weights"
    if weights.exists():
        sys.exit(f"Training would overwrite {weights}. Move it away, or deploy it with --weights.")
    # The file tells whether it worked, since Darknet can crash on its way out, after it has saved.
    subprocess.run(["darknet", "detector", "train", data, cfg], check=False)
    if not weights.exists():
        sys.exit(f"Darknet ended without writing {weights}.")
    return weights


def deploy(model: convchain.Model, folder: Path, photo: Path) -> None:
    for note in model.notes:
        print(note)
    folder.mkdir(exist_ok=True)
    for name in ("model.onnx", "model.so"):
        conversion = model.save(folder / name)  # raises, and writes nothing, if the numbers differ
        print(f"{conversion.path}: {conversion.verification}")
    for found in convchain.Runner(folder / "model.so").detect(photo):
        print(f"{found.label} {found.score:.2f} at {[round(edge) for edge in found.box]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cfg", type=Path)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--weights", type=Path, help="by default, those beside the cfg")
    parser.add_argument("--data", type=Path, help="Darknet's .data file. Without --weights, train on it")
    parser.add_argument("--folder", type=Path, default="deploy", help="for the artifacts")
    args = parser.parse_args()
    try:
        if args.data and not args.weights:
            convchain.inspect(args.cfg, data=args.data)  # a fault in either file should show before hours of training
            args.weights = train(args.cfg, args.data)
        deploy(convchain.load(args.cfg, args.weights, data=args.data, head="nms"), args.folder, args.photo)
    except convchain.ConvchainError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
