import random

import numpy as np
import pytest

from models.shapes.train import training_picture


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Twelve generated pictures of shapes, with their labels."""
    folder, rng = tmp_path_factory.mktemp("photos"), random.Random(0)
    for index in range(12):
        picture, labels = training_picture(rng)
        picture.save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(labels)
    return folder


@pytest.fixture
def samples(tmp_path):
    """Writes an .npz of the given arrays."""

    def write(**arrays):
        np.savez(tmp_path / "samples.npz", **arrays)
        return tmp_path / "samples.npz"

    return write
