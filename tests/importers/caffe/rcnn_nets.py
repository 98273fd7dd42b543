"""A small Faster R-CNN and R-FCN, and what py-faster-rcnn's scripts make of their outputs."""

import numpy as np

from tests.importers.caffe.nets import data, layer
from tests.support import normal

CLASSES = 4
SETTINGS = "'feat_stride': 8 \\n'scales': !!python/tuple [1, 2]"


def python_proposal(settings=SETTINGS, bottoms="chances deltas im_info", top="rois"):
    code = f'module: "rpn.proposal_layer" layer: "ProposalLayer" param_str: "{settings}"'
    return layer("Python", bottoms, top, f"python_param {{ {code} }}", name="proposal")


def conv(bottom, top, filters, size=1):
    return layer(
        "Convolution", bottom, top, f"convolution_param {{ num_output: {filters} kernel_size: {size} stride: {size} }}"
    )


def reshape(bottom, top, *dims):
    return layer("Reshape", bottom, top, f"reshape_param {{ shape {{ dim: {list(dims)} }} }}")


def proposing(height, width):
    """The layers up to `rois`, and their weights."""
    lines = [
        data(1, 3, height, width),
        data(1, 3, name="im_info"),
        conv("data", "features", 12, size=8),
        layer("ReLU", "features", "features", name="relu"),
        conv("features", "logits", 12),
        reshape("logits", "pairs", 0, 2, -1, 0),
        layer("Softmax", "pairs", "softmax"),
        reshape("softmax", "chances", 0, 12, -1, 0),
        conv("features", "deltas", 24),
        python_proposal(),
    ]
    shapes = {"features": (5e-4, 12, 3, 8, 8), "logits": (0.3, 12, 12, 1, 1), "deltas": (0.1, 24, 12, 1, 1)}
    return lines, seeded(shapes)


def faster_rcnn(height=64, width=96):
    lines, blobs = proposing(height, width)
    pooling = "roi_pooling_param { pooled_h: 3 pooled_w: 2 spatial_scale: 0.125 }"
    lines += [
        layer("ROIPooling", "features rois", "pooled", pooling),
        layer("InnerProduct", "pooled", "cls_score", f"inner_product_param {{ num_output: {CLASSES} }}"),
        layer("InnerProduct", "pooled", "bbox_pred", f"inner_product_param {{ num_output: {4 * CLASSES} }}"),
        layer("Softmax", "cls_score", "cls_prob"),
    ]
    return lines, blobs | seeded({"cls_score": (0.2, CLASSES, 72), "bbox_pred": (0.02, 4 * CLASSES, 72)})


def r_fcn(height=64, width=96):
    """With one box for all classes."""
    lines, blobs = proposing(height, width)
    for name, count in (("cls", CLASSES), ("bbox", 8)):
        pooling = f"psroi_pooling_param {{ output_dim: {count} group_size: 3 spatial_scale: 0.125 }}"
        lines += [
            conv("features", f"{name}_maps", 9 * count),
            layer("PSROIPooling", f"{name}_maps rois", f"{name}_bins", pooling),
            layer("Pooling", f"{name}_bins", f"{name}_votes", "pooling_param { pool: AVE kernel_size: 3 stride: 3 }"),
        ]
    lines += [
        layer("Softmax", "cls_votes", "cls_softmax"),
        reshape("cls_softmax", "cls_prob", -1, CLASSES),
        reshape("bbox_votes", "bbox_pred", -1, 8),
    ]
    return lines, blobs | seeded({"cls_maps": (2, 9 * CLASSES, 12, 1, 1), "bbox_maps": (0.2, 72, 12, 1, 1)})


def seeded(shapes):
    """Each layer has a gain, and then the shape of its kernel."""
    return {
        name: [normal(*shape, seed=len(name)) * gain, normal(shape[0]) * 0.1] for name, (gain, *shape) in shapes.items()
    }


def found_by_script(outputs, scale, photo_size, conf, iou):
    """Rows of score, class and box, best first. It works in the photo's pixels, one box at a time."""
    found = []
    for label in range(1, CLASSES):
        kept = []
        for row in np.argsort(-outputs["cls_prob"][:, label], kind="stable"):
            left, top, right, bottom = outputs["rois"][row, 1:].astype("f8") / scale
            sets = outputs["bbox_pred"][row].reshape(-1, 4)
            deltas = sets[label if len(sets) == CLASSES else 1]
            size = np.array([right - left + 1, bottom - top + 1])
            centre, half = (left, top) + size / 2 + deltas[:2] * size, np.exp(deltas[2:]) * size / 2
            box = np.clip([*centre - half, *centre + half], 0, np.array(photo_size * 2) - 1)
            score = outputs["cls_prob"][row, label]
            if score > conf and all(overlap(box, other) <= iou for other in kept):
                kept.append(box)
                found.append([score, label, *box])
    return sorted(found, reverse=True)


def overlap(a, b):
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + 1, 0))
    return shared / (np.prod(a[2:] - a[:2] + 1) + np.prod(b[2:] - b[:2] + 1) - shared)
