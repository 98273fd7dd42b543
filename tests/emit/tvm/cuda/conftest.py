import pytest

from tests.emit.tvm.cuda.emulator import Emulator
from tests.emit.tvm.cuda.real_gpu import IS_REAL, RealGpu


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    return RealGpu() if IS_REAL else Emulator(tmp_path_factory.mktemp("emulator"))
