"""The engines that cpu.py times. Each has files of its own, whose names begin with one stem."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import convchain
from convchain.system.onnx_runtime import onnxruntime
from convchain.system.processor import extensions


@dataclass(frozen=True)
class Engine:
    load: Callable  # (path, threads) to a function from the inputs by name to the outputs in order
    suffix: str = ".onnx"
    quantise: Callable | None = None  # (the ONNX file in fp32, path, batches) writes its file

    def open(self, stem, threads):
        return self.load(f"{stem}{self.suffix}", threads)


def open_convchain(path, threads):
    runner = convchain.Runner(path, threads)
    return lambda inputs: list(runner.run(inputs).values())


def open_onnxruntime(path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def open_openvino(path, threads, **settings):
    import openvino

    settings |= {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(list(inputs.values()), share_inputs=True, share_outputs=True).to_tuple()


def quantise_with_nncf(source, path, batches):
    os.environ["NNCF_CI"] = "1"  # or it would report the run
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    model, preset = openvino.Core().read_model(source), nncf.QuantizationPreset.MIXED
    model = nncf.quantize(model, nncf.Dataset(batches), preset=preset, subset_size=len(batches))
    openvino.save_model(model, path, compress_to_fp16=False)


def quantise_with_onnxruntime(source, path, batches):
    """Without VNNI its kernels saturate on weights of 8 bits, so it gets 7 there, as its manual advises."""
    from onnxruntime import quantization

    class Batches(quantization.CalibrationDataReader):
        get_next = staticmethod(partial(next, iter(batches), None))

    logging.disable(logging.WARNING)
    settings = {"per_channel": True, "reduce_range": not extensions() & {"avx512vnni", "avxvnni", "dotprod"}}
    settings |= {"activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(source, path, Batches(), **settings)


OURS, EXACT = Engine(open_convchain, ".so"), Engine(open_onnxruntime)
DEFAULT_OPENVINO = Engine(open_openvino)  # in bf16, where the processor has that

# Ours comes first.
ENGINES = {
    "fp32": {
        "convchain": OURS,
        "ONNX Runtime": EXACT,
        "OpenVINO": Engine(partial(open_openvino, INFERENCE_PRECISION_HINT="f32")),
    },
    "int16": {"convchain": OURS, "OpenVINO": DEFAULT_OPENVINO},
    "int8": {
        "convchain": OURS,
        "OpenVINO int8": Engine(open_openvino, ".xml", quantise_with_nncf),
        "ONNX Runtime int8": Engine(open_onnxruntime, ".int8.onnx", quantise_with_onnxruntime),
        "OpenVINO": DEFAULT_OPENVINO,
    },
}
