"""Checks that an artifact computes what the NumPy reference computes."""

from convchain.verification.checking import verify
from convchain.verification.outputs import TOLERANCES, Run
from convchain.verification.results import Mismatch, Verification
from convchain.verification.samples import Sample, extreme_samples, seeded_samples

__all__ = ["TOLERANCES", "Mismatch", "Run", "Sample", "Verification", "extreme_samples", "seeded_samples", "verify"]
