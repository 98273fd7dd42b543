"""The layers of text recognisers, against their forks' equations in NumPy."""

import numpy as np
import pytest

from convchain import ConvchainError
from tests.importers.caffe.nets import data, layer, load
from tests.support import ROUTES, assert_close, normal, opened

WEIGHT, FEEDBACK, BIAS = normal(12, 4, seed=1), normal(12, 3, seed=2), normal(12, seed=3)
FORK_BLOBS, BVLC_BLOBS = [WEIGHT, FEEDBACK, BIAS], [WEIGHT, BIAS, FEEDBACK]
BVLC_LSTM = layer("LSTM", "data cont", rest="recurrent_param { num_output: 3 }")


def lstm(x, continues=None):
    hidden = memory = np.zeros((x.shape[1], 3))
    results = []
    for time, features in enumerate(x):
        keep = 1 if continues is None else continues[time, :, None]
        sums = features @ WEIGHT.T + BIAS + keep * hidden @ FEEDBACK.T
        admit, remember, show = np.split(1 / (1 + np.exp(-sums[:, :9])), 3, axis=1)
        memory = keep * remember * memory + admit * np.tanh(sums[:, 9:])
        results.append(hidden := show * np.tanh(memory))
    return np.array(results, "f4")


@pytest.mark.parametrize("route", ROUTES)
def test_ctpn_runs_along_rows_of_any_width(route, tmp_path):
    fields = "lstm_param { num_output: 3 clipping_threshold: 1 }"
    model = load(
        tmp_path,
        data(1, 4, 2, 5),
        layer("Transpose", "data", "columns", "transpose_param { dim: 3 dim: 2 dim: 0 dim: 1 }"),
        layer("Reverse", "columns", "leftward", "reverse_param { axis: 0 }"),
        layer("Lstm", "leftward", "hidden", fields),
        layer("Reverse", "hidden"),
        blobs={"hidden": FORK_BLOBS},
        size="dynamic",
    )
    x = normal(1, 4, 3, 7)
    assert_close(opened(model, route, tmp_path).run({"data": x})["out"], lstm(x[0].T[::-1])[::-1])


@pytest.mark.parametrize(("shape", "batch"), [((6, 4), 1), ((6, 4, 1, 1), 1), ((6, 2, 2), 2)])
def test_caffe_lstm_takes_steps_and_sequences_on_one_axis(shape, batch, tmp_path):
    fields = f"lstm_param {{ num_output: 3 {f'batch_size: {batch}' * (batch > 1)} }}"
    lines = data(*shape), data(6, name="clip"), layer("Lstm", "data clip", rest=fields)
    x, clip = normal(*shape), np.array([0, 0, 1, 1, 0, 1], "f4")
    got = load(tmp_path, *lines, blobs={"out": FORK_BLOBS}).run({"data": x, "clip": clip})["out"]
    assert_close(got, lstm(x.reshape(-1, batch, 4), clip.reshape(-1, batch)).reshape(6, 3))


@pytest.mark.parametrize("shape", [(5, 2, 4), (7, 3, 4)])
def test_a_continuation_indicator_follows_the_sequence(shape, tmp_path):
    markers = layer("ContinuationIndicator", "", "cont", "continuation_indicator_param { time_step: 5 batch_size: 2 }")
    lines = data(*shape), markers, BVLC_LSTM, layer("Power", "cont", "shown")
    model = load(tmp_path, *lines, blobs={"out": BVLC_BLOBS})
    outputs = model.run({"data": (x := normal(*shape))})
    assert_close(outputs["out"], lstm(x))
    assert outputs["shown"].tolist() == [[0, 0]] + [[1, 1]] * 4
    assert len(model.notes) == (shape[0] != 5)


@pytest.mark.parametrize("route", ROUTES)
def test_markers_restart_sequences_of_any_length(route, tmp_path):
    lines = data(5, 2, 4), data(5, 2, name="cont"), BVLC_LSTM
    model = load(tmp_path, *lines, blobs={"out": BVLC_BLOBS}, batch="dynamic")
    x, continues = normal(4, 2, 4), np.array([[0, 0], [1, 0], [0, 1], [1, 1]], "f4")
    assert_close(opened(model, route, tmp_path).run({"data": x, "cont": continues})["out"], lstm(x, continues))


def test_transpose_must_list_every_axis(tmp_path):
    with pytest.raises(ConvchainError, match=r"line 2.*no order of the axes"):
        load(tmp_path, data(1, 2, 3), layer("Transpose", rest="transpose_param { dim: 1 dim: 0 }"))
