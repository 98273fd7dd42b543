"""An artifact seen through the names and layouts of the model that it should match."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from convchain.errors import ConvchainError
from convchain.ir import Shape, TensorType
from convchain.ir.dims import is_static
from convchain.ir.images import TO_CHANNELS_FIRST, TO_CHANNELS_LAST
from convchain.ir.signature import Arrays, Trace
from convchain.model import Model
from convchain.verification.comparison import overall_errors, views_like
from convchain.verification.half import with_true_rounding
from convchain.verification.reading_back import read_back


class Artifact:
    def __init__(self, path: Path) -> None:
        self.path, self._engine = path, read_back(path)
        self.metadata = self._engine.metadata
        self._rounding = with_true_rounding(path)
        self.has_fp16 = bool(self._rounding) or self.metadata.precision == "fp16"

    def run(self, inputs: Arrays) -> Arrays:
        return self._engine.run(self._fed(inputs))

    def run_rounded(self, inputs: Arrays) -> Arrays:
        """With what it holds in float16 rounded as on a GPU."""
        return (self._rounding or self._engine).run(self._fed(inputs))

    def trace(self, inputs: Arrays, layers: Collection[str] = ()) -> Trace | None:
        """What it computes on the way, if it shows that."""
        return (self._rounding or self._engine).trace(self._fed(inputs), layers)

    def input_shapes(self, model: Model) -> dict[str, Shape]:
        """Its fixed input shapes, under the model's names and in the model's layout."""
        shapes = {}
        for name, (_, theirs) in self._counterparts(model.inputs).items():
            if _is_channels_last(theirs.shape, model.inputs[name].shape):
                theirs = theirs.with_shape(theirs.shape[axis] for axis in TO_CHANNELS_FIRST)
            if theirs.rank == model.inputs[name].rank:
                pairs = zip(theirs.shape, model.inputs[name].shape, strict=True)
                shapes[name] = tuple(dim if isinstance(dim, int) else own for dim, own in pairs)
        return {name: shape for name, shape in shapes.items() if is_static(shape)}

    def _counterparts(self, inputs: Mapping[str, object]) -> dict[str, tuple[str, TensorType]]:
        """Its input for each of the model's: by name, or else by position."""
        own = self.metadata.inputs
        if len(own) != len(inputs):
            raise ConvchainError(f"The model takes the inputs {list(inputs)}, but {self.path} takes {list(own)}.")
        order = inputs if set(inputs) == set(own) else own
        return {name: (theirs, own[theirs]) for name, theirs in zip(inputs, order, strict=True)}

    def _fed(self, inputs: Arrays) -> Arrays:
        return {
            theirs: inputs[name].transpose(TO_CHANNELS_LAST)
            if _is_channels_last(declared.shape, inputs[name].shape)
            else inputs[name]
            for name, (theirs, declared) in self._counterparts(inputs).items()
        }


def paired(outputs: Arrays, expected: Arrays) -> dict[str, tuple[str, np.ndarray]]:
    """For each expected output that has one, the name and value of the artifact's that stands for it.

    That is the one with its name and shape, or else, of those with its shape, the closest.
    """
    pairs = {name: (name, y) for name, y in outputs.items() if name in expected and y.shape == expected[name].shape}
    options = [
        (np.median(overall_errors(view.astype("f8"), want.astype("f8"))), name, theirs, view)
        for name, want in expected.items()
        for theirs, y in outputs.items()
        if name not in pairs and theirs not in pairs
        for view in views_like(y, want.shape)
    ]
    for _, name, theirs, view in sorted(options, key=lambda option: option[0]):
        if name not in pairs and all(theirs != taken for taken, _ in pairs.values()):
            pairs[name] = theirs, view
    return {name: pairs[name] for name in expected if name in pairs}


def _is_channels_last(theirs: Shape, ours: Shape) -> bool:
    return len(theirs) == len(ours) == 4 and theirs[3] == ours[1] != theirs[1]
