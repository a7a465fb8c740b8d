"""DeepSeek-V4's requests as rows of one batch. The oracle is transformers' own pass over each whole text."""

import random

import pytest
import torch
from transformers import cache_utils

from tests.support.decoders import load, make_batch, reference_logits
from tests.support.families import save, tiny_model
from thinkgate.engine.models.hf import per_request
from thinkgate.engine.models.hf.caches import weigh
from thinkgate.engine.models.hf.stacking import Chunk, plan_stacks

pytestmark = pytest.mark.skipif(
    not hasattr(cache_utils, "DynamicSlidingWindowCompressedLayer"), reason="needs a newer transformers"
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    hf_model = tiny_model("deepseek_v4")
    return load(save(hf_model, tmp_path_factory.mktemp("model"))), hf_model


def run(model, requests):
    return model.logits(model.forward(make_batch(requests, blocks_per_request=64)))


def test_rows_of_any_lengths_and_pasts_give_the_logits_of_their_own_texts(models):
    (model, hf_model), rng, texts = models, random.Random(0), [[] for _ in range(4)]
    assert "attention and MLPs batched" in model.traits.description
    for _ in range(10):
        requests, expected = [], []
        for req_index in rng.sample(range(4), rng.randint(3, 4)):
            text = texts[req_index]
            start = max(len(text) - rng.choice([0, 0, 0, 1, 3]), 0)
            text[start:] = rng.choices(range(100), k=rng.choice([1, 1, 2, 5, 12, 40]))
            requests.append((req_index, start, text[start:]))
            expected.append(reference_logits(hf_model, [text])[start:])
        torch.testing.assert_close(run(model, requests), torch.cat(expected), atol=2e-3, rtol=1e-3)


def test_a_step_is_one_call_of_attention_and_leaves_each_cache_its_own_size(models):
    (model, _), shapes = models, []
    run(model, [(0, 0, [1] * 3), (1, 0, [2] * 3), (2, 0, [3] * 100)])
    run(model, [(0, 3, [4])])
    with model._backbone.layers[1].self_attn.q_a_proj.register_forward_pre_hook(
        lambda _, given: shapes.append(given[0].shape[:2])
    ):
        run(model, [(1, 3, [4]), (2, 100, [5, 6])])
    alone, stacked = (model._executor._states[req_index].cache for req_index in (0, 1))
    assert shapes == [(2, 2)] and weigh(stacked) == weigh(alone)
    assert all(each._base is None for each in stacked.layers[1].compressed_states.values())


def test_prompts_and_long_contexts_run_alone():
    sizes = [(0, 1), (9, 1), (20000, 1), (9, 100), (700, 3), (20000, 1)]
    chunks = [Chunk(torch.zeros(length), start, None) for start, length in sizes]
    assert sorted(plan_stacks(chunks)) == [[0], [1, 4], [2], [3], [5]]


def test_passes_shorten_as_the_context_grows(models, monkeypatch):
    (model, _), lengths = models, []
    monkeypatch.setattr(per_request, "_PASS_AREA", 80)
    run(model, [(0, 0, [1] * 10)])
    with model._embedding.register_forward_pre_hook(lambda _, given: lengths.append(given[0].numel())):
        run(model, [(0, 10, [2] * 15)])
    assert lengths == [8, 4, 3]
