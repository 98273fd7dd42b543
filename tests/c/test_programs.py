"""C programs use CPU modules. `.ci/real-c` also runs these with sanitizers, for ARM in QEMU, and with OpenCV."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import convchain
from convchain.artifact import c_interface
from convchain.system import processor
from convchain.system.environment import environment
from tests.support import ROOT, SAMPLE, write_classifier

HERE, EXAMPLES, RUNTIME = Path(__file__).parent, ROOT / "examples", ROOT / "convchain/emit/tvm/cpu"
IS_THOROUGH = bool(os.environ.get("CONVCHAIN_ALL_C_TOOLCHAINS"))
thorough = pytest.mark.skipif(not IS_THOROUGH, reason=".ci/real-c runs it")


@dataclass(frozen=True)
class Toolchain:
    compiler: str = "cc"
    launcher: str = ""
    target: str = "llvm"

    def module(self, model, path):
        """The compiler's options reach the module's own C too."""
        script = path.with_suffix(".sh")
        script.write_text(f'#!/bin/sh\nexec {self.compiler} "$@"\n')
        script.chmod(0o755)
        with environment(CXX=str(script)):
            return model.to_tvm(path, target=self.target, verify=False)

    def build(self, source, folder, *options):
        program = folder / source.stem
        includes = [f"-I{c_interface.HEADER.parent}", f"-I{RUNTIME}"]
        subprocess.run([*self.compiler.split(), *includes, source, *options, "-lm", "-o", program], check=True)
        return program

    def run(self, program, *words, folder=None, **variables):
        """With no PATH, or anything else that leads to Python or TVM."""
        launcher, *options = self.launcher.split() or ["env"]
        words = [shutil.which(launcher), *options, program, *words]
        return subprocess.check_output(words, env=variables, cwd=folder, text=True, timeout=120)


NATIVE = Toolchain()
OTHERS = {
    # The sanitizers' shadow memory may clash with addresses that are chosen at random.
    "address": Toolchain("cc -g -fsanitize=address,undefined -fno-sanitize-recover=all", "setarch -R"),
    "thread": Toolchain("cc -g -fsanitize=thread -Wno-tsan", "setarch -R"),
    "aarch64": Toolchain(
        "aarch64-linux-gnu-gcc", "qemu-aarch64 -cpu cortex-a72 -L /usr/aarch64-linux-gnu", "cortex-a72"
    ),
}
TOOLCHAINS = {"native": NATIVE} | (OTHERS if IS_THOROUGH else {})


@pytest.fixture(scope="module", params=TOOLCHAINS.values(), ids=TOOLCHAINS)
def toolchain(request):
    return request.param


@pytest.fixture(scope="module")
def detector(toolchain, shapes, shapes_so, tmp_path_factory):
    return shapes_so if toolchain is NATIVE else toolchain.module(shapes, tmp_path_factory.mktemp("c") / "shapes.so")


@pytest.fixture(scope="module")
def pool(toolchain, tmp_path_factory):
    return toolchain.build(HERE / "pool.c", tmp_path_factory.mktemp("c"), "-pthread")


def assert_runners_boxes(printed, shapes_so):
    want = convchain.Runner(shapes_so).detect(SAMPLE)
    got = re.findall(r"(\w+) ([\d.]+) at (.*)", printed)
    assert [label for label, _, _ in got] == [x.label for x in want] == ["triangle", "circle", "square"]
    np.testing.assert_allclose([float(score) for _, score, _ in got], [x.score for x in want], atol=1e-4)
    np.testing.assert_allclose([json.loads(box) for _, _, box in got], [x.box for x in want], atol=0.01)


def test_the_example_gives_runners_boxes(toolchain, detector, shapes_so, tmp_path):
    Image.open(SAMPLE).convert("RGB").save(tmp_path / "sample.ppm")
    program = toolchain.build(EXAMPLES / "detect.c", tmp_path, "-DONLY_PPM", detector)
    assert_runners_boxes(toolchain.run(program, tmp_path / "sample.ppm"), shapes_so)


@thorough
def test_the_example_reads_png_with_stb(shapes_so, tmp_path):
    assert_runners_boxes(NATIVE.run(NATIVE.build(EXAMPLES / "detect.c", tmp_path, shapes_so), SAMPLE), shapes_so)


@thorough
def test_the_loop_over_opencvs_frames_gives_runners_boxes(shapes_so, tmp_path):
    for number in range(3):
        Image.open(SAMPLE).convert("RGB").save(tmp_path / f"{number}.png")
    options = ["-Wall", "-Werror", "-isystem/usr/include/opencv4", "-lopencv_core", "-lopencv_videoio", "-ldl"]
    program = Toolchain("c++").build(EXAMPLES / "video.cpp", tmp_path, *options)
    lines = NATIVE.run(program, shapes_so, tmp_path / "%d.png").splitlines()
    for number in range(3):
        assert_runners_boxes("\n".join(line for line in lines if line.startswith(f"{number}: ")), shapes_so)


def test_a_module_needs_only_the_c_library(detector, toolchain):
    needed = set(re.findall(r"NEEDED.*\[(\w+)", subprocess.check_output(["readelf", "-d", detector], text=True)))
    sanitizers = {"libasan", "libubsan", "libtsan"} if "sanitize" in toolchain.compiler else set()
    assert {"libc"} <= needed <= {"libc", "libm", "libpthread", "libdl"} | sanitizers


def test_a_module_suits_an_older_c_library(detector):
    versions = re.findall(r"Name: GLIBC_2\.(\d+)", subprocess.check_output(["readelf", "-V", detector], text=True))
    assert max(map(int, versions)) <= 17


def test_two_modules_in_one_program_refuse_each_mistake(toolchain, detector, tmp_path):
    names = ["convchain-metadata:{}", '"};*/ \\ ??/ 猫', *"abcde"]
    model = convchain.load(write_classifier(tmp_path), size="dynamic", names=names)
    classifier = toolchain.module(model, tmp_path / "classifier.so")
    assert list(convchain.inspect(classifier).metadata.names) == names
    program = toolchain.build(HERE / "interface.c", tmp_path, "-pthread", "-ldl")
    assert toolchain.run(program, detector, classifier) == ""


@thorough
@pytest.mark.parametrize(("target", "launcher"), [("x86-64-v3", "qemu-x86_64 -cpu Nehalem"), ("cortex-a76", None)])
def test_a_processor_that_lacks_instructions_gets_an_error(target, launcher, shapes, tmp_path, capfd):
    toolchain = Toolchain(launcher=launcher) if launcher else OTHERS["aarch64"]
    module = shapes.to_tvm(tmp_path / "m.so", target=target, verify=False)
    Image.new("RGB", (4, 4)).save(tmp_path / "black.ppm")
    with pytest.raises(subprocess.CalledProcessError, match="exit status 1"):
        toolchain.run(toolchain.build(EXAMPLES / "detect.c", tmp_path, "-DONLY_PPM", module), tmp_path / "black.ppm")
    assert f"built for {target}, and this processor lacks" in capfd.readouterr().err


@pytest.mark.parametrize("check", ["pieces", "stall", "close"])
def test_the_pool(toolchain, pool, check):
    assert toolchain.run(pool, check) == ""


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "200000 50000", "cpu.max": "900000 100000"}, 4),
        ("0::/a", {"a/cpu.max": "max 100000"}, 64),
        ("4:cpu,cpuacct:/docker/1f\n0::/", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpuset:/b\n1:cpu:/a/c", {"cpu/a/cpu.cfs_quota_us": "500", "cpu/a/cpu.cfs_period_us": "100"}, 5),
        ("3:cpuset:/a\n1:cpu:/", {"cpu/a/cpu.cfs_quota_us": "500", "cpu/a/cpu.cfs_period_us": "100"}, 64),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_c_and_python_keep_to_a_cgroups_quota(toolchain, pool, groups, files, cores, tmp_path, monkeypatch):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{x}": files[x] for x in files}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(processor, "_OWN_CGROUPS", tmp_path / "proc/self/cgroup")
    monkeypatch.setattr(processor, "_CGROUPS", tmp_path / "sys/fs/cgroup")
    monkeypatch.setattr(processor, "_CPUS", tmp_path)
    monkeypatch.setattr(processor, "usable_cpus", lambda: range(64))
    assert processor.usable_cores() == int(toolchain.run(pool, "quota", folder=tmp_path)) == cores


@pytest.mark.parametrize(("setting", "threads"), [("7", 7), ("99999", 1024), ("0", 1), ("many", 1), ("", 1)])
def test_tvm_num_threads_comes_before_the_physical_cores(toolchain, pool, setting, threads, tmp_path, monkeypatch):
    """All processors of this made-up machine are threads of one core."""
    for cpu in processor.usable_cpus():
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text("0-1023\n")
    monkeypatch.setattr(processor, "_CPUS", tmp_path / "sys/devices/system/cpu")
    monkeypatch.setenv("TVM_NUM_THREADS", setting)
    in_c = int(toolchain.run(pool, "threads", folder=tmp_path, TVM_NUM_THREADS=setting))
    assert processor.default_threads() == in_c == threads


def test_the_command_writes_the_header_whose_constants_python_has(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert command("header").code == 0
    constants = dict(re.findall(r"CONVCHAIN_(\w+) (?:= )?(\d+)", Path("convchain.h").read_text()))
    fits = dict(
        zip(("AS_RECORDED", "STRETCH", "LETTERBOX"), map(c_interface.FITS.index, (None, False, True)), strict=True)
    )
    ours = {**c_interface.Status.__members__, **c_interface.PixelFormat.__members__, **fits}
    assert {name: int(value) for name, value in constants.items()} == ours | {"VERSION": c_interface.VERSION}
    assert command("header", "-o", "missing/folder/x.h").code == 1
