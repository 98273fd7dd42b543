"""A loaded model, and its way out to each format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from numpy.typing import ArrayLike

from convchain.errors import CannotRunHere, ConvchainError
from convchain.importers.imported import Note
from convchain.ir import Graph, TensorType, reference
from convchain.ir.rewrites import half_precision
from convchain.ir.signature import Arrays
from convchain.metadata import Metadata
from convchain.options import SUFFIXES, checked_choice, flag
from convchain.progress import Progress, silent
from convchain.staging import is_among, staged
from convchain.verify import TOLERANCES, Verification
from convchain.verify import verify as verify_artifact

StrPath = str | PathLike


@dataclass(frozen=True)
class Conversion:
    path: Path
    metadata: Metadata
    verification: Verification


@dataclass(frozen=True, repr=False)
class Model:
    """A network as `convchain.load` gives it."""

    graph: Graph
    metadata: Metadata
    files: Sequence[Path]  # those that it was read from; the first is the model
    notes: Sequence[Note] = ()  # what was ignored, assumed or repaired
    raw: Model | None = None  # the same without its head, if the user chose none

    @property
    def inputs(self) -> Mapping[str, TensorType]:
        return self.metadata.inputs

    @property
    def outputs(self) -> Mapping[str, TensorType]:
        return self.metadata.outputs

    @property
    def names(self) -> tuple[str, ...]:
        """The class names, if there are any."""
        return self.metadata.names

    def run(self, inputs: Mapping[str, ArrayLike]) -> Arrays:
        """The outputs by name, in order, from the NumPy reference."""
        return reference.run(self.graph, inputs)

    def to_onnx(
        self,
        path: StrPath,
        *,
        opset: int | None = None,
        precision: str = "fp32",
        verify: bool = True,
        progress: Progress = silent,
    ) -> Path:
        """Write an ONNX file, verified in onnxruntime."""
        return self.save(path, "onnx", opset=opset, precision=precision, verify=verify, progress=progress).path

    def to_tvm(
        self,
        path: StrPath,
        *,
        target: str = "llvm",
        precision: str = "fp32",
        verify: bool = True,
        progress: Progress = silent,
    ) -> Path:
        """Compile a module that stock TVM loads, verified if this machine can run it."""
        return self.save(path, "tvm", target=target, precision=precision, verify=verify, progress=progress).path

    def save(
        self,
        path: StrPath | None = None,
        to: str | None = None,
        *,
        opset: int | None = None,
        target: str | None = None,
        precision: str = "fp32",
        verify: bool = True,
        progress: Progress = silent,
    ) -> Conversion:
        """Like the `to_` methods, with the command's defaults, and with the result of the verification."""
        to, path = self._destination(path, to)
        for option, value, owner in (("opset", opset, "onnx"), ("target", target, "tvm")):
            if value is not None and to != owner:
                raise ConvchainError(f"{flag(option)} applies only with --to {owner}.")
        metadata = replace(self.metadata, precision=checked_choice("precision", precision, list(TOLERANCES)))

        with staged(path, self.files) as temporary:
            progress(f"Writing {path.name}", 0, 0)
            graph = half_precision(self.graph) if precision == "fp16" else self.graph
            if to == "onnx":
                from convchain.emit import onnx

                onnx.write(graph, metadata, temporary, opset)
            else:
                from convchain.emit import tvm

                tvm.write(graph, metadata, temporary, target or "llvm", progress)
            verification = Verification(not_run="it was switched off")
            if verify:
                progress("Verifying", 0, 0)
                verification = self._verify(temporary, metadata)
        return Conversion(path, metadata, verification)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{k}: {v}" for k, v in types.items()) for types in (self.inputs, self.outputs))
        return f"<Model {self.files[0].name}: {inputs} -> {outputs}>"

    def _verify(self, artifact: Path, metadata: Metadata) -> Verification:
        from convchain.runtime import Runner

        try:
            runner = Runner(artifact)
        except CannotRunHere as error:
            return Verification(not_run=error.reason)
        return verify_artifact(self.graph, metadata, runner.run)

    def _destination(self, path: StrPath | None, to: str | None) -> tuple[str, Path]:
        formats = {suffix: name for name, suffix in SUFFIXES.items()}
        implied = formats.get(Path(path).suffix.lower()) if path else None
        to = checked_choice("to", to or implied or "onnx", list(SUFFIXES))
        if path is None:
            path = Path(self.files[0].stem + SUFFIXES[to])
            return to, path.with_suffix(f".converted{path.suffix}") if is_among(path, self.files) else path
        if implied != to:
            raise ConvchainError(f"The output for --to {to} must end in {SUFFIXES[to]}, and {path} does not.")
        return to, Path(path)
