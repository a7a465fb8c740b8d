"""Through the whole engine, greedy tokens equal `transformers.generate`: batched, with drafts and without."""

import copy
import json
from contextlib import closing

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.decoders import load, random_texts
from tests.support.families import edit_config, edit_tensors, save, tiny_model
from tests.support.heads import TinyEagle3, TinyMtp
from tests.support.scripted import generate
from thinkgate.engine.config import EngineConfig, SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, Origin, SamplingParams
from thinkgate.engine.startup.load import build_core
from thinkgate.grammar.constraints import JsonSchema

PROMPTS = random_texts([37, 3, 14])
LENGTH = 24
FAMILIES = [
    "qwen3_moe",
    "qwen3_5_text",
    "deepseek_v3",
    "deepseek_v4",
    "gpt_oss",
    "gemma4_text",
    "olmo3",
    "glm4_moe",
]


def expected_tokens(hf_model, prompts=PROMPTS):
    settings = {"max_new_tokens": LENGTH, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    batches = [torch.tensor([prompt]) for prompt in prompts]
    return [
        hf_model.generate(batch, attention_mask=torch.ones_like(batch), **settings)[0, -LENGTH:].tolist()
        for batch in batches
    ]


def greedy(prompts):
    return [
        EngineCoreRequest(str(index), prompt, LENGTH, SamplingParams(temperature=0), ignore_eos=True)
        for index, prompt in enumerate(prompts)
    ]


def serve(model, method=None, draft=None, requests=None, stats=None, **settings):
    drafts = method and SpeculativeConfig(
        method, draft and str(draft), num_speculative_tokens=3, adaptive=False
    )
    settings = {"max_model_len": 80, "max_num_seqs": 4, "max_num_batched_tokens": 32} | settings
    core = build_core(EngineConfig(str(model), device="cpu", speculative=drafts, **settings))
    with closing(core.requests):
        replies = generate(core, requests or greedy(PROMPTS), stats)
    assert [reply.error for reply in replies] == [None] * len(replies)
    return replies


def ids(replies):
    return [reply.ids for reply in replies]


def near_copy(hf_model):
    """As a draft it is right about half the time, so that windows are cut at every index."""
    draft = copy.deepcopy(hf_model)
    draft.lm_head.weight += 0.06 * torch.randn_like(draft.lm_head.weight)
    return draft


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tiny_model_writes_what_transformers_does(tmp_path, family):
    hf_model = tiny_model(family)
    target, draft = save(hf_model, tmp_path / "target"), save(near_copy(hf_model), tmp_path / "draft")
    expected, stats = expected_tokens(hf_model), []
    assert ids(serve(target, model_impl="transformers")) == expected
    assert ids(serve(target, "draft_model", draft, stats=stats, model_impl="transformers")) == expected
    assert {accepted for report in stats for _, _, accepted in report.windows} >= {0, 1, 3}


@pytest.mark.slow
def test_real_gpt2_writes_what_transformers_does():
    texts = ["One, two, three. One, two, three. One, two,", "The capital of France is", "def add(a, b):"]
    prompts = AutoTokenizer.from_pretrained("gpt2")(texts).input_ids
    expected = expected_tokens(AutoModelForCausalLM.from_pretrained("gpt2"), prompts)
    replies = serve("gpt2", "ngram", requests=greedy(prompts))
    assert ids(replies) == expected
    assert Origin.DRAFTED in {token.origin for token in replies[0].tokens}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("glm4_moe", "deepseek"),
        ("qwen3_5_text", "qwen"),
    ],
)
def test_an_mtp_head_changes_no_token(tmp_path, family, layout):
    TinyMtp(tmp_path, family, layout)
    replies = serve(tmp_path, "mtp")
    assert ids(replies) == expected_tokens(AutoModelForCausalLM.from_pretrained(tmp_path))
    assert all(reply.last.drafted_tokens for reply in replies)


def test_mimo_is_served_with_its_head_and_without_its_code(tmp_path):
    TinyMtp(tmp_path, "qwen2", "mimo")
    expected = expected_tokens(AutoModelForCausalLM.from_pretrained(tmp_path))
    edit_config(tmp_path, model_type="mimo", auto_map={"AutoConfig": "configuration_mimo.MiMoConfig"})
    assert ids(serve(tmp_path, "mtp")) == expected


def test_a_recurrent_model_that_is_preempted_writes_the_same(tmp_path):
    hf_model, stats = tiny_model("qwen3_5_text"), []
    traits = load(save(hf_model, tmp_path), implementation="transformers").traits
    # Two requests' states take half of the memory. The other half holds both prompts, but not both replies.
    memory = 4 * traits.state_bytes_per_request
    prompts = random_texts([traits.state_bytes_per_request // traits.kv_bytes_per_token - 15] * 2)
    settings = {"kv_cache_memory_bytes": memory, "max_model_len": None, "block_size": 4}
    replies = serve(tmp_path, "ngram", None, greedy(prompts), stats, model_impl="transformers", **settings)
    assert ids(replies) == expected_tokens(hf_model, prompts)
    assert sum(report.preemptions for report in stats)


def test_an_eagle3_head_with_no_legal_token_to_propose_disturbs_nothing(tmp_path):
    hf_model, head = tiny_model("qwen3_5_text"), tmp_path / "head"
    TinyEagle3(head, hf_model)
    save(hf_model, tmp_path)
    # Every token of the head's is now one of the padding past the tokenizer's last.
    edit_tensors(head, lambda tensors: tensors | {"d2t": 383 - torch.arange(len(tensors["d2t"]))})
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 3, "maxItems": 3}
    requests = [
        EngineCoreRequest("0", PROMPTS[1], 70, SamplingParams(seed=1), JsonSchema(json.dumps(schema)))
    ]
    replies = serve(tmp_path, "eagle3", head, requests)
    assert ids(replies) == ids(serve(tmp_path, requests=requests))
    assert len(json.loads(replies[0].answer)) == 3
