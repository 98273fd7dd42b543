"""Class hierarchies, as in YOLO9000."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from convchain.importers.darknet.network import Network
from convchain.importers.darknet.section import Section
from convchain.importers.files import first_file, read_text
from convchain.ir import Dim, Node, ops
from convchain.ir.build import concat, narrow, pad_axis, reshape, take

_NEVER_WINS = -1e30


@dataclass(frozen=True)
class Tree:
    parents: tuple[int, ...]  # -1 for a root

    @property
    def groups(self) -> list[list[int]]:
        """Runs of consecutive siblings."""
        return [list(run) for _, run in groupby(range(len(self.parents)), key=self.parents.__getitem__)]

    def softmax(self, x: Node) -> Node:
        """A softmax within each group along the last axis.

        Groups are padded to a power of two, so that thousands of them need only a few ops.
        """
        count, outer = len(self.parents), x.shape[:-1]
        buckets: dict[int, list[int]] = {}
        for group in self.groups:
            width = 1 << (len(group) - 1).bit_length()
            buckets.setdefault(width, []).extend(group + [count] * (width - len(group)))
        padded = pad_axis(x, -1, 0, 1, _NEVER_WINS)
        parts = []
        for width, members in buckets.items():
            groups = reshape(take(padded, -1, members), *outer, len(members) // width, width)
            parts.append(reshape(ops.Softmax(x.rank)(groups), *outer, len(members)))
        order = np.concatenate(list(buckets.values()))
        return take(concat(parts, -1), -1, np.argsort(order)[:count])

    def path_products(self, x: Node) -> Node:
        """Each class's value times those of all its ancestors. Every round doubles the distance covered."""
        count = len(self.parents)
        above = np.array([*self.parents, -1]) % (count + 1)
        x = pad_axis(x, -1, 0, 1, 1.0)
        while (above != count).any():
            x, above = x * take(x, -1, above), above[above]
        return narrow(x, -1, 0, count)


def read_tree(cfg: Section, net: Network, classes: Dim) -> Tree:
    """Darknet looks in its working folder, which is usually the cfg's or the one above `cfg/`."""
    name = cfg.path("tree").replace("\\", "/")
    places = [net.folder / name, net.folder.resolve().parent / name, net.folder / name.rpartition("/")[2]]
    path = first_file(places, name)
    if path is None:
        raise cfg.error("tree", f"there is no tree file {places[0]}. Put it there, or beside the cfg.")
    net.files.append(path)
    parents = []
    for index, line in enumerate(read_text(path, "tree file").rstrip().split("\n")):
        parent = [*line.split(), "", ""][1]
        if not (parent == "-1" or (parent.isdecimal() and len(parent) < 10 and int(parent) < index)):
            raise cfg.error("tree", f"{path}, line {index + 1}, must hold a name and -1 or an earlier class's number.")
        parents.append(int(parent))
    if len(parents) != classes:
        raise cfg.error("tree", f"{path} lists {len(parents)} classes, but the layer has {classes}.")
    return Tree(tuple(parents))
