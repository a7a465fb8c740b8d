"""Inputs for attention and for the sampler, on which each kernel is held to its reference."""

import random

import torch

from tests.support.decoders import MAX_NUM_SEQS, make_batch
from tests.support.kernels import DEVICE, normal
from thinkgate.engine.kernels.matrices import Encoding, Matrix4Bit
from thinkgate.engine.kernels.reference.sampling import SamplingMetadata
from thinkgate.engine.kernels.types import (
    FP8_CODES,
    AttentionMetadata,
    AttentionParams,
    LayerCache,
    RotaryEmbedding,
)

BLOCK_SIZE, BLOCKS_PER_REQUEST = 16, 40


def paged(runs, padding=0, device=DEVICE):
    """Attention's metadata for a list of (first position, tokens), and the slots of each request's whole context."""
    layout = {"device": device, "block_size": BLOCK_SIZE, "blocks_per_request": BLOCKS_PER_REQUEST}
    indexed = list(zip(reversed(range(MAX_NUM_SEQS)), runs, strict=False))
    batch = make_batch(
        [(req_index, first, [0] * count) for req_index, (first, count) in indexed], padding, **layout
    )
    slot_mapping = [
        make_batch([(req_index, 0, [0] * sum(run))], **layout).slot_mapping for req_index, run in indexed
    ]
    return AttentionMetadata(
        batch.positions, batch.query_start_loc, batch.req_indices, batch.block_table, BLOCK_SIZE
    ), slot_mapping


def filled_cache(contexts, kv_heads, size, dtype):
    """NaN wherever nothing was written, so that reading there shows."""
    shape = (2, (1 + MAX_NUM_SEQS * BLOCKS_PER_REQUEST) * BLOCK_SIZE, kv_heads, size)
    memory = torch.full(shape, torch.nan, dtype=dtype, device=contexts[0].device)
    for slot_mapping in contexts:
        memory[:, slot_mapping] = normal(2, len(slot_mapping), kv_heads, size, dtype=dtype).to(memory.device)
    return LayerCache(*memory)


def as_fp8(cache):
    """With scales, and so with other values."""
    codes = (each.to(torch.float8_e4m3fn).view(FP8_CODES) for each in (cache.keys, cache.values))
    return LayerCache(*codes, 0.7, 1.3)


def assert_rounds_to_fp8_as_torch(kernels, device):
    """Every FP8 number, every tie between two, the floats beside those, and some that are too large."""
    exact = torch.arange(127, dtype=FP8_CODES).view(torch.float8_e4m3fn).float()
    ties = (exact[1:] + exact[:-1]) / 2
    values = torch.cat([exact, ties, ties * 1.000001, ties * 0.999999, torch.tensor([470, 1e4, 1e30])])
    values = torch.cat([values, -values]).to(device)
    memory = torch.zeros(2, 1, 1, len(values), dtype=FP8_CODES, device=device)
    zero = torch.zeros(1, dtype=torch.int32, device=device)
    rope = RotaryEmbedding(values.new_ones(1, len(values)))
    kernels.rotate_and_store(values.repeat(1, 3, 1) / 4, rope, zero, zero, LayerCache(*memory, 1.0, 0.25))
    assert memory[1, 0, 0].equal(values.clamp(-448, 448).to(torch.float8_e4m3fn).view(FP8_CODES))


def attend(kernels, queries, cache, rows, params):
    plan = kernels.plan_attention(rows, queries.shape[1], cache.keys.shape[1])
    return kernels.attend(queries, cache, plan, params)


def params_for(kind, heads):
    return {
        "plain": AttentionParams(0.2),
        "window": AttentionParams(0.2, window=70),
        "both ways": AttentionParams(0.2, causal=False),
        "window both ways": AttentionParams(0.2, window=9, causal=False),
        "sinks and softcap": AttentionParams(0.2, window=200, softcap=1.5, sinks=normal(heads, scale=3)),
    }[kind]


VOCAB_SIZE = 9000
FILTERS = {
    "greedy": (0.0, 20, 0.9, 0.0),
    "none": (1.0, 0, 1.0, 0.0),
    "top-k": (1.5, 3, 1.0, 0.0),
    "top-k and top-p": (0.6, 20, 0.8, 0.0),
    "top-p": (1.0, 0, 0.3, 0.0),
    "min-p": (1.3, 0, 1.0, 0.2),
    "all, with a wide top-k": (2.0, 300, 0.5, 0.1),
    "top-k past the vocabulary": (1.0, 10**6, 0.0, 1.0),
}


def make_rows(settings, masks=None, mask_indices=None):
    rng, count = random.Random(0), len(settings)
    keys = [[rng.randrange(-(2**31), 2**31) for _ in range(count)] for _ in range(2)]
    temperature, top_k, top_p, min_p = zip(*settings, strict=True)
    integers = [*keys, range(1000, 1000 + count), top_k, mask_indices or [-1] * count]
    return SamplingMetadata(
        *torch.tensor(integers, dtype=torch.int32, device=DEVICE),
        *torch.tensor([temperature, top_p, min_p], device=DEVICE),
        torch.zeros(1, 1, dtype=torch.int32, device=DEVICE) if masks is None else masks,
    )


def varied_logits(settings):
    """Flat, peaked, tied, clustered and constant logits; then under a dense, a sparse and a short mask."""
    flat, peaked = normal(VOCAB_SIZE), normal(VOCAB_SIZE, scale=4)
    shapes = [flat, peaked, flat.round(), flat.sort().values, flat * 0, peaked - 300, flat, flat]
    masks = torch.randint(-(2**31), 2**31, (2, 250), dtype=torch.int32, device=DEVICE)
    masks[1] = 0
    masks[1, [0, 249]] = torch.tensor([6, -(2**31)], dtype=torch.int32, device=DEVICE)
    rows = make_rows([settings] * len(shapes), masks, [-1] * 6 + [0, 1])
    return torch.stack(shapes), rows


def matrix_4bit(encoding, *shape, group_size=32, device=DEVICE):
    """[..., outputs, inputs], with every kind of code, scale and zero point, and a bias."""
    *outputs, inputs = shape
    groups = -(-inputs // group_size)
    weight = torch.randint(256, (*outputs, groups * group_size // 2), dtype=torch.uint8)
    if encoding is Encoding.INT4:
        scales = (0.02 * torch.randn(*outputs, groups)).view(torch.int32)
        parameters = scales & ~0xFF | torch.randint(241, scales.shape, dtype=torch.int32)
    elif encoding is Encoding.MXFP4:
        parameters = torch.randint(118, 124, (*outputs, groups), dtype=torch.uint8)
    else:
        parameters = torch.randint(127, (*outputs, 2 * groups), dtype=torch.uint8)
    output_scales = (torch.rand(outputs) / 1000).to(device) if encoding is Encoding.NVFP4 else None
    tensors = (each.to(device) for each in (weight, parameters))
    return Matrix4Bit(*tensors, inputs, torch.randn(outputs).to(device), encoding, output_scales)


KINDS_OF_4_BITS = [(Encoding.INT4, 32), (Encoding.INT4, 128), (Encoding.MXFP4, 32), (Encoding.NVFP4, 32)]
