"""`convchain eval`: the accuracy of sources and artifacts on labelled photos, side by side."""

from convchain.tools.evaluation.evaluating import evaluate
from convchain.tools.evaluation.results import ClassifierResult, DetectorResult, Evaluation

__all__ = ["ClassifierResult", "DetectorResult", "Evaluation", "evaluate"]
