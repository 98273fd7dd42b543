"""The results of a run, and their forms for other programs."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal
from xml.etree import ElementTree

REPORT_VERSION = 1

Status = Literal["right", "excused", "recorded", "kept", "wrong", "refused", "crashed"]
_JUNIT_TAGS = {"wrong": "failure", "refused": "failure", "crashed": "error", "excused": "skipped", "kept": "skipped"}


@dataclass(frozen=True)
class Verdict:
    status: Status
    detail: str = ""
    error: float | None = None  # the largest, as a share of the output's scale


@dataclass(frozen=True)
class Result:
    case: str  # its folder, from the one that was given
    route: str
    status: Status
    detail: str
    error: float | None
    seconds: float

    @property
    def failed(self) -> bool:
        return self.status in ("wrong", "refused", "crashed")


@dataclass(frozen=True)
class Report:
    results: Sequence[Result]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.failed]

    @property
    def counts(self) -> Counter[str]:
        return Counter(result.status for result in self.results)

    def to_json(self) -> str:
        results = [asdict(result) for result in self.results]
        return json.dumps({"format_version": REPORT_VERSION, "counts": self.counts, "results": results}, indent=2)

    def to_junit(self) -> str:
        tags = Counter(_JUNIT_TAGS.get(result.status) for result in self.results)
        root = ElementTree.Element("testsuites")
        totals = {"failures": tags["failure"], "errors": tags["error"], "skipped": tags["skipped"]}
        attributes = {"name": "convchain zoo", "tests": len(self.results), **totals}
        suite = ElementTree.SubElement(root, "testsuite", {key: str(value) for key, value in attributes.items()})
        for result in self.results:
            case = ElementTree.SubElement(
                suite, "testcase", classname=_for_xml(result.case), name=result.route, time=f"{result.seconds:.3f}"
            )
            if tag := _JUNIT_TAGS.get(result.status):
                ElementTree.SubElement(case, tag, type=result.status, message=_for_xml(result.detail))
        ElementTree.indent(root)
        return ElementTree.tostring(root, "utf-8", xml_declaration=True).decode()


def _for_xml(text: str) -> str:
    """XML has no way to write these characters."""
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)
