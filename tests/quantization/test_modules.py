"""CPU modules in int8: the choice of layers, what the command says, and the faults that a conversion catches."""

import numpy as np
import pytest

import convchain
from convchain.emit.tvm import cpu
from convchain.emit.tvm.cpu import quantising
from convchain.ir import Origin, Window, at, ops
from convchain.ir.dims import symbol
from convchain.quantization.module_choice import choose
from convchain.system import processor
from convchain.system.progress import silent
from convchain.verification import Sample
from convchain.verification.int8_module import check_arithmetic
from tests.emit.tvm.cpu.integers import machine_with
from tests.quantization.nets import conv
from tests.support import SHAPES, model_of, normal, placeholder

pytestmark = pytest.mark.skipif("avx2" not in processor.extensions(), reason="no layer would be in int8")

SHAPE, RELU = (128, 12, 12), ops.LeakyRelu(0)
BATCHES = [{"x": normal(1, *SHAPE, seed=seed)} for seed in range(6)]


@pytest.fixture(autouse=True)
def fast_bytes(monkeypatch):
    """Prices at which int8 wins in layers as small as these."""
    monkeypatch.setattr(cpu, "integer_machine_of", lambda target: machine_with("avxvnni"))


def layer(name, x, *args, **options):
    y = conv(name, x, *args, **options)
    with at(Origin(name)):
        return RELU(y)


def chain(size=SHAPE[1:]):
    x = placeholder(1, SHAPE[0], *size)
    y = conv("last", layer("narrow", layer("wide", x, 128), 128, size=1))
    return model_of([x], [y], {"height": 12, "width": 12})


def test_the_error_is_the_expected_one_and_verify_repeats_the_check(samples, tmp_path):
    model = chain((symbol("height"), symbol("width")))
    conversion = model.save(tmp_path / "m.so", precision="int8", calibrate=samples(x=normal(8, *SHAPE)), min_snr=10)
    expected = choose(
        model.graph, BATCHES, 10, machine_with("avxvnni"), model.metadata.default_sizes, silent
    ).expected_snr
    assert conversion.metadata.quantization.layers == ("wide", "narrow")
    assert conversion.calibration.snr == pytest.approx(expected, abs=1.5)
    assert not conversion.calibration.is_modelled
    assert any("each layer" in line for line in conversion.verification.checked)
    labels = [label for label, _ in convchain.Runner(conversion.path).time_layers(BATCHES[0])]
    assert [label.split()[0] for label in labels if "int8" in label] == ["wide", "narrow"]


@pytest.mark.parametrize("min_snr", [30, 35, 40, 80])
def test_the_budget_holds(min_snr):
    graph, machine = chain().graph, machine_with("avxvnni")
    choice = choose(graph, BATCHES, min_snr, machine, {}, silent)
    assert choice.expected_snr >= min_snr
    assert bool(choice.quantization.layers) == (min_snr < 80)


def test_the_sensitive_layer_stays_out_of_int8():
    """One of its channels is huge and unread, which leaves the others a single step."""
    x, spike = placeholder(1, *SHAPE), np.where(np.arange(128) == 0, 1000, 1).astype("f4")
    reader = ops.Conv(normal(128, 128, 3, 3) / 34 * (spike == 1)[:, None, None], normal(128), Window.square(3, pad=1))
    y = conv("spiked", x, 128, gains=spike)
    with at(Origin("sensitive")):
        y = reader(y)
    model = model_of([x], [conv("last", layer("robust", y, 128))])
    choice = choose(model.graph, BATCHES, 20, machine_with("avxvnni"), {}, silent)
    assert choice.quantization.layers == ("spiked", "robust")


@pytest.mark.parametrize("fault", ["a scale 1% off", "a lost channel", "rows that round to 126"])
def test_a_small_fault_in_a_kernel_stops_the_conversion(samples, tmp_path, monkeypatch, fault):
    """Each is smaller than what int8 itself costs, or not much larger."""
    columns, rows = quantising.quantise_columns, quantising.quantise_rows

    def faulty_columns(weights, dot):
        factor = (np.arange(weights.shape[-2]) != 3)[:, None] if fault == "a lost channel" else np.float32(1.01)
        return columns(weights * factor if dot.bits == 8 else weights, dot)

    def faulty_rows(*arguments):
        with monkeypatch.context() as patched:
            patched.setitem(quantising.ROW_NORM, 8, 126)
            return rows(*arguments)

    monkeypatch.setattr(
        quantising, *(("quantise_rows", faulty_rows) if "rows" in fault else ("quantise_columns", faulty_columns))
    )
    file = samples(x=normal(8, *SHAPE))
    with pytest.raises(convchain.ConvchainError, match="wide, on the artifact's own inputs"):
        chain().to_tvm(tmp_path / "m.so", precision="int8", calibrate=file, min_snr=10)
    assert not (tmp_path / "m.so").exists()


def test_the_commands_report_the_mix_and_verify_it(command, samples, tmp_path):
    cfg, module = tmp_path / "net.cfg", tmp_path / "m.so"
    cfg.write_text(
        "[net]\nwidth=12\nheight=12\nchannels=128\n"
        + "[convolutional]\nfilters=128\nsize=3\npad=1\nactivation=leaky\n" * 2
    )
    file = samples(x=np.random.default_rng(0).random((8, *SHAPE), "f4"))
    result = command("darknet", cfg, "--random-weights", "--precision", "int8", "--calibrate", file, "-o", module)
    assert "int8    1 of 2 layers with weights, 50% of the multiply-adds" in result.out + result.err
    assert "(--min-snr 30)" in result.out + result.err
    checked = command("verify", cfg, "--random-weights", "--against", module)
    assert "a model of its int8 arithmetic" in checked.out + checked.err


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"target": "cuda"}, "for CPU targets"),
        ({"symmetric": True}, "does not apply with --to tvm"),
        ({}, "--calibrate"),
    ],
)
def test_what_a_module_cannot_take_is_refused(tmp_path, options, remedy):
    with pytest.raises(convchain.ConvchainError, match=remedy):
        convchain.load(SHAPES / "shapes.cfg").save(tmp_path / "m.so", precision="int8", **options)


def pooled(x, op=ops.MaxPool(Window.square(2, 2))):  # noqa: B008  (ops are frozen)
    with at(Origin("pool")):
        return op(x)


REORDERED = {
    "a mean before its 1x1 layer": lambda x: pooled(conv("b", x, 128, size=1), ops.AvgPool(Window.square(2, 2))),
    "a maximum before its activation": lambda x: pooled(layer("b", x, 128, groups=128)),
}


@pytest.mark.parametrize("block", REORDERED)
def test_layers_that_the_compiler_reorders_are_not_taken_for_faults(samples, tmp_path, block):
    x = placeholder(1, *SHAPE)
    model = model_of([x], [conv("last", layer("after", REORDERED[block](x), 128))])
    conversion = model.save(tmp_path / "m.so", precision="int8", calibrate=samples(x=normal(8, *SHAPE)), min_snr=10)
    assert "after" in conversion.metadata.quantization.layers


def test_a_classifier_that_ends_in_a_mean_is_measured(samples, tmp_path):
    x = placeholder(1, *SHAPE)
    model = model_of([x], [pooled(conv("last", layer("wide", x, 128), size=1), ops.ReduceMean((2, 3)))])
    conversion = model.save(tmp_path / "m.so", precision="int8", calibrate=samples(x=normal(8, *SHAPE)), min_snr=10)
    assert 20 < conversion.calibration.snr < 50


def test_layers_are_chosen_at_the_size_that_the_kernels_are_tuned_for(samples, tmp_path):
    """There the expansion joins a chain, which has no integers. At the samples' size it would stand alone."""
    x = placeholder(1, 24, symbol("height"), symbol("width"))
    y = conv("last", layer("depthwise", layer("expand", x, 192, size=1), 192, groups=192), stride=2, groups=2)
    model, file = model_of([x], [y], {"height": 200, "width": 200}), samples(x=normal(8, 24, 12, 12))
    conversion = model.save(tmp_path / "m.so", precision="int8", calibrate=file, min_snr=10, verify=False)
    labels = [label for label, _ in convchain.Runner(conversion.path).time_layers({"x": normal(1, 24, 12, 12)})]
    assert "expand Conv+Conv" in " ".join(labels)
    assert conversion.metadata.quantization.layers == ()
    at_their_size = [{"x": normal(1, 24, 12, 12)}], 10, machine_with("avxvnni"), {"height": 12, "width": 12}
    assert choose(model.graph, *at_their_size, silent).quantization.layers == ("expand",)


def test_a_budget_beyond_int16_is_refused_with_advice_that_helps(samples, tmp_path):
    with pytest.raises(convchain.ConvchainError, match=r"int16 leaves .* Lower --min-snr"):
        chain().save(tmp_path / "m.so", precision="int8", calibrate=samples(x=normal(8, *SHAPE)), min_snr=100)


def test_an_error_that_leaves_out_int16_says_so(samples, tmp_path):
    """The module shows its last layer only after the activation."""
    x = placeholder(1, *SHAPE)
    model = model_of([x], [layer("last", layer("wide", x, 128), 16)])
    conversion = model.save(tmp_path / "m.so", precision="int8", calibrate=samples(x=normal(8, *SHAPE)))
    assert conversion.calibration.is_modelled
    assert "in a model of its int8 layers alone" in str(conversion.verification)


def test_only_the_inputs_sizes_are_listed_as_untried(samples, tmp_path):
    x = placeholder(1, SHAPE[0], symbol("height"), symbol("width"))
    model = model_of([x], [conv("last", layer("wide", x, 128), stride=2)], {"height": 12, "width": 12})
    conversion = model.save(tmp_path / "m.so", precision="int8", calibrate=samples(x=normal(8, *SHAPE)), verify=False)
    found = check_arithmetic(model.graph, conversion.metadata, conversion.path, [Sample.of(model.graph, BATCHES[0])])
    assert found.unchecked == ("other sizes than height 12, width 12",)


def test_an_nms_that_finds_nothing_in_noise_is_verified_on_a_photo(samples, tmp_path, monkeypatch):
    model, (photo,) = (
        convchain.load(SHAPES / "shapes.cfg", head="nms", size="96x64"),
        np.load(SHAPES / "input.npz").values(),
    )
    grey = Sample.of(model.graph, {name: np.full_like(photo, 0.5) for name in model.inputs})
    monkeypatch.setattr("convchain.model.seeded_samples", lambda *_: [grey])
    file = samples(x=np.concatenate([np.roll(photo, shift, -1) for shift in range(8)]))
    found = model.save(tmp_path / "m.so", precision="int8", calibrate=file).verification
    assert not found.not_run
    assert "inputs of [1, 3, 64, 96]: the network gives nothing to compare on these inputs" in found.unchecked
