"""The emulator must catch the faults that a GPU would show only now and then."""

import re
from dataclasses import replace
from functools import cache

import pytest

from convchain.emit.tvm.cuda import conv, tiles
from convchain.ir.window import Window
from tests.emit.tvm.cuda.harness import DeviceFault
from tests.emit.tvm.cuda.real_gpu import only_emulated
from tests.emit.tvm.cuda.variants import built_with, convolution
from tests.support import graph_of, placeholder

pytestmark = only_emulated


@cache
def one_layer(unit="mma"):
    def choice(layer, context):
        shapes = tiles.shapes(tiles.Unit(unit), "float16")
        shape = next(shape for shape in shapes if shape.threads > 128 and (shape.slices > 1 or unit == "wgmma"))
        return conv.kernels(layer, replace(shape, stages=3))

    x = placeholder(1, 32, 5, 5)
    return built_with([choice], graph_of([x], [convolution(x, 64, Window.square(3, pad=1))]), 90, "fp16")


def replacing(pattern, replacement, occurrence=None):
    def edit(source):
        matches = list(re.finditer(pattern, source))
        for match in reversed(matches if occurrence is None else [matches[occurrence]]):
            source = source[: match.start()] + match.expand(replacement) + source[match.end() :]
        assert matches
        return source

    return edit


@pytest.mark.parametrize("unit", ["mma", "wgmma"])
def test_the_layer_is_right_as_generated(emulator, tmp_path, unit):
    one_layer(unit).check(emulator, tmp_path)


def test_a_product_that_is_not_awaited_is_stopped(emulator, tmp_path):
    with pytest.raises(DeviceFault, match="products under way"):
        one_layer("wgmma").check(
            emulator, tmp_path, edit=replacing("wait_group.sync.aligned 0", "wait_group.sync.aligned 1")
        )


@pytest.mark.parametrize("number", range(3))
def test_each_barrier_is_missed(emulator, tmp_path, number):
    edit = replacing(r"__syncthreads\(\);", "", number)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        one_layer().check(emulator, tmp_path, edit=edit)


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        # The padding after the last line would be read. That lies outside the tensor, but inside the workspace.
        (replacing(r"(\) >= 0\) && \(\([\w +]+\) < )5", r"\g<1>6"), "AddressSanitizer: use-after-poison"),
        (replacing("wait_group 0", "wait_group 2"), "copies under way"),
        (replacing(r" & 7\)", " & 0)"), "a bank conflict"),
    ],
    ids=["one line too many", "copies not awaited", "no swizzle"],
)
def test_a_wrong_index_or_count_is_stopped(emulator, tmp_path, edit, complaint):
    with pytest.raises(DeviceFault, match=complaint):
        one_layer().check(emulator, tmp_path, edit=edit)
