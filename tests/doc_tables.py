"""The manual's tables that come from the importers' own. `python -m tests.doc_tables` writes them again."""

import re

from convchain.importers.caffe import kinds as caffe
from convchain.importers.caffe.unsupported import REFUSED
from convchain.importers.darknet import kinds as darknet
from convchain.importers.darknet.activations import ACTIVATIONS
from convchain.options import DIALECTS
from tests.support import ROOT


def listed(words, form="`{}`"):
    return ", ".join(map(form.format, words))


def sections():
    yield "Section", "Forks", "Keys", "Meaning"
    for kind in sorted(set(darknet.KINDS.values()), key=lambda kind: kind.name.lower()):
        marks = dict.fromkeys(kind.modern_keys, "†") | dict.fromkeys(kind.pjreddie_keys, "‡")
        keys = ", ".join(f"`{key}`{marks.get(key, '')}" for key in kind.all_keys)
        forks = "all" if kind.forks == DIALECTS else listed(kind.forks).replace(listed(darknet.DARKNET), "Darknet's")
        yield listed([kind.name, *kind.aliases], "`[{}]`"), forks, keys, kind.build.__doc__


def activations():
    yield "Activations", "Forks", "Sections"
    groups = {}
    for name, activation in ACTIVATIONS.items():
        groups.setdefault((activation.in_pjreddie, activation.only_in), []).append(name)
    for (in_pjreddie, only_in), names in groups.items():
        yield listed(names), "Darknet's" if in_pjreddie else "`alexeyab`, `hank`", listed(only_in, "`[{}]`") or "all"


def layers():
    yield "Type", "From", "Notes"
    for kind in sorted(caffe.KINDS.values(), key=lambda kind: (bool(kind.fork), kind.name.lower())):
        yield f"`{kind.name}`", kind.fork or "BVLC", kind.build.__doc__
    for name, reason in REFUSED.items():
        yield f"`{name}`", "", f"Refused: {reason}."


TABLES = {ROOT / "docs/darknet.md": [sections, activations], ROOT / "docs/caffe.md": [layers]}


def with_current_tables(page):
    text = page.read_text(encoding="utf-8")
    for table in TABLES[page]:
        header, *rows = table()
        lines = "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
        text, count = re.subn(rf"(?s)(?<=<!-- {table.__name__} -->\n).*?(?=<!-- end -->)", lines, text, count=1)
        assert count == 1
    return text


if __name__ == "__main__":
    for page in TABLES:
        page.write_text(with_current_tables(page), encoding="utf-8")
