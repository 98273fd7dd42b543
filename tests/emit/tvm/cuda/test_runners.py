"""Several Runners on one module for a GPU."""

import subprocess
import sys

from tests.support import model_of, placeholder

DROPPING_ONE = """
import sys
import numpy as np
from convchain import Runner

ones = {"x": np.ones(4, "f4")}
first, second = Runner(sys.argv[1]), Runner(sys.argv[1])
del second
print(first.run(ones)["y0"][0], flush=True)
third = Runner(sys.argv[1])
del first
print(third.run(ones)["y0"][0])
"""


def test_a_runner_outlives_the_others_on_its_file(emulator, tmp_path):
    x = placeholder(4)
    path = model_of([x], [x * 3]).to_tvm(tmp_path / "m.so", target="cuda:sm_87", verify=False)
    environment = emulator.environment(87, sanitized=False) | {"EMULATOR_FLAGS": "-O0", "MALLOC_PERTURB_": "165"}
    printed = subprocess.check_output([sys.executable, "-c", DROPPING_ONE, path], env=environment, text=True)
    assert printed.split() == ["3.0", "3.0"]
