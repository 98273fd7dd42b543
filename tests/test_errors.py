import pickle
from pathlib import Path

from convchain.errors import CannotRunHere


def test_a_refusal_survives_the_way_out_of_a_worker_process():
    error = pickle.loads(pickle.dumps(CannotRunHere(Path("m.so"), "it needs a GPU")))
    assert (str(error), error.reason) == ("Cannot run m.so: it needs a GPU.", "it needs a GPU")
