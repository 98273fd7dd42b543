"""`Runner.detect_many` and `classify_many`."""

import io
import itertools
import os
import threading
from dataclasses import astuple

import numpy as np
import pytest
from PIL import Image

import convchain
from convchain import ConvchainError, Runner
from tests.support import MODELS, SAMPLE, SHAPES, write_classifier


@pytest.fixture(scope="module")
def photos():
    """Each of another size, with its shapes in other places."""
    pixels = np.asarray(Image.open(SAMPLE).convert("RGB"))
    return [pixels, pixels[::-1, 20:], pixels[:230], pixels[:, ::-1][10:], pixels[:, 280:]]


def numbers(found):
    return [np.hstack(astuple(item)[1:]).tolist() for item in found]


def assert_as_one_by_one(many, one, photos, **options):
    wanted = [numbers(one(photo, **options)) for photo in photos]
    assert len(set(map(str, wanted))) == len(photos)
    # A short list shares the Runner's own engine, and a stream gets one for each thread.
    for given in (photos, iter(photos)):
        for photo, want, result in zip(photos, wanted, many(given, **options), strict=True):
            assert (result.photo is photo, result.size, result.pixels) == (True, photo.shape[1::-1], None)
            np.testing.assert_allclose(numbers(result.found), want, atol=1e-3)


def test_many_photos_give_what_each_gives_alone(shapes_artifact, photos):
    runner = Runner(shapes_artifact, threads=2)
    assert_as_one_by_one(runner.detect_many, runner.detect, photos, conf=0.1, letterbox=True)


@pytest.mark.parametrize("head", ["boxes", "packed", "nms"])
def test_a_fixed_batch_is_filled_with_different_photos(tmp_path, photos, head, monkeypatch):
    runner = Runner(
        convchain.load(SHAPES / "shapes.cfg", batch=3, head=head).to_onnx(tmp_path / "m.onnx", verify=False)
    )
    assert_as_one_by_one(runner.detect_many, runner.detect, photos)
    calls, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *arguments: calls.append(1) or run(*arguments))
    assert (len(list(runner.detect_many(photos))), len(calls)) == (5, 2)


def test_the_samples_of_an_ssd_are_told_apart(tmp_path, photos):
    model = convchain.load(MODELS / "caffe/fork_ssd_detection/model.prototxt", batch=2, mean=128, scale=0.01)
    runner = Runner(model.to_onnx(tmp_path / "m.onnx", verify=False))
    assert_as_one_by_one(runner.detect_many, runner.detect, photos)


def test_a_classifier_takes_many_photos(tmp_path, photos):
    runner = Runner(convchain.load(write_classifier(tmp_path), batch=2).to_onnx(tmp_path / "m.onnx"))
    assert_as_one_by_one(runner.classify_many, runner.classify, photos, top=2)


def test_a_long_list_keeps_each_result_with_its_photo(shapes_artifact, photos):
    """Such photos go through each stage in groups, which a large or a damaged one splits."""
    runner, large = Runner(shapes_artifact, threads=1), Image.open(SAMPLE).resize((1400, 1100))
    given = [photos[index % len(photos)] for index in range(35)]
    given[3], given[7], given[8], given[34] = large, "no.jpg", "no.jpg", "no.jpg"
    for photo, result in zip(given, runner.detect_many(given), strict=True):
        assert result.photo is photo
        assert "no.jpg" in str(result.error) if photo is given[7] else result.found == runner.detect(photo)


def test_a_damaged_photo_is_reported_and_the_others_are_run(shapes_onnx, tmp_path):
    (tmp_path / "cut.png").write_bytes(SAMPLE.read_bytes()[:900])
    first, cut, missing, last = Runner(shapes_onnx).detect_many([SAMPLE, tmp_path / "cut.png", "no.jpg", SAMPLE])
    assert (first.error, len(first.found), last.found) == (None, 3, first.found)
    assert "no.jpg" in str(missing.error)
    with pytest.raises(ConvchainError, match=r"cut\.png"):
        len(cut.found)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_damaged_exif_record_stops_no_other_photo(shapes_onnx, tmp_path):
    """Its orientation claims billions of values, on which Pillow raises IndexError."""
    exif = Image.Exif()
    exif.update({271: "make", 274: 6})
    spoilt = exif.tobytes().replace(b"\1\x12\0\3\0", b"\1\x12\0\3\xc8")
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg", exif=spoilt)
    damaged, sound = Runner(shapes_onnx).detect_many([tmp_path / "a.jpg", SAMPLE])
    assert ("a.jpg" in str(damaged.error), len(sound.found)) == (True, 3)


def test_pillow_images_may_be_undecoded_repeated_or_damaged(shapes_onnx):
    runner, data = Runner(shapes_onnx, threads=4), SAMPLE.read_bytes()
    damaged, *others = runner.detect_many([Image.open(io.BytesIO(data[:900])), *[Image.open(io.BytesIO(data))] * 6])
    assert ("truncated" in str(damaged.error), [len(result.found) for result in others]) == (True, [3] * 6)


def test_an_endless_stream_is_read_only_a_little_ahead_and_leaves_no_thread(shapes_artifact, photos):
    runner, counter, threads = Runner(shapes_artifact, threads=2), itertools.count(), set(threading.enumerate())
    results = runner.detect_many((photos[0] for _ in counter), keep_pixels=True)
    for result in itertools.islice(results, 10):
        assert np.array_equal(result.pixels, photos[0])
    assert next(counter) <= 16
    for thread in set(threading.enumerate()) - threads:
        assert os.sched_getaffinity(thread.native_id) == os.sched_getaffinity(0)
    results.close()
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("photo", [SAMPLE, str(SAMPLE), np.zeros((4, 4, 3), "u1"), Image.new("RGB", (4, 4))], ids=type)
def test_one_photo_is_not_taken_for_many(shapes_onnx, photo):
    with pytest.raises(ConvchainError, match="list of photos"):
        Runner(shapes_onnx).detect_many(photo)
