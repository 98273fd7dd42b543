"""Darknet models against the results that real Darknet gave."""

import numpy as np
import pytest

from tests.support import IS_LONG, TOLERANCE, assert_close, cases, opened

# Compiling takes a second or two a model. These compose their layers in the least usual ways.
COMPILED_BY_DEFAULT = (
    *("act_piecewise", "conv_antialiasing", "conv_xnor", "detection", "implicit", "local", "lrn"),
    *("maxpool_depth", "region_tree", "reorg", "route_flat", "shortcut_upsample_pjreddie", "yolo_new_coords"),
)


def check(case, route, folder, **options):
    expected = case.expected
    for head in ("raw", "boxes") if "boxes" in expected else (None,):
        outputs = opened(case.load(head=head), route, folder, **options).run(case.inputs)
        assert list(outputs) == {
            "raw": [k for k in expected if "raw" in k],
            "boxes": ["boxes", "scores"],
        }.get(head, ["output"])
        for name, got in outputs.items():
            want = expected["raw_0" if name == "output" else name]
            if name == "boxes":
                np.testing.assert_allclose(got, want, rtol=TOLERANCE[route], atol=TOLERANCE[route])
            else:
                assert_close(got.squeeze(), want.squeeze(), route)


@cases("darknet/*")
def test_matches_darknet(case, tmp_path):
    check(case, "reference", tmp_path)


@cases(*(f"darknet/{name}" for name in (["*"] if IS_LONG else COMPILED_BY_DEFAULT)))
def test_matches_darknet_in_tvm(case, tmp_path):
    check(case, "tvm", tmp_path)


@pytest.mark.parametrize("opset", [11, 18])
@cases("darknet/*")
def test_matches_darknet_at_other_opsets(case, opset, tmp_path):
    check(case, "onnx", tmp_path, opset=opset)


@cases("saved/darknet_*")
def test_files_as_people_save_them(case, tmp_path):
    check(case, "reference", tmp_path)
    assert list(case.load().names) == case.info.get("names", [])
