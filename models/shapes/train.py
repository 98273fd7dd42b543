"""Remake shapes.weights and sample.png: draw labelled pictures and train Darknet on them.

    apt-get install darknet
    python models/shapes/train.py

Darknet seeds itself from the clock, so each run gives slightly different weights.
"""

import math
import random
import shutil
import subprocess
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter

HERE = Path(__file__).resolve().parent
NAMES = (HERE / "shapes.names").read_text().split()
TRAINING_PICTURES = 6000
TRAINING_SIDE = 160

Colour = tuple[int, int, int]
Box = tuple[float, float, float, float]  # left, top, right, bottom


def draw_shape(canvas: ImageDraw.ImageDraw, name: str, box: Box, colour: Colour) -> None:
    left, top, right, bottom = box
    if name == "circle":
        canvas.ellipse(box, fill=colour)
    elif name == "square":
        canvas.rectangle(box, fill=colour)
    else:
        canvas.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], fill=colour)


def random_colour(rng: random.Random) -> Colour:
    return rng.randrange(256), rng.randrange(256), rng.randrange(256)


def overlap(a: Box, b: Box) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def training_picture(rng: random.Random) -> tuple[Image.Image, str]:
    """A picture of up to five shapes, and its labels in Darknet's format."""
    background = random_colour(rng)
    picture = Image.new("RGB", (TRAINING_SIDE, TRAINING_SIDE), background)
    boxes: list[Box] = []
    labels = ""
    for _ in range(8):
        side = rng.uniform(0.12, 0.42)
        width, height = side * rng.uniform(0.85, 1.15), side * rng.uniform(0.85, 1.15)
        left, top = rng.uniform(0, 1 - width), rng.uniform(0, 1 - height)
        box, colour = (left, top, left + width, top + height), random_colour(rng)
        if len(boxes) == 5 or math.dist(colour, background) < 90 or any(overlap(box, b) for b in boxes):
            continue
        boxes.append(box)
        class_id = rng.randrange(len(NAMES))
        left_px, top_px, right_px, bottom_px = (edge * TRAINING_SIDE for edge in box)
        draw_shape(ImageDraw.Draw(picture), NAMES[class_id], (left_px, top_px, right_px, bottom_px), colour)
        labels += f"{class_id} {left + width / 2:.4f} {top + height / 2:.4f} {width:.4f} {height:.4f}\n"
    return picture.filter(ImageFilter.GaussianBlur(rng.uniform(0, 0.8))), labels


def sample_picture() -> Image.Image:
    picture = Image.new("RGB", (480, 420), (236, 232, 220))
    canvas = ImageDraw.Draw(picture)
    draw_shape(canvas, "circle", (40, 50, 190, 200), (214, 69, 65))
    draw_shape(canvas, "square", (300, 60, 410, 170), (52, 110, 190))
    draw_shape(canvas, "triangle", (190, 240, 350, 385), (50, 150, 90))
    return picture


def train(folder: Path) -> Path:
    rng = random.Random(0)
    paths = [folder / f"{index}.jpg" for index in range(TRAINING_PICTURES)]
    for path in paths:
        picture, labels = training_picture(rng)
        picture.save(path, quality=95)
        path.with_suffix(".txt").write_text(labels)
    (folder / "pictures.list").write_text("".join(f"{path}\n" for path in paths))
    (folder / "shapes.data").write_text(f"classes={len(NAMES)}\ntrain=pictures.list\nbackup=.\n")
    subprocess.run(["darknet", "detector", "train", "shapes.data", HERE / "shapes.cfg"], cwd=folder, check=True)
    return folder / "shapes_final.weights"


if __name__ == "__main__":
    sample_picture().save(HERE / "sample.png", optimize=True)
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copyfile(train(Path(scratch)), HERE / "shapes.weights")
