"""The metadata that changes what a user gets from a photo, though no tensor shows it."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from itertools import zip_longest
from typing import Any

from convchain.artifact.metadata import Metadata

type Settings = Mapping[str, Any]


def settings_of(metadata: Metadata) -> Settings:
    """As JSON holds them, since zoo baselines store them. None, or nothing, where the model does not say."""
    how = metadata.preprocessing
    found = {
        "names": metadata.names,
        "class_parents": metadata.class_parents,
        "preprocessing": how and {**vars(how), "mean_image": how.mean_image and how.mean_image.digest},
        "nms": metadata.nms and asdict(metadata.nms),
        "default_sizes": metadata.default_sizes,
    }
    return json.loads(json.dumps(found))


def differences(got: Settings, want: Settings, within: str = "") -> dict[str, str]:
    """A clause for each setting of `want` that differs, under a key such as `preprocessing.fit`."""
    found: dict[str, str] = {}
    for name, wanted in want.items():
        key, value = within + name, got.get(name)
        if isinstance(value, dict) and isinstance(wanted, dict):
            found |= differences(value, wanted, f"{key}.")
        elif value != wanted:
            found[key] = _clause(key, value, wanted)
    return found


def _clause(key: str, got: Any, want: Any) -> str:
    if key in ("names", "class_parents") and isinstance(got, list) and isinstance(want, list):
        pairs = enumerate(zip_longest(got, want, fillvalue=...))
        index, got, want = next((index, a, b) for index, (a, b) in pairs if a != b)
        key = f"{key}[{index}]"
    got, want = ("missing" if value in (None, ...) else json.dumps(value, ensure_ascii=False) for value in (got, want))
    return f"{key} is {got}, not {want}"
