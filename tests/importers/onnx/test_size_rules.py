"""A decision that hangs on a dynamic extent is right at every size, or the model and its artifacts refuse that size."""

import onnx
import pytest

import convchain
from tests.importers.onnx.files import assert_like_onnxruntime, built, loaded, sizes_taken
from tests.support import SHAPES, normal, opened

DYNAMIC = (1, 2, "h", "w")
WIDTH = "s = Shape(x) w = Gather(s, last) "
CONSTANTS = {"zero": [0], "two": [2], "five": [5], "last": [-1], "end": [2**62]}


def taken(proto, folder, sizes, routes=("onnx",), **options):
    """The heights and widths that the model takes, each checked against onnxruntime."""
    model = loaded(proto, folder, **options)
    artifacts = [opened(model, route, folder, verify=False) for route in routes]
    shapes = [(1, 2, *size) for size in sizes]
    found = sizes_taken(proto, model, shapes, artifacts)
    assert sizes_taken(proto, convchain.load(artifacts[0].path), shapes, []) == found
    return [shape[2:] for shape in found]


def by_computed_scales(operator, opset):
    body = f's = Shape(x) f = Cast<to = 1>(s) scales = Div(wanted, f) y = {operator}<mode = "nearest">(x, scales)'
    return built(body, DYNAMIC, opset, wanted=[1.0, 2.0, 128.0, 128.0])


@pytest.mark.parametrize(
    ("operator", "opset", "sizes"),
    [("Upsample", 9, [(64, 64), (1, 3), (128, 100)]), ("Resize", 10, [(64, 64), (128, 128), (300, 7), (200, 500)])],
)
def test_old_nearest_rounds_by_the_size_at_run_time(operator, opset, sizes, tmp_path):
    assert taken(by_computed_scales(operator, opset), tmp_path, sizes, ("onnx", "tvm")) == sizes


def test_computed_scales_give_the_size_that_they_were_computed_from(tmp_path):
    model = loaded(by_computed_scales("Resize", 10), tmp_path)
    assert model.run({"x": normal(1, 2, 41, 41)})["y"].shape == (1, 2, 128, 128)  # 128 / 41 * 41 is less in float32
    assert "taken as exact" in str(model.notes[0])


@pytest.mark.parametrize(
    ("node", "opset", "routes"),
    [
        ('Resize<mode = "linear">(x, , scales)', 13, ("onnx", "tvm")),
        ('Resize<mode = "cubic", exclude_outside = 1>(x, , scales)', 13, ("onnx",)),
        (
            'Resize<mode = "linear", coordinate_transformation_mode = "half_pixel_symmetric">(x, , scales)',
            19,
            ("onnx",),
        ),
        ('Upsample<mode = "nearest">(x, scales)', 9, ("onnx", "tvm")),
    ],
)
def test_a_map_that_keeps_its_size_is_copied(node, opset, routes, tmp_path):
    proto, sizes = built(f"y = {node}", DYNAMIC, opset, scales=[1, 1, 1.125, 1.125]), [(7, 7), (7, 8), (8, 3), (2, 5)]
    assert taken(proto, tmp_path, sizes, routes) == sizes


def test_an_axis_that_keeps_its_size_is_resampled_if_another_changes(tmp_path):
    proto = built('y = Resize<mode = "nearest">(x, scales)', DYNAMIC, 10, scales=[1, 1, 1.125, 0.5])
    assert taken(proto, tmp_path, [(7, 6), (9, 2)]) == [(7, 6), (9, 2)]
    assert_like_onnxruntime(loaded(proto, tmp_path, size=(6, 7)), proto, {"x": normal(1, 2, 7, 6)})


@pytest.mark.parametrize(
    ("body", "right", "refused"),
    [
        ("d = Sub(w, five) q = Div(d, two) f = Cast<to = 1>(q) y = Mul(x, f)", [5, 8, 300], [2, 4]),
        ("d = Sub(five, w) y = Gather<axis = 3>(x, d)", [6, 9], [2, 5]),
        ("d = Sub(five, w) y = Slice(x, d, end, last)", [6, 9], [3, 5]),
        ("d = Sub(w, five) y = Slice(x, d, end, last)", [5, 9], [3, 4]),
        ("d = Sub(w, five) e = Equal(d, last) f = Cast<to = 1>(e) y = Add(x, f)", [5, 9], [4]),
        ("c = Slice(x, zero, five, last) t = Shape(c) f = Cast<to = 1>(t) y = Mul(f, f)", [5, 9], [3]),
        ("n = Constant<value_ints = [70000]>() y = Slice(x, zero, n, last)", [3, 70000], [70001]),
        ("n = Constant<value_ints = [9999]>() y = Slice(x, zero, n, last)", [3, 9999], [10000]),
        ("n = Constant<value_ints = [0, 4]>() y = Gather<axis = 3>(x, n)", [5, 6], [4]),
        ("n = Constant<value_ints = [2, 3]>() y, z = Split<axis = 3>(x, n)", [5], [6]),
        ("n = Constant<value_ints = [-3]>() m = Mod(w, n) f = Cast<to = 1>(m) y = Add(x, f)", [1, 2, 3, 4], []),
        ("f = Cast<to = 1>(w) n = Constant<value_float = 1e-5>() m = Mul(f, n) y = Mul(x, m)", [1, 50], []),
        ("f = Cast<to = 1>(w) n = Constant<value_float = 0.6>() m = Mul(f, n) c = Ceil(m) y = Mul(x, c)", [25, 45], []),
        ("f = Cast<to = 1>(w) n = Constant<value_float = 0.1>() m = Div(f, n) c = Floor(m) y = Mul(x, c)", [1, 13], []),
        ("y = AveragePool<kernel_shape = [1, 2], dilations = [1, 2], pads = [0, 1, 0, 1]>(x)", [2, 3], [1]),
    ],
)
def test_widths_are_right_or_refused(body, right, refused, tmp_path):
    proto = built(WIDTH + body, DYNAMIC, 19, **CONSTANTS)
    assert taken(proto, tmp_path, [(1, width) for width in right + refused]) == [(1, width) for width in right]


def test_a_compiled_module_checks_what_the_import_assumed(tmp_path):
    proto = built(WIDTH + "d = Sub(five, w) y = Slice(x, d, end, last)", DYNAMIC, **CONSTANTS)
    assert taken(proto, tmp_path, [(1, 3), (1, 9)], ("onnx", "tvm")) == [(1, 9)]


def test_the_declared_size_chooses_what_to_assume(tmp_path):
    body = WIDTH + "n = Constant<value_ints = [100]>() d = Sub(n, w) y = Slice(x, zero, d, last)"
    model = loaded(built(body, (1, 2, 4, 64), **CONSTANTS), tmp_path, size="dynamic")
    assert model.run({"x": normal(1, 2, 4, 70)})["y"].shape == (1, 2, 4, 30)
    with pytest.raises(convchain.ConvchainError, match="nearest size that works is height 4, width 99"):
        model.run({"x": normal(1, 2, 4, 300)})


def test_squeeze_keeps_a_dynamic_extent_only_above_one(tmp_path):
    model = loaded(built("y = Squeeze(x)", (1, 2, "h", 1)), tmp_path, batch=3)
    assert model.run({"x": normal(3, 2, 4, 1)})["y"].shape == (3, 2, 4)
    with pytest.raises(convchain.ConvchainError, match="cannot take"):
        model.run({"x": normal(3, 2, 1, 1)})


def test_a_file_whose_rules_need_no_check_has_none(tmp_path):
    path = convchain.load(SHAPES / "shapes.cfg", size="dynamic", batch="dynamic").to_onnx(tmp_path / "m.onnx")
    assert not [node for node in onnx.load(path).graph.node if "input_size" in node.name]
