import numpy as np
import pytest

from convchain import ConvchainError
from convchain.options import Options


@pytest.mark.parametrize(
    ("name", "spellings", "want"),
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
def test_flags_and_keywords_mean_the_same(name, spellings, want):
    assert [getattr(Options.parse(**{name: value}), name) for value in spellings] == [want] * len(spellings)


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
