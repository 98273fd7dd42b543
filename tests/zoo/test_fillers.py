"""Baselines that hold fewer rows than an artifact gives."""

import json
import shutil

import numpy as np
import pytest

from tests.support import MODELS


@pytest.mark.parametrize(
    ("info", "rows", "code"),
    [({"may_refuse": True}, None, 0), ({"filler_rows": True}, 5, 1), ({}, None, 1)],
    ids=["of an earlier release", "more regions than recorded", "not allowed"],
)
def test_only_rows_of_zeros_are_passed_over(info, rows, code, tmp_path, command):
    case = shutil.copytree(MODELS / "caffe/fork_proposal_python", tmp_path / "case")
    (case / "case.json").write_text(json.dumps(info))
    np.savez(case / "expected.npz", rois=np.load(case / "expected.npz")["rois"][:rows])
    assert command("zoo", case, "--to", "onnx").code == code
