"""Runs under a TVM that has Relay: `python judge.py MODEL.relay INPUTS.npz OUTPUTS.npz`."""

import platform
import sys
from pathlib import Path

import numpy as np
import tvm
from tvm import relay
from tvm.contrib import graph_executor

text, given, taken = map(Path, sys.argv[1:])
module = relay.fromtext(text.read_text())
weights = dict(np.load(text.with_suffix(".params.npz")))
with tvm.transform.PassContext(opt_level=3):
    library = relay.build(module, f"llvm -mtriple={platform.machine()}-linux-gnu", params=weights)

executor = graph_executor.GraphModule(library["default"](tvm.cpu()))
inputs = zip(module["main"].params, np.load(given).values(), strict=False)
executor.run(**{parameter.name_hint: x for parameter, x in inputs})
np.savez(taken, *(executor.get_output(index).numpy() for index in range(executor.get_num_outputs())))
