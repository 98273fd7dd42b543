"""`--blob`: weights that no caffemodel holds."""

import numpy as np
import pytest

from convchain import ConvchainError
from tests.importers.caffe.nets import data, layer, load, run
from tests.support import MODELS

NET = data(1, 3), layer("InnerProduct", rest="inner_product_param { num_output: 2 }"), layer("AbsVal", "out", "abs")
KERNEL = np.array([[1, 2, 3], [4, 5, 6]])
COLOURISER = MODELS / "caffe/fork_colorize_blob_from_npy"


@pytest.mark.parametrize("given", [KERNEL, KERNEL.T, KERNEL[None, :, None], KERNEL.tolist()])
def test_the_forms_of_a_kernel(given, tmp_path):
    assert run(load(tmp_path, *NET, given={"out": given}), [[1, 10, 100]]) == {"abs": [[321, 654]]}


def test_a_square_matrix_is_not_transposed(tmp_path):
    assert run(load(tmp_path, data(1, 2), *NET[1:], given={"out": KERNEL[:, :2]}), [[1, 10]]) == {"abs": [[21, 54]]}


def test_it_goes_before_the_caffemodel_whose_bias_stays(tmp_path):
    model = load(tmp_path, *NET, blobs={"out": [KERNEL * 0, [7, 8]]}, given={"out": KERNEL})
    assert run(model, [[1, 0, 0]]) == {"abs": [[8, 12]]}
    assert "--blob's is used" in str(model.notes[0])


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"fc": KERNEL}, "runs no such layer"),
        ({"out": KERNEL, "abs": KERNEL}, "layer abs: --blob names it, but it has no weights"),
        ({"out": KERNEL, "data": KERNEL}, "that is an input"),
        ({"out": KERNEL.ravel()}, r"needs the shape \[2, 3\], but --blob gives \[6\]"),
        ({"out": KERNEL * 1e300}, "beyond float32"),
        ({"out": [["a"]]}, "one array of numbers"),
        ({"out": "missing.npy"}, "missing.npy"),
        ([KERNEL], "--blob must be"),
    ],
)
def test_mistakes_are_named(given, words, tmp_path):
    with pytest.raises(ConvchainError, match=words):
        load(tmp_path, *NET, given=given)


def test_the_refusal_leads_to_a_file_that_verifies(tmp_path, command):
    model, artifact = COLOURISER / "model.prototxt", tmp_path / "colour.onnx"
    blob = f"ab={COLOURISER / 'centres.npy'}"
    assert "pass --blob ab=FILE.npy" in command("caffe", model, "--outputs", "ab", "-o", artifact).err
    assert command("caffe", model, "--outputs", "ab", "-o", artifact, "--blob", blob).code == 0
    assert command("verify", model, "--against", artifact, "--blob", blob).code == 0
