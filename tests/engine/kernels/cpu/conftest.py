import pytest

from thinkgate.engine.kernels.cpu import abi
from thinkgate.engine.kernels.dispatch import cpu_kernels


def pytest_generate_tests(metafunc):
    """Every instruction set that this CPU has. A checkout that was installed with no compiler fails here."""
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", list(abi.backends()) or ["portable"])


@pytest.fixture
def kernels(backend):
    return cpu_kernels(backend)
