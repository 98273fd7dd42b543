"""Every case in models/, through the same regression run that users get. That includes the words of each refusal."""

import pytest

from convchain import zoo
from tests.support import MODELS


@pytest.mark.parametrize("folder", sorted(path.name for path in MODELS.iterdir() if path.is_dir()))
def test_models_match_their_baselines(folder):
    report = zoo.run(MODELS / folder, to=["onnx"], jobs=2)
    assert report.failures == []
    assert report.counts["right"] > report.counts["excused"]
