"""Darknet models against the results that real Darknet gave."""

import pytest

from tests.support import IS_LONG, assert_as_recorded, cases, opened

# Compiling takes a second or two a model. These compose their layers in the least usual ways.
COMPILED_BY_DEFAULT = (
    *("act_piecewise", "conv_antialiasing", "conv_xnor", "detection", "implicit", "local", "lrn"),
    *("maxpool_depth", "region_tree", "reorg", "route_flat", "shortcut_upsample_pjreddie", "yolo_new_coords"),
)


def check(case, route, folder, **options):
    for head in ("raw", "boxes") if "boxes" in case.expected else (None,):
        outputs = opened(case.load(head=head), route, folder, **options).run(case.inputs)
        assert list(outputs) == {
            "raw": [name for name in case.expected if "raw" in name],
            "boxes": ["boxes", "scores"],
        }.get(head, ["output"])
        assert_as_recorded(outputs, case)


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
