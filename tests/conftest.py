import os

import torch

# Triton reads this as it is imported, which any test module may cause.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_addoption(parser):
    parser.addoption(
        "--all-cards", action="store_true", help="compile the kernels for every architecture, not two"
    )
