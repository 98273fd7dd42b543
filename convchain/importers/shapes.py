"""Applies `size`, `batch` and `input_shapes` to the input shapes that a model declares."""

from collections.abc import Mapping

from convchain.errors import ConvchainError, did_you_mean
from convchain.ir.dims import Expr, Shape, shape_text, symbol
from convchain.options import Options


def chosen_shapes(declared: Mapping[str, Shape], options: Options) -> tuple[dict[str, Shape], dict[str, int]]:
    """The shape for each input, and for each symbol that the options bring in, the extent that it replaced.

    `batch` sets the first axis of every input, and `size` the last two of the first 4-D input.
    """
    for name in options.input_shapes:
        if name not in declared:
            raise ConvchainError(
                f"--input-shape names {name!r}, but the model's inputs are {list(declared)}."
                + did_you_mean(name, declared)
            )
    shapes = {name: list(options.input_shapes.get(name, shape)) for name, shape in declared.items()}
    replaced: dict[str, int] = {}

    def choose(name: str, axis: int, meaning: str, choice: int | str) -> None:
        old = shapes[name][axis]
        if isinstance(choice, str) and isinstance(old, int):
            replaced.setdefault(meaning, old)
        elif name in options.input_shapes and old != choice:
            raise ConvchainError(f"--input-shape gives {name!r} a {meaning} of {old}, but another option {choice}.")
        shapes[name][axis] = new = symbol(meaning) if isinstance(choice, str) else choice
        if isinstance(old, Expr):  # other inputs may share it
            for other in declared.keys() - options.input_shapes.keys():
                for place, dim in enumerate(declared[other]):
                    if dim == declared[name][axis]:
                        shapes[other][place] = new

    if options.batch is not None:
        if not (batched := [name for name, shape in shapes.items() if shape]):
            options.refuse("batch", because="the model has no input with an axis")
        for name in batched:
            choose(name, 0, "batch", options.batch)
    if options.size is not None:
        image = next((name for name, shape in shapes.items() if len(shape) == 4), None)
        if image is None:
            found = ", ".join(shape_text(shape) for shape in shapes.values())
            raise ConvchainError(f"--size needs an input of [N, C, H, W], not {found}. Use --input-shape.")
        width, height = ("dynamic", "dynamic") if options.size == "dynamic" else options.size
        choose(image, 2, "height", height)
        choose(image, 3, "width", width)
    return {name: tuple(shape) for name, shape in shapes.items()}, replaced
