import pytest

from tests.emit.tvm.cuda.emulator import Emulator


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("emulator"))
