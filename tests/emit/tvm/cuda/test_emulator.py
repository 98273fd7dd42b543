"""The emulator must catch the faults that a GPU would show only now and then."""

import re
from dataclasses import replace
from functools import cache

import pytest

from convchain.emit.tvm.cuda import conv, tiles
from convchain.ir.window import Window
from tests.emit.tvm.cuda.harness import DeviceFault
from tests.emit.tvm.cuda.variants import built_with, convolution
from tests.support import graph_of, placeholder


@cache
def one_layer():
    def choice(layer, context):
        return conv.kernels(layer, replace(next(tiles.shapes("float16", context.gpu)), stages=3))

    x = placeholder(1, 16, 5, 5)
    return built_with([choice], graph_of([x], [convolution(x, 8, Window.square(3, pad=1))]), 90, "fp16")


def replacing(pattern, replacement, occurrence=None):
    def edit(source):
        matches = list(re.finditer(pattern, source))
        for match in reversed(matches if occurrence is None else [matches[occurrence]]):
            source = source[: match.start()] + match.expand(replacement) + source[match.end() :]
        assert matches
        return source

    return edit


def test_the_layer_is_right_as_generated(emulator, tmp_path):
    one_layer().check(emulator, tmp_path)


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
        (replacing("wait_group 1", "wait_group 2"), "copies under way"),
        (replacing(r" \^ ", " * 0 + "), "a bank conflict"),
    ],
    ids=["one line too many", "copies not awaited", "no swaps"],
)
def test_a_wrong_index_or_count_is_stopped(emulator, tmp_path, edit, complaint):
    with pytest.raises(DeviceFault, match=complaint):
        one_layer().check(emulator, tmp_path, edit=edit)
