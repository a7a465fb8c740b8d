"""What a compiler can show about the kernels on each GPU, without one.

The default kernels are compiled for two architectures. `--thorough` takes them all, and every candidate for an H100.
`--every-candidate` takes those for each architecture, which needs about ten minutes.
"""

import re

import pytest

from tests.support.gpus import ARCHITECTURES, GPUS

compile_kernels = pytest.importorskip("tests.support.compile_kernels")

GEMMS = ("_attend", "_attend_latents", "_gemm")


@pytest.fixture(scope="module")
def compiled(pytestconfig):
    if pytestconfig.getoption("every_candidate"):
        return compile_kernels.compiled(ARCHITECTURES)
    if pytestconfig.getoption("thorough"):
        return compile_kernels.compiled(["H100"], [name for name in ARCHITECTURES if name != "H100"])
    return compile_kernels.compiled(divided=["H100", "RTX 4090"])


@pytest.mark.timeout(3600)
def test_every_kernel_fits_its_gpus_shared_memory_and_no_default_spills(compiled, pytestconfig):
    source = "".join(path.read_text() for path in (pytestconfig.rootpath / "engine/kernels").rglob("*.py"))
    assert {kernel["name"] for kernel in compiled} == set(re.findall(r"^ +(_\w+)\[\S", source, re.M))
    for kernel in compiled:
        assert kernel["shared"] <= GPUS[kernel["gpu"]].gpu.shared_bytes, kernel
        # Another candidate serves only where it has been timed as faster, spills and all.
        assert kernel["stack"] <= (0 if kernel["default"] and kernel["name"] != "_search" else 32), kernel


def test_two_programs_share_a_multiprocessor_of_an_h100(compiled):
    # Attention's tall tile for prompts is two programs' worth of warps, and the fastest GEMM tiles have more stages.
    for kernel in compiled:
        if kernel["name"] == "_gemm" or (kernel["name"], kernel["warps"]) == (
            "_attend",
            8,
        ):
            continue
        assert kernel["gpu"] != "H100" or 2 * (kernel["shared"] + 1024) <= 228 * 1024, kernel


def test_no_compiler_moves_an_access_above_a_dependent_launchs_wait(compiled):
    waits = [kernel["waits first"] for kernel in compiled if "waits first" in kernel]
    assert waits and all(waits)


def test_experts_are_not_ranked_by_comparing_floats(compiled):
    """Compiled, unlike interpreted, that lets a token full of NaN choose no expert, and read stale memory."""
    routers = [kernel for kernel in compiled if kernel["name"] == "_route"]
    assert routers and not any("setp.gt.f32" in kernel["instructions"] for kernel in routers)


def test_attention_and_gemms_use_the_tensor_cores_and_load_ahead(compiled):
    for kernel in (kernel for kernel in compiled if kernel["name"] in GEMMS):
        # Triton does not load V4's keys ahead on every GPU and in every dtype.
        assert "cp.async" in kernel["instructions"] or kernel["name"] == "_attend_latents", kernel
        assert {"tcgen05.mma", "wgmma", "mma.sync"} & set(kernel["instructions"]), kernel


def test_a_kernel_has_a_decode_and_a_prefill_version_at_most(compiled):
    tuned = (*GEMMS, "_plan", "_merge", "_round_to_fp8")  # These have one for each band.
    assert {kernel["tokens"] for kernel in compiled if kernel["name"] not in tuned} == {1, 2048}
