import random
from dataclasses import replace

import pytest
import torch

from tests.support.delta_rule import delta_outputs
from tests.support.kernels import assert_close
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
from thinkgate.engine.kernels.types import LayerCache, RMSNorm, RotaryEmbedding

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def cpu_params(kind, heads):
    params = params_for(kind, heads)
    return replace(params, sinks=None if params.sinks is None else params.sinks.cpu())


@pytest.mark.parametrize("size", [1, 37, 256])
def test_the_norm_and_the_activation_match_their_references(kernels, size):
    update, residual, norm = torch.randn(3, size), torch.randn(3, size), RMSNorm(torch.randn(size), 0.1)
    for term in (None, residual):
        torch.testing.assert_close(
            kernels.add_norm(update, term, norm), REFERENCE.add_norm(update, term, norm)
        )
    gate_up = torch.randn(3, 2 * size) * torch.tensor([[1], [10], [100]])
    torch.testing.assert_close(kernels.silu_multiply(gate_up), REFERENCE.silu_multiply(gate_up))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("normed", "rotary"), [(False, 22), (True, 22), (True, 6)])
def test_rope_matches_its_reference(kernels, dtype, normed, rotary):
    qkv, norms = (
        torch.randn(4, 7, 22).to(dtype),
        [RMSNorm(torch.rand(22).to(dtype), 0.1) for _ in range(2 * normed)],
    )
    positions, slot_mapping = torch.tensor([[0, 3, 4, 99], [5, 0, 2, 3]], dtype=torch.int32)
    rope, results = RotaryEmbedding(torch.rand(5, rotary), *norms), []
    for each in (kernels, REFERENCE):
        memory = torch.zeros(2, 2, 6, 22, dtype=dtype).transpose(1, 2)
        results.append(
            (each.rotate_and_store(qkv, rope, positions, slot_mapping, LayerCache(*memory)), memory)
        )
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_values_are_rounded_into_a_narrow_cache_as_torch_rounds_them(kernels, dtype):
    values = torch.randint(-(2**31), 2**31, (4000,), dtype=torch.int32).view(torch.float32)
    values = torch.cat([values, torch.logspace(-9, 5, 4000), 1 + torch.arange(4000) / 2048])
    memory, zero = torch.zeros(2, 1, 1, len(values), dtype=dtype), torch.zeros(1, dtype=torch.int32)
    kernels.rotate_and_store(
        values.repeat(1, 3, 1), RotaryEmbedding(values[None]), zero, zero, LayerCache(*memory)
    )
    torch.testing.assert_close(memory[1, 0, 0], values.to(dtype), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["plain", "window", "sinks and softcap", "both ways", "window both ways"])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(4, 1, 128), (6, 2, 24), (7, 1, 70), (2, 2, 3)])
def test_attention_matches_its_reference_and_reads_no_unwritten_slot(
    kernels, dtype, kind, heads, kv_heads, size
):
    rows, contexts = paged([(600, 1), (190, 5), (0, 1), (40, 90)], 2, "cpu")
    cache, params = filled_cache(contexts, kv_heads, size, dtype), cpu_params(kind, heads)
    queries = torch.randn(len(rows.positions), heads, size)
    wide = LayerCache(cache.keys.float(), cache.values.float())
    assert_close(
        attend(kernels, queries, cache, rows, params), attend(REFERENCE, queries, wide, rows, params)
    )


@pytest.mark.parametrize("kind", ["plain", "window", "sinks and softcap"])
def test_a_querys_result_has_the_same_bits_alone_and_among_others(kernels, kind):
    rows, contexts = paged([(230, 60), (3, 2)], device="cpu")
    cache, params, queries = (
        filled_cache(contexts, 2, 40, torch.float32),
        cpu_params(kind, 6),
        torch.randn(62, 6, 40),
    )
    together = attend(kernels, queries, cache, rows, params)
    for token in range(60):
        alone = attend(
            kernels, queries[token, None], cache, paged([(230 + token, 1)], device="cpu")[0], params
        )
        assert alone[0].equal(together[token])


@pytest.mark.parametrize("gates", [1, 37])
def test_sigmoid_multiply_matches_its_reference(kernels, gates):
    operands = torch.randn(3, 37), 50 * torch.randn(3, 40)[:, -gates:]
    torch.testing.assert_close(kernels.sigmoid_multiply(*operands), REFERENCE.sigmoid_multiply(*operands))


@pytest.mark.parametrize(
    ("dtype", "sizes"), [(torch.float32, (2, 6, 22, 37)), (torch.bfloat16, (2, 2, 32, 32))]
)
def test_the_delta_rule_matches_its_reference_and_gives_the_same_bits_in_any_chunks(kernels, dtype, sizes):
    whole, expected = (
        delta_outputs(each, sizes, dtype, chunks=[64], drafts=0) for each in (kernels, REFERENCE)
    )
    tolerance = 1e-3 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(whole, expected, atol=tolerance, rtol=tolerance)
    assert whole.equal(delta_outputs(kernels, sizes, dtype))


@pytest.mark.parametrize("window", [None, 3, 70])
@pytest.mark.parametrize(("root", "stored"), [(0, 0), (100, 0), (127, 20)])
def test_a_node_of_a_tree_has_the_bits_of_plain_decoding_of_its_path(kernels, window, root, stored):
    paths, params = (
        random_paths(random.Random(root), 64),
        replace(cpu_params("sinks and softcap", 6), window=window),
    )
    paths[-1] = [63]  # It skips as many keys as a word can hold.
    rows, (slots,) = paged([(root + stored, 64 - stored)], device="cpu")
    rows = with_skips(rows, skip_words(paths)[stored:])
    cache, queries = filled_cache([slots], 2, 40, torch.float32), torch.randn(64 - stored, 6, 40)
    together = attend(kernels, queries, cache, rows, params)
    assert_close(together, attend(REFERENCE, queries, cache, rows, params))
    for token, path in enumerate(paths[stored:]):
        kept = torch.cat([slots[:root], slots[root:][path]])
        in_line = LayerCache(cache.keys[kept], cache.values[kept])
        last = paged([(len(kept) - 1, 1)], device="cpu")[0]
        last = replace(last, block_table=torch.arange(40).expand(4, -1))
        assert attend(kernels, queries[token, None], in_line, last, params)[0].equal(together[token])


def test_an_fp8_cache_is_written_and_read_as_the_reference_does(kernels):
    assert_rounds_to_fp8_as_torch(kernels, "cpu")
    rows, contexts = paged([(190, 5), (0, 1)], 2, "cpu")
    cache, queries = as_fp8(filled_cache(contexts, 2, 254, torch.float32)), torch.randn(8, 6, 254)
    cache.values[contexts[1]] = torch.cat([torch.arange(127), torch.arange(128, 255)]).byte()
    operands = queries, cache, rows, cpu_params("sinks and softcap", 6)
    assert_close(attend(kernels, *operands), attend(REFERENCE, *operands))
