"""What a compiler can show about the kernels on an H100, without one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

MULTIPROCESSOR_BYTES = 228 * 1024
RESERVED_BYTES = 1024


@pytest.fixture(scope="module")
def compiled():
    # The interpreter cannot be turned off in a process that has it on.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_kernels"]
    root = Path(__file__).parents[3]
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_two_programs_of_any_kernel_fit_a_multiprocessor_and_none_spills(compiled):
    for kernel in compiled:
        assert 2 * (kernel["shared"] + RESERVED_BYTES) <= MULTIPROCESSOR_BYTES, kernel
        assert kernel["stack"] == 0, kernel


def test_products_use_the_tensor_cores_and_load_ahead(compiled):
    products = [kernel for kernel in compiled if kernel["name"] in ("_attend", "_product", "_folded_product")]
    assert len({kernel["name"] for kernel in products}) == 3
    for kernel in products:
        assert "cp.async" in kernel["instructions"], kernel
        assert {"wgmma", "mma.sync"} & set(kernel["instructions"]), kernel


def test_no_batch_size_compiles_anything_but_the_wide_tiles_of_8_bit_and_expert_products(compiled):
    later = {(kernel["name"], kernel["tokens"]) for kernel in compiled if kernel["tokens"] != 1}
    assert later == {("_product", 2048), ("_folded_product", 2048)}
