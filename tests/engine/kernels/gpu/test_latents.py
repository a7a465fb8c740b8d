"""The kernels of DeepSeek's models against their references, alone and in a model."""

from dataclasses import replace

import pytest
import torch

from tests.support.decoders import load, make_batch, random_texts
from tests.support.deepseek import KERNELS, tiny_deepseek
from tests.support.families import save
from tests.support.kernels import DEVICE, DTYPES, GPU, TRITON, assert_close, normal
from tests.support.trees import with_skips
from thinkgate.engine.kernels.dispatch import REFERENCE
from thinkgate.engine.kernels.gpu.latent_attention import LatentAttention, Paging
from thinkgate.engine.kernels.latent_types import HyperConnection, TokenPlaces
from thinkgate.engine.kernels.tuning.operation import Case
from thinkgate.engine.kernels.types import FP8_CODES, RMSNorm
from thinkgate.engine.modeling.cache_spec import WindowLayout

HALF = DTYPES[1]
PLAIN = LatentAttention(GPU, 3, 24, 8, HALF, Paging(HALF, 6, -1, 1), 0, None, 0, False, False)
V4 = replace(
    PLAIN, rotary_size=0, entries=Paging(HALF, 6, -1, 4), recent=Paging(HALF, 2, 15, 1), window=9, sinks=True
)
LAYERS = {
    "trees in FP8": replace(PLAIN, trees=True, entries=Paging(FP8_CODES, 6, -1, 1)),
    "selected, with more heads than a tile": replace(PLAIN, heads=20, budget=70),
    "window and entries": V4,
    "window and selected entries": replace(V4, budget=5),
    "window": replace(V4, entries=None),
}


@pytest.mark.parametrize("name", LAYERS)
def test_every_tile_attends_as_the_reference_does_where_a_context_is_split(name):
    operation = LAYERS[name]
    operands = operation.operands(Case(5, 1, 270 // (1 if operation.window else 2)), torch.device(DEVICE))
    for tile in operation.candidates(GPU, 16):
        assert_close(operation.run(tile, operands)[0], operation.reference(operands)[0])


def test_the_best_entries_are_selected_among_ties_negatives_and_stale_scores():
    lengths = torch.tensor([0, 7, 1200, 9000, 9001], dtype=torch.int32, device=DEVICE)
    scores, places = normal(5, 2304), TokenPlaces(*[lengths] * 5)
    scores[2], scores[3], scores[4, :2250:2] = -scores[2].abs(), scores[3].round(), -torch.inf
    scores[torch.arange(2304, device=DEVICE) >= lengths[:, None] // 4] = torch.nan
    assert TRITON.select_entries(scores, places, 4, 200).equal(
        REFERENCE.select_entries(scores, places, 4, 200)
    )


@pytest.mark.parametrize("count", [3, 4])
def test_streams_are_mixed_as_the_reference_does(count):
    mixes, size = (2 + count) * count, 96
    weights = normal(mixes, count * size, scale=0.1), normal(mixes), normal(mixes)
    connection = HyperConnection(*weights, 20, 1e-6, RMSNorm(normal(size), 1e-6))
    operands = normal(18, count, size), normal(18, size), normal(18, 1 + count, count), connection
    for ours, expected in zip(TRITON.mix_streams(*operands), REFERENCE.mix_streams(*operands), strict=True):
        assert_close(ours, expected)


@pytest.mark.parametrize("family", [pytest.param("deepseek_v32", marks=pytest.mark.slow), "deepseek_v4"])
def test_a_model_on_these_kernels_passes_their_checks_and_gives_the_references_logits(
    tmp_path, monkeypatch, family
):
    is_v4, [text] = family == "deepseek_v4", random_texts([13])
    folder = save(
        tiny_deepseek(family, index_topk=2 if is_v4 else 6, **{} if is_v4 else {"num_hidden_layers": 1}),
        tmp_path,
    )
    monkeypatch.setattr("thinkgate.engine.models.deepseek.indexer._SCORES_AT_ONCE", 1)
    monkeypatch.setattr("thinkgate.engine.models.deepseek.indexer._ALIGNED_TOKENS", 8)

    def logits(kernels, device):
        monkeypatch.setattr("thinkgate.engine.kernels.dispatch.cpu_kernels", lambda name: kernels)
        model = load(folder, device, fp8_kv_cache=not is_v4, kv_scales={0: (0.3, 1.0)})
        batch = make_batch([(2, 0, text[:1]), (1, 0, text)], 1, device)
        if is_v4:  # Each request has a ring of 8 blocks of 2 tokens, after the full group's 64 blocks.
            model.allocate_cache(97, 4, WindowLayout(2, 8, 7, 8, 16))
            ring, table = (
                65 + torch.arange(32, dtype=torch.int32, device=device).view(4, 8),
                batch.block_table,
            )
            batch = replace(batch, block_table=torch.cat([table[:, :-2], ring, table[:, -2:]], 1))
        return model.logits(model.forward(batch if is_v4 else with_skips(batch, [0] * 12 + [1, 6])))[
            :-1
        ].cpu()

    with TRITON.checker.checking() as seen:
        found = logits(replace(REFERENCE, **{name: getattr(TRITON, name) for name in KERNELS}), DEVICE)
    assert {name for name, _ in seen} >= set(KERNELS) - (set() if is_v4 else {"pool_entries", "mix_streams"})
    torch.testing.assert_close(found, logits(REFERENCE, "cpu"), atol=2e-3, rtol=2e-3)
