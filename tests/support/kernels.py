"""Where the Triton kernels are tested: on a GPU if there is one, and in Triton's interpreter otherwise."""

import pytest
import torch

from tests.support.gpus import GPUS
from thinkgate.engine.kernels.dispatch import triton_kernels
from thinkgate.engine.kernels.gpu.hardware import Gpu

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter has no bfloat16 arithmetic.
DTYPES = [torch.float32, torch.bfloat16 if DEVICE == "cuda" else torch.float16]
GPU = Gpu.of(torch.device(DEVICE)) if DEVICE == "cuda" else GPUS["H100"].gpu
TRITON = triton_kernels(GPU)


def use_fp8(monkeypatch):
    """Triton's interpreter drops the carry when it rounds up to a power of two. Have torch round for it."""
    from triton.runtime import interpreter

    if not GPU.has_fp8:
        pytest.skip("this GPU has no FP8 arithmetic")
    convert = interpreter._convert_float

    def mended(values, source, target, rounding):
        if not target.is_fp8e4nv():
            return convert(values, source, target, rounding)
        return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", mended)


def normal(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(*shape) * scale).to(DEVICE, dtype)


def assert_close(actual, expected):
    tolerance = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}[expected.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def relative_error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()
