from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    """Writes texts by their paths, in an empty current folder. Photos may be empty, since none is opened."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")

    def write_all(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(text.encode())

    return write_all
