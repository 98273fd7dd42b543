"""The benchmarks stand without the tests, and the manual quotes their results."""

import ast
import csv

import pytest

from benchmarks import cpu
from tests.support import ROOT


@pytest.mark.parametrize("script", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda script: script.name)
def test_a_benchmark_imports_no_tests(script):
    nodes = list(ast.walk(ast.parse(script.read_text(encoding="utf-8"))))
    modules = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert [module for module in modules if module.partition(".")[0] in ("tests", "pytest")] == []


def test_the_manual_summarises_the_stored_results():
    rows = list(csv.DictReader((ROOT / "benchmarks/cpu_results.csv").read_text(encoding="utf-8").splitlines()))
    engines = dict.fromkeys(cpu.ENGINES["fp32"], cpu.Result(ms=1.0, decibels=100))
    assert list(rows[0]) == list(cpu.row_of("model", "family", engines, with_errors=False))
    assert cpu.summary(rows) in (ROOT / "docs/performance.md").read_text(encoding="utf-8")
