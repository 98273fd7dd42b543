"""Single nodes with random attributes, for the operators whose index arithmetic is easy to get wrong."""

from tests.importers.onnx.files import built
from tests.support import normal

SCALES = [0.3, 0.5, 0.6, 0.75, 1.0, 1.125, 1.25, 1.5, 1.7, 2.0, 2.5, 3.0]
COORDINATES = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric"]


def _node(operator, inputs, **attributes):
    listed = ", ".join(f"{name} = {value!r}" for name, value in attributes.items()).replace("'", '"')
    return f"y = {operator}{f'<{listed}>' if listed else ''}({inputs})"


def _each(rng, rank, low, high):
    return [rng.randint(low, high) for _ in range(rank)]


def _padding(rng, kernel):
    if rng.random() < 0.5:
        return {"auto_pad": rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    return {"pads": [rng.randrange(size) for size in kernel * 2]}


def legacy_resize(rng, shape):
    opset, mode = rng.choice([7, 9, 10]), rng.choice(["nearest", "linear"])
    scales = [1.0, 1.0, *(rng.choice([s for s in SCALES if s >= 1 or opset == 10]) for _ in shape[2:])]
    if opset == 7:
        return built(_node("Upsample", "x", mode=mode, scales=scales), shape, opset)
    return built(_node("Resize" if opset == 10 else "Upsample", "x, s", mode=mode), shape, opset, s=scales)


def resize(rng, shape):
    attributes = {
        "mode": rng.choice(["nearest", "linear", "cubic"][: 2 + (len(shape) == 4)]),
        "coordinate_transformation_mode": rng.choice(COORDINATES),
        "nearest_mode": rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        "cubic_coeff_a": rng.choice([-0.75, -0.5]),
    }
    if attributes["coordinate_transformation_mode"] == "half_pixel_symmetric":
        attributes["nearest_mode"] = "round_prefer_floor"  # it lands on whole cells, where floor hangs on the last bit
    if attributes["mode"] == "cubic":
        attributes["exclude_outside"] = rng.randint(0, 1)
    if attributes["mode"] != "nearest" and len(shape) > 3 and rng.random() < 0.2:
        attributes["antialias"] = 1
    if rng.random() < 0.5:
        scales = [1.0, 1.0, *(rng.choice(SCALES) for _ in shape[2:])]
        return built(_node("Resize", "x, , s", **attributes), shape, 19, s=scales)
    sizes = [*shape[:2], *_each(rng, len(shape) - 2, 1, 20)]
    return built(_node("Resize", "x, , , s", **attributes), shape, 19, s=sizes)


def conv(rng, shape):
    rank, groups = len(shape) - 2, rng.choice([1, 2])
    kernel = _each(rng, rank, 1, 4)
    attributes = {"strides": _each(rng, rank, 1, 3), "group": groups, **_padding(rng, kernel)}
    if "pads" in attributes:  # onnxruntime does not combine the two
        attributes["dilations"] = _each(rng, rank, 1, 2)
    return built(_node("Conv", "x, w, b", **attributes), shape, w=normal(4, shape[1] // groups, *kernel), b=normal(4))


def conv_transpose(rng, shape):
    rank, groups = len(shape) - 2, rng.choice([1, 2])
    kernel, strides, dilations = _each(rng, rank, 1, 4), _each(rng, rank, 1, 3), _each(rng, rank, 1, 2)
    attributes = {"strides": strides, "dilations": dilations, "group": groups, **_padding(rng, kernel)}
    if rng.random() < 0.5:
        attributes["output_padding"] = [rng.randrange(stride) for stride in strides]
    if rng.random() < 0.5 and all(isinstance(dim, int) for dim in shape):
        attributes.pop("pads", None)
        attributes["output_shape"] = [
            (old - 1) * s + (k - 1) * d + 1 + rng.randint(-3, s - 1)
            for old, k, s, d in zip(shape[2:], kernel, strides, dilations, strict=True)
        ]
    weight = normal(shape[1], 3, *kernel)
    return built(_node("ConvTranspose", "x, w, b", **attributes), shape, w=weight, b=normal(3 * groups))


def pool(rng, shape):
    rank, operator = len(shape) - 2, rng.choice(["MaxPool", "AveragePool", "LpPool"])
    kernel = _each(rng, rank, 1, 4)
    attributes = {"kernel_shape": kernel, "strides": _each(rng, rank, 1, 3), **_padding(rng, kernel)}
    attributes["ceil_mode"] = rng.randint(0, 1)
    if rng.random() < 0.3:
        attributes["dilations"] = _each(rng, rank, 1, 2)
    if operator == "AveragePool":
        attributes["count_include_pad"] = rng.randint(0, 1)
    return built(_node(operator, "x", **attributes), shape, 19)


def pad(rng, shape):
    pads = [amount for _ in range(2) for amount in (0, 0, *_each(rng, len(shape) - 2, -1, 3))]
    mode = rng.choice(["constant", "reflect", "edge", "wrap"])
    return built(_node("Pad", "x, p, v", mode=mode), shape, 19, p=pads, v=1.5)


def slice_(rng, shape):
    step = rng.choice([1, 2, 3, -1, -2])
    low, high = rng.choice([0, 1, 2, -9, -(2**62)]), rng.choice([7, 8, -1, -2, 2**31 - 2, 2**62])
    start, end = (low, high) if step > 0 else (high, low)
    return built("y = Slice(x, a, b, c, d)", shape, a=[start], b=[end], c=[rng.choice([2, -1])], d=[step])


def grid_sample(rng, shape):
    rank = max(len(shape) - 2, 2)
    attributes = {
        "mode": rng.choice(["nearest", "linear", "cubic"][: 2 + (rank == 2)]),
        "padding_mode": rng.choice(["zeros", "border", "reflection"]),
        "align_corners": rng.randint(0, 1),
    }
    grid = normal(shape[0], *_each(rng, rank, 1, 5), rank, seed=rng.randrange(100))
    return built(_node("GridSample", "x, g", **attributes), [*shape, 5][: rank + 2], 20, g=grid)


def shape_arithmetic(rng, shape):
    """A number computed from the last extent, in integers and in floats, and then put to use."""
    numbers = {"k": [rng.randint(2, 7)], "j": [rng.choice([-3, 2, 3, 4])], "f": [rng.choice([0.3, 0.5, 0.6, 1.1, 3.0])]}
    steps = [
        *(f"{{new}} = {step}" for step in ("Sub({old}, k)", "Add({old}, k)", "Div({old}, j)", "Mod({old}, j)")),
        *(f"{{new}} = {step}" for step in ("Max({old}, k)", "Neg({old})", "Sub(k, {old})")),
        *(
            f"{{new}}a = Cast<to = 1>({{old}}) {{new}}b = {scaling}({{new}}a, f) {{new}}c = {rounding}({{new}}b) "
            "{new} = Cast<to = 7>({new}c)"
            for scaling in ("Mul", "Div")
            for rounding in ("Floor", "Ceil", "Identity")
        ),
    ]
    count = rng.randint(1, 3)
    body = " ".join(rng.choice(steps).format(old=f"n{index}", new=f"n{index + 1}") for index in range(count))
    use = rng.choice(["y = Slice(x, n, end, last)", "y = Slice(x, zero, n, last)", "v = Cast<to = 1>(n) y = Mul(x, v)"])
    body = f"s = Shape(x) n0 = Gather(s, last) {body} n = Identity(n{count}) {use}"
    return built(body, shape, zero=[0], last=[-1], end=[2**62], **numbers)


MAKERS = [shape_arithmetic, legacy_resize, resize, conv, conv_transpose, pool, pad, slice_, grid_sample]
