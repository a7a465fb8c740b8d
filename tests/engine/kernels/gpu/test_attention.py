import random

import pytest
import torch

from tests.support.decoders import MAX_NUM_SEQS
from tests.support.kernels import DEVICE, DTYPES, TRITON, assert_close, normal
from tests.support.operands import attend, filled_cache, paged, params_for
from tests.support.trees import random_paths, skip_words, with_skips
from thinkgate.engine.kernels.dispatch import REFERENCE
from thinkgate.engine.kernels.types import AttentionMetadata, AttentionParams, LayerCache, RotaryEmbedding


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


@pytest.mark.parametrize(
    ("runs", "heads", "kv_heads", "size", "kind"),
    [
        pytest.param([(600, 1)], 4, 1, 32, "plain", id="one long decode"),
        pytest.param([(190, 5), (0, 1), (63, 2)], 6, 2, 24, "window", id="verify"),
        pytest.param([(60, 12), (3, 1)], 7, 1, 16, "plain", id="a chunk beside a decode"),
        pytest.param([(250, 2), (0, 4)], 2, 2, 8, "sinks and softcap", id="sinks and softcap"),
        pytest.param([(125, 8), (0, 3)], 4, 1, 16, "both ways", id="a drafter's block"),
        pytest.param([(60, 20)], 4, 1, 16, "window both ways", id="a block that is wider than its window"),
    ],
)
def test_the_kernel_matches_its_reference(runs, heads, kv_heads, size, kind):
    rows, contexts = paged(runs, padding=2)
    plan, params = TRITON.plan_attention(rows, heads, kv_heads), params_for(kind, heads)
    for dtype in DTYPES:
        cache = filled_cache(contexts, kv_heads, size, dtype)
        queries = normal(len(rows.positions), heads, size, dtype=dtype)
        assert_close(
            TRITON.attend(queries, cache, plan, params), attend(REFERENCE, queries, cache, rows, params)
        )


@pytest.mark.parametrize("seed", range(4))
def test_a_plan_covers_each_token_within_bounds_that_follow_from_shapes(seed):
    rng = random.Random(seed)
    runs = [(rng.choice([0, 70, 590]), rng.choice([1, 5, 17])) for _ in range(rng.randint(1, MAX_NUM_SEQS))]
    rows, _ = paged(runs, padding=seed)
    plan = TRITON.plan_attention(rows, 128, 32)
    splits_run = [[] for _ in rows.positions]
    for count, first, position, _, split, splits, partial, _ in plan.tasks.tolist():
        assert count == 0 or position == rows.positions[first]
        assert count == 0 or splits == 1 or partial < plan.partials
        for token in range(first, first + count):
            splits_run[token].append(split)
    assert splits_run == [list(range(splits)) for splits in plan.merges[:, 0].tolist()]
    assert sum(map(bool, splits_run)) == sum(count for _, count in runs)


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


@pytest.mark.parametrize("window", [None, 3])
def test_trees_match_the_reference(window):
    paths = [*random_paths(random.Random(0), 63), [63]]
    rows, contexts = paged([(150, 14), (0, 9)], padding=1)
    rows = with_skips(rows, skip_words(paths)[50:] + skip_words(paths)[:9])
    cache, queries = filled_cache(contexts, 1, 16, torch.float32), normal(24, 2, 16)
    params = AttentionParams(0.2, window, sinks=normal(2))
    assert_close(
        attend(TRITON, queries, cache, rows, params), attend(REFERENCE, queries, cache, rows, params)
    )
