"""Checks that an artifact computes what the NumPy reference computes."""

from convchain.verify.checking import verify
from convchain.verify.outputs import TOLERANCES, Run
from convchain.verify.results import Mismatch, Verification
from convchain.verify.samples import Sample, extreme_samples, seeded_samples

__all__ = ["TOLERANCES", "Mismatch", "Run", "Sample", "Verification", "extreme_samples", "seeded_samples", "verify"]
