"""The native DeepSeek models against transformers. The texts outrun the windows, the ratios and the indexers' top k."""

import json
import random
from contextlib import closing
from functools import partial

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.decoders import load, make_batch, random_texts, reference_logits, served_logits
from tests.support.deepseek import tiny_deepseek
from tests.support.families import edit_tensors, save, tiny_config, unsettle
from tests.support.heads import TinyMtp
from tests.support.published import V4_TINY, save_v4
from tests.support.ranks import on_ranks
from tests.support.scripted import generate
from tests.support.weight_formats import quantized_copy
from thinkgate.engine.config import EngineConfig, SpeculativeConfig, StartupError
from thinkgate.engine.modeling.shard import Shard
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams
from thinkgate.engine.startup.load import build_core
from thinkgate.grammar.constraints import JsonSchema
from thinkgate.reasoning.formats import Phase, find_format

FAMILIES = ["deepseek_v3", "deepseek_v32", "deepseek_v4"]
TEXTS = random_texts([58, 5, 23])
# There are too few numbers for so many items, so the answer is redrawn.
NEVER = {"type": "array", "items": {"type": "integer", "minimum": 10, "maximum": 14}, "uniqueItems": True}
native = partial(load, implementation="thinkgate")


def assert_serves(folder, hf_model, ranks=1):
    expected = reference_logits(hf_model, TEXTS)
    for logits in on_ranks(ranks, lambda shard: served_logits(native(folder, shard=shard), TEXTS)):
        torch.testing.assert_close(logits, expected, atol=5e-4, rtol=5e-4)


@pytest.mark.parametrize(
    ("family", "ranks"), [*((family, ranks) for family in FAMILIES for ranks in (1, 2)), ("deepseek_v4", 4)]
)
def test_chunks_padding_and_rejected_drafts_leave_the_logits_as_transformers_has_them(
    tmp_path, family, ranks
):
    hf_model = tiny_deepseek(family)
    assert_serves(save(hf_model, tmp_path), hf_model, ranks)


def test_queries_may_come_straight_from_the_state_and_rope_may_turn_halves(tmp_path):
    config = tiny_config("deepseek_v3", rope_interleave=False, attention_bias=True, num_hidden_layers=2)
    config.q_lora_rank = None
    hf_model = unsettle(AutoModelForCausalLM.from_config(config))
    assert_serves(save(hf_model, tmp_path), hf_model)


def test_kimi_is_read_from_beside_its_vision_tower(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny_config("deepseek_v3", num_hidden_layers=2).to_dict()
    config = AutoConfig.for_model(
        "kimi_k25", text_config=text, vision_config=tower, tie_word_embeddings=False
    )
    hf_model = unsettle(AutoModelForImageTextToText.from_config(config))
    assert_serves(save(hf_model, tmp_path), hf_model)


def test_v4_is_read_under_transformers_own_names_too(tmp_path):
    hf_model = tiny_deepseek("deepseek_v4")
    edit_tensors(save(hf_model, tmp_path), lambda _: hf_model.state_dict())
    assert_serves(tmp_path, hf_model)


@pytest.mark.parametrize(
    ("family", "scheme", "settings"),
    [
        # Its kv_a_proj_with_mqa ends in a short block, as the published 576 rows do.
        ("deepseek_v32", "FP8 in blocks", {"kv_lora_rank": 20}),
        ("deepseek_v3", "W4A16", {"kv_lora_rank": 32, "q_lora_rank": 32, "intermediate_size": 64}),
        ("deepseek_v4", "DeepSeek-V4", {}),
    ],
)
def test_a_quantized_checkpoint_gives_the_logits_of_its_weights_on_two_ranks(
    tmp_path, family, scheme, settings
):
    plain = save(tiny_deepseek(family, moe_intermediate_size=64, **settings), tmp_path / "plain")
    assert_serves(quantized_copy(plain, scheme), AutoModelForCausalLM.from_pretrained(plain), 2)


def test_v4_as_it_is_published_follows_the_transformers_backend_past_a_ratio_of_128(tmp_path):
    batch = make_batch([(0, 0, random_texts([270])[0])], block_size=32)
    models = [
        load(save_v4(tmp_path), implementation=each, max_model_len=512) for each in ("auto", "transformers")
    ]
    models[0].allocate_cache(65, 32)
    ours, theirs = (model.logits(model.forward(batch)) for model in models)
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_it_runs_in_bfloat16_with_an_fp8_cache_and_rounded(tmp_path, family):
    hf_model = tiny_deepseek(family, index_topk=64)
    folder, expected = save(hf_model, tmp_path), reference_logits(hf_model, TEXTS)
    models = [native(folder, **each) for each in ({"dtype": torch.bfloat16}, {"fp8_kv_cache": True})]
    for model in (*models, native(folder).quantized("int8")):
        logits = served_logits(model, TEXTS)
        assert torch.cosine_similarity(logits, expected).median() > 0.98
        assert (logits - expected).abs().max() > 1e-2


def test_a_table_that_names_a_missing_expert_and_ranks_that_cut_across_groups_are_refused(tmp_path):
    name = "layers.0.ffn.gate.tid2eid"
    save_v4(tmp_path, V4_TINY | {"num_attention_heads": 6})
    with pytest.raises(StartupError, match="3 does not suit the model's 2 groups"):
        native(tmp_path, shard=Shard(0, 3))
    edit_tensors(tmp_path, lambda tensors: tensors | {name: tensors[name] + 1})
    with pytest.raises(StartupError, match=f"has 4 experts, and {name} names others"):
        native(tmp_path)


def serve(folder, method, requests, stats):
    """Returns the replies, and for each run of committed tokens its whole context and its logits."""
    drafts = method and SpeculativeConfig(method, num_speculative_tokens=2, adaptive=False)
    limits = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 13, "block_size": 4}
    config = EngineConfig(
        str(folder), device="cpu", speculative=drafts, max_redraws=1, reasoning=find_format("qwen3"), **limits
    )
    core, runs = build_core(config), []

    def record(batch, hidden):
        bounds = batch.query_start_loc.tolist()
        for row, first, end in zip(batch.req_indices.tolist(), bounds, bounds[1:], strict=False):
            if first < end:
                start = int(batch.positions[first])
                context = core.scheduler.running[row].tokens[: start + end - first].tolist()
                runs.append((context, core.target.model.logits(hidden[first : first + len(context) - start])))

    core.target.after_forward = record
    with closing(core.requests):
        return generate(core, requests, stats, lockstep=True), runs, core.info.summary


@pytest.mark.parametrize(
    ("family", "blocks"),
    [*(pytest.param(family, 42, marks=pytest.mark.slow) for family in FAMILIES[:2]), ("deepseek_v4", 200)],
)
def test_preemption_redraws_cache_hits_and_mtp_change_no_logit_and_no_token(
    tmp_path, monkeypatch, family, blocks
):
    TinyMtp(tmp_path, family, "deepseek_v4" if family == "deepseek_v4" else "deepseek")
    monkeypatch.setattr("thinkgate.engine.startup.memory._usable_blocks", lambda *_: blocks)
    rng, sampling, stats = random.Random(0), SamplingParams(seed=1), []
    stem, schema = (
        rng.choices(range(200), k=70),
        JsonSchema(json.dumps(NEVER | {"minItems": 6, "maxItems": 6}), False),
    )
    requests = [
        EngineCoreRequest(str(length), [*stem[:length], 7], 36, sampling, ignore_eos=True)
        for length in (9, 70, 37, 66)
    ]
    requests.append(
        EngineCoreRequest(
            "r", stem[:41], 99, sampling, schema, Phase.REASONING, streamed=False, thinking_budget=5
        )
    )
    replies, runs, summary = serve(tmp_path, "mtp", requests, stats)
    assert ("windows that free their blocks" in summary) == (family == "deepseek_v4")
    for count in ("preemptions", "prefix_cache_hits", "resamples", "windows"):
        assert any(getattr(report, count) for report in stats), count
    hf_model, known = AutoModelForCausalLM.from_pretrained(tmp_path), {}
    for context, logits in sorted(runs, key=lambda run: -len(run[0])):
        text = next((text for text in known if list(text[: len(context)]) == context), tuple(context))
        if text not in known:
            known[text] = reference_logits(hf_model, [context])
        torch.testing.assert_close(logits, known[text][: len(context)][-len(logits) :], atol=1e-3, rtol=1e-3)
    plain, *_ = serve(tmp_path, None, requests[:4], [])
    assert [reply.ids for reply in plain] == [reply.ids for reply in replies[:4]]
