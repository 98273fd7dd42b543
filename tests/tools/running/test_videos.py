"""`convchain run` on videos."""

import json
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import convchain
from tests.support import SAMPLE, contents

PHOTO = np.asarray(Image.open(SAMPLE).convert("RGB"))[:400, :420]
BLANK = np.full_like(PHOTO, 255)
FRAMES, COUNTS = [PHOTO, BLANK, PHOTO, PHOTO, BLANK], [3, 0, 3, 3, 0]
SECONDS = [0, 0.1, 0.2, 0.6, 0.7]  # with a gap, as phones and screen recorders leave


def write_video(path, frames=FRAMES, seconds=SECONDS, rotation=0, **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream("libx264", 10, {"preset": "ultrafast", "crf": "12", "g": "5"})
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels, time in zip(frames, seconds, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = round(time * 10), Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def read_video(path):
    with av.open(path) as container:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]


def assert_as_in_the_photo(found, artifact):
    wanted = {item.label: pytest.approx(item.box, abs=3) for item in convchain.Runner(artifact).detect(PHOTO)}
    assert {item["label"]: tuple(item["box"]) for item in found} == wanted


def test_videos_and_photos_give_results_by_frame(command, workspace, shapes_artifact):
    write_video("a.mp4")
    write_video(Path("b:%d.MKV"), FRAMES[:2], SECONDS[:2])
    record = json.loads(command("run", shapes_artifact, "a.mp4", "sample.png", "b:%d.MKV", "--json").out)
    frames = record["videos"]["a.mp4"]
    assert [(x["frame"], x["seconds"], len(x["found"])) for x in frames] == [
        *zip(range(5), SECONDS, COUNTS, strict=True)
    ]
    assert_as_in_the_photo(frames[3]["found"], shapes_artifact)
    assert (list(record["photos"]), len(record["videos"]["b:%d.MKV"])) == (["sample.png"], 2)
    assert record["sizes"]["a.mp4"] == {"width": 420, "height": 400}


@pytest.mark.parametrize("output", ["out.mp4", "out.mov", "out.mkv", "out.avi", "out.webm", "out.gif"])
def test_a_video_is_annotated_and_keeps_its_times(command, workspace, shapes_onnx, output):
    write_video("a.mp4")
    assert "9 results in 5 frames" in command("run", shapes_onnx, "a.mp4", "-o", output).out
    times, pictures = zip(*read_video(output), strict=True)
    if output != "out.avi":  # which holds no times, but empty frames in the gap
        assert times == pytest.approx(SECONDS, abs=0.002)
    changed = [(abs(new.astype(int) - old).max(axis=2) > 80).mean() for new, old in zip(pictures, FRAMES, strict=True)]
    assert [0.01 < share < 0.1 if count else share == 0 for share, count in zip(changed, COUNTS, strict=True)] == [
        1
    ] * 5


@pytest.mark.parametrize("rotation", [90, -90, 180])
def test_a_phones_video_is_turned_upright(command, workspace, shapes_onnx, rotation):
    write_video("a.mov", [np.rot90(PHOTO, -rotation // 90)], [0], rotation)
    record = json.loads(command("run", shapes_onnx, "a.mov", "--json", "-o", "out.mp4").out)
    assert_as_in_the_photo(record["videos"]["a.mov"][0]["found"], shapes_onnx)
    assert read_video("out.mp4")[0][1].shape == PHOTO.shape


def test_an_animated_gif_is_a_video_and_a_still_one_a_photo(command, workspace, shapes_onnx):
    Path("gifs").mkdir()
    first, *others = (Image.fromarray(pixels[1:, 1:]) for pixels in FRAMES[:3])
    first.save("gifs/moving.gif", save_all=True, append_images=others, duration=200)
    first.save("gifs/still.gif")
    record = json.loads(command("run", shapes_onnx, "gifs", "--json", "-o", "drawn").out)
    assert [(x["seconds"], len(x["found"])) for x in record["videos"]["gifs/moving.gif"]] == [
        (0, 3),
        (0.2, 0),
        (0.4, 3),
    ]
    assert sorted(contents(Path("drawn"))) == ["moving.gif.mp4", "still.gif.png"]
    assert [pixels.shape for _, pixels in read_video("drawn/moving.gif.mp4")] == [PHOTO.shape] * 3
    assert "is a video" in command("run", shapes_onnx, "gifs/moving.gif", "-o", "one.png").err


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_a_video_that_is_cut_short_is_named_and_its_frames_are_kept(command, workspace, shapes_onnx, name, options):
    write_video(name, [PHOTO[:96, :96]] * 30, np.arange(30) / 10, **options)
    Path(name).write_bytes(Path(name).read_bytes()[: Path(name).stat().st_size * 2 // 3])
    ending = command("run", shapes_onnx, name, "--json")
    assert (ending.code, f"{name} is damaged" in ending.err) == (1, True)
    assert 10 <= len(json.loads(ending.out)["videos"][name]) < 30


@pytest.mark.parametrize("content", [b"", b"no video", b"ffconcat version 1.0\nfile a.mp4\n"])
def test_a_file_that_is_no_video_does_not_stop_the_others(command, workspace, shapes_onnx, content):
    write_video("a.mp4")
    Path("b.mp4").write_bytes(content)
    ending = command("run", shapes_onnx, "b.mp4", "a.mp4", "-o", "drawn")
    assert (ending.code, "video b.mp4" in ending.err, list(contents(Path("drawn")))) == (1, True, ["a.mp4"])


def test_each_frame_gets_its_labels(command, workspace, shapes_onnx):
    write_video("a.mp4")
    ending = command("run", shapes_onnx, "a.mp4", "--format", "yolo", "-o", "labels", "--format", "coco", "--json")
    lines = {name: text.count(b"\n") for name, text in contents(Path("labels/a")).items()}
    assert lines == {f"a_00000{number}.txt": count for number, count in enumerate(COUNTS)}
    assert {result["image_id"] for result in json.loads(ending.out)} == {"a_000000", "a_000002", "a_000003"}


def test_without_pyav_the_remedy_is_named(command, workspace, shapes_onnx, monkeypatch):
    write_video("a.mp4")
    monkeypatch.setitem(sys.modules, "av", None)
    ending = command("run", shapes_onnx, "a.mp4")
    assert (ending.code, "pip install av" in ending.err) == (1, True)
