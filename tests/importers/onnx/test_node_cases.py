"""The tests that ONNX ships: each is right or refused for a known reason. `pytest -s` prints the counts."""

import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import DATA_DIR, load_model_tests

import convchain
from convchain.importers.onnx.call import OPERATORS
from convchain.ir.cost import parameters
from tests.importers.onnx.files import assert_like_onnxruntime, loaded
from tests.support import normal, opened

KNOWN_LIMITS = {
    "data type": r"data type \w+ is not|arithmetic on \w+ is not|takes floating-point|takes numbers|a tensor\.",
    "empty tensor": r"empty|cannot take \w+ 0|input is float32\[batch, |fixed axes of up to",
    "training": r"training mode|\(Dropout\): its output 2",
    "constants only": r"on constants and shapes|\(Mod\): its input A|\(NonZero\)|on data, it is",
    "rare attribute": r"\(ScatterND\): its reduction|\(MaxPool\): its output 2|divide the last window differently",
}
# These have no data input, so all their inputs are bound.
GENERATORS = ("ConstantOfShape", "Range")


def accepted_cases():
    """Those of our operators, and the same written out as the functions that define them."""
    with warnings.catch_warnings(action="ignore"):  # some divide by zero on purpose
        cases = load_model_tests(kind="node")
    ours = {case.name: case for case in cases if all(node.op_type in OPERATORS for node in case.model.graph.node)}
    return [case for name, case in ours.items() if re.sub("_expanded.*", "", name) in ours]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def imported(case, folder):
    """The model and its inputs. If it cannot take them all as data, those after the first become constants."""
    proto = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs = {x.name: as_array(value) for x, value in zip(proto.graph.input, case.data_sets[0][0], strict=True)}
    try:
        return loaded(proto, folder), inputs
    except convchain.ConvchainError:
        for name in list(inputs)[0 if any(kind.lower() in case.name for kind in GENERATORS) else 1 :]:
            proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(inputs.pop(name)), name))
        return loaded(proto, folder), inputs


def verdict(case, folder):
    try:
        model, inputs = imported(case, folder)
        results = [model.run(inputs)]
    except convchain.ConvchainError as error:
        limit = next((name for name, pattern in KNOWN_LIMITS.items() if re.search(pattern, str(error))), None)
        assert limit, f"{case.name}: {error}"
        return f"refused: {limit}"
    results.append(opened(model, "onnx", folder, verify=False).run(inputs))
    for outputs in results:
        for got, want in zip(outputs.values(), map(as_array, case.data_sets[0][1]), strict=True):
            np.testing.assert_allclose(got, want, case.rtol, max(case.atol, 1e-5), err_msg=case.name, strict=True)
    return "right"


def test_node_cases_are_right_or_clearly_refused(tmp_path):
    counts = Counter(verdict(case, tmp_path) for case in accepted_cases())
    print(f"onnx {onnx.__version__}, {counts.total()} cases:", dict(counts.most_common()))
    assert counts["right"] > 2 / 3 * counts.total()


@pytest.mark.parametrize("path", sorted(Path(DATA_DIR, "light").glob("*.onnx")), ids=lambda path: path.stem)
def test_old_classifiers(path, tmp_path):
    model = convchain.load(path)
    recorded = onnx.load_tensor(path.with_name(f"{path.stem}_output_0.pb"))
    assert [y.shape for y in model.outputs.values()] == [tuple(recorded.dims)]
    if sum(map(parameters, model.graph.nodes)) > 30e6:
        return
    # All their weights are equal, so the softmax sees only ties. What feeds it tells more.
    proto = onnx.load(path)
    if (last := proto.graph.node[-1]).op_type == "Softmax":
        proto.graph.output[0].CopyFrom(onnx.ValueInfoProto(name=last.input[0]))
    inputs = {name: normal(*x.shape) for name, x in model.inputs.items()}
    assert_like_onnxruntime(opened(loaded(proto, tmp_path), "onnx", tmp_path, verify=False), proto, inputs)
