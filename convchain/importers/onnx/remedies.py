"""The options that get round a refusal, with values for the model at hand."""

import shlex
from collections.abc import Mapping, Sequence

from convchain.ir import Node
from convchain.ir.dims import is_static

_MOST_OUTPUTS = 256  # a detector hands its NMS a few tensors for each class or level


def how_to_fix_sizes(inputs: Mapping[str, Node]) -> str:
    dynamic = {name: x.shape for name, x in inputs.items() if not is_static(x.shape)}
    flags = [f"--input-shape {shlex.quote(name)}={','.join(map(str, shape))}" for name, shape in dynamic.items()]
    return f"Give numbers with --batch and --size, or in place of the names in {' '.join(flags)}."


def how_to_cut(tensors: Sequence[str], cuts: Mapping[str, str]) -> str:
    """`cuts` has the tensor for each name that `--outputs` takes."""
    if not tensors:
        return "Export the model without such nodes."
    names = {tensor: name for name, tensor in cuts.items() if "," not in name}
    if len(tensors) > _MOST_OUTPUTS or not names.keys() >= set(tensors):
        return "--outputs can cut the graph in front of such nodes."
    return f"To convert only the layers in front, use --outputs {shlex.quote(','.join(names[x] for x in tensors))}."
