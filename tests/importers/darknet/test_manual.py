"""The tables of docs/darknet.md come from the importer's own. Run this file to write them again."""

import re
from pathlib import Path

from convchain.importers.darknet.activations import ACTIVATIONS
from convchain.importers.darknet.cfg import MAX_COUNT
from convchain.importers.darknet.kinds import KINDS
from convchain.importers.files import MAX_LAYERS, MAX_TEXT_BYTES, MAX_WEIGHT_BYTES
from convchain.ir.graph import MAX_TENSOR_ELEMENTS
from convchain.options import DIALECTS

PAGE = Path(__file__).parents[3] / "docs/darknet.md"


def listed(words, form="`{}`"):
    return ", ".join(map(form.format, words))


def sections():
    yield "Section", "Forks", "Keys", "Meaning"
    for kind in sorted(set(KINDS.values()), key=lambda kind: kind.name.lower()):
        marks = dict.fromkeys(kind.modern_keys, "†") | dict.fromkeys(kind.pjreddie_keys, "‡")
        keys = ", ".join(f"`{key}`{marks.get(key, '')}" for key in kind.all_keys)
        forks = "all" if kind.forks == DIALECTS else listed(kind.forks)
        yield listed([kind.name, *kind.aliases], "`[{}]`"), forks, keys, kind.build.__doc__


def activations():
    yield "Activations", "Forks", "Sections"
    groups = {}
    for name, activation in ACTIVATIONS.items():
        groups.setdefault((activation.in_pjreddie, activation.only_in), []).append(name)
    for (in_pjreddie, only_in), names in groups.items():
        yield listed(names), "all" if in_pjreddie else "`alexeyab`, `hank`", listed(only_in, "`[{}]`") or "all"


def limits():
    yield "Limit", "Value"
    yield "A cfg, names or tree file", f"{MAX_TEXT_BYTES >> 20} MiB"
    yield "The weights", f"{MAX_WEIGHT_BYTES >> 30} GiB"
    yield "Layers", f"{MAX_LAYERS:,}"
    yield "Channels, classes or anchors", f"{MAX_COUNT:,}"
    yield "Elements of one tensor", f"{MAX_TENSOR_ELEMENTS:,}"


def with_current_tables(text):
    for table in (sections, activations, limits):
        header, *rows = table()
        lines = "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
        text, count = re.subn(rf"(?s)(?<=<!-- {table.__name__} -->\n).*?(?=<!-- end -->)", lines, text, count=1)
        assert count == 1
    return text


def test_the_tables_are_current():
    text = PAGE.read_text(encoding="utf-8")
    assert text == with_current_tables(text), f"run: python {__file__}"


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
