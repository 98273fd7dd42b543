"""`convchain zoo`: regression runs over a folder of models with recorded results."""

from convchain.zoo.report import Report, Result
from convchain.zoo.running import run

__all__ = ["Report", "Result", "run"]
