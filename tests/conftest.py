import os

import pytest
import torch

# Triton reads this as it is imported, which any test module may cause.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_addoption(parser):
    parser.addoption(
        "--thorough",
        action="store_true",
        help="also run the tests marked slow, and compile for every GPU, not two",
    )
    parser.addoption("--every-candidate", action="store_true", help="compile every candidate for every GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("thorough"):
        pytest.skip("needs --thorough")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from tests.support.hub import OfflineHub

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return OfflineHub(tmp_path / "hub")
