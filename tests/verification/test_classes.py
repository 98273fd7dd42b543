"""Rounding may pick the class of a box whose scores are all but equal. That excuses nothing else."""

import shutil

import numpy as np
import pytest

import convchain
from convchain.verification import Mismatch, seeded_samples, verify
from tests.support import SHAPES


@pytest.fixture(scope="module")
def rows():
    return convchain.load(SHAPES / "shapes.cfg", head="rows")


@pytest.fixture(scope="module")
def samples(rows):
    return seeded_samples(rows.graph, rows.metadata)


@pytest.fixture(scope="module")
def scores(shapes, samples):
    return shapes.run(samples[0].inputs)["scores"][0]


def verified(rows, samples, places, column, change):
    y = samples[0].expected["output"].copy()
    y[0, places, column] = change(y[0, places, column])
    return verify(rows.graph, rows.metadata, lambda inputs: {"output": y}, samples)


def next_class(classes):
    return (classes + 1) % 3


@pytest.mark.parametrize(("column", "change"), [(0, lambda x: x + 2), (4, lambda x: x + 0.01)], ids=["box", "score"])
@pytest.mark.parametrize("places", [[0], [-1], range(100, 110)], ids=str)
def test_a_fault_in_a_few_rows_is_found(rows, samples, places, column, change):
    with pytest.raises(Mismatch, match="output 'output' is off by"):
        verified(rows, samples, places, column, change)


def test_one_wrong_class_is_found_even_at_a_low_score(rows, samples, scores):
    second, best = np.sort(scores)[:, -2:].T
    clear = np.flatnonzero((best > 1e-6) & (second < best / 2))
    for place in clear[np.argsort(best[clear])[[0, len(clear) // 2, -1]]]:
        with pytest.raises(Mismatch, match="output 'output' is off by"):
            verified(rows, samples, [place], 5, next_class)


def test_scores_too_small_to_order_may_give_any_class_that_exists(rows, samples, scores):
    empty = np.flatnonzero(scores.max(1) < 1e-7)
    assert len(empty) > 1
    assert verified(rows, samples, empty, 5, next_class).errors == {"output": 0}
    for no_class in (3, -1, 0.5, np.nan):
        with pytest.raises(Mismatch):
            verified(rows, samples, empty[:1], 5, lambda x, value=no_class: value)


def test_a_zoo_baseline_allows_for_ties_and_guards_the_other_classes(command, tmp_path):
    for suffix in (".cfg", ".weights"):
        shutil.copy(SHAPES / f"shapes{suffix}", tmp_path / f"model{suffix}")
    (tmp_path / "case.json").write_text('{"options": {"head": "rows"}}')
    assert command("zoo", tmp_path, "--record").code == 0
    assert command("zoo", tmp_path, "--to", "onnx").code == 0

    recorded = dict(np.load(tmp_path / "expected.npz"))
    best = recorded["output"][0, recorded["output"][0, :, 4].argmax()]
    best[5] = next_class(best[5])
    np.savez(tmp_path / "expected.npz", **recorded)
    assert command("zoo", tmp_path, "--to", "reference").code == 1
