"""Programmatic dependent launch, on sm_90 and later: a kernel starts while the one before it still runs.

A kernel that is launched with `launch_pdl=True` must call `wait_for_inputs` in every program, before it loads,
stores or returns. Until then it may only prefetch.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret)
"""Triton's interpreter cannot run inline PTX."""


@triton.jit
def wait_for_inputs() -> None:
    """Wait until the kernel before has ended, and then let the next one start."""
    if HAS_PTX:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Ask the L2 cache for the 128 bytes around each pointer."""
    if HAS_PTX:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, is_pure=False, pack=1
        )
