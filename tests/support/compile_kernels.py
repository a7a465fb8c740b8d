"""Compiles every kernel for Hopper, with no GPU, by running the real launchers on tensors with no storage.

`python -m tests.support.compile_kernels` prints one JSON line for each compilation.
"""

import json
import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine.kernels import sampling_search
from engine.kernels.operands import (
    Experts,
    Fold,
    Int4Matrix,
    LayerCache,
    Matrix,
    Norm,
    Rotation,
    Rows,
    Scoring,
)
from engine.kernels.sampling_twin import SampleRows
from engine.kernels.suite import triton_kernels

KERNELS = triton_kernels(fp8=True)


def blank(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def indices(*shape):
    return blank(*shape, dtype=torch.int32)


def scaled(dtype, *shape, groups):
    return Matrix(blank(*shape, dtype=dtype), blank(*shape[:-1], groups, dtype=torch.float32))


def attention(tokens, heads, kv_heads, size, scoring):
    seats = min(tokens, 256)
    rows = Rows(indices(tokens), indices(seats + 1), indices(seats), indices(256, 512), 16)
    cache = LayerCache(blank(2**19, kv_heads, size), blank(2**19, kv_heads, size))
    rotation = Rotation(blank(8192, size, dtype=torch.float32), *[Norm(blank(size), 1e-6)] * 2)
    qkv = blank(tokens, heads + 2 * kv_heads, size)
    queries = KERNELS.rotate_and_store(qkv, rotation, rows.positions, indices(tokens), cache)
    KERNELS.attend(queries, cache, KERNELS.plan_attention(rows, heads, kv_heads), scoring)


def launch_everything(tokens):
    """At the sizes of Qwen3-8B, Qwen3-0.6B and Qwen3-30B-A3B, and with a head as wide as Gemma's."""
    hidden, fp8 = blank(tokens, 4096), torch.float8_e4m3fn
    KERNELS.add_norm(hidden, hidden, Norm(blank(4096), 1e-6))
    KERNELS.silu_multiply(blank(tokens, 2 * 12288))
    attention(tokens, 32, 8, 128, Scoring(0.1))
    attention(tokens, 8, 4, 256, Scoring(0.1, 1024, 50.0, blank(8)))
    KERNELS.fp8_product(hidden, scaled(fp8, 6144, 4096, groups=1))
    for stacks in (
        (Matrix(blank(128, 2048, 2048)), Matrix(blank(128, 2048, 1024))),
        (scaled(fp8, 128, 4096, 2048, groups=16), scaled(fp8, 128, 2048, 2048, groups=16)),
    ):
        KERNELS.mix_experts(blank(tokens, 2048), blank(tokens, 128), Experts(*stacks, 8, True))
    stream = blank(tokens, 1024)
    KERNELS.folded_product(
        stream, scaled(torch.int8, 6144, 1024, groups=1), Fold(Norm(blank(1024), 1e-6), True)
    )
    KERNELS.folded_product(stream, scaled(torch.int8, 1024, 1024, groups=1), Fold(residual=stream))
    int4 = Int4Matrix(blank(24576, 2048, dtype=torch.uint8), indices(24576, 64), 4096)
    KERNELS.folded_product(hidden, int4, Fold(Norm(blank(4096), 1e-6), True))
    KERNELS.folded_product(hidden, int4, Fold())
    settings = [indices(tokens)] * 5 + [blank(tokens, dtype=torch.float32)] * 3
    sampling_search.sample(blank(tokens, 151936), SampleRows(*settings, indices(tokens, 4748)))


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    found = [word for word in ("wgmma", "mma.sync", "cp.async") if word in kernel.asm["ptx"]]
    return {"shared": kernel.metadata.shared, "registers": registers, "stack": stack, "instructions": found}


def main():
    hopper = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(hopper)
    run, seen = triton.JITFunction.run, set()

    def compile_only(function, *arguments, grid, warmup, **options):
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            print(json.dumps({"name": kernel.name, "tokens": tokens, **describe(kernel)}))

    triton.JITFunction.run = compile_only
    for tokens in (1, 2048, 2, 16, 17, 320):
        launch_everything(tokens)


if __name__ == "__main__":
    main()
