"""int8 on processors other than this one: their instructions, their inner loops, and NEON's results in QEMU."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import convchain
from convchain.emit.tvm.cpu.dot_products import of_bytes
from convchain.ir import ops, reference
from convchain.quantization.winograd import with_int8_winograd
from tests.quantization.nets import conv
from tests.support import model_of, normal, placeholder

SHAPE = (128, 14, 14)
HEADER = next(Path(convchain.__file__).parent.rglob("convchain.h"))
RUN_ON_STANDARD_STREAMS = """
#include <stdio.h>
#include "convchain.h"
float x[128 * 14 * 14], y[8 * 14 * 14];
int main(void) {
    convchain_context *context;
    convchain_buffer input = {x, sizeof x}, output = {y, sizeof y};
    if (!fread(x, sizeof x, 1, stdin) || convchain_open(2, &context)) return 1;
    return convchain_run(context, 0, &input, &output) || !fwrite(y, sizeof y, 1, stdout);
}
"""


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


def converted(target, folder):
    """Its first layer takes Winograd's way, and its second the direct one."""
    x = placeholder(1, *SHAPE)
    narrow = conv("narrow", conv("wide", x, 128), 128, size=1)
    model = model_of([x], [conv("last", ops.LeakyRelu(0)(narrow), 8, size=1)])
    np.savez(folder / "samples.npz", x=normal(8, *SHAPE))
    options = {"target": target, "precision": "int8", "calibrate": folder / "samples.npz", "min_snr": 10}
    conversion = model.save(folder / "m.so", verify=False, **options)
    assert conversion.metadata.quantization.layers == ("wide", "narrow")
    return model, conversion


def innermost_loops(code):
    """The text from a backward branch's target to that branch, where no other branch lies between."""
    lines = {int(at, 16): text for at, text in re.findall(r"^ *([0-9a-f]+):\t(.*)", code, re.MULTILINE)}
    branches = [(at, m) for at, text in lines.items() if (m := re.match(r"(j|b\.|[ct]bn?z).*?\b([0-9a-f]+) <", text))]
    for (before, _), (end, branch) in zip([(0, None), *branches], branches, strict=False):
        if before < (start := int(branch[2], 16)) < end:
            yield "\n".join(text for at, text in lines.items() if start <= at <= end)


@pytest.mark.parametrize(
    ("target", "objdump", "instruction", "spill"),
    [
        pytest.param("znver4", "x86_64-linux-gnu-objdump", "vpdpbusd", r"mm\d+,.*\(%r[sb]p\)$", id="avx512vnni"),
        pytest.param("cortex-a76", "aarch64-linux-gnu-objdump", "sdot", r"st[rp]\s+q", id="dotprod"),
    ],
)
def test_inner_loops_use_the_dot_product_and_spill_nothing(tmp_path, request, target, objdump, instruction, spill):
    if not shutil.which(objdump):
        pytest.skip(f"needs {objdump}")
    _, conversion = converted(target, tmp_path)
    assert request.node.callspec.id in conversion.metadata.target["extensions"]
    code = subprocess.check_output([objdump, "-d", "--no-show-raw-insn", conversion.path], text=True)
    loops = [loop for loop in innermost_loops(code) if instruction in loop]
    assert len(loops) >= 2
    assert not [loop for loop in loops if re.search(spill, loop, re.MULTILINE)]


@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
def test_neon_does_the_integer_arithmetic(tmp_path):
    model, conversion = converted("cortex-a76", tmp_path)
    build = [
        "aarch64-linux-gnu-gcc",
        "-I",
        HEADER.parent,
        "-o",
        tmp_path / "run",
        "-xc",
        "-",
        "-xnone",
        conversion.path,
    ]
    subprocess.run(build, input=RUN_ON_STANDARD_STREAMS, text=True, check=True)
    qemu = ["qemu-aarch64", "-cpu", "cortex-a76", "-L", "/usr/aarch64-linux-gnu", "-E", f"LD_LIBRARY_PATH={tmp_path}"]
    inputs = {"x": normal(1, *SHAPE, seed=9)}
    got = np.frombuffer(subprocess.check_output([*qemu, tmp_path / "run"], input=inputs["x"].tobytes()), "f4")

    in_int8 = with_int8_winograd(model.graph, conversion.metadata.quantization.patches, of_bytes("dotprod"))
    want, exact = (reference.run(graph, inputs)["y0"].ravel() for graph in (in_int8, model.graph))
    assert np.linalg.norm(got - want) < 0.1 * np.linalg.norm(want - exact)
