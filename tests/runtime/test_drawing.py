"""Labels are drawn in their own letters, or else as numbers: never as empty boxes."""

from pathlib import Path

import numpy as np
import pytest

from convchain import Detection
from convchain.runtime import fonts
from convchain.runtime.drawing import Annotator

DEJAVU = next((path for path in fonts.installed_fonts() if path.name == "DejaVuSans.ttf"), None)
needs_dejavu = pytest.mark.skipif(not DEJAVU, reason="needs the font DejaVu Sans")


def drawn(label, font=None):
    return Annotator(font).annotated(np.zeros((60, 200, 3), "u1"), [Detection(label, 4, 0.5, (5, 30, 50, 50))])


@pytest.fixture
def no_fonts(monkeypatch):
    monkeypatch.setattr(fonts, "installed_fonts", list)


@needs_dejavu
@pytest.mark.parametrize(("label", "other"), [("кот", "дом"), ("żółw", "śółw"), ("γάτα", "φίδι")])
def test_an_installed_font_supplies_the_letters(label, other):
    assert drawn("4") != drawn(label) != drawn(other)


@needs_dejavu
def test_a_given_font_comes_first(no_fonts):
    assert drawn("кот", DEJAVU) != drawn("дом", DEJAVU)
    assert drawn("cat", DEJAVU) != drawn("cat")


@pytest.mark.parametrize("label", ["кот", "猫", "cat 猫"])
def test_without_a_font_the_number_is_drawn(no_fonts, label):
    assert drawn(label) == drawn("4") != drawn("cat")


def test_the_command_says_so_once(no_fonts, command, workspace, shapes_onnx):
    Path("other.png").symlink_to("sample.png")
    Path("zh.names").write_text("圆\nsquare\n三角形\n", encoding="utf-8")
    ending = command("run", shapes_onnx, ".", "--names", "zh.names", "-o", "drawn")
    assert (ending.code, ending.err.count("--font"), "三角形, 圆" in ending.err) == (0, 1, True)
