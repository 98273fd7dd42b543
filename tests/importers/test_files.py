"""A file that is found unasked, but cannot be read, is never taken for absent."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import convchain
from convchain import ConvchainError
from convchain.zoo.cases import Case
from tests.support import SHAPES

NET = """layer { name: "data" type: "Input" top: "data" input_param { shape { dim: 1 dim: 3 dim: 4 dim: 4 } }
        transform_param { mean_file: "%s" } }
layer { name: "relu" type: "ReLU" bottom: "data" top: "y" }"""


@pytest.fixture
def cfg(tmp_path):
    for file in SHAPES.glob("shapes.*"):
        shutil.copy(file, tmp_path)
    return tmp_path / "shapes.cfg"


@pytest.fixture
def closed(monkeypatch, tmp_path):
    """Nothing in this folder can be reached. A mode would not stop root."""
    real = os.stat

    def stat(path, **options):
        if not isinstance(path, int) and tmp_path / "closed" in Path(path).parents:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, **options)

    monkeypatch.setattr(os, "stat", stat)
    return tmp_path / "closed"


@pytest.mark.parametrize("name", ["shapes.names", "shapes.weights", "case.json"])
@pytest.mark.parametrize(("target", "cause"), [("gone", "is a link to gone"), (None, "Too many")])
def test_a_link_that_leads_nowhere_is_named(cfg, name, target, cause, tmp_path):
    (tmp_path / name).unlink(missing_ok=True)
    (tmp_path / name).symlink_to(target or name)
    with pytest.raises(ConvchainError, match=f"{name}.*{cause}"):
        Case(tmp_path).load()


def test_inspect_needs_no_weights_behind_a_link(cfg):
    cfg.with_suffix(".weights").unlink()
    cfg.with_suffix(".weights").symlink_to("not fetched")
    assert convchain.inspect(cfg).totals.macs


def test_names_in_a_closed_folder_give_way_to_no_others(cfg, tmp_path, closed):
    (tmp_path / "obj.data").write_text("names = closed/shapes.names\n")
    with pytest.raises(ConvchainError, match=r"closed/shapes\.names: Permission denied"):
        convchain.load(cfg, data=tmp_path / "obj.data")


def test_a_mean_in_a_closed_folder_is_not_called_missing(tmp_path, closed):
    (tmp_path / "net.prototxt").write_text(NET % "closed/mean.npy")
    with pytest.raises(ConvchainError, match=r"closed/mean\.npy: Permission denied"):
        convchain.load(tmp_path / "net.prototxt")


def test_a_path_into_another_users_folder_is_looked_for_beside_the_model(tmp_path, closed):
    (tmp_path / "net.prototxt").write_text(NET % (closed / "mean.npy"))
    np.save(tmp_path / "mean.npy", np.ones((3, 4, 4)))
    assert tmp_path / "mean.npy" in convchain.load(tmp_path / "net.prototxt").files
