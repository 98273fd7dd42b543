"""Checks that an artifact computes what the NumPy reference computes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from convchain.errors import ConvchainError
from convchain.ir import Graph, Node, ops, reference
from convchain.ir.samples import sample_inputs
from convchain.ir.signature import Arrays
from convchain.metadata import Metadata

# The largest error allowed, as a share of the output's scale.
TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2}
# Runtimes approximate sigmoid and tanh to about 1e-7, so no output is judged on a finer scale than this.
_SMALLEST_SCALE = 1e-3
# Trained detectors find nothing in mild noise. Harsher noise makes them see things.
_CONTRASTS = (1, 4, 16, 64)


@dataclass(frozen=True)
class Verification:
    errors: Mapping[str, float] = field(default_factory=dict)  # the largest for each output
    tolerance: float = 0.0
    ties: int = 0  # values left out of `errors`, because rounding alone can flip them
    not_run: str | None = None  # why nothing could be checked

    def __str__(self) -> str:
        if self.not_run:
            return f"Not verified: {self.not_run}."
        errors = ", ".join(f"{name} {error:.1e}" for name, error in self.errors.items())
        ties = f"; {self.ties:,} values hang on near ties and differ" if self.ties else ""
        return f"Verified against the reference. Largest error: {errors} (limit {self.tolerance:.0e}){ties}."


def verify(graph: Graph, metadata: Metadata, run: Callable[[Arrays], Arrays]) -> Verification:
    """Raises ConvchainError if `run` disagrees with `graph` on a seeded input."""
    tolerance = TOLERANCES[metadata.precision]
    inputs, expected = _telling_sample(graph, metadata)
    errors = _errors(run(inputs), expected, metadata, inputs)
    wrong = {name: np.count_nonzero(error > tolerance) for name, error in errors.items()}
    unstable = dict.fromkeys(wrong, 0)
    if any(wrong.values()) and any(node.op.discontinuous for node in graph.nodes):
        for sign in (1, -1):
            shaken = reference.run(graph, inputs, _shake(sign * tolerance / 10))
            for name, error in _errors(shaken, expected, metadata, inputs).items():
                unstable[name] = max(unstable[name], int(np.count_nonzero(error > tolerance)))

    for name, error in errors.items():
        if wrong[name] > unstable[name]:
            remedy = "Use --precision fp32" if metadata.precision == "fp16" else "Please report this model"
            raise ConvchainError(
                f"Verification failed: output {name!r} is off by {error.max():.1e} of its scale "
                f"(limit {tolerance:.0e}), so nothing was written. {remedy}, or pass --no-verify to keep the file."
            )
    if any(wrong[name] and 2 * unstable[name] > error.size for name, error in errors.items()):
        return Verification(not_run="the network has steps, and rounding alone changes most of its output")
    if not _is_telling(expected, metadata):
        return Verification(not_run="the network gives nothing to compare on seeded inputs")
    largest = {name: float(error.max(where=error <= tolerance, initial=0)) for name, error in errors.items()}
    return Verification(largest, tolerance, ties=int(sum(wrong.values())))


def _telling_sample(graph: Graph, metadata: Metadata) -> tuple[Arrays, Arrays]:
    sample = sample_inputs(graph, metadata.default_sizes)
    for contrast in _CONTRASTS:
        inputs = {name: _as_photo(x, contrast, metadata) for name, x in sample.items()}
        expected = reference.run(graph, inputs)
        if _is_telling(expected, metadata):
            break
    return inputs, expected


def _as_photo(x: np.ndarray, contrast: float, metadata: Metadata) -> np.ndarray:
    if x.dtype.kind != "f":
        return x
    how, values = metadata.preprocessing, (x - 0.5) * contrast + 0.5
    if how and x.ndim == 4 and len(metadata.inputs) == 1:
        values = (values * 255 - np.array(how.mean)[:, None, None]) * np.array(how.scale)[:, None, None]
    return np.asarray(values, x.dtype)


def _is_telling(outputs: Arrays, metadata: Metadata) -> bool:
    blank = -1 if metadata.head == "ssd" else 0
    values = [y[..., 1:] if metadata.head == "ssd" else y for y in outputs.values()]
    return any((np.isfinite(y) & (y != blank)).any() for y in values)


def _shake(strength: float) -> reference.Observer:
    """Noise like rounding, but stronger. Opposite strengths push each near tie both ways."""
    rng = np.random.default_rng(0)

    def observe(node: Node, value: np.ndarray) -> np.ndarray:
        if not isinstance(node.op, ops.Linear | ops.MatMul | ops.Exp | ops.Sigmoid | ops.Softmax):
            return value
        noise = rng.uniform(-1, 1, value.shape) * strength * np.abs(value).mean()
        return (value + noise).astype(value.dtype)

    return observe


def _errors(got: Arrays, expected: Arrays, metadata: Metadata, inputs: Arrays) -> Arrays:
    """Each value's error, as a share of the scale that suits it."""
    side = max(next(iter(inputs.values())).shape[2:], default=1) if inputs else 1
    errors = {}
    for name, want in expected.items():
        if (got[name].shape, got[name].dtype) != (want.shape, want.dtype):
            raise ConvchainError(
                f"Verification failed: output {name!r} is {got[name].dtype}{list(got[name].shape)}, "
                f"not {want.dtype}{list(want.shape)}. Please report this model."
            )
        have, want = got[name].astype("f8"), want.astype("f8")
        if metadata.head == "nms":
            units = np.array([side] * 4 + [1, 1])
            errors[name] = np.concatenate([_rows(*pair) for pair in zip(have / units, want / units, strict=True)])
        elif metadata.head == "ssd":
            errors[name] = _rows(have[0, 0], want[0, 0])
        elif metadata.head == "packed":
            boxes = _each(have[:, :4] / side, want[:, :4] / side)
            errors[name] = np.concatenate([boxes, _overall(have[:, 4:], want[:, 4:])], axis=1)
        else:
            errors[name] = (_each if (metadata.head, name) == ("boxes", "boxes") else _overall)(have, want)
    return errors


def _difference(got: np.ndarray, want: np.ndarray, scale: np.ndarray | float) -> np.ndarray:
    """Infinite where only one of the two is finite."""
    with np.errstate(invalid="ignore"):
        error = np.abs(got - want) / scale
    return np.where(
        np.isfinite(got) & np.isfinite(want), error, np.where(np.isfinite(got) | np.isfinite(want), np.inf, 0)
    )


def _overall(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    return _difference(got, want, np.abs(want).max(where=np.isfinite(want), initial=_SMALLEST_SCALE))


def _each(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """For boxes, where one huge value must not hide errors in the others."""
    return _difference(got, want, 1 + np.abs(want))


def _rows(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """For detections, where near ties may come in any order: each row's error against its closest match."""

    def unmatched(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        others = np.unique(others, axis=0)
        return np.array([_each(others, row).max(axis=1).min() for row in rows])

    return np.concatenate([unmatched(want, got), unmatched(got, want)])
