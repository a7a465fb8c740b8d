import pytest
import torch
import triton
import triton.language as tl

from tests.support.dependent_launch import checked_waits
from thinkgate.engine.kernels.gpu.ptx import prefetch, wait_for_inputs

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the check runs in the interpreter")


@triton.jit
def _copy(source, target, FAULT: tl.constexpr):
    at = tl.program_id(0) * 4 + tl.arange(0, 4)
    prefetch(source + at)
    if FAULT == "read":
        tl.load(source + at)
    if FAULT == "write":
        tl.store(target + at, 0.0)
    if FAULT == "return" and tl.program_id(0) == 1:
        return
    wait_for_inputs()
    tl.store(target + at, tl.load(source + at))


def test_a_kernel_may_prefetch_before_its_wait():
    source, target = torch.randn(8), torch.zeros(8)
    with checked_waits() as launches:
        _copy[(2,)](source, target, "", launch_pdl=True)
        _copy[(2,)](source, target, "read")
    assert launches == [("_copy", True), ("_copy", False)]
    assert target.equal(source)


@pytest.mark.parametrize("fault", ["read", "write", "return"])
def test_a_kernel_that_does_more_before_its_wait_is_caught(fault):
    with checked_waits(), pytest.raises(Exception, match=r"_copy .* before its wait"):
        _copy[(2,)](torch.randn(8), torch.zeros(8), fault, launch_pdl=True)
