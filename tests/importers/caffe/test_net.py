"""Which layers run, what their blobs hold, and what is refused."""

import numpy as np
import pytest

import convchain
from convchain import ConvchainError
from convchain.importers.caffe import net
from tests.importers.caffe.nets import data, layer, load, run

IMAGE = data(1, 2, 4, 4)
DENSE = layer("InnerProduct", rest="inner_product_param { num_output: 1 }")


def test_the_stages_of_a_state_block_count_and_its_level_does_not(tmp_path):
    rules = {"a": 'stage: "deploy"', "b": 'not_stage: "deploy"', "c": "min_level: 1", "d": 'stage: "other"'}
    layers = [layer("ReLU", top=name, rest=f"include {{ {rule} }}") for name, rule in rules.items()]
    assert list(load(tmp_path, 'state { stage: "deploy" level: 2 }', data(3), *layers).outputs) == ["a"]


def test_batch_norm_in_phase_train_uses_the_batch(tmp_path):
    model = load(tmp_path, data(2, 1), layer("BatchNorm", rest="phase: TRAIN"), blobs={"out": [[9], [4], [1]]})
    np.testing.assert_allclose(run(model, [[1], [5]])["out"], [[-1], [1]], rtol=1e-5)


def test_work_in_place_on_a_view_reaches_later_readers_only(tmp_path):
    layers = [
        layer("Power", top="a", rest="power_param { shift: 1 }"),
        layer("Power", "a", "before"),
        layer("Flatten", "a", "view"),
        layer("ReLU", "view", "view", name="relu"),
        layer("Power", "a", "after"),
    ]
    outputs = run(load(tmp_path, data(1, 1, 2), *layers), [[[-3, 3]]])
    assert outputs == {"after": [[[0, 4]]], "before": [[[-2, 4]]], "view": [[0, 4]]}


def test_a_pool_keeps_its_size_only_if_the_net_needs_that(tmp_path):
    pool = layer("Pooling", top="pool", rest="pooling_param { kernel_size: 2 }")
    stock = load(tmp_path, data(1, 1, 2, 2), pool)
    assert (run(stock, [[[[4, 3], [2, 1]]]]), stock.notes) == ({"pool": [[[[4]]]]}, [])
    patched = load(tmp_path, data(1, 1, 2, 2), pool, layer("Eltwise", "data pool"))
    assert run(patched, [[[[1, 2], [4, 3]]]]) == {"out": [[[[5, 5], [8, 6]]]]}
    assert "darknet2caffe" in str(patched.notes[0])


def test_a_deep_net_needs_no_recursion(tmp_path):
    kinds = ("Flatten", "AbsVal")  # views, each of them overwritten
    layers = [
        layer(kinds[index % 2], f"b{(index + 1) // 2}", f"b{index // 2 + 1}", name=f"l{index}") for index in range(5000)
    ]
    model = load(tmp_path, data(1, 2, name="b0"), *layers)
    runner = convchain.Runner(model.to_onnx(tmp_path / "net.onnx", verify=False))
    assert run(runner, [[-2, 3]]) == {"b2500": [[2, 3]]}


def test_the_layer_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(net, "MAX_LAYERS", 2)
    with pytest.raises(ConvchainError, match="1 to 2 layers, and this has 3"):
        load(tmp_path, IMAGE, layer("ReLU"), layer("ReLU", top="b"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (layer("Relu"), "line 2, layer out: .*Did you mean ReLU"),
        (layer("ReLU", rest="relu_param { negative_slop: 1 }"), "Did you mean negative_slope"),
        (layer("ReLU", rest="relu_param { negative_slope: 0,1 }"), "line 2"),
        (layer("ReLU", rest="relu_param { negative_slope: 1 negative_slope: 2 }"), "more than once"),
        (layer("ReLU", rest="relu_param { negative_slope: nan }"), "finite number"),
        (layer("ReLU", "date"), "Did you mean data"),
        (layer("ReLU") + layer("TanH"), "already writes out"),
        (layer("ReLU") + layer("TanH", top="data"), "which an earlier layer reads"),
        (layer("LRN", top="data"), "cannot work in place"),
        (layer("Dropout", rest="phase: TRAIN"), "Dropout is random"),
        (layer("Eltwise"), "takes at least 2"),
        (layer("Pooling", rest="pooling_param { pool: AVERAGE kernel_size: 2 }"), "one of MAX, AVE"),
        (layer("Pooling", rest="pooling_param { pool: STOCHASTIC kernel_size: 2 }"), "STOCHASTIC"),
        (layer("Pooling", rest="pooling_param { kernel_size: 2 pad: 2 }"), "less than the kernel"),
        (layer("Reshape", rest="reshape_param { shape { dim: 5 dim: -1 } }"), "32 values cannot be divided"),
        (layer("Tile", rest="tile_param { tiles: 2000000000 }"), "exceeds the limit"),
        (layer("Convolution", rest="convolution_param { num_output: 2000000000 kernel_size: 3 }"), "limit"),
        (DENSE, "--random-weights"),
        ('layers { name: "old" type: RELU }', "mixes `layer` with the older"),
        ("// a comment", "line 2"),
        ("layer { name: 'open }", "closing quote"),
        (r"layer { name: 'open\'", "closing quote"),
        (r"layer { name: 'C:' '\images' }", "line 2: .* should be doubled"),
        (r"layer { name: '\777' }", "should be doubled"),
    ],
)
def test_mistakes_are_named(text, words, tmp_path):
    with pytest.raises(ConvchainError, match=words):
        load(tmp_path, IMAGE, text)


@pytest.mark.parametrize(
    ("blobs", "words"),
    [
        ({"out": [[[1, np.nan]], [0]]}, "NaN or infinity"),
        ({"out": [[[1, 2]]]}, "needs a bias too"),
        ({"out": [[[1, 2]], [0], [0]]}, "has 3 blobs for it, but it uses 2"),
        ({"out": [[[1], [2]], [0]]}, r"needs the shape \[1, 2\]"),
        ({"out2": [[[1, 2]], [0]]}, "silently .* No layer takes the weights of out2"),
    ],
)
def test_weights_that_do_not_fit(blobs, words, tmp_path):
    with pytest.raises(ConvchainError, match=words):
        load(tmp_path, data(1, 2), DENSE, blobs=blobs)


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "holds no layers"), (b"version https://git-lfs", "Git LFS"), (b"<!DOCTYPE html>", "web page")],
)
def test_other_files_in_place_of_the_weights(content, words, tmp_path):
    (tmp_path / "net.caffemodel").write_bytes(content)
    with pytest.raises(ConvchainError, match=words):
        load(tmp_path, data(1, 2), DENSE)
