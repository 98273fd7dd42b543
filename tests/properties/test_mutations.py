"""Damaged model files give a model or a ConvchainError, and nothing else: no other exception, and no warning.

Mutant number `n` is always the same file. CONVCHAIN_LONG=1 tries 50,000 of them.
"""

import random
import re
import shutil
import struct
import warnings
from collections import Counter
from functools import cache

import pytest

import convchain
from convchain.artifact.heads import DARKNET_HEADS
from convchain.ir.dims import substitute, volume
from convchain.loading import load_structure
from convchain.options import DIALECTS
from tests.support import IS_LONG, MODELS, Case

MUTANTS = 50_000 if IS_LONG else 1_500
BATCH = 500
WEIGHTS = {".cfg": ".weights", ".prototxt": ".caffemodel"}
LARGEST_TENSOR_TO_RUN = 1 << 18

ODD_VALUES = [
    *map(str, [0, 1, 2, 3, 5, -1, -2, -7, 0.5, -0.5]),
    *("1e-45", "1e30", "3e38", "1e999", "nan", "inf", "0x10", "true"),
    *map(str, [64, 1000, 65536, 2**31 - 1, 2**31, -(2**31), 2**32 - 1, 2**64]),
    *("", '""', '"\\xff"', "[]", "[1, 2]", "{}", "1,", "1,2,3", "9" * 5000, "é", "\u0663"),
]
ODD_FLOATS = [0, -1, 1e-45, 3e38, -3e38, float("inf"), float("nan")]
NUMBER = r"-?\d+\.?\d*"
SETTING = r"(\w+)\s*[=:]\s*(\"[^\"]*\"|[^\s{}]+)"
KIND = r"(?<=\[)\w+(?=\])|(?<=type: )\S+"


@cache
def originals(suffix):
    return sorted(file for folder in ("darknet", "caffe") for file in MODELS.glob(f"{folder}/*/model{suffix}"))


@cache
def vocabulary(suffix, pattern):
    """What the pattern matches in any model of this format."""
    texts = (file.read_text(encoding="utf-8") for file in originals(suffix))
    return sorted({found[0] for text in texts for found in re.finditer(pattern, text)})


def mutated_text(text, suffix, rng):
    """One edit that still reads like a model, and so gets past the parser."""
    pattern, replace = rng.choice(
        [
            (NUMBER, lambda old: str(int(float(old[0][:9])) + rng.choice([-2, -1, 1, 2]))),
            (NUMBER, lambda old: rng.choice(ODD_VALUES)),
            (SETTING, lambda old: old[0].removesuffix(old[2]) + rng.choice(ODD_VALUES)),
            (SETTING, lambda old: old[0].removesuffix(old[2]) + rng.choice(re.findall(SETTING, text))[1]),
            (SETTING, lambda old: f"{old[0]}\n{rng.choice(vocabulary(suffix, SETTING))}"),
            (SETTING, lambda old: f"{old[0]}\n{old[0]}"),
            (SETTING, lambda old: ""),
            (KIND, lambda old: rng.choice(vocabulary(suffix, KIND))),
            (r"\[\w+\][^\[]*|\w+ \{[^{}]*\}", lambda old: old[0] * rng.choice([0, 2])),
        ]
    )
    places = list(re.finditer(pattern, text))
    if not places:
        return text
    place = rng.choice(places)
    return text[: place.start()] + replace(place) + text[place.end() :]


def mutated_bytes(data, rng):
    start = rng.randrange(min(len(data), rng.choice([24, len(data)])) + 1)
    word = start - start % 4
    return rng.choice(
        [
            data[:start],
            data[:start] + data[start + rng.randint(1, 16) :],
            data[:start] + rng.randbytes(rng.randint(1, 8)) + data[start:],
            data[:start] + rng.randbytes(1) + data[start + 1 :],
            data[:word] + struct.pack("<f", rng.choice(ODD_FLOATS)) + data[word + 4 :],
        ]
    )


def write_mutant(number, folder):
    """Returns the model's path, and options to load it with."""
    rng = random.Random(number)
    suffix = rng.choice(list(WEIGHTS))
    original = rng.choice(originals(suffix))
    shutil.copytree(original.parent, folder, ignore=shutil.ignore_patterns("*.npz", "*.json"))
    model, options = folder / original.name, Case(original.parent).info.get("options", {})
    weights = model.with_suffix(WEIGHTS[suffix])

    if rng.random() < 0.3:
        file = weights if weights.exists() and rng.random() < 0.8 else model
        file.write_bytes(mutated_bytes(file.read_bytes(), rng))
        return model, options
    text = model.read_text(encoding="utf-8")
    for _ in range(rng.choice([1, 1, 2, 3])):
        text = mutated_text(text, suffix, rng)
    model.write_text(text, encoding="utf-8")
    if rng.random() < 0.5:  # else most edits would end at weights of the wrong size
        options = {"random_weights": True}
    choices = [{}, {}, {"batch": "dynamic"}, {"size": "dynamic"}]
    if suffix == ".cfg":
        choices += [{"dialect": rng.choice(DIALECTS)}] * 3 + [{"head": rng.choice(list(DARKNET_HEADS))}]
    return model, options | rng.choice(choices)


def outcome(number, folder):
    path, options = write_mutant(number, folder)
    try:
        # Scaling random weights runs the network, which a huge input would make slow.
        model = load_structure(path, None, **options)
        if all(is_small(node, model) for node in model.graph.nodes):
            convchain.load(path, **options).to_onnx(folder / "out.onnx", verify=False)
    except convchain.ConvchainError:
        return "refused"
    return "model"


def is_small(node, model):
    return substitute(volume(node.shape), model.metadata.default_sizes) <= LARGEST_TENSOR_TO_RUN


@pytest.mark.parametrize("first", range(0, MUTANTS, BATCH))
def test_a_mutant_gives_a_model_or_a_refusal(first, tmp_path, record_property):
    outcomes, faults = Counter(), {}
    for number in range(first, first + BATCH):
        try:
            with warnings.catch_warnings(action="error"):
                outcomes[outcome(number, tmp_path / str(number))] += 1
            shutil.rmtree(tmp_path / str(number))
        except Exception as error:
            faults[str(tmp_path / str(number))] = repr(error)[:200]
    record_property("outcomes", dict(outcomes))
    assert faults == {}
    assert min(outcomes["model"], outcomes["refused"]) > BATCH / 10
