import random
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.support.decoders import MAX_NUM_SEQS
from tests.support.dependent_launch import checked_waits
from tests.support.gpus import ARCHITECTURES, GPUS
from tests.support.kernels import DEVICE, DTYPES, GPU, TRITON, assert_close, normal
from tests.support.operands import (
    as_fp8,
    assert_rounds_to_fp8_as_torch,
    attend,
    filled_cache,
    paged,
    params_for,
)
from tests.support.trees import random_paths, skip_words, with_skips
from thinkgate.engine.kernels.dispatch import REFERENCE
from thinkgate.engine.kernels.gpu.attention import Operands, PagedAttention
from thinkgate.engine.kernels.gpu.attention_kernel import Form, Rotation, Tile
from thinkgate.engine.kernels.gpu.attention_library import MODULE, FlashAttention
from thinkgate.engine.kernels.gpu.attention_plan import Plan
from thinkgate.engine.kernels.reference.cache import load
from thinkgate.engine.kernels.tuning.operation import Case
from thinkgate.engine.kernels.types import (
    AttentionMetadata,
    AttentionParams,
    LayerCache,
    RMSNorm,
    RotaryEmbedding,
)

SMALL_GPU = replace(GPU, multiprocessors=2)
"""The interpreter takes its time over every program, idle ones too."""


@pytest.mark.parametrize("kind", ["plain", "window", "sinks and softcap", "both ways", "window both ways"])
def test_the_reference_matches_attention_written_out_token_by_token(kind):
    runs, params = [(300, 1), (10, 290), (0, 1), (520, 5)], params_for(kind, 4)
    rows, contexts = paged(runs)
    cache, queries = filled_cache(contexts, 2, 8, torch.float32), normal(297, 4, 8)
    back = params.window or 1000
    seen = [
        slot_mapping[max(first + 1 + i - back, 0) : first + i + (1 if params.causal else back)]
        for (first, n), slot_mapping in zip(runs, contexts, strict=True)
        for i in range(n)
    ]
    expected = []
    for query, slot_mapping in zip(queries, seen, strict=True):
        keys, values = (each[slot_mapping].repeat_interleave(2, 1) for each in (cache.keys, cache.values))
        scores = torch.einsum("hd,khd->hk", query, keys) * params.scale
        if params.softcap:
            scores = torch.cat([(scores / 1.5).tanh() * 1.5, params.sinks[:, None]], 1)
        expected.append(torch.einsum("hk,khd->hd", scores.softmax(-1)[:, : len(slot_mapping)], values))
    assert_close(attend(REFERENCE, queries, cache, rows, params), torch.stack(expected))


def layer_operands(runs, heads, kv_heads, size, params, dtype=torch.float32, words=None, rotary=None):
    """With two padding tokens. The slots that the batch is to store hold NaN."""
    rows, contexts = paged(runs, padding=2)
    rows = with_skips(rows, words) if words else rows
    cache = filled_cache(contexts, kv_heads, size, dtype)
    slots = torch.cat(
        [*(each[first:] for each, (first, _) in zip(contexts, runs, strict=True)), rows.positions[-2:]]
    )
    cache.keys[slots] = cache.values[slots] = torch.nan
    norms = [RMSNorm(normal(size, dtype=dtype), 0.1) for _ in "qk"]
    rotation = Rotation(
        RotaryEmbedding(normal(300, rotary or size, scale=0.7), *norms), rows.positions, slots
    )
    qkv = normal(len(slots), heads + 2 * kv_heads, size, dtype=dtype)
    return Operands(qkv, cache, Plan(SMALL_GPU, rows, heads, kv_heads), params, rotation)


def assert_matches(candidate, operands):
    operation, cache = PagedAttention.of(operands), operands.cache
    expected = replace(operands, cache=replace(cache, keys=cache.keys.clone(), values=cache.values.clone()))
    assert_close(*operation.run(candidate, operands), *operation.reference(expected))
    slots = torch.arange(1, len(cache.keys), device=DEVICE)
    for pair in zip(*(load(each, slots, operation.dtype) for each in (cache, expected.cache)), strict=True):
        assert_close(*pair)


BATCHES = {
    "a long decode": ([(300, 1)], 4, 1, 32, "plain"),
    "verify": ([(190, 5), (0, 1), (63, 2)], 6, 2, 24, "window"),
    "a chunk beside a decode": ([(125, 7), (3, 1)], 7, 1, 16, "plain"),
    "sinks and softcap": ([(250, 2), (0, 4)], 2, 2, 8, "sinks and softcap"),
    "a drafter's block": ([(125, 8), (0, 3)], 4, 1, 16, "both ways"),
    "a block that is wider than its window": ([(60, 20)], 2, 1, 16, "window both ways"),
}


@pytest.mark.parametrize(
    ("name", "form"),
    [
        pytest.param(name, form, marks=[] if row % 3 == column else pytest.mark.slow)
        for row, name in enumerate(BATCHES)
        for column, form in enumerate(Form)
    ],
)
def test_each_form_of_the_kernel_matches_its_reference(name, form):
    runs, heads, kv_heads, size, kind = BATCHES[name]
    dtype, rotary = DTYPES[heads % 3 > 0], size // 4 if kv_heads > 1 else size
    operands = layer_operands(runs, heads, kv_heads, size, params_for(kind, heads), dtype, rotary=rotary)
    assert_matches(Tile(16, 32, 4, 3, form), operands)


@pytest.mark.parametrize(("form", "window"), [(Form.UNFUSED, 3), (Form.FUSED, None), (Form.PROMPT, 140)])
def test_trees_match_the_reference(form, window):
    words = skip_words([*random_paths(random.Random(0), 63), [63]])
    params = AttentionParams(0.2, window, sinks=normal(1))
    operands = layer_operands([(150, 14), (0, 9)], 1, 1, 16, params, words=words[50:] + words[:9])
    assert_matches(Tile(16, 32, 4, 3, form), operands)


@pytest.mark.parametrize("form", Form)
def test_a_ring_of_blocks_with_gaps_between_them_gives_what_a_whole_table_gives(form):
    plain = layer_operands([(250, 7)], 2, 1, 16, params_for("window", 2))
    rows, slots = plain.plan.metadata, plain.rotation.slot_mapping
    # The ring's eight columns hold blocks 9 to 16, and each block is followed by as many slots of NaN.
    ring = rows.block_table[:, 9:17].roll(1, 1)
    rows = replace(rows, block_table=ring, block_gap=16, column_mask=7, window=70)
    blocks = (each.unflatten(0, (-1, 16)) for each in (plain.cache.keys, plain.cache.values))
    grouped = replace(
        plain,
        cache=LayerCache(*(torch.cat([each, each * torch.nan], 1).flatten(0, 1) for each in blocks)),
        plan=replace(plain.plan, metadata=rows),
        rotation=replace(plain.rotation, slot_mapping=slots + slots // 16 * 16),
    )
    (output,) = PagedAttention.of(grouped).run(Tile(16, 32, 4, 3, form), grouped)
    assert_close(output, *PagedAttention.of(plain).reference(plain))


def test_values_are_rounded_to_fp8_as_torch_rounds_them():
    assert_rounds_to_fp8_as_torch(TRITON, DEVICE)


@pytest.mark.parametrize(("form", "capability"), [(Form.FUSED, 80), (Form.FUSED, 89), (Form.PROMPT, 80)])
def test_an_fp8_cache_is_read_with_and_without_fp8_instructions(form, capability):
    operands = layer_operands([(70, 2)], 2, 1, 16, params_for("sinks and softcap", 2))
    plan = replace(operands.plan, gpu=replace(SMALL_GPU, capability=min(capability, GPU.capability)))
    assert_matches(Tile(16, 64, 4, 3, form), replace(operands, cache=as_fp8(operands.cache), plan=plan))


@pytest.mark.parametrize("writer", [0, 1])
def test_a_fused_launch_sees_what_another_request_of_the_batch_stores(writer):
    """Programs run in order in the interpreter, so only a later writer shows a missing store."""
    runs = [(32, 2), (32, 2)]
    runs[writer] = (13, 20)
    operands = layer_operands(runs, 1, 1, 16, AttentionParams(0.2))
    rows = operands.plan.metadata
    rows.block_table[rows.req_indices[1 - writer], :2] = rows.block_table[rows.req_indices[writer], :2]
    assert_matches(Tile(32, 32, 4, 3, Form.FUSED), operands)


def test_the_layers_of_a_forward_share_a_plan_and_are_one_dependent_launch_each():
    first, second = (layer_operands([(130, 1)], 2, 1, 16, AttentionParams(0.2)) for _ in range(2))
    with checked_waits() as launches:
        for operands in (first, second):
            dependent = replace(operands, plan=first.plan, dependent=GPU.capability >= 90)
            assert_matches(Tile(16, 64, 4, 3, Form.FUSED), dependent)
    assert DEVICE == "cuda" or launches == [("_plan", False), ("_attend", True), ("_attend", True)]


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_one_requests_nan_reaches_no_other():
    operands = layer_operands([(70, 2), (70, 2)], 2, 1, 16, AttentionParams(0.2))
    operands.inputs[:2] = operands.inputs[4:] = torch.nan
    (output,) = PagedAttention.of(operands).run(Tile(16, 64, 4, 3, Form.FUSED), operands)
    assert output[:2].isnan().all() and output[2:].isfinite().all()


@pytest.mark.slow
def test_every_candidate_matches_on_the_tuners_own_operands():
    tried = set()
    for gpu in [GPU] if DEVICE == "cuda" else [GPUS[name].gpu for name in ARCHITECTURES]:
        operation = PagedAttention(
            replace(gpu, multiprocessors=1), 4, 1, 128, DTYPES[1], 16, rotary_size=128, norms=DTYPES[1]
        )
        for candidate in (each for band in operation.bands for each in operation.candidates(gpu, band)):
            # The interpreter has no warps or stages.
            if (key := candidate if DEVICE == "cuda" else replace(candidate, warps=0, stages=0)) not in tried:
                tried.add(key)
                assert_matches(candidate, operation.operands(Case(3, 1, 150), torch.device(DEVICE)))


def test_flash_attention_is_a_candidate_where_it_is_installed_and_is_told_what_to_compute(monkeypatch):
    def with_kvcache(
        queries, keys, values, *, cache_seqlens, page_table, cu_seqlens_q, window_size, **settings
    ):
        """What the library's documentation says. It leaves the rows of padding as they were."""
        output, (back, ahead) = torch.full_like(queries, torch.nan), window_size
        for blocks, context, start, end in zip(
            page_table, cache_seqlens, cu_seqlens_q, cu_seqlens_q[1:], strict=False
        ):
            mask = torch.ones(end - start, context, dtype=torch.bool, device=DEVICE)
            mask = mask.tril(context - (end - start) + ahead).triu(context - (end - start) - back)
            heads = queries[start:end], *(each[blocks].flatten(0, 1)[:context] for each in (keys, values))
            output[start:end] = torch.nn.functional.scaled_dot_product_attention(
                *(each.transpose(0, 1) for each in heads),
                mask,
                scale=settings["softmax_scale"],
                enable_gqa=True,
            ).transpose(0, 1)
        return output

    hopper = GPUS["H100"].gpu
    operation, library = PagedAttention(hopper, 4, 2, 16, torch.float16, 16), FlashAttention()
    monkeypatch.setitem(sys.modules, MODULE, None)
    assert library not in operation.candidates(hopper, 2048)
    monkeypatch.setitem(
        sys.modules, MODULE, SimpleNamespace(__spec__=MODULE, flash_attn_with_kvcache=with_kvcache)
    )
    assert operation.candidates(hopper, 2048)[1] == library
    assert library not in replace(operation, trees=True).candidates(hopper, 2048)
    for kind in ("window", "window both ways"):
        assert_matches(library, layer_operands([(100, 20), (5, 1)], 4, 2, 16, params_for(kind, 4)))


@pytest.mark.parametrize("seed", range(3))
def test_a_plan_covers_each_token_within_bounds_that_follow_from_shapes(seed):
    rng = random.Random(seed)
    runs = [(rng.choice([0, 70, 590]), rng.choice([1, 5, 9])) for _ in range(rng.randint(1, MAX_NUM_SEQS))]
    rows, _ = paged(runs, padding=3 * seed)
    division = TRITON.plan_attention(rows, 128, 32).division(4)
    splits_run = [[] for _ in rows.positions]
    for count, first, position, _, split, splits, partial, context, *_ in division.tasks.tolist():
        assert count == 0 or context == 0 or position == rows.positions[first]
        assert count == 0 or splits == 1 or partial < division.partials
        for token in range(first, first + count):
            splits_run[token].append(split)
    assert splits_run == [list(range(splits)) for splits in division.merges[:, 0].tolist()]
    assert all(splits_run)


@pytest.mark.slow
def test_a_long_context_is_split_further_and_merged_in_several_rounds():
    operation = PagedAttention(GPU, 1, 1, 16, torch.float32, 16)
    operands = operation.operands(Case(1, 1, 9000), torch.device(DEVICE))
    assert_matches(Tile(16, 256, 4, 1), operands)
    assert operands.plan.division(16).merges[0, 0] == 17


def test_slots_past_two_billion_values_are_reached():
    slot, size = 2**31 // 16 + 5, 16
    try:  # Pages that are never touched cost a CPU nothing.
        memory = torch.empty(slot + 1, 1, size, dtype=torch.float16, device=DEVICE)
    except RuntimeError:
        pytest.skip("needs 4 GiB of address space")
    cache, qkv = LayerCache(memory, memory), normal(1, 1, size, dtype=torch.float16).repeat(1, 3, 1)
    zero, slot_mapping, block = torch.tensor([[0], [slot], [slot]], dtype=torch.int32, device=DEVICE)
    no_turn = RotaryEmbedding(torch.tensor([[1.0] * 8 + [0.0] * 8], device=DEVICE))
    queries = TRITON.rotate_and_store(qkv, no_turn, zero, slot_mapping, cache)
    rows = AttentionMetadata(zero, torch.arange(2, dtype=torch.int32, device=DEVICE), zero, block[None], 1)
    assert_close(memory[slot], qkv[0, :1])
    assert_close(attend(TRITON, queries, cache, rows, AttentionParams(1.0)), qkv[:, :1])
