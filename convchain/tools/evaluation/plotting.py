"""Precision against recall, as a picture."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from convchain.tools.evaluation.darknet_map import CURVE_RECALLS
from convchain.tools.evaluation.results import DetectorResult

_DASHES = ("-", "--", "-.", ":")  # a faithful conversion lies exactly on its source


def draw_curves(results: Sequence[DetectorResult], path: Path) -> None:
    """Each model's mean over its classes, whose area is its mAP at 0.5. The first model's classes lie behind."""
    figure = Figure(figsize=(6.4, 5 + 0.2 * len(results)), dpi=150, layout="constrained")
    axes = figure.add_subplot(xlim=(0, 1), ylim=(0, 1.02), xlabel="Recall", ylabel="Precision", title="At IoU 0.5")
    behind = axes.plot(CURVE_RECALLS, np.transpose([item.curve for item in results[0].classes]), "0.87", linewidth=0.7)
    means = [
        axes.plot(CURVE_RECALLS, np.mean([item.curve for item in result.classes], 0), _DASHES[index % 4], lw=2)[0]
        for index, result in enumerate(results)
    ]
    labels = [f"{result.artifact}: mAP {100 * result.map50:.2f}" for result in results]
    labels.append(f"Each class of {results[0].artifact}")
    legend = figure.legend([*means, behind[0]], labels, loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a file's name may hold dollar signs
    figure.savefig(path, bbox_inches="tight")
