"""`convchain zoo`: regression runs over a folder of models with recorded results."""

from convchain.zoo.report import Report, Result
from convchain.zoo.running import DEFAULT_ROUTES, run

__all__ = ["DEFAULT_ROUTES", "Report", "Result", "run"]
