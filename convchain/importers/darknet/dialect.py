"""Which Darknet fork a cfg was written for, and which of its sections can be read at all."""

from collections.abc import Collection, Iterator

from convchain.errors import ConvchainError, did_you_mean
from convchain.importers.darknet.activations import ACTIVATIONS, pytorch_activations
from convchain.importers.darknet.cfg import Block
from convchain.importers.darknet.kinds import FOREIGN, KINDS, UNSUPPORTED, YOLOR
from convchain.importers.darknet.section import PICK_A_FORK, without_comment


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


def inferred(file: str, blocks: list[Block]) -> str | None:
    """The dialect that the cfg alone points to, if any."""
    if _is_yolor(file, blocks):
        return "yolor"
    _check_sowson_reads(file, blocks)
    if sign := next(evidence(blocks, pjreddie=True), None):
        _check_could_be_pjreddie(file, blocks, sign)
        return "pjreddie"
    # The forks pad an xnor layer differently, so here it matters that bin_output and the like rule pjreddie's out.
    has_xnor = any(entry.key == "xnor" for block in blocks for entry in block.entries)
    return "alexeyab" if has_xnor and any(evidence(blocks, pjreddie=False)) else None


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


def _check_could_be_pjreddie(file: str, blocks: list[Block], because: str) -> None:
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


def _is_yolor(file: str, blocks: list[Block]) -> bool:
    sections = (f"[{block.name}] on line {block.line}" for block in blocks if KINDS[block.name].forks == YOLOR)
    silus = (f"silu on line {line}" for block in blocks for name, line in _activations(block) if name == "silu")
    section, silu = next(sections, None), next(silus, None)
    lacking = next(_beyond_yolor(blocks), None)
    # Without a head, another trainer's silu is still swish. With one, the boxes depend on the trainer.
    if lacking and (section or (silu and any(block.name == "yolo" for block in blocks))):
        otherwise = "" if section else " For Darknet's rules, write swish in place of silu."
        raise ConvchainError(
            f"{file}: {section or silu} is a sign of YOLOR's PyTorch code, but that does not read {lacking}. "
            f"If it trained the model unchanged, pass --dialect yolor.{otherwise}"
        )
    return bool(section or silu) and not lacking


def _beyond_yolor(blocks: list[Block]) -> Iterator[str]:
    for block in blocks:
        kind = KINDS[block.name]
        if "yolor" not in kind.forks:
            yield f"[{kind.name}] on line {block.line}"
        yield from _stated(block, set(kind.all_keys) - set(kind.pytorch_keys))
        for name, line in _activations(block):
            if name in ACTIVATIONS and name not in pytorch_activations("yolor", block.name):
                yield f"activation={name} on line {line}"


def _check_sowson_reads(file: str, blocks: list[Block]) -> None:
    """sowson's fork is pjreddie's with AlexeyAB's mish, grouped routes and head, which it calls [yolo4]."""
    if any(block.name == "yolo4" for block in blocks):
        others = (block for block in blocks if block.name not in ("yolo4", "route"))
        if key := next((key for block in others for key in _stated(block, KINDS[block.name].modern_keys)), None):
            raise ConvchainError(
                f"{file}: [yolo4] is of sowson's fork, which ignores {key}. Remove the key if that fork trained the "
                "model, or pass --dialect alexeyab if AlexeyAB's did."
            )


def _stated(block: Block, keys: Collection[str]) -> list[str]:
    return [f"{entry.key}={entry.value} on line {entry.line}" for entry in block.entries if entry.key in keys]


def _activations(block: Block) -> list[tuple[str, int]]:
    """With their lines."""
    return [(without_comment(x.value or "").lower(), x.line) for x in block.entries if x.key == "activation"]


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
