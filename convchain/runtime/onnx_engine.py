"""Runs an ONNX file in onnxruntime."""

import ctypes
import json
import os
import statistics
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from weakref import WeakSet

import numpy as np

from convchain.artifact.metadata import ONNX_KEY, Metadata
from convchain.artifact.ultralytics import Export
from convchain.errors import ConvchainError
from convchain.ir import TensorType
from convchain.ir.dims import symbol
from convchain.ir.signature import Arrays, Trace
from convchain.runtime.photos import Resize
from convchain.system.onnx_runtime import onnxruntime

_FATAL_ONLY = 4  # errors come back as exceptions
_PROFILED_RUNS = 7
_DTYPES = {"float": "float32", "double": "float64"}


class OnnxEngine:
    resize: Resize | None = None

    def __init__(self, path: Path, threads: int) -> None:
        self._path, self._threads = path, threads
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        with _refusing("load", path):
            self._session = _session(path, options)
        keys = self._session.get_modelmeta().custom_metadata_map
        inputs, outputs = _types(self._session.get_inputs()), _types(self._session.get_outputs())
        is_half = any(x.dtype == "float16" for x in (*inputs.values(), *outputs.values()))
        bare = Metadata("onnx", inputs=inputs, outputs=outputs, precision="fp16" if is_half else "fp32")
        if stored := keys.get(ONNX_KEY):
            self.metadata = _reconciled(Metadata.from_json(stored, str(path)), bare)
        else:
            self.metadata = export.added_to(bare) if (export := Export.of(keys)) else bare

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with _refusing("run", self._path):
            return self._session.run(list(self.metadata.outputs), self._by_name(arrays))

    def for_threads(self, count: int) -> Sequence[OnnxEngine]:
        """Threads can share a session, and with it the weights."""
        return [self if count == 1 else self._single_threaded] * count

    @cached_property
    def _single_threaded(self) -> OnnxEngine:
        return OnnxEngine(self._path, threads=1)

    def time_layers(self, arrays: Sequence[np.ndarray]) -> list[tuple[str, float]]:
        """The label and seconds of each node that is left after onnxruntime's own fusion, by its profiler."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.enable_profiling = self._threads, True
        with tempfile.TemporaryDirectory() as folder, _refusing("run", self._path):
            options.profile_file_prefix = str(Path(folder, "profile"))
            session = _session(self._path, options)
            for _ in range(_PROFILED_RUNS):
                session.run(None, self._by_name(arrays))
            events = json.loads(Path(session.end_profiling()).read_bytes())
        runs: dict[str, list[float]] = {}
        for event in events:
            if event["name"].endswith("_kernel_time"):
                label = f"{event['name'].removesuffix('_kernel_time')} ({event['args']['op_name']})"
                runs.setdefault(label, []).append(event["dur"] * 1e-6)
        # A node in a loop's body comes several times in a run.
        return [(label, statistics.median(times) * len(times) / _PROFILED_RUNS) for label, times in runs.items()]

    def trace(self, arrays: Sequence[np.ndarray], layers: Collection[str]) -> Trace:
        """The name and value of the tensors that the file's main graph computes."""
        tracing = Tracing(self._path)
        return tracing.showing(tracing.names(layers))(self._by_name(arrays))

    def _by_name(self, arrays: Sequence[np.ndarray]) -> Arrays:
        return dict(zip(self.metadata.inputs, arrays, strict=True))


class Tracing:
    """Runs a file with other tensors as its outputs."""

    def __init__(self, path: Path) -> None:
        import onnx

        self._path, self._model = path, onnx.load(path, "protobuf", load_external_data=False)

    def names(self, layers: Collection[str] = (), operators: Collection[str] = ()) -> list[str]:
        """Of what the main graph computes: all, or only in some layers, or only with some operators."""
        nodes = [node for node in self._model.graph.node if not operators or node.op_type in operators]
        names = [name for node in nodes for name in node.output if name]
        # convchain names a layer's tensors `layer` and `layer/Operator`.
        return [name for name in names if not layers or name in layers or name.rpartition("/")[0] in layers]

    def showing(
        self, names: list[str], optimised: bool = False, exact_integers: bool = False
    ) -> Callable[[Arrays], Trace]:
        """Unless `optimised`, each node runs by itself, as the standard defines it.

        Without VNNI, onnxruntime's products of bytes overflow. `exact_integers` has it widen their operands.
        """
        if not names:
            return lambda inputs: []
        del self._model.graph.output[:]
        for name in names:
            self._model.graph.output.add(name=name)
        options, folder = onnxruntime.SessionOptions(), str(self._path.resolve().parent)
        if exact_integers:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            for key in ("x64quantprecision", "disable_quant_qdq"):
                options.add_session_config_entry(f"session.{key}", "1")
        elif not optimised:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        with _refusing("run", self._path):
            session = _session(self._model.SerializeToString(), options)

        def run(inputs: Arrays) -> Trace:
            with _refusing("run", self._path):
                values = session.run(names, inputs)
            return [(name, value) for name, value in zip(names, values, strict=True) if isinstance(value, np.ndarray)]

        return run


def _reconciled(stored: Metadata, bare: Metadata) -> Metadata:
    """Drops what no longer holds: tools that cut or resize an ONNX file copy its metadata unchanged."""
    if set(stored.inputs) != set(bare.inputs) or set(stored.outputs) != set(bare.outputs):
        return bare

    def fixed(x: TensorType) -> tuple[str, list[int | None]]:
        return x.dtype, [dim if isinstance(dim, int) else None for dim in x.shape]

    if all(fixed(x) == fixed(bare.inputs[name]) for name, x in stored.inputs.items()):
        return stored
    unsized = replace(stored, size_rules=bare.size_rules, multiply_adds=0, default_sizes={})
    return replace(unsized, inputs=bare.inputs, outputs=bare.outputs)


def _session(model: Path | bytes, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    options.log_severity_level = _FATAL_ONLY
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    _kept_by_forks().add(session)
    return session


@cache
def _kept_by_forks() -> WeakSet[onnxruntime.InferenceSession]:
    """A forked child can run these, on one thread. It must never free one, which would wait for the other threads."""
    sessions: WeakSet[onnxruntime.InferenceSession] = WeakSet()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: [ctypes.pythonapi.Py_IncRef(ctypes.py_object(x)) for x in sessions])
    return sessions


@contextmanager
def _refusing(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors share no narrower base class
        raise ConvchainError(f"onnxruntime cannot {action} {path}: {error}") from error


def _types(values: list[onnxruntime.NodeArg]) -> dict[str, TensorType]:
    """The signature of a file that convchain did not write."""
    types = {}
    for index, value in enumerate(values):
        if not value.type.startswith("tensor("):
            raise ConvchainError(f"{value.name!r} is a {value.type}, but convchain runs only models of tensors.")
        element = value.type.removeprefix("tensor(").removesuffix(")")
        shape = (dim if isinstance(dim, int) else symbol(f"any_{index}_{axis}") for axis, dim in enumerate(value.shape))
        types[value.name] = TensorType(tuple(shape), _DTYPES.get(element, element))
    return types
