"""Detection heads: from a layer's raw values to boxes and scores."""

from dataclasses import dataclass, replace

import numpy as np

from convchain.artifact.decoding import ClassActivation, Decoding
from convchain.importers.darknet.kinds import DARKNET, MODERN, ORIGINAL, PYTORCH, layer
from convchain.importers.darknet.network import Head, Network
from convchain.importers.darknet.section import Section
from convchain.importers.darknet.tree import Tree, read_tree
from convchain.ir import Dim, Node, constant, ops
from convchain.ir.build import cell_grid, concat, extents, flatten, narrow, reshape, step, transpose

_TRAINING_KEYS = (
    "jitter resize random ignore_thresh truth_thresh iou_thresh iou_thresh_kind iou_loss iou_normalizer "
    "cls_normalizer obj_normalizer delta_normalizer uc_normalizer objectness_smooth max_delta max focal_loss "
    "label_smooth_eps counters_per_class map embedding_layer track_history_size sim_thresh dets_for_track "
    "dets_for_show track_ciou_norm show_details thresh absolute bias_match rescore object_scale noobject_scale "
    "class_scale coord_scale mask_scale log forced reorg"
)
_NMS_KEYS = "nms_kind beta_nms"
_YOLO_KEYS, _LATER_YOLO_KEYS = "classes num mask anchors", f"scale_x_y new_coords {_NMS_KEYS}"
_TREE_THRESHOLD = 0.5

_sigmoid = ops.Sigmoid()


@dataclass(frozen=True)
class Grid:
    """A head's input as [N, cells, anchors, fields]."""

    values: Node
    rows: Dim
    columns: Dim

    def field(self, start: int, count: int = 1, step: int = 1) -> Node:
        return narrow(self.values, 3, start, count, step)

    @property
    def size(self) -> Node:
        return extents(self.columns, self.rows)

    def centres(self, offsets: Node, scale: float = 1) -> Node:
        """Offsets within each cell, stretched by `scale` about its middle, as fractions of the input."""
        cells = reshape(cell_grid(self.rows, self.columns), 1, self.rows * self.columns, 1, 2)
        return offsets * (scale / self.size) + (cells - (scale - 1) / 2) / self.size


@layer("yolo4", f"{_YOLO_KEYS} {_LATER_YOLO_KEYS}", inert_keys=_TRAINING_KEYS, forks=("alexeyab",))
def yolo4(cfg: Section, net: Network, x: Node) -> Node:
    """AlexeyAB's `[yolo]`, as sowson's fork calls it."""
    return yolo(cfg, net, x)


@layer(
    "yolo",
    _YOLO_KEYS,
    modern_keys=_LATER_YOLO_KEYS,
    pytorch_keys=f"{_YOLO_KEYS} {_LATER_YOLO_KEYS}",
    inert_keys=_TRAINING_KEYS,
    forks=DARKNET + PYTORCH,
)
def yolo(cfg: Section, net: Network, x: Node) -> Node:
    """The head of YOLOv3 and later."""
    classes, anchors = cfg.count("classes", 20), _masked_anchors(cfg, comment_ends_list=True)
    grid = _grid(cfg, net, x, len(anchors), classes, 5)
    new_coords, scale = cfg.flag("new_coords"), cfg.number("scale_x_y", 1)
    # YOLOR has new_coords' rule whatever the keys say, and its own sigmoid, unless the cfg was adapted for Darknet.
    adds_sigmoid = net.dialect == "yolor" and not (new_coords and isinstance(x.op, ops.Sigmoid))
    if net.is_pytorch:
        new_coords, scale = (True, 2) if net.dialect == "yolor" else (False, 1)
    if adds_sigmoid:
        grid = replace(grid, values=_sigmoid(grid.values))

    def squashed(start: int, count: int) -> Node:
        return grid.field(start, count) if new_coords else _sigmoid(grid.field(start, count))

    offsets, sizes, objectness, chances = squashed(0, 2), grid.field(2, 2), squashed(4, 1), squashed(5, classes)
    factors, unit = (sizes * sizes, anchors * 4) if new_coords else (ops.Exp()(sizes), anchors)
    boxes = [grid.centres(offsets, scale), factors * (unit / extents(*net.input_size(cfg)))]
    decoding = Decoding("yolo", classes, _stride(net, grid), _pairs(anchors), scale_x_y=scale)
    if adds_sigmoid:
        decoding = replace(decoding, rule="yolor", new_coords=True)
    elif new_coords:
        decoding = replace(decoding, new_coords=True, class_activation="linear")
    _add_head(cfg, net, x, decoding, boxes, chances * objectness)
    if net.is_pytorch:
        return x

    fields = concat([offsets * scale - (scale - 1) / 2, sizes, objectness, chances], 3)
    return reshape(transpose(fields, 0, 2, 3, 1), *x.shape)


@layer(
    "Gaussian_yolo",
    f"classes num mask anchors scale_x_y yolo_point {_NMS_KEYS}",
    inert_keys=_TRAINING_KEYS,
    forks=MODERN,
)
def gaussian_yolo(cfg: Section, net: Network, x: Node) -> Node:
    """YOLOv3 with uncertainties, which lower the scores."""
    classes, anchors = cfg.count("classes", 20), _masked_anchors(cfg, comment_ends_list=False)
    grid = _grid(cfg, net, x, len(anchors), classes, 9)
    sizes = ops.Exp()(grid.field(4, 2, step=2)) * (anchors / extents(*net.input_size(cfg)))
    scale = cfg.number("scale_x_y", 1)
    centres = grid.centres(_sigmoid(grid.field(0, 2, step=2)), scale)
    shifts = {"center": 0, "left_top": 0.5, "right_bottom": -0.5}
    point = cfg.word("yolo_point", "center", shifts, unknown="center")
    if shift := shifts[point]:
        centres += sizes * shift
    certainty = 1 - ops.ReduceMean((3,))(_sigmoid(grid.field(1, 4, step=2)))
    scores = _sigmoid(grid.field(9, classes)) * (_sigmoid(grid.field(8)) * certainty)
    decoding = Decoding(
        "gaussian_yolo", classes, _stride(net, grid), _pairs(anchors), scale_x_y=scale, yolo_point=point
    )
    _add_head(cfg, net, x, decoding, [centres, sizes], scores)
    return net.unreadable(cfg, x)


@layer(
    "region",
    "classes num coords anchors softmax tree",
    modern_keys="classfix",
    pjreddie_keys="background",
    inert_keys=f"{_TRAINING_KEYS} sqrt",
)
def region(cfg: Section, net: Network, x: Node) -> Node:
    """The head of YOLOv2 and YOLO9000."""
    classes, count = cfg.count("classes", 20), cfg.count("num", 1)
    if cfg.integer("coords", 4) != 4:
        raise cfg.error("coords", "only coords=4, a plain box, is supported.")
    grid = _grid(cfg, net, x, count, classes, 5)
    anchors = _anchors(cfg, count, list(range(count)), comment_ends_list=False)
    boxes = [grid.centres(_sigmoid(grid.field(0, 2))), ops.Exp()(grid.field(2, 2)) * (anchors / grid.size)]
    objectness, logits = _sigmoid(grid.field(4)), grid.field(5, classes)
    least = 0.5 if cfg.integer("classfix", 0) == -1 else 0
    if least:
        objectness = ops.Where()(ops.Greater()(least, objectness), 0, objectness)

    def add_head(activation: ClassActivation, scores: Node, objectness: Node | None = None) -> None:
        stride = _stride(net, grid)
        decoding = Decoding("region", classes, stride, _pairs(anchors * (stride or 1)), activation, least)
        _add_head(cfg, net, x, decoding, boxes, scores, objectness)

    if cfg.flag("background") and ("tree" in cfg or not cfg.flag("softmax")):
        raise cfg.error("background", "background=1 is supported only with softmax=1 and without a tree.")

    if "tree" in cfg:
        tree = read_tree(cfg, net, classes)
        chances = tree.path_products(tree.softmax(logits))
        if net.is_pjreddie:
            add_head("tree", _walk_down(tree, chances) * objectness)
        else:
            add_head("tree", _last_likely(chances) * chances, objectness)
    elif cfg.flag("background"):
        add_head("softmax_with_background", narrow(ops.Softmax(3)(grid.field(4, classes + 1)), 3, 1, classes))
    elif cfg.flag("softmax"):
        add_head("softmax", ops.Softmax(3)(logits) * objectness)
    else:
        net.require_dialect(cfg, "softmax", "without softmax=1 AlexeyAB uses raw class values and pjreddie sigmoids")
        if net.is_pjreddie:
            add_head("sigmoid", _sigmoid(logits) * objectness)
        else:
            add_head("linear", logits * objectness)
    return net.unreadable(cfg, x)


@layer("detection", "classes coords num side sqrt softmax", inert_keys=_TRAINING_KEYS, forks=ORIGINAL)
def detection(cfg: Section, net: Network, x: Node) -> Node:
    """The head of YOLOv1."""
    classes, count = cfg.count("classes", 1), cfg.count("num", 1)
    side, flat = cfg.integer("side", 7, least=1), flatten(x)
    needed = side**2 * (classes + 5 * count)
    if cfg.integer("coords", 1) != 4 or flat.shape[1] != needed:
        raise cfg.error("classes", f"it needs coords=4 and {needed} inputs for its classes, and has {flat.shape[1]}.")

    def block(start: int, anchors: int, fields: int) -> Node:
        values = narrow(flat, 1, start * side**2, side**2 * anchors * fields)
        return reshape(values, x.shape[0], side**2, anchors, fields)

    chances = ops.Softmax(3)(block(0, 1, classes)) if cfg.flag("softmax") else block(0, 1, classes)
    grid = Grid(block(classes + count, count, 4), side, side)
    sizes = grid.field(2, 2)
    boxes = [grid.centres(grid.field(0, 2)), sizes * sizes if cfg.flag("sqrt") else sizes]
    stride = _stride(net, grid)
    anchors = _pairs(np.tile(stride, (count, 1)) * side)  # its sizes are fractions of the whole input
    activation: ClassActivation = "softmax" if cfg.flag("softmax") else "linear"
    decoding = Decoding("detection", classes, stride, anchors, activation, sqrt=cfg.flag("sqrt"))
    _add_head(cfg, net, flat, decoding, boxes, chances * block(classes, count, 1))
    return net.unreadable(cfg, x)


def _grid(cfg: Section, net: Network, x: Node, anchors: int, classes: int, box_fields: int) -> Grid:
    batch, channels, rows, columns = net.image(cfg, x)
    fields = box_fields + classes
    if channels != anchors * fields:
        raise cfg.error(
            "classes",
            f"classes={classes} with {anchors} anchors needs ({classes} + {box_fields}) * {anchors} = "
            f"{anchors * fields} channels, but gets {channels}. "
            "Give classes, num, mask and the filters before them the values that the model was trained with.",
        )
    return Grid(reshape(transpose(x, 0, 2, 3, 1), batch, rows * columns, anchors, fields), rows, columns)


def _stride(net: Network, grid: Grid) -> tuple[float, ...]:
    if net.input.rank != 4:
        return ()
    height, width = map(net.nominal, net.input.shape[2:])
    return width / net.nominal(grid.columns), height / net.nominal(grid.rows)


def _pairs(anchors: np.ndarray) -> tuple[tuple[float, ...], ...]:
    """With no more digits than float32 holds, so that they read as in the cfg."""
    return tuple(tuple(float(f"{side:.7g}") for side in anchor) for anchor in anchors)


def _masked_anchors(cfg: Section, comment_ends_list: bool) -> np.ndarray:
    count = cfg.count("num", 1)
    mask = cfg.integers("mask", comment_ends_list=True) or list(range(count))
    for index in mask:
        if not 0 <= index < count:
            raise cfg.error("mask", f"mask names anchor {index}, but with num={count} they are 0 to {count - 1}.")
    return _anchors(cfg, count, mask, comment_ends_list)


def _anchors(cfg: Section, count: int, used: list[int], comment_ends_list: bool) -> np.ndarray:
    given, surplus = cfg.numbers("anchors", 2 * count, comment_ends_list=comment_ends_list)
    anchors = np.array(given + [0.5] * (2 * count - len(given)), "f4").reshape(count, 2)
    # Decimal commas (0,6) give surplus values and zeros, so with a surplus the unused anchors are checked too.
    if (smallest := (anchors if surplus else anchors[used]).min()) <= 0:
        raise cfg.error(
            "anchors",
            f"anchors holds a size of {smallest:g}, from which no box can grow. Write the anchors that the model "
            "was trained with, using decimal points: Darknet reads 0,6 as two numbers.",
        )
    finding = f"anchors has {len(given) + surplus} values for num={count}"
    if surplus:
        cfg.note("anchors", finding, f"the last {surplus} are ignored, as in Darknet")
    elif len(given) < 2 * max(used) + 2:
        cfg.note("anchors", finding, "the rest are 0.5, as in Darknet")
    return anchors[used]


def _last_likely(chances: Node) -> Node:
    """1 for the last class whose chance is above the threshold, if any is; 0 for the others."""
    ranks = step(chances, _TREE_THRESHOLD, 1, 0) * ops.Range(1, chances.shape[3])()
    return step(ranks - ops.Max()(ops.ReduceMax((3,))(ranks), 1), -0.5, 1, 0)


def _walk_down(tree: Tree, chances: Node) -> Node:
    """1 for the class at which pjreddie's walk stops. It multiplies the path products once more on its way."""
    reached = _last_likely(tree.path_products(chances))
    best_root = ops.Cast("float32")(ops.TopK(3, 1)(narrow(chances, 3, 0, len(tree.groups[0]))))
    fallback = ops.Where()(ops.Equal()(best_root, ops.Range(0, chances.shape[3])()), constant(1), 0)
    return reached + fallback * (1 - ops.ReduceMax((3,))(reached))


def _add_head(
    cfg: Section,
    net: Network,
    raw: Node,
    decoding: Decoding,
    box_parts: list[Node],
    scores: Node,
    objectness: Node | None = None,
) -> None:
    """The tensors are [N, cells, anchors, fields]."""
    batch, cells, anchors, _ = scores.shape

    def listed(x: Node) -> Node:
        return reshape(x, batch, cells * anchors, x.shape[3])

    if net.dialect == "hank" and cfg.block.name != "yolo":
        cfg.note("", f"hank decodes no [{cfg.block.name}]", "decoded as in AlexeyAB's fork")
    nms_kind = cfg.word("nms_kind", "default", ("default", "greedynms", "diounms", "cornersnms"), unknown="default")
    power = None if net.is_pytorch else {"greedynms": 0.6, "diounms": cfg.number("beta_nms", 0.6)}.get(nms_kind)
    boxes = listed(concat(box_parts, 3))
    per_class = net.nominal(anchors if raw.rank == 4 else cells)
    net.heads.append(
        Head(cfg, raw, boxes, listed(scores), per_class, net.index, decoding, power, objectness and listed(objectness))
    )
