"""Which Darknet fork a cfg was written for, and which of its sections can be read at all."""

from collections.abc import Iterator

from convchain.errors import ConvchainError, did_you_mean
from convchain.importers.darknet.activations import ACTIVATIONS
from convchain.importers.darknet.cfg import Block
from convchain.importers.darknet.kinds import FOREIGN, KINDS, UNSUPPORTED
from convchain.importers.darknet.section import PICK_A_FORK


def check_sections(file: str, blocks: list[Block], dialect: str | None) -> None:
    """Refuse all the sections that cannot be converted, at once."""
    lines: dict[str, list[int]] = {}
    for block in blocks:
        if problem := _problem(block.name, dialect):
            lines.setdefault(problem, []).append(block.line)
    # What is unsupported but has a known layout matters only if an output depends on it.
    if any(_problem(block.name, dialect) and block.name not in UNSUPPORTED.keys() & KINDS.keys() for block in blocks):
        raise ConvchainError(
            "\n".join(f"{file}, line {', '.join(map(str, found[:10]))}: {problem}" for problem, found in lines.items())
        )


def evidence(blocks: list[Block], pjreddie: bool) -> Iterator[str]:
    """What the cfg has that only pjreddie's fork reads, or that only the others read."""
    for block in blocks:
        kind = KINDS[block.name]
        if kind.forks == ("pjreddie",) if pjreddie else "pjreddie" not in kind.forks:
            yield f"[{kind.name}] on line {block.line}"
        for entry in block.entries:
            activation = ACTIVATIONS.get(entry.value or "") if entry.key == "activation" else None
            if entry.key in (kind.pjreddie_keys if pjreddie else kind.modern_keys) or (
                not pjreddie and activation and not activation.in_pjreddie
            ):
                yield f"{entry.key}={entry.value} on line {entry.line}"


def check_could_be_pjreddie(file: str, blocks: list[Block], because: str) -> None:
    if modern := next(evidence(blocks, pjreddie=False), None):
        raise ConvchainError(
            f"{file}: only pjreddie's Darknet has {because}, and only the later forks have {modern}. "
            f"None computes both. Remove what the model's trainer ignored, or {PICK_A_FORK}."
        )


def check_keys_were_read(file: str, blocks: list[Block], weights: str) -> None:
    """For weights that a later fork wrote. It runs a cfg with pjreddie's keys too, and ignores them."""
    has_own_section = any(KINDS[block.name].forks == ("pjreddie",) for block in blocks)
    if not has_own_section and (key := next(evidence(blocks, pjreddie=True), None)):
        raise ConvchainError(
            f"{file}: only pjreddie's Darknet reads {key}, but {weights} was written by a later fork, which "
            f"ignores it. Remove the key, or {PICK_A_FORK}."
        )


def _problem(name: str, dialect: str | None) -> str | None:
    if name in UNSUPPORTED:
        return f"[{name}] {UNSUPPORTED[name]}"
    if name in FOREIGN:
        return f"[{name}] is a section of {FOREIGN[name]}, which convchain does not read."
    if name in ("net", "network"):
        return f"[{name}] may only be the first section."
    if name not in KINDS:
        return f"convchain does not know the section [{name[:80]}].{did_you_mean(name, KINDS)}"
    if dialect and dialect not in KINDS[name].forks:
        return f"the {dialect} fork has no [{name}]. Leave out --dialect, or name the fork that trained the model."
    return None
