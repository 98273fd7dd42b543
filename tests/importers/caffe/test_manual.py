"""The manual's table of layers is the importer's. `python -m tests.importers.caffe.test_manual` prints it."""

from pathlib import Path

from convchain.importers.caffe.kinds import KINDS, REFUSED

MANUAL = Path(__file__).parents[3] / "docs" / "caffe.md"


def table():
    kinds = sorted(KINDS.values(), key=lambda kind: (bool(kind.fork), kind.name.lower()))
    rows = [
        ("Type", "From", "Notes"),
        ("---",) * 3,
        *((f"`{kind.name}`", kind.fork or "BVLC", kind.build.__doc__) for kind in kinds),
        *((f"`{name}`", "", f"Refused: {reason}.") for name, reason in REFUSED.items()),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def test_the_manual_lists_every_layer():
    assert f"\n\n{table()}\n\n" in MANUAL.read_text(encoding="utf-8")


if __name__ == "__main__":
    print(table())
