"""Compiles every kernel for some cards, with no GPU, by running the real launchers on tensors with no storage.

`python -m tests.support.compile_kernels L4 H100` prints one JSON line for each compilation.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.cards import CARDS
from thinkgate.engine.kernels.dispatch import triton_kernels
from thinkgate.engine.kernels.matrices import Encoding, Matrix, Matrix4Bit
from thinkgate.engine.kernels.reference.penalties import PenaltyMetadata
from thinkgate.engine.kernels.reference.sampling import SamplingMetadata
from thinkgate.engine.kernels.types import (
    AttentionMetadata,
    AttentionParams,
    DeltaParams,
    Experts,
    Fusion,
    LayerCache,
    LayerState,
    RMSNorm,
    RotaryEmbedding,
    StateMetadata,
)

KINDS_OF_4_BITS = [(Encoding.INT4, 32), (Encoding.INT4, 128), (Encoding.MXFP4, 32), (Encoding.NVFP4, 32)]


def blank(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def indices(*shape):
    return blank(*shape, dtype=torch.int32)


def scaled(dtype, *shape, groups):
    return Matrix(blank(*shape, dtype=dtype), blank(*shape[:-1], groups, dtype=torch.float32))


def four_bits(encoding, group_size, *shape):
    *outputs, inputs = shape
    groups, nvfp4 = inputs // group_size, encoding is Encoding.NVFP4
    parameters = blank(
        *outputs, groups << nvfp4, dtype=torch.int32 if encoding is Encoding.INT4 else torch.uint8
    )
    output_scales = blank(*outputs, dtype=torch.float32) if nvfp4 else None
    return Matrix4Bit(
        blank(*outputs, inputs // 2, dtype=torch.uint8), parameters, inputs, None, encoding, output_scales
    )


def attention(kernels, tokens, heads, kv_heads, size, params):
    req_indices = min(tokens, 256)
    rows = AttentionMetadata(
        indices(tokens), indices(req_indices + 1), indices(req_indices), indices(256, 512), 16
    )
    cache = LayerCache(blank(2**19, kv_heads, size), blank(2**19, kv_heads, size))
    rope = RotaryEmbedding(blank(8192, size, dtype=torch.float32), *[RMSNorm(blank(size), 1e-6)] * 2)
    qkv = blank(tokens, heads + 2 * kv_heads, size)
    queries = kernels.rotate_and_store(qkv, rope, rows.positions, indices(tokens), cache)
    if not params.causal:  # A block drafter's context has no queries.
        kernels.rotate_and_store(
            blank(tokens, 2 * kv_heads, size), rope, rows.positions, indices(tokens), cache
        )
    kernels.attend(queries, cache, kernels.plan_attention(rows, heads, kv_heads), params)


def hybrid(kernels, tokens):
    """What Qwen3.5-27B adds."""
    wide = partial(blank, dtype=torch.float32)
    params = DeltaParams(wide(4, 10240), wide(48), wide(48), RMSNorm(wide(128), 1e-6))
    state = LayerState(wide(9, 48, 128, 128), blank(9, 41, 10336))
    metadata = StateMetadata(indices(min(tokens, 256), 6), indices(tokens))
    mixed = kernels.delta_rule(blank(tokens, 16384), blank(tokens, 96), params, state, metadata)
    kernels.sigmoid_multiply(mixed, blank(tokens, 14336)[:, -6144:])
    rope = RotaryEmbedding(wide(8192, 64), *[RMSNorm(wide(256), 1e-6)] * 2)
    cache = LayerCache(blank(2**19, 4, 256), blank(2**19, 4, 256))
    kernels.rotate_and_store(blank(tokens, 32, 256), rope, indices(tokens), indices(tokens), cache)


def launch_everything(kernels, tokens, share):
    """At the sizes of Qwen3-8B, Qwen3-0.6B and Qwen3-30B-A3B, and with a head as large as Gemma's.

    `share` is a slice of the weight encodings. The sampler, whose tiles are the same on any card, goes with the first.
    """
    hidden, fp8 = blank(tokens, 4096), torch.float8_e4m3fn
    kernels.add_norm(hidden, hidden, RMSNorm(blank(4096), 1e-6))
    kernels.silu_multiply(blank(tokens, 2 * 12288))
    attention(kernels, tokens, 32, 8, 128, AttentionParams(0.1))
    if tokens == 1:  # A block drafter's.
        attention(kernels, tokens, 32, 8, 128, AttentionParams(0.1, causal=False))
    attention(kernels, tokens, 8, 4, 256, AttentionParams(0.1, 1024, 50.0, blank(8)))
    hybrid(kernels, tokens)
    experts = [(Matrix(blank(128, 2048, 2048)), Matrix(blank(128, 2048, 1024)))]
    if kernels.fp8_gemm:
        kernels.fp8_gemm(hidden, scaled(fp8, 6144, 4096, groups=1))
        experts.append((scaled(fp8, 128, 4096, 2048, groups=16), scaled(fp8, 128, 2048, 2048, groups=16)))
    for stacks in experts:
        kernels.fused_moe(blank(tokens, 2048), blank(tokens, 128), Experts(*stacks, 8, True))
    stream = blank(tokens, 1024)
    kernels.quantized_gemm(
        stream, scaled(torch.int8, 6144, 1024, groups=1), Fusion(RMSNorm(blank(1024), 1e-6), True)
    )
    kernels.quantized_gemm(stream, scaled(torch.int8, 1024, 1024, groups=1), Fusion(residual=stream))
    norm = RMSNorm(blank(4096), 1e-6)
    kernels.quantized_gemm(hidden, four_bits(Encoding.INT4, 64, 24576, 4096), Fusion(norm, True))
    kernels.quantized_gemm(hidden, four_bits(Encoding.INT4, 64, 24576, 4096), Fusion())
    for encoding, size in KINDS_OF_4_BITS[share]:
        kernels.quantized_gemm(hidden, four_bits(encoding, size, 24576, 4096), Fusion(norm, True))
        if share.step is None:
            kernels.quantized_gemm(stream, four_bits(encoding, size, 2048, 1024), Fusion())
        kernels.expert_gemm(hidden, four_bits(encoding, size, 128, 2048, 4096), indices(tokens, 8))
    if share.start:
        return
    integers, floats, table = (
        indices(tokens),
        blank(tokens, dtype=torch.float32),
        blank(64, 151936, dtype=torch.float32),
    )
    penalties = PenaltyMetadata(
        integers, indices(14, tokens), *[floats] * 3, table.short(), table, integers, table
    )
    logits = kernels.apply_penalties(blank(tokens, 151936), penalties)
    kernels.sample(logits, SamplingMetadata(*[integers] * 5, *[floats] * 3, indices(tokens, 4748)))


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    found = [word for word in ("tcgen05.mma", "wgmma", "mma.sync", "cp.async") if word in kernel.asm["ptx"]]
    return {"shared": kernel.metadata.shared, "registers": registers, "stack": stack, "instructions": found}


def compile_for(number, card, share):
    driver = SimpleNamespace(
        get_current_device=lambda: number,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    run, seen = triton.JITFunction.run, set()

    def compile_only(function, *arguments, grid, warmup, **options):
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            print(json.dumps({"card": card.name, "name": kernel.name, "tokens": tokens, **describe(kernel)}))

    with patch.object(triton.JITFunction, "run", compile_only):
        for tokens in (1, 2048, 2, 16, 17, 320):
            launch_everything(triton_kernels(card), tokens, share)


def compiled(names, divided=False):
    """In two processes of their own: the interpreter cannot be turned off in one that has it on.

    If `divided`, each of the two compiles only a share of what does not depend on the card.
    """
    environment = os.environ | {"TRITON_INTERPRET": "0"}

    def run(half):
        options = [f"--half={half}"] * divided
        command = [sys.executable, "-m", "tests.support.compile_kernels", *options, *names[half::2]]
        return subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True)

    with ThreadPoolExecutor(2) as pool:
        return [json.loads(line) for text in pool.map(run, (0, 1)) for line in text.splitlines()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", nargs="*")
    parser.add_argument("--half", type=int)
    arguments = parser.parse_args()
    share = slice(None) if arguments.half is None else slice(arguments.half, None, 2)
    for number, name in enumerate(arguments.cards):
        compile_for(number, CARDS[name].card, share)
