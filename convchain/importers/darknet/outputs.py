"""The outputs that each `--head` gives."""

from convchain.importers.darknet.network import Network
from convchain.ir import Node, ops
from convchain.ir.build import concat, extents, transpose
from convchain.ir.detection import NmsRule, corners, detections


def head_outputs(net: Network, head: str, rule: NmsRule) -> dict[str, Node]:
    if head == "raw":
        return {f"raw_{index}": found.raw for index, found in enumerate(net.heads)}
    classes = net.heads[0].scores.shape[2]
    for other in net.heads:
        if other.scores.shape[2] != classes:
            raise other.section.error(
                "classes",
                f"this head has {other.scores.shape[2]} classes and the first {classes}. Use --head raw.",
            )

    boxes = concat([found.boxes for found in net.heads], 1)
    if head == "boxes":
        return {"boxes": boxes, "scores": concat([found.scores for found in net.heads], 1)}
    width, height = net.input_size(net.heads[0].section)
    if head == "packed":
        pixels = extents(width, height, width, height)
        rows = concat([concat([found.boxes * pixels, found.scores], 2) for found in net.heads], 1)
        return {"output": transpose(rows, 0, 2, 1)}

    scores = [
        ops.Where()(ops.Greater()(found.objectness, rule.conf), found.scores, 0) if found.objectness else found.scores
        for found in net.heads
    ]
    # Overlaps are measured on fractions, as Darknet measures them; only the result is in pixels.
    rows = detections(corners(boxes), concat(scores, 1), rule)
    return {"detections": rows * extents(width, height, width, height, 1, 1)}
