"""docs/tvm.md keeps up with the package."""

import re

from tests.support import ROOT

PACKAGE = ROOT / "convchain/emit/tvm"


def test_the_manual_names_each_file_where_it_lies():
    named = set(re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/tvm.md").read_text(encoding="utf-8")))
    elsewhere = {name for name in named if (ROOT / name).exists()}
    files = [path for path in PACKAGE.rglob("*.py") if path.stem != "__init__" and path.parent.name != "cuda"]
    assert named - elsewhere == {path.relative_to(PACKAGE).as_posix() for path in files}
