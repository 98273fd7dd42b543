import numpy as np
import pytest

import convchain
from convchain import ConvchainError
from convchain.importers import IMPORTERS
from convchain.options import OPTIONS, Options, flag


@pytest.mark.parametrize(
    ("name", "forms", "want"),
    [
        ("size", ["608x352", "608X352", "608,352", "608 x 352", (608, 352), np.array([608, 352])], (608, 352)),
        ("size", ["608", 608, np.int64(608)], (608, 608)),
        ("batch", ["4", 4], 4),
        ("head", ["nms", "NMS"], "nms"),
        ("mean", ["104,117,123", "104, 117, 123", [104, 117, 123]], (104, 117, 123)),
        ("outputs", ["a,b", "a, b", ["a", "b"]], ("a", "b")),
        ("input_shapes", [{"data": "1x3x8x9"}, {"data": [1, 3, 8, 9]}], {"data": (1, 3, 8, 9)}),
    ],
)
def test_flags_and_keywords_mean_the_same(name, forms, want):
    assert [getattr(Options.parse(**{name: value}), name) for value in forms] == [want] * len(forms)


@pytest.mark.parametrize(
    "given",
    [
        *({"size": value} for value in (0, -1, 1.5, "", "1x2x3", True)),
        *({"conf": value} for value in (25, float("nan"), "high")),
        *({"batch": 0}, {"max_det": 10**9}, {"head": "box"}, {"mean": "nan"}, {"letterbox": "no"}),
    ],
    ids=str,
)
def test_a_bad_value_names_its_flag(given):
    with pytest.raises(ConvchainError, match=f"^--{next(iter(given)).replace('_', '-')} must be"):
        Options.parse(**given)


def test_a_misspelt_keyword_gets_a_suggestion():
    with pytest.raises(ConvchainError, match="Did you mean random_weights"):
        Options.parse(random_weight=True)


@pytest.mark.parametrize(
    ("format", "option", "takers"),
    [
        ("caffe", {"iou": 0.5}, "Darknet"),
        ("caffe", {"dialect": "hank"}, "Darknet"),
        ("onnx", {"head": "raw"}, "Darknet"),
        ("onnx", {"random_weights": True}, "Darknet and Caffe"),
    ],
)
def test_an_importer_refuses_what_it_does_not_list(format, option, takers):
    with pytest.raises(ConvchainError, match=f"^{flag(*option)} does not apply: it is for {takers} models"):
        convchain.load("model" + IMPORTERS[format].suffix, **option)


def test_some_importer_takes_each_option():
    assert {name for importer in IMPORTERS.values() for name in importer.options} == set(OPTIONS)
