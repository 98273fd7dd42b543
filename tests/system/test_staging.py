"""A conversion that fails leaves nothing behind, and the earlier output stays."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import convchain
from convchain import ConvchainError
from convchain.artifact.formats import FORMATS
from convchain.system.staging import staged
from tests.support import contents


def plant_earlier_output(to):
    for suffix in FORMATS[to].suffixes:
        Path("out" + suffix).write_text("earlier")
    return "out" + FORMATS[to].suffix


def write_pair(path):
    with staged(path, []) as temporary:
        temporary.write_text("new model")
        temporary.with_suffix(".data").write_text("new data")


def test_files_appear_together_at_the_end(tmp_path):
    (tmp_path / "m.data").write_text("earlier")
    write_pair(tmp_path / "m.txt")
    assert contents(tmp_path) == {"m.txt": b"new model", "m.data": b"new data"}


@pytest.mark.parametrize("earlier", [[], ["m.txt"], ["m.data"], ["m.txt", "m.data"]])
@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("fatal_rename", range(3))
def test_an_interruption_at_any_rename_leaves_the_old_pair_or_the_new(
    tmp_path, monkeypatch, earlier, moment, fatal_rename
):
    for name in earlier:
        (tmp_path / name).write_text("earlier")
    before, rename, done = contents(tmp_path), Path.replace, []

    def interrupted(source, target):
        is_fatal = len(done) == fatal_rename % (2 + ("m.data" in earlier))
        done.append(target)
        if not (is_fatal and moment == "before"):
            rename(source, target)
        if is_fatal:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_pair(tmp_path / "m.txt")
    assert contents(tmp_path) in (before, {"m.txt": b"new model", "m.data": b"new data"})


@pytest.mark.parametrize("to", FORMATS)
def test_an_interrupted_conversion_changes_nothing(shapes, workspace, to):
    def interrupt(step, done, total):
        if step == "Verifying":
            raise KeyboardInterrupt

    output = plant_earlier_output(to)
    before = contents(workspace)
    with pytest.raises(KeyboardInterrupt):
        shapes.save(output, progress=interrupt)
    assert contents(workspace) == before


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_command_cleanly(workspace, ending):
    script = (
        "import signal, convchain.cli, convchain.model\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler), signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
        f"convchain.model.verify_written = lambda *_: signal.raise_signal({int(ending)})\n"
        "convchain.cli.main()"
    )
    output = plant_earlier_output("onnx")
    before = contents(workspace)
    done = subprocess.run([sys.executable, "-c", script, "darknet", "shapes.cfg", "-o", output], capture_output=True)
    assert (done.returncode, b"Traceback" in done.stderr) == (128 + ending, False)
    assert contents(workspace) == before


@pytest.mark.parametrize("to", FORMATS)
def test_a_full_disk_changes_nothing(workspace, to):
    """A limit on file size stands in for it: the text fits, and the weights do not."""
    script = (
        "import resource, convchain.cli\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))\n"
        "convchain.cli.main()"
    )
    output = plant_earlier_output(to)
    before = contents(workspace)
    done = subprocess.run(
        [sys.executable, "-B", "-c", script, "darknet", "shapes.cfg", "-o", output], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert done.stderr.startswith("Error:")
    assert "Traceback" not in done.stderr
    assert contents(workspace) == before


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_output_that_is_an_input_by_another_name_is_refused(workspace, link):
    link("shapes.weights", "out.onnx")
    before = contents(workspace)
    with pytest.raises(ConvchainError, match="is one of the inputs"):
        convchain.load("shapes.cfg").to_onnx("out.onnx")
    assert contents(workspace) == before


def test_a_companion_file_that_is_an_input_is_refused(shapes, workspace):
    shapes.to_caffe("net.prototxt")
    Path("net.prototxt").rename("deploy.prototxt")
    before = contents(workspace)
    with pytest.raises(ConvchainError, match=r"net\.caffemodel is one of the inputs"):
        convchain.load("deploy.prototxt", "net.caffemodel").to_caffe("net.prototxt")
    assert contents(workspace) == before


@pytest.mark.parametrize(("to", "source"), [("onnx", "m.onnx"), ("caffe", "m.prototxt")])
def test_the_default_output_avoids_the_inputs(shapes, workspace, command, to, source):
    written = shapes.save(source).files
    before = contents(workspace)
    assert command(to, source, "--to", to).code == 0
    after = contents(workspace)
    assert before.items() <= after.items()
    assert set(after) - set(before) == {f"m.converted{file.suffix}" for file in written}
    assert "is one of the inputs" in command(to, source, "-o", source).err


@pytest.mark.parametrize(
    ("output", "cause"), [("missing/m.onnx", "there is no folder"), ("folder.onnx", "not a regular file")]
)
def test_an_impossible_output_is_explained(shapes, workspace, output, cause):
    Path("folder.onnx").mkdir()
    with pytest.raises(ConvchainError, match=cause):
        shapes.to_onnx(output)
