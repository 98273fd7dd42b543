"""What each command prints."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal
from rich.text import Text

from convchain.errors import some_of
from convchain.options import EVALUATION_OPTIONS, NMS_OPTIONS, flag
from convchain.terminal.display import is_quiet, plain, show, show_error, show_fact, show_note, show_table, tell

if TYPE_CHECKING:
    from convchain.artifact.metadata import Metadata
    from convchain.model import Conversion
    from convchain.tools.auditing.checking import Audit
    from convchain.tools.inspection import Inspection
    from convchain.tools.running.findings import Findings
    from convchain.tools.running.job import Summary
    from convchain.tools.timing import Timing
    from convchain.verification import Verification
    from convchain.verification.results import Calibration
    from convchain.zoo import Report

_MOST_OPS_SHOWN = 3
_MOST_NAMES_SHOWN = 5


def show_conversion(conversion: Conversion, source: Sequence[Path], options: Mapping[str, Any]) -> None:
    tell("Wrote " + " and ".join(f"{file} ({decimal(file.stat().st_size)})" for file in conversion.files) + ".")
    metadata = conversion.metadata
    for label, text in _signature(metadata) + _description(metadata) + _target(metadata):
        tell(f"  {label:7} {text}")
    if layers := conversion.kept_in_fp32:
        show_note(f"{metadata.precision} cannot hold the values of {some_of(layers, _MOST_NAMES_SHOWN)}; kept in fp32.")
    share = metadata.target.get("integer_share")
    if share == 0:
        show_note(f"no layer gains from {metadata.precision} on this processor, so all stay in fp32.")
    elif conversion.calibration:
        _show_calibration(conversion, conversion.calibration, share)
    elif share:
        tell(f"{share:.0%} of the multiply-adds are in {metadata.precision}. The rest gain nothing, and stay in fp32.")
    _show_verification(conversion.verification)
    if conversion.calibration and (metadata.nms or metadata.class_count) and not metadata.random_weights:
        tell(f"To measure its accuracy: {_eval_line([*source, conversion.path], conversion.calibration, options)}")
    if remedy := conversion.verification.remedy:
        words = ["convchain", "verify", *source, "--against", conversion.path]
        words += ["--random-weights"] * ("random_weights" in metadata.options)
        words += [f"--blob={layer}={file}" for layer, file in options.get("blobs", {}).items()]
        where = "the machine that it is for" if remedy == "machine" else "a photo or arrays of yours"
        tell(f"To check it on {where}: {shlex.join(map(str, words))}{' --input FILE' * (remedy == 'input')}")


def _show_calibration(conversion: Conversion, found: Calibration, integer_share: float | None) -> None:
    """A module has an `integer_share`, which counts int16 too."""
    work = f"{found.share_of_work:.0%} of the multiply-adds"
    tell(f"  {'int8':7} {found.int8_layers} of {found.layers} layers with weights, {work}")
    if integer_share is None:
        tell(f"  {'fp32':7} {some_of(found.others, _MOST_NAMES_SHOWN)}")
        is_symmetric = conversion.metadata.quantization and conversion.metadata.quantization.is_symmetric
        kind = "symmetric" if is_symmetric else "asymmetric (TensorRT needs --symmetric)"
        tell(f"  {'scales':7} {kind}, calibrated on {found.calibrated_on} photos")
    else:
        tell(f"  {'int16':7} {max(integer_share - found.share_of_work, 0):.0%}")
        tell(f"  {'fp32':7} {1 - integer_share:.0%}; `convchain bench --layers` shows each layer's precision")
        tell(f"  {'scales':7} found at run time; the layers were chosen on {found.calibrated_on} photos")
    error = f"{found.snr:.1f} dB against fp32 on {found.held_out} other photos{', from int8 alone' * found.is_modelled}"
    tell(f"  {'error':7} {error} (--min-snr {found.min_snr:g})")
    if found.left_out:
        show_note(f"Calibration left out some of {found.source}: {found.left_out}.")


def _eval_line(models: Sequence[Path], found: Calibration, options: Mapping[str, Any]) -> str:
    """With the options that make the source the same network as the artifact."""
    data = found.source if found.source.suffix.lower() == ".data" else options.get("data", "LABELLED_PHOTOS")
    words = ["convchain", "eval", *models, "--data", data]
    for name, value in options.items():
        if name in EVALUATION_OPTIONS and name not in NMS_OPTIONS and value != "dynamic":
            words += [flag(name if value else f"no_{name}")] if isinstance(value, bool) else [flag(name), value]
    return shlex.join(map(str, words))


def show_audit(audit: Audit) -> None:
    for note in audit.notes:
        show_note(f"{note}.")
    for name, theirs in audit.pairs.items():
        if name != theirs:
            tell(f"Paired {name} with the artifact's {theirs}.")
    _show_verification(audit.verification)


def show_run(summary: Summary, outputs: Sequence[Path], has_json: bool) -> None:
    """What went to files is shown only if it is short. Nothing may follow JSON on standard output."""
    counts = summary.counts
    if not (has_json or (outputs and is_quiet())):
        for name, y in (summary.arrays or {}).items():
            show(f"{name}: {y.dtype}{list(y.shape)}" + (f", from {y.min():.6g} to {y.max():.6g}" if y.size else ""))
        if outputs and summary.last and counts["photo"] + counts["frame"] == 1:
            show_findings(summary.last)
        elif outputs and summary.last:
            seen = " and ".join(_counted(counts[kind], kind) for kind in ("photo", "frame") if counts[kind])
            tell(f"{_counted(counts['result'], 'result')} in {seen}.")
        if outputs:
            tell(f"Wrote {', '.join(map(str, outputs))}.")
    for note in summary.notes:
        show_note(str(note))
    for message in summary.errors.values():
        show_error(message)


def show_findings(findings: Findings) -> None:
    title = f"{findings.source.path}" + (f", frame {findings.frame.number}" if findings.frame else "")
    if not findings.found:
        show(f"{title}: nothing found.")
        return
    edges = ["left", "top", "right", "bottom"] if hasattr(findings.found[0], "box") else []
    rows = [
        (found.label, f"{found.score:.3f}", *(f"{edge:.0f}" for edge in getattr(found, "box", ())))
        for found in findings.found
    ]
    show(title, "bold")
    show_table(["label", "score", *edges], rows)


def show_inspection(inspection: Inspection) -> None:
    rows = [
        (
            layer.origin.layer,
            str(layer.origin.line or ""),
            _first(layer.ops, _MOST_OPS_SHOWN),
            "x".join(f"({dim})" if " " in str(dim) else str(dim) for dim in layer.shape),
            f"{layer.parameters:,}" if layer.parameters else "",
            f"{layer.macs:,}" if layer.macs else "",
            decimal(layer.output_bytes),
        )
        for layer in inspection.layers
    ]
    if rows:
        show_table(["layer", "line", "ops", "output", "parameters", "MACs", "memory"], rows, left=4)
        show("")
    facts = _signature(inspection.metadata) + _description(inspection.metadata)
    if totals := inspection.totals:
        sizes = ", ".join(f"{name} {size}" for name, size in inspection.metadata.default_sizes.items())
        facts += [("counted at", sizes)] if sizes else []
        facts += [
            ("parameters", f"{totals.parameters:,}"),
            ("MACs", f"{totals.macs:,} ({2e-9 * totals.macs:.2f} GFLOP)"),
            ("activations", f"{decimal(totals.peak_activation_bytes)} at the peak"),
        ]
    else:
        facts += _provenance(inspection.metadata)
    for label, text in facts + [("note", str(note)) for note in inspection.notes]:
        show_fact(label, text)


def show_timings(timing: Timing, other: Timing | None) -> None:
    if timing.layers:
        total = sum(layer.ms for layer in timing.layers) or 1
        kernels = [(layer.label, f"{layer.ms:.3f}", f"{layer.ms / total:.1%}") for layer in timing.layers]
        show_table(["kernel", "ms", "share"], kernels)
        show("")
    rows = [
        (
            item.artifact,
            f"{item.median_ms:.3f}",
            f"{item.best_ms:.3f}",
            f"{item.samples_per_second:.1f}",
            f"{item.gflops:.1f}" if item.gflops else "",
            str(item.runs),
        )
        for item in (timing, other)
        if item
    ]
    show_table(["artifact", "median ms", "best ms", "samples/s", "GFLOP/s", "runs"], rows)
    if other:
        show(f"{timing.artifact} runs at {timing.speedup_over(other):.2f} times the speed of {other.artifact}.")


def show_zoo(report: Report) -> None:
    routes = list(dict.fromkeys(result.route for result in report.results))
    matrix: dict[str, dict[str, Text]] = {}
    for result in report.results:
        style = "red" if result.failed else "yellow" if result.status == "excused" else "green"
        matrix.setdefault(result.case, {})[result.route] = plain(result.status, style)
    if not is_quiet():
        rows = [[plain(case), *(cells.get(route, Text()) for route in routes)] for case, cells in matrix.items()]
        show_table(["case", *routes], rows, left=len(routes) + 1)
    for result in report.failures:
        show_error(f"{result.case}, {result.route}: {result.detail}")
    counts = ", ".join(f"{count} {status}" for status, count in report.counts.most_common())
    tell(f"{len(matrix)} {'case' if len(matrix) == 1 else 'cases'}: {counts}.", "red" if report.failures else "green")


def _show_verification(verification: Verification) -> None:
    if verification.not_run and is_quiet():
        show_note(str(verification))
    tell(verification, "yellow" if verification.not_run else "green")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def _signature(metadata: Metadata) -> list[tuple[str, str]]:
    roles = (("input", metadata.inputs), ("output", metadata.outputs))
    return [(role, f"{name}: {tensor_type}") for role, types in roles for name, tensor_type in types.items()]


def _description(metadata: Metadata) -> list[tuple[str, str]]:
    facts = []
    if metadata.dialect:
        how_known = "as given" if "dialect" in metadata.options else "assumed; see --dialect"
        facts.append(("fork", f"{metadata.dialect} ({how_known})"))
    how = metadata.preprocessing
    facts.append(("photos", how.describe() if how else "not stated; see --mean, --scale and --channel-order"))
    if metadata.head:
        rule = metadata.nms
        limits = f" (conf {rule.conf:g}, iou {rule.iou:g}, max_det {rule.max_det})" if rule else ""
        facts.append(("head", metadata.head + limits))
    if metadata.random_weights:
        facts.append(("weights", "random"))
    if metadata.names:
        facts.append(("classes", f"{len(metadata.names)}: {_first(metadata.names, _MOST_NAMES_SHOWN)}"))
    elif metadata.head or metadata.class_count:
        facts.append(("classes", "no class names found, so results are numbered; see --names"))
    return facts


def _target(metadata: Metadata) -> list[tuple[str, str]]:
    if not (target := metadata.target):
        return []
    cpu = f"{target['cpu']} ({target['machine']})"
    device = f"{target['kind']} {target['arch']}" if "arch" in target else target["kind"]
    return [("target", cpu if device == "llvm" else f"{device}, with a host of {cpu}")]


def _provenance(metadata: Metadata) -> list[tuple[str, str]]:
    return [
        *(("source", f"{name} (SHA-256 {digest})") for name, digest in metadata.sources.items()),
        *_target(metadata),
        ("precision", metadata.precision),
        ("made by", metadata.producer),
    ]


def _first(words: Sequence[str], count: int) -> str:
    return ", ".join(words[:count]) + ", ..." * (len(words) > count)
