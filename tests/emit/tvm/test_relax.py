"""High-level Relax, compiled by TVM's stock pipeline, against the reference."""

import numpy as np
import pytest
import tvm
from tvm import relax

import convchain
from convchain.emit.tvm import stock
from convchain.emit.tvm.relax import lower
from convchain.ir import Window, ops
from convchain.ir.build import concat, extents, narrow
from convchain.ir.dims import symbol
from convchain.ir.rewrites import half_precision
from tests.emit.samples import SAMPLES, UNEVEN, assert_same, linear, nms, sample
from tests.support import MODELS, TWO_HEADS, graph_of, model_of, normal, placeholder


def compiled(module):
    main = relax.VirtualMachine(stock.build(module, tvm.target.Target("llvm")), tvm.cpu())["main"]

    def run(inputs):
        result = main(*map(tvm.runtime.tensor, inputs.values()))
        return [y.numpy() for y in ([result] if hasattr(result, "numpy") else result)]

    return run


@pytest.mark.parametrize("name", SAMPLES)
def test_operators_match_the_reference(name):
    model, inputs = sample(SAMPLES[name])
    assert_same(compiled(model.to_relax())(inputs), model.run(inputs))


def test_nms_by_distance_matches_the_reference():
    (model, inputs), (plain, _) = sample(lambda: nms(distance_power=0.6)), sample(nms)
    assert not np.array_equal(model.run(inputs)["y0"], plain.run(inputs)["y0"])
    assert_same(compiled(model.to_relax())(inputs), model.run(inputs))


def test_a_detector_is_one_function_of_high_level_operators():
    module = convchain.load(TWO_HEADS).to_relax()
    assert [name.name_hint for name in module.functions] == ["main"]
    relax.analysis.well_formed(module)
    for operator in ("R.nn.conv2d", "R.nn.leakyrelu", "R.image.resize2d"):
        assert operator in module.script()


@pytest.mark.parametrize("head", ["boxes", "nms"])
def test_one_dynamic_detector_takes_several_sizes(head):
    model = convchain.load(TWO_HEADS, head=head, size="dynamic", batch="dynamic")
    run = compiled(model.to_relax())
    for shape in ((1, 3, 32, 48), (2, 3, 64, 16)):
        inputs = {"input": normal(*shape)}
        assert_same(run(inputs), model.run(inputs), 1e-4)


def test_symbolic_extents():
    x = placeholder(symbol("n"), 4, symbol("h"), symbol("w"))
    _, _, h, w = x.shape
    even = ops.Upsample((2, 2))(ops.MaxPool(Window.square(2, 2))(x))
    outputs = [
        x + even,
        concat([even, x], 1),
        ops.SpaceToDepth(2)(x),
        narrow(x, 3, w - 2, w // 2, -1),
        linear(ops.ConvTranspose, x, UNEVEN[2]),
        ops.AvgPool(UNEVEN[2])(x),
        ops.ReduceMean((2, 3))(x),
        ops.TopK(3, 2)(x),
        ops.Range(h, w)(),
        extents(h, w * 2),
    ]
    model = model_of([x], outputs)
    run = compiled(model.to_relax())
    for shape in ((1, 4, 4, 6), (2, 4, 8, 4)):
        assert_same(run({"x": normal(*shape)}), model.run({"x": normal(*shape)}))
    with pytest.raises(RuntimeError, match="match_cast"):
        run({"x": normal(1, 4, 5, 6)})


def test_half_precision_adds_up_in_single():
    x = placeholder(1, 4096, 1, 1)
    conv = ops.Conv(np.ones((1, 4096, 1, 1), "f4"), np.ones(1, "f4"), Window.square(1))
    run = compiled(lower(half_precision(graph_of([x], [conv(x)]))))
    assert run({"x": np.ones(x.shape, "f4")})[0].item() == pytest.approx(4097, abs=2)


def test_input_names_become_distinct_identifiers():
    a, b = placeholder(2, name="in/0:x"), placeholder(2, name='in"0;x')
    assert [x.name for x in model_of([a, b], [a - b]).to_relax()["main"].params] == ["in_0_x", "in_0_x_1"]


@pytest.mark.parametrize(
    ("target", "keyword"),
    [
        ({"kind": "cuda", "arch": "sm_80"}, "__global__"),
        ({"kind": "opencl"}, "__kernel"),
        ({"kind": "metal"}, "kernel"),
    ],
    ids=["cuda", "opencl", "metal"],
)
def test_gpu_targets_get_device_code_for_a_whole_detector(target, keyword):
    module = convchain.load(MODELS / "darknet/yolo_single/model.cfg", head="nms").to_relax()
    source = stock.build(module, tvm.target.Target(target, host="llvm")).mod.imports[0].imports[0].inspect_source()
    assert keyword in source
    assert "nms" in source
