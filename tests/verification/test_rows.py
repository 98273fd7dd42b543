"""Detections are matched exactly, and without comparing every pair."""

import numpy as np
import pytest

import convchain
from convchain.verification import comparison
from convchain.verification.comparison import output_errors, own_scale_errors
from tests.support import SHAPES

INPUTS = {"input": np.zeros((1, 3, 1, 1))}


def detections(count):
    """Boxes on a grid, with equal scores, so that no one column tells them apart."""
    x, y = np.divmod(np.arange(count), int(count**0.5)) / np.float64(count**0.5)
    return np.stack([x, y, x + 0.001, y + 0.001, np.full(count, 0.5), np.zeros(count)], axis=1)


def errors(got, want):
    return output_errors("detections", got[None], want[None], "nms", INPUTS)


@pytest.mark.parametrize("noise", [0, 1e-5, 1e-2])
def test_each_row_gets_the_error_of_its_closest_match(noise):
    rng, want = np.random.default_rng(0), detections(400)
    got = rng.permutation(want + rng.uniform(-noise, noise, want.shape) * [1, 1, 1, 1, 0, 0])
    closest = [own_scale_errors(b, row).max(axis=1).min() for a, b in ((want, got), (got, want)) for row in a]
    np.testing.assert_allclose(np.sort(errors(got, want)), np.sort(closest))


@pytest.mark.parametrize(("value", "error"), [(1, 0.5), (np.nan, np.inf)])
def test_one_wrong_row_among_many_shows(value, error):
    want = detections(3000)
    got = want.copy()
    got[1234, 5] = value
    assert (errors(got, want).max(), errors(got, got).max()) == (error, 0)


@pytest.mark.parametrize("shift", [1e-5, 1], ids=["right", "all wrong"])
def test_the_work_grows_about_as_the_rows_do(monkeypatch, shift):
    def values_compared(count):
        sizes = []
        with monkeypatch.context() as patch:
            patch.setattr(comparison.np, "abs", lambda x: sizes.append(x.size) or np.absolute(x))
            errors(detections(count) + np.array([0, 0, 0, 0, 0, shift]), detections(count))
        return sum(sizes)

    assert values_compared(8000) < 12 * values_compared(1000)


@pytest.mark.parametrize("max_det", [1824, 3000])
def test_scores_that_sigmoid_cannot_tell_apart_raise_no_alarm(tmp_path, max_det):
    model = convchain.load(SHAPES / "shapes.cfg", head="nms", conf=0, iou=1, max_det=max_det, size=256)
    assert model.save(tmp_path / "m.onnx").verification.errors["detections"] < 1e-3
