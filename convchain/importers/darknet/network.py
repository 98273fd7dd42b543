"""The state of a network while its sections are read in order."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from convchain.artifact.decoding import Decoding
from convchain.errors import ConvchainError
from convchain.importers.darknet.kinds import PYTORCH
from convchain.importers.darknet.section import PICK_A_FORK, Section
from convchain.importers.darknet.weights import Header, Weights
from convchain.ir import Dim, Node, ops
from convchain.ir.dims import substitute


class StridedShortcut(ConvchainError):
    """A shortcut joins maps of different sizes, and the fork is not settled yet."""


@dataclass(frozen=True)
class Head:
    section: Section
    raw: Node
    boxes: Node  # [N, A, 4]: centre x, centre y, width, height as fractions of the input
    scores: Node  # [N, A, classes]
    inputs_per_class: int  # how many more channels or outputs the layer before needs for each class
    index: int  # of its layer
    decoding: Decoding
    distance_power: float | None = None  # of its NMS
    objectness: Node | None = None  # [N, A, 1], if it must pass the threshold apart from the scores


@dataclass
class Network:
    input: Node
    sections: list[Section]
    folder: Path
    weights: Weights
    header: Header
    dialect: str | None  # None: AlexeyAB's meaning wherever the forks do not conflict
    sizes: Mapping[str, int]  # the cfg's own extents, where the input has symbols

    layers: list[Node] = field(default_factory=list)
    heads: list[Head] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    class_parents: dict[Node, tuple[int, ...]] = field(default_factory=dict)  # of each tree softmax
    # By layer index: the kernel and batch norm that `share_index` reuses.
    convolutions: dict[int, tuple[ops.Conv, Callable[[Node], Node]]] = field(default_factory=dict)
    # By layer index: why `layers` and `from` cannot refer to it.
    unreferenceable: dict[int, str] = field(default_factory=dict)
    # By layer index: why it cannot be computed. That is harmless until an output depends on it.
    undefined: dict[int, ConvchainError] = field(default_factory=dict)
    # Why a tensor is a flat vector, where the author may have expected an image.
    flattened: dict[Node, str] = field(default_factory=dict)
    has_silu: bool = False

    @property
    def index(self) -> int:
        return len(self.layers)

    @property
    def is_pjreddie(self) -> bool:
        return self.dialect == "pjreddie"

    @property
    def is_pytorch(self) -> bool:
        return self.dialect in PYTORCH

    @property
    def output(self) -> Node:
        """The last layer that is not a cost."""
        layers = zip(self.sections[::-1], self.layers[::-1], strict=True)
        return next((y for cfg, y in layers if cfg.block.name != "cost"), self.layers[-1])

    @property
    def tensors(self) -> dict[str, Node]:
        """The layers, by name and by number."""
        return {
            name: node
            for index, (section, node) in enumerate(zip(self.sections, self.layers, strict=True))
            for name in (section.origin.layer, str(index))
        }

    @cached_property
    def read_as_floats(self) -> set[int]:
        """The layers whose `bin_output` a later section switches off."""
        indices = set()
        for index, cfg in enumerate(self.sections):
            if cfg.block.name in ("route", "shortcut", "sam", "scale_channels"):
                references = cfg.integers("layers") if cfg.block.name == "route" else [-1, *cfg.integers("from")[:1]]
                indices |= {n + index if n < 0 else n for n in references}
        return indices

    def nominal(self, dim: Dim) -> int:
        return substitute(dim, self.sizes)

    def earlier_index(self, cfg: Section, key: str, reference: int) -> int:
        index = reference + self.index if reference < 0 else reference
        if not 0 <= index < self.index:
            raise cfg.error(
                key,
                f"{key}={reference} names layer {index}, but [{cfg.block.name}] is layer {self.index} and can "
                "read only earlier ones. Layers count from 0, and negative numbers count back from here.",
            )
        return index

    def sources(self, cfg: Section, key: str, only_first: bool = False) -> list[Node]:
        """The earlier layers that `key` lists."""
        references = cfg.integers(key)
        if not references:
            raise cfg.error(None, f"[{cfg.block.name}] needs {key}=...")
        if only_first and len(references) > 1:
            cfg.note(key, f"{key} lists several layers", "Darknet reads the first")
        indices = [self.earlier_index(cfg, key, n) for n in references[: 1 if only_first else None]]
        for index in indices:
            if index in self.unreferenceable:
                raise cfg.error(key, f"{key} names layer {index}, but {self.unreferenceable[index]}.")
        return [self.layers[index] for index in indices]

    def image(self, cfg: Section, x: Node) -> tuple[Dim, int, Dim, Dim]:
        """The batch, channels, height and width of `x`, which must not be flat."""
        if x.rank != 4:
            cause = self.flattened.get(x, "the layer before gives a flat vector")
            raise cfg.error(None, f"[{cfg.block.name}] needs an image, but {cause}.")
        batch, channels, height, width = x.shape
        return batch, self.nominal(channels), height, width

    def input_size(self, cfg: Section) -> tuple[Dim, Dim]:
        if self.input.rank != 4:
            raise cfg.error(None, "its boxes need the input's size in pixels. Give [net] a width, height and channels.")
        return self.input.shape[3], self.input.shape[2]

    def refuse_if_read(self, cfg: Section, key: str | None, problem: str) -> None:
        """Refuse the layer that is being built, if an output turns out to depend on it."""
        if self.index:
            problem += f" To convert the layers before it, pass --outputs {self.sections[self.index - 1].origin.layer}."
        self.undefined.setdefault(self.index, cfg.error(key, problem))

    def unreadable(self, cfg: Section, x: Node) -> Node:
        """The result of a section that ends a branch, and leaves nothing that a later one could use."""
        self.refuse_if_read(cfg, None, f"an output reads [{cfg.block.name}] as a layer, but it passes nothing on.")
        return x

    def require_dialect(self, cfg: Section, key: str | None, disagreement: str) -> None:
        if self.dialect is None:
            raise cfg.error(key, f"{disagreement}, and the file does not say which is meant; {PICK_A_FORK}.")
