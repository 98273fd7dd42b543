"""Refuses a weights file whose length does not fit the cfg, and tells why it may not."""

from itertools import pairwise
from pathlib import Path

from convchain.errors import ConvchainError
from convchain.importers.darknet.network import Network
from convchain.importers.darknet.weights import ByteCounter, Header
from convchain.ir.dims import volume

_SMALLEST_LAYER = 8  # bytes: a bias and a kernel
_CUT_INSTEAD = "Use the whole cfg that trained it, and choose layers with --outputs."


def check_surplus(path: Path, size: int, header: Header, net: Network, counter: ByteCounter, allowed: bool) -> int:
    """The number of bytes after the last layer, for a file of `size` bytes that does not fit exactly."""
    stored = size - header.size(net.dialect)
    surplus = stored - counter.size
    _check_implicit_was_saved(path, net, counter, -surplus)
    classes, per_class = _class_cost(net, counter)
    fitting = max(classes + surplus // per_class, 0) if per_class and surplus % per_class == 0 else 0
    start_is_certain = header.apparent_size == header.size(net.dialect)
    # Weights for more classes would be misread from the scoring layer on, so they never count as extra.
    scores_classes = bool(net.heads) or any(cfg.block.name in ("softmax", "soft") for cfg in net.sections)
    if surplus > 0 and allowed and not (fitting and scores_classes):
        if start_is_certain:
            return surplus
        fitting = 0

    message = f"{path} holds {max(stored, 0):,} bytes of weights, but the cfg needs {counter.size:,}: "
    if surplus < 0:
        message += f"the file ends in {next((origin for end, origin in counter.ends if end > stored), 'the header')}. "
    else:
        message += f"{surplus:,} are left over. "
    if fitting:
        message += f"It would fit {fitting} classes, where the cfg has {classes}. Use the cfg that trained it."
    elif surplus < 0:
        message += "The download is incomplete, or the file is a backbone only or is for another cfg."
    elif not start_is_certain:
        message += f"Its header may not be as long as its version says, and only an exact fit can tell. {_CUT_INSTEAD}"
    elif surplus % 4 or surplus < _SMALLEST_LAYER:
        message += "No layers have that size. The file is damaged, or is for another cfg."
    else:
        message += (
            "Use the cfg that trained it. If this is that cfg, cut down to its first layers and otherwise "
            "unchanged, pass --allow-extra-weights."
        )
    raise ConvchainError(message)


def _check_implicit_was_saved(path: Path, net: Network, counter: ByteCounter, missing: int) -> None:
    sizes = zip(net.sections, _stored_by_layer(counter), strict=True)
    if missing and missing == sum(size for cfg, size in sizes if cfg.block.name.startswith("implicit_")):
        raise ConvchainError(
            f"{path} lacks the trained values of [implicit_add] and [implicit_mul], because YOLOR's save_weights "
            "writes only convolutions. In its loop over the layers, also write those sections with "
            "module.implicit.data.cpu().numpy().tofile(f), and convert the checkpoint again."
        )


def _stored_by_layer(counter: ByteCounter) -> list[int]:
    return [end - start for start, end in pairwise([0, *(end for end, _ in counter.ends)])]


def _class_cost(net: Network, counter: ByteCounter) -> tuple[int, int]:
    """How many classes there are, and how many bytes one more would add to the layers that score them."""
    stored = _stored_by_layer(counter)

    def per_channel(index: int) -> int:
        return stored[index] // net.nominal(net.layers[index].shape[1])

    if net.heads:
        cost = sum(head.inputs_per_class * per_channel(head.index - 1) for head in net.heads if head.index)
        return net.nominal(net.heads[0].scores.shape[2]), cost
    classes = net.nominal(volume(net.output.shape[1:]))
    last = max((index for index, size in enumerate(stored) if size), default=0)
    return classes, per_channel(last) if net.layers[last].shape[1] == classes else 0
