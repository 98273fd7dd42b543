"""The `target` option."""

import shutil

import pytest
from tvm.target import Target, list_tags

import convchain
from convchain.emit.tvm import cpu, targets
from convchain.runtime.module_file import read_metadata
from convchain.system import processor
from tests.support import TWO_HEADS

FOREIGN = {"x86_64": "aarch64", "aarch64": "x86_64"}[processor.architecture()]


@pytest.mark.parametrize(
    ("option", "machine", "lanes", "registers"),
    [
        ("x86-64-v4", "x86_64", 16, 32),
        ("x86-64-v3", "x86_64", 8, 16),
        ("x86-64-v2", "x86_64", 4, 16),
        ("znver3", "x86_64", 8, 16),
        ("aarch64", "aarch64", 4, 32),
        ("cortex-a76", "aarch64", 4, 32),
        ("raspberry-pi/4b-aarch64", "aarch64", 4, 32),
        ('{"kind": "llvm", "mcpu": "skylake-avx512"}', "x86_64", 16, 32),
        ('{"kind": "llvm", "mcpu": "x86-64", "mattr": ["+avx2"]}', "x86_64", 8, 16),
        ('{"tag": "raspberry-pi/4b-aarch64"}', "aarch64", 4, 32),
        ({"kind": "llvm", "mcpu": "haswell"}, "x86_64", 8, 16),
        (Target("raspberry-pi/4b-aarch64"), "aarch64", 4, 32),
    ],
)
def test_vectors_and_registers_come_from_the_target(option, machine, lanes, registers):
    target = targets.parse(option)
    chosen = cpu.machine_of(target)
    assert (targets.architecture(target), chosen.lanes, chosen.registers) == (machine, lanes, registers)


@pytest.mark.skipif(processor.architecture() != "x86_64", reason="levels are x86's")
@pytest.mark.parametrize("level", ["x86-64-v2", "x86-64-v3", "x86-64-v4"])
def test_llvm_means_the_best_level_that_this_cpu_has(level, monkeypatch):
    present = frozenset(targets.describe(targets.parse(level))["extensions"])
    monkeypatch.setattr(processor, "extensions", lambda: present)
    for option in ("llvm", {"kind": "llvm"}, Target("llvm")):
        assert targets.describe(targets.parse(option))["cpu"] == level


def test_cuda_targets_always_name_an_architecture():
    assert int(targets.describe(targets.parse("cuda"))["arch"].removeprefix("sm_")) >= 50
    assert targets.describe(targets.parse("cuda:sm_87"))["arch"] == "sm_87"
    assert targets.describe(targets.parse({"kind": "cuda", "host": "aarch64"}))["machine"] == "aarch64"
    jetson = targets.describe(targets.parse("nvidia/jetson-agx-thor"))
    assert (jetson["arch"], jetson["machine"]) == ("sm_110a", "aarch64")


def test_boards_before_jetpack_7_are_refused_with_the_route_that_works():
    # These architectures were built into Jetsons alone.
    boards = [
        tag for tag, config in list_tags().items() if config.attrs.get("arch") in ("sm_53", "sm_62", "sm_72", "sm_87")
    ]
    assert len(boards) == 8
    for option in [*boards, Target(boards[0]), {"tag": boards[0]}]:
        with pytest.raises(convchain.ConvchainError, match=r"JetPack 7.*--to onnx for TensorRT.*--to relay"):
            targets.parse(option)


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("cude", "Did you mean cuda"),
        ("llvm -mcpu=skylake", "an LLVM CPU name"),
        ("{broken", "does not accept"),
        ('{"kind": "llvm", "mcpu": "pentium9"}', "pentium9"),
        ('{"kind": "llvm", "speed": 11}', "speed"),
        ('{"kind": "abacus"}', "abacus"),
        ('{"mcpu": "haswell"}', "kind"),
        (3, "a name, a dict or"),
    ],
)
def test_a_bad_target_is_explained(option, words):
    with pytest.raises(convchain.ConvchainError, match=words):
        targets.parse(option)


def test_half_precision_is_refused_on_a_cpu(tmp_path):
    with pytest.raises(convchain.ConvchainError, match="fp32"):
        convchain.load(TWO_HEADS).to_tvm(tmp_path / "m.so", precision="fp16")


def test_a_missing_cross_linker_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(convchain.ConvchainError, match=f"{FOREIGN}-linux-gnu-gcc was not found"):
        convchain.load(TWO_HEADS).to_tvm(tmp_path / "m.so", target=FOREIGN)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not shutil.which(f"{FOREIGN}-linux-gnu-gcc"), reason="no cross compiler is installed")
def test_cross_compiling_gives_a_module_for_the_other_machine(tmp_path):
    conversion = convchain.load(TWO_HEADS).save(tmp_path / "m.so", target=FOREIGN)
    assert FOREIGN in conversion.verification.not_run
    assert read_metadata(conversion.path).target["machine"] == FOREIGN
    assert conversion.path.read_bytes()[18] == {"aarch64": 183, "x86_64": 62}[FOREIGN]  # ELF's e_machine
