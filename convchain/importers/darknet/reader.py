"""Reads a cfg twice: once to learn what it needs of the weights file, and once with the weights."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from convchain.errors import ConvchainError, file_errors
from convchain.importers.darknet.builder import Built, build
from convchain.importers.darknet.cfg import Block, parse
from convchain.importers.darknet.dialect import check_keys_were_read, check_sections, evidence, inferred
from convchain.importers.darknet.lengths import check_surplus
from convchain.importers.darknet.network import Network, StridedShortcut
from convchain.importers.darknet.outputs import check_defined, imported
from convchain.importers.darknet.section import PICK_A_FORK
from convchain.importers.darknet.weights import ByteCounter, Header, WeightsFile
from convchain.importers.files import MAX_WEIGHT_BYTES, checked_size, find_weights, missing_weights
from convchain.importers.imported import Imported, Note
from convchain.importers.random_weights import RandomWeights
from convchain.options import Options

WEIGHTS_SUFFIX = ".weights"

_REPORTED = {"pjreddie": "pjreddie's Darknet", "yolor": "YOLOR's PyTorch code"}  # if they are inferred


def read(path: Path, options: Options) -> Imported:
    blocks, notes = parse(path)
    check_sections(path.name, blocks[1:], options.dialect)
    unweighted, counter = _first_dry_run(path, blocks, options)
    check_defined(unweighted, options.outputs)
    weights = find_weights(path, WEIGHTS_SUFFIX, options)
    if weights:
        built = _with_weights(path, blocks, options, unweighted, counter, weights)
    elif options.random_weights or not counter.size:
        options.refuse("allow_extra_weights", because="there is no weights file")
        built = build(path, blocks, options, unweighted.dialect, RandomWeights(), Header())
    else:
        raise missing_weights(path, WEIGHTS_SUFFIX)
    if (dialect := built.net.dialect) in _REPORTED and not options.dialect:
        notes.append(
            Note(path.name, f"the model has the signs of {_REPORTED[dialect]}", f"read as --dialect {dialect}")
        )
    if built.net.has_silu:
        notes.append(Note(path.name, "silu is PyTorch's name, which Darknet would run as relu", "read as swish"))
    files = [path, *([weights] if weights else []), *built.net.files]
    return imported(built, options, files, notes + built.notes)


def _dry_run(path: Path, blocks: list[Block], options: Options, dialect: str | None) -> tuple[Network, ByteCounter]:
    """The network without its weights."""
    counter = ByteCounter()
    return build(path, blocks, options, dialect, counter, Header()).net, counter


def _first_dry_run(path: Path, blocks: list[Block], options: Options) -> tuple[Network, ByteCounter]:
    """In the dialect that the user gave, or that the cfg alone points to."""
    try:
        return _dry_run(path, blocks, options, options.dialect or inferred(path.name, blocks[1:]))
    except StridedShortcut:
        return _dry_run(path, blocks, options, "alexeyab" if any(evidence(blocks[1:], pjreddie=False)) else "pjreddie")


def _with_weights(
    path: Path, blocks: list[Block], options: Options, unweighted: Network, counter: ByteCounter, weights: Path
) -> Built:
    size = checked_size(weights, MAX_WEIGHT_BYTES)
    with file_errors("read", weights), weights.open("rb") as file:
        header = Header.read(file, weights)
        if unweighted.is_pjreddie and not options.dialect and header.is_modern:
            check_keys_were_read(path.name, blocks[1:], weights.name)
            if not any(evidence(blocks[1:], pjreddie=True)):  # the only sign was a strided shortcut
                unweighted, counter = _dry_run(path, blocks, options, "alexeyab")

        # The forks differ in the header's length and in what [batchnorm] stores. The file's size settles both.
        needs = {unweighted.dialect: counter.size}
        fits = size == header.size(unweighted.dialect) + counter.size
        if not (fits or unweighted.dialect or any(evidence(blocks[1:], pjreddie=False))):
            needs["pjreddie"] = _dry_run(path, blocks, options, "pjreddie")[1].size
        layouts = [(fork, header.size(fork)) for fork in needs] + [(fork, header.apparent_size) for fork in needs]
        exact = next(((fork, start) for fork, start in layouts if start + needs[fork] == size), None)
        dialect, start = exact or layouts[0]

        notes = []
        if not exact:
            _check_input_size(path, blocks, options, unweighted, counter)
            _check_forks_agree(weights, size, header, needs, options)
            surplus = check_surplus(weights, size, header, unweighted, counter, options.allow_extra_weights)
            notes.append(Note(weights.name, f"{surplus:,} bytes follow the last layer", "ignored"))
        elif start != header.size(dialect):
            finding = f"its version implies a header of {header.size(dialect)} bytes, but only one of {start} fits"
            notes.append(Note(weights.name, finding, "read that way"))
        file.seek(start)
        built = build(path, blocks, options, dialect, WeightsFile(file, weights), header)
    return replace(built, notes=built.notes + notes)


def _check_input_size(
    path: Path, blocks: list[Block], options: Options, unweighted: Network, counter: ByteCounter
) -> None:
    """For weights that do not fit: is it because an option changed the input's size?"""
    as_written = counter
    if options.size or options.input_shapes:
        with suppress(ConvchainError):
            _, as_written = _dry_run(path, blocks, replace(options, size=None, input_shapes={}), unweighted.dialect)
    if as_written.size != counter.size:
        options.refuse("size", "input_shapes", because="the weights of [connected] or [local] fit one input size")


def _check_forks_agree(
    weights: Path, size: int, header: Header, needs: dict[str | None, int], options: Options
) -> None:
    """`needs` has the bytes of weights that each possible fork would read."""
    ends = {header.size(fork) + needed for fork, needed in needs.items()}
    if options.allow_extra_weights and len(ends) > 1 and min(ends) < size and not header.is_modern:
        raise ConvchainError(
            f"{weights}: the forks lay out this model's weights differently, and with "
            f"--allow-extra-weights the file's size cannot tell them apart; {PICK_A_FORK}."
        )
