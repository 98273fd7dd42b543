"""What a verification finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from convchain.artifact.precisions import SNR_SHORTFALL
from convchain.errors import ConvchainError
from convchain.ir import Node
from convchain.ir.signature import Arrays


@dataclass(frozen=True)
class Verification:
    errors: Mapping[str, float] = field(default_factory=dict)  # the largest for each output
    tolerance: float = 0.0
    ties: int = 0  # values left out of `errors`, because rounding alone can flip them
    not_run: str | None = None  # why the outputs could not be checked
    remedy: Literal["machine", "input"] | None = None  # another of which would allow the check
    checked: tuple[str, ...] = ()  # what was checked besides the outputs
    unchecked: tuple[str, ...] = ()  # what was not, each with its reason
    reference: str = "the reference"  # what gave the expected outputs

    def __str__(self) -> str:
        errors = ", ".join(f"{name} {error:.1e}" for name, error in self.errors.items())
        ties = f"; near ties make {self.ties:,} of the values differ" if self.ties else ""
        verdict = f"Verified against {self.reference}. Largest error: {errors} (limit {self.tolerance:.0e}){ties}."
        lines = [f"Not verified: {self.not_run}." if self.not_run else verdict]
        if self.checked:
            lines.append(f"{'Checked only' if self.not_run else 'Also checked'}: {'; '.join(self.checked)}.")
        return "\n".join(lines + [f"Not checked: {what}." for what in self.unchecked])


@dataclass(frozen=True)
class Calibration:
    """Which layers run in int8, and how accurate that is on photos that played no part in the choice."""

    int8_layers: int
    layers: int  # with weights
    others: tuple[str, ...]  # the layers that are not: in fp32, or in a module also in int16
    share_of_work: float  # of the multiply-adds, in int8
    snr: float  # in dB: the last layers' variance over their squared error against fp32
    min_snr: float  # the budget
    source: Path  # of the photos
    calibrated_on: int
    held_out: int
    left_out: str  # how many photos were unsuitable, and why
    is_modelled: bool = False  # whether `snr` is that of a model of the int8 layers, which leaves out a module's int16

    def checked(self) -> Coverage:
        """Refuses an error far beyond the budget."""
        if self.snr < (limit := self.min_snr - SNR_SHORTFALL):
            culprit, remedy = "int8", "Give --calibrate more photos, all like those that the model will see"
            if not self.int8_layers:
                culprit, remedy = "even int16", "Lower --min-snr"
            raise ConvchainError(
                f"Verification failed: on the {self.held_out} photos held out, {culprit} leaves {self.snr:.1f} dB "
                f"against fp32 (limit {limit:g}). Nothing was written. {remedy}, or use --precision fp32."
            )
        where = ", in a model of its int8 layers alone" * self.is_modelled
        return Coverage([f"at least {limit:g} dB against fp32 on the photos held out{where}"])


@dataclass
class Coverage:
    """Gathers a Verification's `checked` and `unchecked`, from checks that each run on several samples."""

    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    def added_to(self, found: Verification) -> Verification:
        checked = tuple(dict.fromkeys([*found.checked, *self.checked]))
        unchecked = tuple(dict.fromkeys([*found.unchecked, *self.unchecked]))
        return replace(found, checked=checked, unchecked=unchecked)


class Mismatch(ConvchainError):
    """The artifact gives other numbers. `finding` describes the first of the `nodes` that differ on `inputs`."""

    def __init__(self, finding: str, nodes: Sequence[Node], inputs: Arrays, cause: str = "") -> None:
        super().__init__(f"Verification failed: {finding}. {cause}".rstrip())
        self.finding, self.nodes, self.inputs = finding, nodes, inputs
        self.cause = cause  # in sentences, if it is known without a search through the layers


def off_by(error: float, tolerance: float) -> str:
    if np.isinf(error):
        return "differs from the reference in where it is NaN"
    return f"is off by {error:.1e} of its scale (limit {tolerance:.0e})"
