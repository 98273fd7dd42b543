"""ONNX models against the results that onnxruntime gave for them, or for their well-formed twins."""

import pytest

from tests.support import ROUTES, assert_as_recorded, cases, opened


@pytest.mark.parametrize("route", ROUTES)
@cases("onnx/*", "saved/onnx_*")
def test_matches_the_recording(case, route, tmp_path):
    outputs = opened(case.load(), route, tmp_path).run(case.inputs)
    assert list(outputs) == list(case.expected)
    assert_as_recorded(outputs, case)


@cases("onnx/*")
def test_repairs_are_reported_for_malformed_files_alone(case):
    model, is_malformed = case.load(), case.folder.name.startswith("bad_")
    assert bool(model.notes) == is_malformed
    assert all(note.place and note.finding and note.action for note in model.notes)
    assert model.original == (None if is_malformed else case.model_file)
