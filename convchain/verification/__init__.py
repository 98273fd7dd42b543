"""Checks that an artifact computes what the NumPy reference computes."""

from convchain.verification.checking import verify
from convchain.verification.outputs import Run
from convchain.verification.results import Mismatch, Verification
from convchain.verification.samples import Rewritten, Sample, extreme_samples, seeded_samples

__all__ = ["Mismatch", "Rewritten", "Run", "Sample", "Verification", "extreme_samples", "seeded_samples", "verify"]
