"""Caffe models against the results that real Caffe gave."""

import pytest

from tests.support import ROUTES, assert_as_recorded, cases, opened

# Compiling is slow, so TVM gets the cases whose ops Darknet models lack.
COMPILED = "argmax_ties conv_3d deconv_group embed fork_ssd_detection fork_upsample_segnet lrn_across lstm mvn"


def check(case, route, folder, **options):
    outputs = opened(case.load(), route, folder, **options).run(case.inputs)
    assert list(outputs) == sorted(outputs)
    assert_as_recorded(case.without_fillers(outputs), case)


@pytest.mark.parametrize("route", ROUTES[:2])
@cases("caffe/*")
def test_matches_caffe(case, route, tmp_path):
    check(case, route, tmp_path)


@cases(*(f"caffe/{name}" for name in COMPILED.split()))
def test_matches_caffe_when_compiled(case, tmp_path):
    check(case, "tvm", tmp_path)


@cases("caffe/*")
def test_matches_caffe_at_the_lowest_opset(case, tmp_path):
    check(case, "onnx", tmp_path, opset=11)


@cases("saved/caffe_*")
def test_files_as_people_save_them(case, tmp_path):
    check(case, "reference", tmp_path)
