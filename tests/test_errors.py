import pickle
from pathlib import Path

import pytest

from convchain.errors import CannotRunHere, did_you_mean


def test_a_refusal_survives_the_way_out_of_a_worker_process():
    error = pickle.loads(pickle.dumps(CannotRunHere(Path("m.so"), "it needs a GPU")))
    assert (str(error), error.reason) == ("Cannot run m.so: it needs a GPU.", "it needs a GPU")


def test_a_suggestion_ignores_case_and_keeps_that_of_the_choice():
    assert did_you_mean("Lrn", ["ELU", "LRN"]) == " Did you mean LRN?"
    assert did_you_mean("other", ["ELU", "LRN"]) == ""


@pytest.mark.parametrize("word", ["Convolutoin", "Convoluton", "Convollution", "Convolusion", "convolution_"])
def test_a_typo_gets_a_suggestion(word):
    assert did_you_mean(word, ["Convolution", "Deconvolution"]) == " Did you mean Convolution?"


@pytest.mark.parametrize(
    ("word", "lookalike"),
    [("Flip", "Clip"), ("CReLU", "ReLU"), ("LCN", "LRN"), ("conv3", "conv4"), ("pad_d", "pad_h"), ("silu", "selu")],
)
def test_a_name_with_another_meaning_gets_none(word, lookalike):
    assert did_you_mean(word, [lookalike]) == ""
