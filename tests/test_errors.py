import pickle
from pathlib import Path

from convchain.errors import CannotRunHere, did_you_mean


def test_a_refusal_survives_the_way_out_of_a_worker_process():
    error = pickle.loads(pickle.dumps(CannotRunHere(Path("m.so"), "it needs a GPU")))
    assert (str(error), error.reason) == ("Cannot run m.so: it needs a GPU.", "it needs a GPU")


def test_a_suggestion_ignores_case_and_keeps_that_of_the_choice():
    assert did_you_mean("Lrn", ["ELU", "LRN"]) == " Did you mean LRN?"
    assert did_you_mean("other", ["ELU", "LRN"]) == ""
