"""Batch normalisation, whose blobs each fork orders and means in its own way."""

import numpy as np

from convchain.importers.caffe.kinds import kind
from convchain.importers.caffe.layer import CaffeLayer, channels
from convchain.ir import Node, ShapeError, ops
from convchain.ir.build import per_channel, reshape

# The roles of the blobs. BVLC divides its statistics by the factor; NVCaffe's are final, and its factor is unused.
_BVLC = ("mean", "variance", "factor")
_NVCAFFE_15 = ("scale", "bias", "mean", "variance", "factor")
_NVCAFFE_16 = (*_BVLC, "scale", "bias")

# Intel's has the blobs of NVCaffe 0.16, or the first of them, but divides as BVLC does. Only it has these fields.
_INTEL_FIELDS = ("filler", "use_weight_bias", "bias_term")

_NVCAFFE_LEAST_EPS = 1e-5
_SEGNET_EPS = 1e-9


@kind(
    "BatchNorm",
    "batch_norm_param",
    f"use_global_stats eps moving_average_fraction scale_bias scale_filler bias_filler {' '.join(_INTEL_FIELDS)}",
    in_place=True,
)
def batch_norm(layer: CaffeLayer, x: Node) -> Node:
    """With stored statistics or the batch's. NVCaffe's and Intel's may have their own scale and bias."""
    param, eps = layer.param, layer.param.number("eps", 1e-5)
    planes = reshape(x, *x.shape, 1) if x.rank == 1 else x
    is_intel = any(key in param for key in _INTEL_FIELDS)
    count, roles = channels(planes), _NVCAFFE_16[: max(len(layer.stored), len(_BVLC))] if is_intel else _roles(layer)
    uses_stored = param.flag("use_global_stats", not layer.declared.is_training)
    has_blobs = uses_stored or roles != _BVLC or "scale_bias" in param or layer.stored
    blobs = {role: _blob(layer, role, count) for role in roles if has_blobs}

    factor = blobs["factor"].item() if blobs and (roles == _BVLC or is_intel) else 1
    # BVLC saves a factor of 0 only for a layer that it never trained.
    is_final = factor == 0 and (blobs["mean"].any() or blobs["variance"].any())
    if is_final:
        layer.note("its factor is 0, but its statistics are not", "read as NVCaffe's, which are final")
    # From NVCaffe 0.16 on, use_global_stats has no effect.
    if is_final or (roles == _NVCAFFE_16 and not is_intel) or "scale_bias" in param:
        factor, eps, uses_stored = 1, max(eps, _NVCAFFE_LEAST_EPS), not layer.declared.is_training

    if uses_stored:
        share = 1 / factor if factor else 0
        y = _standardised(planes, blobs["mean"] * share, blobs["variance"] * share + eps)
    else:
        y = _standardised_by_batch(layer, planes, eps)
    if "scale" in blobs:
        y = _affine(y, blobs["scale"], blobs.get("bias", np.zeros(count)))
    return reshape(y, *x.shape) if x.rank == 1 else y


@kind(
    "BN",
    "bn_param",
    "bn_mode eps frozen momentum scale_filler shift_filler slope_filler bias_filler",
    fork="SegNet, PSPNet",
    in_place=True,
)
def bn(layer: CaffeLayer, x: Node) -> Node:
    """SegNet's has two blobs, and PSPNet's four."""
    param, shape, stored = layer.param, (1, channels(x), 1, 1), len(layer.stored)
    is_pspnet = stored > 2 if stored else not set(param.fields) <= {"bn_mode", "scale_filler", "shift_filler"}
    eps = param.number("eps", 1e-5 if is_pspnet else _SEGNET_EPS)
    learns = not is_pspnet or (layer.declared.is_training and not param.flag("frozen"))
    learns = param.choice("bn_mode", ("LEARN", "INFERENCE"), "LEARN" if learns else "INFERENCE") == "LEARN"
    if is_pspnet:
        if learns and "bn_mode" in param:
            raise param.error("bn_mode", "LEARN is for SegNet's BN, and this one stores statistics, as PSPNet's does.")
        scale, shift = layer.blob("scale", shape, "slope_filler"), layer.blob("bias", shape, "bias_filler")
        mean, variance = (layer.blob(role, shape).astype("f8") for role in ("mean", "variance"))
        x = x if learns else _standardised(x, mean, variance + eps)
    else:
        scale, shift = layer.blob("scale", shape, "scale_filler"), layer.blob("bias", shape, "shift_filler")
    return _affine(_standardised_by_batch(layer, x, eps) if learns else x, scale, shift)


def _roles(layer: CaffeLayer) -> tuple[str, ...]:
    """Of five blobs, the place of the factor tells the order. It is one value, which NVCaffe leaves at 0 or 1."""
    param, stored = layer.param, layer.stored
    is_affine = param.flag("scale_bias") or "scale_filler" in param or "bias_filler" in param
    if len(stored) != 5:
        return _NVCAFFE_16 if is_affine else _BVLC
    factors = {roles: stored[roles.index("factor")].values for roles in (_NVCAFFE_15, _NVCAFFE_16)}
    orders = [roles for roles, factor in factors.items() if factor.size == 1]
    untouched = [roles for roles in orders if factors[roles].item() in (0, 1)]
    if len(untouched) == 1:
        return untouched[0]
    if orders == [_NVCAFFE_15]:
        return _NVCAFFE_15
    if param.flag("scale_bias") or (is_affine and len(orders) < 2):  # 0.15 has no scale_bias
        return _NVCAFFE_16
    raise ShapeError(
        f"{stored[0].file} has 5 blobs for it, and nothing shows which fork's order and meaning they have. "
        "If NVCaffe 0.16 or later trained it, add scale_bias: true to its batch_norm_param. If Intel's fork did, "
        "add use_weight_bias: true."
    )


def _blob(layer: CaffeLayer, role: str, count: int) -> np.ndarray:
    """NVCaffe also stores its vectors as [1, C, 1, 1]."""
    shape: tuple[int, ...] = (1,) if role == "factor" else (count,)
    if any(blob.shape == (1, *shape, 1, 1) for blob in layer.stored[layer.blobs_taken :][:1]):
        shape = (1, *shape, 1, 1)
    return layer.blob(role, shape, f"{role}_filler", default=role == "scale").ravel().astype("f8")


def _affine(x: Node, gain: np.ndarray, shift: np.ndarray) -> Node:
    return x * per_channel(gain, x) + per_channel(shift, x)


def _standardised(x: Node, mean: np.ndarray, variance: np.ndarray) -> Node:
    if variance.min() <= 0:
        raise ShapeError(f"a stored variance plus eps is {variance.min():g}. The weights are damaged.")
    return _affine(x, variance**-0.5, -mean * variance**-0.5)


def _standardised_by_batch(layer: CaffeLayer, x: Node, eps: float) -> Node:
    layer.note("it normalises by the statistics of each batch, not by stored ones", "so does the converted model")
    mean = ops.ReduceMean((0, *range(2, x.rank)))
    centred = x - mean(x)
    return centred / ops.Sqrt()(mean(centred * centred) + eps)
