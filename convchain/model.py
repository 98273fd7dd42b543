"""A loaded model, and its way out to each format."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from convchain.artifact.formats import FORMATS, check_format_options, format_name
from convchain.artifact.metadata import Described, Metadata
from convchain.artifact.precisions import PRECISIONS, check_is_held, parsed_precision_options, precision_options
from convchain.errors import CannotRunHere, ConvchainError
from convchain.importers.files import without_txt
from convchain.importers.imported import Note
from convchain.ir import Graph, reference
from convchain.ir.dims import is_static
from convchain.ir.signature import Arrays
from convchain.options import DETECTION_OPTIONS, StrPath, checked_choice, flag
from convchain.runtime.runner import read_metadata
from convchain.system.progress import Progress, silent
from convchain.system.staging import is_among, staged
from convchain.verification import Mismatch, Rewritten, Sample, Verification, seeded_samples
from convchain.verification.results import Calibration
from convchain.verification.source import check_import, check_import_as_declared
from convchain.verification.written import verify_written

if TYPE_CHECKING:
    from convchain.emit.tvm.targets import Option as Target


@dataclass(frozen=True)
class Conversion:
    files: Sequence[Path]  # all that were written, the named one first
    metadata: Metadata
    verification: Verification
    kept_in_fp32: Sequence[str] = ()  # the layers whose values the chosen precision cannot hold
    calibration: Calibration | None = None  # in int8

    @property
    def path(self) -> Path:
        return self.files[0]


@dataclass(frozen=True, repr=False)
class Model(Described):
    """A network as `convchain.load` gives it."""

    graph: Graph
    metadata: Metadata
    files: Sequence[Path]  # those that it was read from; the first is the model
    notes: Sequence[Note] = ()  # what was ignored, assumed or repaired
    raw: Model | None = None  # the same without its head, if the user chose none
    original: Path | None = None  # the source, if onnxruntime can judge the import by it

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
        calibrate: StrPath | None = None,
        min_snr: float | None = None,
        symmetric: bool | None = None,
    ) -> Path:
        """Write an ONNX file, verified in onnxruntime. The last three keywords are for int8."""
        int8: Any = {"calibrate": calibrate, "min_snr": min_snr, "symmetric": symmetric}
        return self.save(path, "onnx", opset=opset, precision=precision, verify=verify, progress=progress, **int8).path

    def to_tvm(
        self,
        path: StrPath,
        *,
        target: Target = "llvm",
        precision: str = "fp32",
        verify: bool = True,
        progress: Progress = silent,
        calibrate: StrPath | None = None,
        min_snr: float | None = None,
    ) -> Path:
        """Compile a module that stock TVM loads, verified if this machine can run it. The last two are for int8."""
        options: Any = {"target": target, "precision": precision, "calibrate": calibrate, "min_snr": min_snr}
        return self.save(path, "tvm", verify=verify, progress=progress, **options).path

    def to_caffe(self, path: StrPath, *, verify: bool = True, progress: Progress = silent) -> Path:
        """Write a prototxt and a caffemodel for stock Caffe, verified by importing them again."""
        return self.save(path, "caffe", verify=verify, progress=progress).path

    def to_relay(self, path: StrPath, *, verify: bool = True, progress: Progress = silent) -> Path:
        """Write text for `relay.fromtext`, and the weights to a `.params.npz`, verified by reading them again."""
        return self.save(path, "relay", verify=verify, progress=progress).path

    def to_relax(self) -> Any:
        """A plain high-level `tvm.IRModule`, for a pipeline of your own."""
        from convchain.emit.tvm import relax

        return relax.lower(self.graph)

    def save(
        self,
        path: StrPath | None = None,
        to: str | None = None,
        *,
        precision: str = "fp32",
        verify: bool = True,
        progress: Progress = silent,
        **options: Any,
    ) -> Conversion:
        """Like the `to_` methods, with the command's defaults, and with the result of the verification.

        `options` are those of the format and the precision, such as `opset`, `target` or `calibrate`.
        """
        to, path = self._destination(path, to)
        format, precision = FORMATS[to], checked_choice("precision", precision, PRECISIONS)
        check_format_options({name: x for name, x in options.items() if name not in precision_options()}, [to])
        own = parsed_precision_options(options, precision, to)
        model = self.raw if self.raw and not format.decodes_boxes else self
        model._check_can_be_written(path, to, precision)
        metadata, record = replace(model.metadata, precision=precision), PRECISIONS[precision].in_format(to)
        chosen = format.chosen_options(options)

        with staged(path, self.files) as temporary:
            rewritten = Rewritten(model.graph)
            if record.rewrite:
                own |= chosen if record.takes_format_options else {}
                rewritten = resolve_name(record.rewrite)(model.graph, metadata, progress, **own)
                metadata = replace(metadata, quantization=rewritten.quantization)
            progress(f"Writing {path.name}", 0, 0)
            arguments = [*chosen.values(), *[progress] * format.reports_progress]
            resolve_name(format.write)(rewritten.graph, metadata, temporary, *arguments)
            if "target" in format.options:
                metadata = read_metadata(temporary)  # the emitter has recorded what the target needs
            verification = Verification(not_run="it was switched off")
            calibration = rewritten.measure(temporary) if rewritten.measure else None
            if verify:
                progress("Verifying", 0, 0)
                verification = model._verify(temporary, metadata, rewritten.extremes)
                if calibration:
                    verification = calibration.checked().added_to(verification)
            written = sorted(temporary.parent.iterdir(), key=lambda file: file != temporary)
        kept = tuple(dict.fromkeys(node.origin.layer for node in rewritten.kept_in_fp32))
        return Conversion([path.with_name(file.name) for file in written], metadata, verification, kept, calibration)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{k}: {v}" for k, v in types.items()) for types in (self.inputs, self.outputs))
        return f"<Model {self.files[0].name}: {inputs} -> {outputs}>"

    def _check_can_be_written(self, path: Path, to: str, precision: str) -> None:
        format = FORMATS[to]
        if format.engine and re.search(r"[\ud800-\udfff]", str(path.absolute())):
            raise ConvchainError(f"{path.absolute()} is no UTF-8 path, so runtimes cannot open it. Choose one with -o.")
        if not format.decodes_boxes and (unused := [x for x in DETECTION_OPTIONS if x in self.metadata.options]):
            raise ConvchainError(
                f"{flag(unused[0])} does not apply with --to {to}, which writes no NMS. "
                "Leave it out, or use --to onnx or --to tvm."
            )
        check_is_held(precision, to)
        for name, node in self.graph.inputs.items():
            if format.fixed_shapes and not is_static(node.shape):
                raise ConvchainError(
                    f"--to {to} needs fixed shapes, but input {name!r} is {node.type}. "
                    "Give numbers with --batch and --size, or with --input-shape."
                )

    def _verify(self, artifact: Path, metadata: Metadata, extremes: Sequence[Sample]) -> Verification:
        samples = cache(partial(seeded_samples, self.graph, metadata))
        try:
            verification = verify_written(self.graph, metadata, artifact, samples, extremes)
        except CannotRunHere as error:
            verification = Verification(not_run=error.reason, remedy="machine")
        except Mismatch as mismatch:
            remedy = "Use --precision fp32" if PRECISIONS[metadata.precision].is_reduced else "Please report this model"
            raise ConvchainError(f"{mismatch} Nothing was written. {remedy}.") from mismatch
        if metadata.source_format != "onnx":
            return verification
        check = check_import if self.original else check_import_as_declared
        try:
            return check(self.files[0], self.graph, self.metadata, samples()).added_to(verification)
        except Mismatch as mismatch:
            raise ConvchainError(
                f"Verification failed: onnxruntime reads {self.files[0]} differently: {mismatch.finding}. "
                "Nothing was written. Please report this model."
            ) from mismatch

    def _destination(self, path: StrPath | None, to: str | None) -> tuple[str, Path]:
        implied = format_name(Path(path)) if path else None
        to = checked_choice("to", to or implied or "onnx", FORMATS)
        if path is None:
            stem = without_txt(self.files[0]).stem
            while any(is_among(Path(stem + suffix), self.files) for suffix in FORMATS[to].suffixes):
                stem += ".converted"
            return to, Path(stem + FORMATS[to].suffix)
        if implied != to:
            raise ConvchainError(f"The output for --to {to} must end in {FORMATS[to].suffix}, and {path} does not.")
        return to, Path(path)
