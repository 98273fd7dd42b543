"""The tests that ONNX ships: each is right, or listed as refused. `pytest -s` prints the counts."""

import re
import tomllib
import warnings
from collections import Counter
from dataclasses import replace
from fnmatch import fnmatch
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

REFUSED = tomllib.loads(Path(__file__).with_name("refused_node_cases.toml").read_text())
REASONS = {name: reason for reason, names in REFUSED["reasons"].items() for name in names}
ONNX_VERSION = [int(part) for part in onnx.__version__.split(".")[:2]]
# Their first input is no data, so all their inputs are bound.
GENERATORS = ("ConstantOfShape", "Range", "Loop11")


def accepted_cases():
    """Those of our operators, and the same written out as the functions that define them."""
    with warnings.catch_warnings(action="ignore"):  # some divide by zero on purpose
        cases = [with_its_model(case) for case in load_model_tests(kind="node")]
    ours = {case.name: case for case in cases if all(node.op_type in OPERATORS for node in case.model.graph.node)}
    outdated = [f"test_{pattern}" for pattern, since in REFUSED["rewritten"].items() if since > ONNX_VERSION]
    return [
        case
        for name, case in ours.items()
        if re.sub("_expanded.*", "", name) in ours and not any(fnmatch(name, pattern) for pattern in outdated)
    ]


def with_its_model(case):
    """Older versions of onnx ship each case as files, and newer ones build it in memory."""
    return case if case.model else replace(case, model=onnx.load(Path(case.model_dir, "model.onnx")))


def arrays(case, kind):
    """Its inputs or its outputs. A file that holds a sequence or an optional gives None."""
    if case.data_sets:
        return [as_array(value) for value in case.data_sets[0][("input", "output").index(kind)]]
    return [
        as_array(onnx.load_tensor(Path(case.model_dir, "test_data_set_0", f"{kind}_{index}.pb")))
        if x.type.HasField("tensor_type")
        else None
        for index, x in enumerate(getattr(case.model.graph, kind))
    ]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def imported(case, folder):
    """The model and its inputs. If it cannot take them all as data, those after the first become constants."""
    proto = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs = {x.name: value for x, value in zip(proto.graph.input, arrays(case, "input"), strict=True)}
    try:
        return loaded(proto, folder), inputs
    except convchain.ConvchainError:
        for name in list(inputs)[0 if any(kind.lower() in case.name for kind in GENERATORS) else 1 :]:
            proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(inputs.pop(name)), name))
        return loaded(proto, folder), inputs


def refusal(case, folder):
    """The message, or None if the case is right. Fails on wrong numbers."""
    try:
        model, inputs = imported(case, folder)
        results = [model.run(inputs)]
    except convchain.ConvchainError as error:
        return str(error)
    results.append(opened(model, "onnx", folder, verify=False).run(inputs))
    for outputs in results:
        for got, want in zip(outputs.values(), arrays(case, "output"), strict=True):
            np.testing.assert_allclose(got, want, case.rtol, max(case.atol, 1e-5), err_msg=case.name, strict=True)
    return None


def test_node_cases_are_right_or_listed_as_refused(tmp_path):
    refusals = {case.name.removeprefix("test_"): refusal(case, tmp_path) for case in accepted_cases()}
    counts = Counter(REASONS.get(name, "not listed") if message else "right" for name, message in refusals.items())
    print(f"onnx {onnx.__version__}, {counts.total()} cases:", dict(counts.most_common()))
    assert counts["right"] > 2 / 3 * counts.total()

    surprises = {name: message or "right" for name, message in refusals.items() if bool(message) != (name in REASONS)}
    if surprises and REFUSED["newest_onnx"] < ONNX_VERSION:
        pytest.xfail(f"No case is wrong, but refused_node_cases.toml is older than this onnx: {', '.join(surprises)}")
    assert surprises == {}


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
