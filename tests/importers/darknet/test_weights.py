"""Weights files as trainers other than Darknet write them."""

import numpy as np
import pytest

from tests.importers.darknet.cfgs import ONE, notes, refusal, run, write

# A version that implies the other width of counter.
WRONG_VERSIONS = pytest.mark.parametrize(("version", "seen"), [((0, 0, 0), "q"), ((0, 1, 0), "q"), ((0, 2, 0), "i")])


@WRONG_VERSIONS
@pytest.mark.parametrize("options", [{}, {"allow_extra_weights": True}, {"dialect": "pjreddie"}], ids=str)
def test_the_files_size_settles_the_width_of_the_counter(version, seen, options, tmp_path):
    cfg = write(tmp_path, ONE, (1, 1, 1), [1, 2], version, seen)
    assert run(cfg, [10], **options).item() == 21
    assert "its version implies a header of" in notes(cfg, **options)


@WRONG_VERSIONS
def test_extra_weights_hide_the_width_of_the_counter(version, seen, tmp_path):
    cfg = write(tmp_path, ONE, (1, 1, 1), [1, 2, 3, 4, 5], version, seen)
    assert "only an exact fit" in refusal(cfg, allow_extra_weights=True)


def test_one_float_too_few_or_too_many_is_not_taken_for_another_header(tmp_path):
    assert "the file ends in" in refusal(write(tmp_path, ONE, weights=[1]))
    message = refusal(write(tmp_path, ONE, weights=[1, 2, 3], version=(0, 1, 0), seen="i"))
    assert "4 are left over" in message and "--allow-extra-weights" not in message


@pytest.mark.parametrize(("layers", "filters"), [("[conv] filters=6 [yolo] classes=1", 8), ("[conv] [softmax]", 3)])
def test_weights_for_more_classes_are_not_extra_weights(layers, filters, tmp_path):
    cfg = write(tmp_path, layers, (1, 1, 1), np.ones(2 * filters))
    assert "--allow-extra-weights" not in refusal(cfg)
    assert "would fit 3 classes" in refusal(cfg, allow_extra_weights=True)


@pytest.mark.parametrize(
    ("variance", "dialect", "divisor"),
    [(-7e-44, None, 1e-5**0.5), (-1e-6, None, 9e-6**0.5), (-7e-44, "pjreddie", 1e-6)],
)
def test_a_variance_just_below_zero_is_harmless(variance, dialect, divisor, tmp_path):
    cfg = write(tmp_path, f"{ONE} batch_normalize=1", (1, 1, 1), [0, 1, 0, variance, 1])
    assert run(cfg, [1], dialect=dialect).item() == pytest.approx(1 / divisor)


def test_a_variance_that_outweighs_epsilon_is_refused(tmp_path):
    assert "variance" in refusal(write(tmp_path, f"{ONE} batch_normalize=1", weights=[0, 1, 0, -1e-5, 1]))
