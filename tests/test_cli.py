import json
import os
import platform
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import convchain
from convchain import cli
from tests.support import contents

ODD_NAMES = ["[bold red]circle", "[/square]:smile:", "tri\x1b[2Jangle"]
SHOWN_NAMES = ["[bold red]circle", "[/square]:smile:", "tri\ufffd[2Jangle"]


def imported_by(*words):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "convchain", *words], capture_output=True)
    assert done.returncode == 0
    return {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.decode().splitlines()}


def test_help_imports_nothing_heavy():
    modules = imported_by("--help")
    assert "typer" in modules
    assert not modules & {"numpy", "onnx", "onnxruntime", "tvm", "tvm_ffi", "PIL", "google"}


def test_a_conversion_to_onnx_never_imports_tvm(workspace):
    modules = imported_by("darknet", "shapes.cfg")
    assert "onnxruntime" in modules
    assert not modules & {"tvm", "tvm_ffi"}


def test_version(command):
    assert command("--version").out == f"convchain {convchain.__version__}\n"


@pytest.mark.parametrize("name", [item.name or item.callback.__name__ for item in cli.app.registered_commands])
def test_every_command_has_help(command, name):
    ending = command(name, "--help")
    assert ending.code == 0
    assert "Print only errors" in " ".join(ending.out.split())


def test_the_shell_completes_commands_and_options(command, monkeypatch):
    monkeypatch.setenv("_CONVCHAIN_COMPLETE", "complete_bash")
    for line, want in (("convchain insp", "inspect"), ("convchain darknet --rand", "--random-weights")):
        monkeypatch.setenv("COMP_WORDS", line)
        monkeypatch.setenv("COMP_CWORD", str(line.count(" ")))
        assert command().out.split() == [want]


def test_a_conversion_says_what_it_wrote(command, workspace):
    ending = command("darknet", "shapes.cfg", "shapes.weights", "--head", "nms", "--size", "96x64", "--opset", "11")
    assert (ending.code, ending.err) == (0, "")
    for text in ("Wrote shapes.onnx", "input: float32[1, 3, 64, 96]", "detections: float32[1, 300, 6]", "Verified"):
        assert text in ending.out
    assert onnx.load("shapes.onnx").opset_import[0].version == 11


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs a linker for x86")
def test_a_module_for_another_machine_says_how_to_verify_it(command, workspace, monkeypatch):
    monkeypatch.setattr("convchain.system.processor.extensions", frozenset)
    ending = command("darknet", "shapes.cfg", "--outputs", "conv_0", "--to", "tvm", "--target", "x86-64-v3")
    assert "target  x86-64-v3 (x86_64)\nNot verified: " in ending.out
    assert ending.out.endswith(": convchain verify shapes.cfg --against shapes.so\n")


@pytest.mark.parametrize("words", ["-q darknet shapes.cfg", "darknet shapes.cfg -q", "darknet --quiet shapes.cfg"])
def test_quiet(command, workspace, words):
    assert vars(command(*words.split())) == {"code": 0, "out": "", "err": ""}
    assert Path("shapes.onnx").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("darknet missing.cfg", "Cannot read missing.cfg"),
        ("darknet shapes.weights shapes.cfg", "swapped"),
        ("caffe shapes.cfg", "Use `convchain darknet`"),
        ("darknet shapes.cfg --to onxx", "Did you mean onnx?"),
        ("darknet shapes.cfg --to tvm -o m.onnx", "must end in .so"),
        ("darknet shapes.cfg --target cuda", "--target applies only with --to tvm"),
        ("darknet shapes.cfg --to caffe --size dynamic", "needs fixed shapes"),
        ("darknet shapes.cfg --size 96x", "such as 608x352"),
        ("darknet shapes.cfg --outputs conv4", "Did you mean conv_4?"),
        ("darknet shapes.cfg --mean 1,2", "one for each input channel"),
        ("inspect sample.png", "Cannot tell the format"),
        ("verify shapes.cfg --against missing.onnx", "Cannot read missing.onnx"),
        ("bench shapes.cfg", "Convert it to .onnx or .so first"),
        ("zoo shapes.cfg", "is not a folder"),
    ],
)
def test_a_refusal_is_one_line_on_standard_error(command, workspace, words, cause):
    before = contents(workspace)
    ending = command(*words.split())
    assert (ending.code, ending.out, ending.err.count("\n")) == (1, "", 1)
    assert cause in ending.err
    assert contents(workspace) == before


def test_inspect_prints_a_line_for_each_layer(command, workspace):
    layers = json.loads(command("inspect", "shapes.cfg", "--json").out)["layers"]
    lines = command("inspect", "shapes.cfg").out.splitlines()
    assert [line.split()[0] for line in lines[1 : lines.index("")]] == [layer["origin"]["layer"] for layer in layers]
    assert "MACs         13,260,800 (0.03 GFLOP)" in lines


def test_names_stay_text(command, workspace):
    Path("shapes.names").write_text("\n".join(ODD_NAMES))
    assert "Wrote [red]m.onnx" in command("darknet", "shapes.cfg", "-o", "[red]m.onnx").out
    for words in (("run", "[red]m.onnx", "sample.png"), ("inspect", "shapes.cfg")):
        shown = command(*words).out
        assert all(name in shown for name in SHOWN_NAMES)
    assert "[/b]\ufffd.cfg" in command("darknet", "[/b]\x1b.cfg").err


def test_only_a_terminal_gets_progress_and_colour(workspace):
    words = [sys.executable, "-m", "convchain", "darknet", "shapes.cfg", "-o", "[b]m.onnx"]
    plain = {name: value for name, value in os.environ.items() if "COLOR" not in name} | {"TERM": "xterm"}
    screen, terminal = pty.openpty()
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=terminal, env=plain) as process:
        os.close(terminal)
        shown = b""
        with os.fdopen(screen, "rb", buffering=0) as stream, pytest.raises(OSError):  # that is how a terminal ends
            while chunk := stream.read(4096):
                shown += chunk
        piped = process.stdout.read()
    assert b"Writing [b]m.onnx" in shown
    assert piped.startswith(b"Wrote [b]m.onnx")
    assert b"\x1b" not in piped


@pytest.mark.parametrize("shapes", [["1x3x64x64"], ["input=1x3x64x64", "input=1x3x96x96"]])
def test_each_input_shape_needs_a_name_of_its_own(workspace, command, shapes):
    ending = command("darknet", "shapes.cfg", *(f"--input-shape={shape}" for shape in shapes))
    assert (ending.code, "once for each input, with its name" in ending.err) == (1, True)


def test_an_output_name_that_is_not_utf8_is_explained(workspace, command):
    ending = command("darknet", "shapes.cfg", "-o", os.fsdecode(b"caf\xe9.onnx"))
    assert (ending.code, "no UTF-8 path" in ending.err) == (1, True)


@pytest.mark.parametrize("words", ["-o a.onnx --output b.onnx", "--size 64 --size 96", "--verify --no-verify"])
def test_an_option_given_twice_is_refused(workspace, command, words):
    before = contents(workspace)
    ending = command("darknet", "shapes.cfg", "-q", "-q", *words.split())
    assert (ending.code, "is given 2 times" in ending.err, contents(workspace)) == (1, True, before)


@pytest.mark.parametrize("name", ["darknet", "inspect"])
def test_what_was_assumed_is_said(workspace, command, name):
    Path("shapes.names").unlink()
    shown = " ".join(command(name, "shapes.cfg").out.split())
    for text in ("fork alexeyab (assumed", "photos stretch", "no class names found"):
        assert text in shown
    shown = " ".join(command(name, "shapes.cfg", "--dialect", "hank", "--letterbox").out.split())
    assert "fork hank (as given) photos letterbox" in shown


@pytest.mark.parametrize("words", [["-h"], ["darknet", "-h"], ["zoo", "-h"]])
def test_help_shows_no_python_types(command, words):
    ending = command(*words)
    assert (ending.code, "Usage" in ending.out, re.findall(r"<bool>|<list\[str", ending.out)) == (0, True, [])


def test_a_model_that_a_browser_saved_as_text_is_read(workspace, command, shapes_onnx):
    Path("shapes.cfg").rename("shapes.cfg.txt")
    assert "circle, square, triangle" in command("inspect", "shapes.cfg.txt").out
    assert command("verify", "shapes.cfg.txt", "--against", shapes_onnx).code == 0
    assert command("darknet", "shapes.cfg.txt").out.startswith("Wrote shapes.onnx")


def test_a_system_without_sighup_converts(workspace, command, monkeypatch):
    monkeypatch.delattr(signal, "SIGHUP")
    assert command("darknet", "shapes.cfg").code == 0


def in_a_process(*words, stdout=subprocess.PIPE, **variables):
    command = [sys.executable, "-m", "convchain", *words]
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=os.environ | variables)


@pytest.mark.parametrize("words", ["--help", "inspect shapes.cfg", "inspect shapes.cfg --json"])
def test_a_full_standard_output_is_explained(workspace, words):
    with Path("/dev/full").open("w") as full:
        done = in_a_process(*words.split(), stdout=full)
    assert (done.returncode, done.stderr) == (1, "Error: Cannot write the output: No space left on device.\n")


def test_a_letter_that_the_outputs_encoding_lacks_is_escaped(workspace):
    Path("shapes.names").write_text("円\ncarré\nc\n", encoding="utf-8")
    done = in_a_process("inspect", "shapes.cfg", PYTHONIOENCODING="ascii")
    assert (done.returncode, r"\u5186, carr\xe9, c" in done.stdout) == (0, True)


def test_a_narrow_screen_breaks_lines_between_words(workspace):
    words = "inspect", "shapes.cfg", "--size", "4096"
    narrow, wide = (in_a_process(*words, COLUMNS=columns).stdout for columns in ("80", "200"))
    assert max(map(len, narrow.splitlines())) <= 80 < max(map(len, wide.splitlines()))
    assert sorted(narrow.split()) == sorted(wide.split())
