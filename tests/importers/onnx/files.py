"""Writes small ONNX files from text, and compares their import with onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import convchain
from tests.support import assert_close, normal


def built(body, inputs, opset=13, outputs="y", **constants):
    """`body` is in ONNX's text syntax. `inputs` maps names to float shapes, or is the shape of `x`."""
    graph = onnx.parser.parse_graph(f"net () => () {{ {body} }}")
    for name, shape in (inputs if isinstance(inputs, dict) else {"x": inputs}).items():
        graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    for name, value in constants.items():
        array = np.asarray(value)
        single = array.dtype == float and not isinstance(value, np.ndarray)
        graph.initializer.append(onnx.numpy_helper.from_array(array.astype("f4") if single else array, name))
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=8)


def loaded(proto, folder, **options):
    (folder / "source.onnx").write_bytes(proto.SerializeToString())
    return convchain.load(folder / "source.onnx", **options)


def session(proto):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def in_onnxruntime(proto, inputs):
    return session(proto).run(None, inputs)


def assert_like_onnxruntime(runner, proto, inputs):
    for got, want in zip(runner.run(inputs).values(), in_onnxruntime(proto, inputs), strict=True):
        assert got.dtype == want.dtype
        assert_close(got, want)


def run_unchecked(runner, inputs):
    """As a program without convchain would: only the artifact itself can refuse a size."""
    return runner._engine.run(list(inputs.values()))


def sizes_taken(proto, model, shapes, artifacts):
    """At each shape, the model and its artifacts all agree with onnxruntime or all fail. Gives those that agree."""
    source, taken = session(proto), []
    for shape in shapes:
        inputs = {"x": normal(*shape)}
        try:
            results = model.run(inputs)
        except convchain.ConvchainError as error:
            assert "cannot take" in str(error)
            for runner in artifacts:
                with pytest.raises((convchain.ConvchainError, RuntimeError)):
                    run_unchecked(runner, inputs)
            continue
        try:
            (want,) = source.run(None, inputs)
        except Fail, InvalidArgument, RuntimeException:  # it refuses some windows that are larger than the map
            want = results["y"]
        assert_close(results["y"], want)
        for runner in artifacts:
            assert_close(run_unchecked(runner, inputs)[0], want)
        taken.append(shape)
    return taken
