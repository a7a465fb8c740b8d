"""Speculation, batching, padding and preemption change the speed and nothing else. The oracle has none of them."""

import json
import random
from dataclasses import replace

import pytest
import torch

from tests.support.checkpoints import save_pair
from tests.support.scripted import generate, scripted_core
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import LOOKUP_ONLY, SpeculativeConfig
from thinkgate.engine.modeling.base import LoadOptions
from thinkgate.engine.models.loader import load_model
from thinkgate.engine.models.self_draft import SelfDraft
from thinkgate.engine.protocol import EngineCoreRequest, Origin, SamplingParams
from thinkgate.engine.spec_decode.methods import METHODS
from thinkgate.engine.spec_decode.policy import DraftPlan, DraftPolicy
from thinkgate.grammar.constraints import JsonSchema
from thinkgate.reasoning.formats import Phase, find_format

VOCABULARY = build_vocabulary()
FIELDS = {"name": {"type": "string", "maxLength": 4}, "character_age": {"enum": [7, 19, None]}}
SCHEMA = JsonSchema(json.dumps({"type": "object", "properties": FIELDS, "required": list(FIELDS)}), False)
OPTIONS = [
    SamplingParams(temperature=0),
    SamplingParams(seed=1, temperature=0.6, top_k=20, top_p=0.95, logprobs=3),
    SamplingParams(seed=2, temperature=1.1, min_p=0.05, logit_bias=((40, 3.0), (41, 3.0))),
    SamplingParams(
        seed=3, temperature=0.4, repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.4
    ),
]


def build_requests():
    rng = random.Random(0)
    shared = rng.choices(range(256), k=20)
    return [
        EngineCoreRequest(
            f"{number} {bool(constraint)}",
            shared + rng.choices(range(256), k=rng.randrange(1, 20)),
            70 if constraint else 37,
            sampling,
            constraint,
            Phase.REASONING,
            thinking_budget=11 + number,
        )
        for number, sampling in enumerate(OPTIONS)
        for constraint in (None, SCHEMA)
    ]


REQUESTS = build_requests()


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    return folder, save_pair(folder)


@pytest.fixture(scope="module")
def build(pair):
    def load(role, implementation="auto"):
        options = LoadOptions(torch.device("cpu"), torch.float32, 128, implementation)
        return load_model(Checkpoint.find(str(pair[0] / role)), options)

    def build(drafter=None, length=5, adaptive=False, implementation="auto", nodes=None, **settings):
        if drafter:
            method = "draft_model" if drafter in ("draft", "target") else drafter
            settings["speculative"] = SpeculativeConfig(
                method, None, None, length, adaptive, prompt_lookup_min=1, tree_nodes=nodes
            )
        target = load("target", implementation)
        draft = load(drafter) if drafter in ("draft", "target") else None
        draft = SelfDraft(target, "int4") if drafter == "self" else draft
        settings = {"max_model_len": 128, "block_size": 4, "reasoning": find_format("qwen3")} | settings
        return scripted_core(VOCABULARY, target, draft, **settings)

    return build


@pytest.fixture(scope="module")
def expected(build):
    core = build(async_scheduling=False, enable_prefix_caching=False)
    return [generate(core, [request])[0] for request in REQUESTS]


def assert_same(replies, expected, tolerance=0):
    for reply, oracle in zip(replies, expected, strict=True):
        assert (reply.ids, reply.finish, reply.answer) == (oracle.ids, oracle.finish, oracle.answer)
        for token, other in zip(reply.tokens, oracle.tokens, strict=True):
            assert token.phase == other.phase
            if other.logprobs:
                assert token.logprobs.chosen == pytest.approx(other.logprobs.chosen, abs=tolerance)


def test_greedy_tokens_and_logprobs_are_those_of_transformers(pair, build):
    prompt = REQUESTS[0].prompt_token_ids
    options = {
        "max_new_tokens": 20,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    reference = pair[1].generate(torch.tensor([prompt]), repetition_penalty=1.3, **options)
    sampling = SamplingParams(temperature=0, repetition_penalty=1.3, logprobs=2)
    (reply,) = generate(build("draft"), [EngineCoreRequest("r", prompt, 20, sampling)])
    assert reply.ids == reference.sequences[0, len(prompt) :].tolist()
    for token, logits in zip(reply.tokens, reference.logits, strict=True):
        values = logits[0].log_softmax(-1)
        assert token.logprobs.chosen == pytest.approx(values[token.id].item(), abs=1e-3)
        assert [other for other, _ in token.logprobs.top] == values.topk(2).indices.tolist()


def test_the_oracle_thinks_and_then_gives_valid_answers(expected):
    assert all(reply.reasoning for reply in expected)
    assert all(set(json.loads(reply.answer)) == set(FIELDS) for reply in expected[1::2])


@pytest.mark.parametrize("length", [1, 2, 5, 10])
@pytest.mark.parametrize(
    "drafter", ["draft", "target", *(name for name, row in METHODS.items() if row.model == "none")]
)
def test_tokens_are_the_same_with_any_drafter_and_length(build, expected, drafter, length):
    replies = generate(build(drafter, length), REQUESTS)
    assert_same(replies, expected)
    assert {token.origin for reply in replies for token in reply.tokens} == set(Origin)


@pytest.mark.parametrize("padded", [False, True], ids=["exact", "padded"])
@pytest.mark.parametrize("drafter", [None, "ngram", "draft", "target", "self"])
def test_tokens_are_the_same_under_preemption_and_chunked_prefill(build, expected, drafter, padded):
    bytes_per_token = 512 * (2 if drafter in ("draft", "target") else 1)
    core = build(
        drafter, padded=padded, kv_cache_memory_bytes=170 * bytes_per_token, max_num_batched_tokens=16
    )
    stats = []
    assert_same(generate(core, REQUESTS, stats, lockstep=True), expected)
    assert sum(report.preemptions for report in stats) > 0
    assert core.scheduler.pool.num_free == core.scheduler.pool.capacity


@pytest.mark.parametrize(
    ("drafter", "length", "nodes", "settings"),
    [
        ("draft", 5, 31, {"async_scheduling": False}),
        ("draft", 8, 63, {"padded": True}),
        ("self", 3, 7, {}),
        ("draft", 4, 2, {}),
        ("draft", 3, 12, {"kv_cache_memory_bytes": 170 * 1024, "max_num_batched_tokens": 16}),
    ],
)
def test_tokens_are_the_same_with_trees(build, expected, drafter, length, nodes, settings):
    core, stats = build(drafter, length, nodes=nodes, **settings), []
    assert_same(generate(core, REQUESTS, stats, lockstep=True), expected)
    assert nodes in {drafts for report in stats for _, drafts, _ in report.windows}
    if "kv_cache_memory_bytes" in settings:
        assert sum(report.preemptions for report in stats) and sum(
            report.prefix_cache_hits for report in stats
        )


@pytest.mark.parametrize("overlap", [False, True], ids=["waiting", "launching ahead"])
@pytest.mark.parametrize("drafter", [None, "ngram", "draft", "self"])
def test_tokens_are_the_same_with_lookups_and_confidence_at_any_cost(
    build, expected, monkeypatch, drafter, overlap
):
    rng, stats = random.Random(0), []
    for cost in ("draft_cost", "round_cost"):
        monkeypatch.setattr(DraftPolicy, cost, property(lambda _: rng.choice([0, 0, 0.01, 0.5])))
    settings = {"kv_cache_memory_bytes": 200 * 1024, "async_scheduling": overlap, "speculative": LOOKUP_ONLY}
    plans = [(0,), *[(3,)] * bool(drafter), *[(3, 7), (4, 15)] * (drafter in ("draft", "self"))]
    core = build(drafter, adaptive=True, max_num_batched_tokens=24, **settings)
    core.policy.choose = lambda *_: DraftPlan(*rng.choice(plans))
    assert_same(generate(core, REQUESTS, stats, lockstep=True), expected)
    assert len({drafts for report in stats for _, drafts, _ in report.windows}) > 3


def test_a_transformers_model_drafts_with_its_own_copy_too(build, expected):
    replies = generate(build("self", implementation="transformers"), REQUESTS)
    assert_same(replies, expected, tolerance=1e-3)
    assert sum(token.origin is Origin.DRAFTED for reply in replies for token in reply.tokens) > 50


def test_the_self_draft_leaves_none_of_its_own_kv_in_the_prefix_cache(build):
    sampling, followers = SamplingParams(seed=5, logprobs=0), []
    for drafter in (None, "self"):
        core = build(drafter)
        (first,) = generate(
            core, [EngineCoreRequest("first", REQUESTS[0].prompt_token_ids, 50, sampling, ignore_eos=True)]
        )
        followers += generate(
            core,
            [
                EngineCoreRequest(
                    "next", REQUESTS[0].prompt_token_ids + first.ids, 5, sampling, ignore_eos=True
                )
            ],
        )
        assert followers[-1].last.cached_tokens > len(REQUESTS[0].prompt_token_ids) + 40
    assert_same(followers[1:], followers[:1])


@pytest.mark.parametrize("drafter", ["draft", "self"])
def test_tokens_are_the_same_while_the_draft_length_changes(build, expected, drafter):
    core, rng = build(drafter, max_num_batched_tokens=12), random.Random(0)
    core.policy.choose = lambda *_: DraftPlan(rng.choice([0, 0, 0, 1, 5]))
    assert_same(generate(core, REQUESTS), expected)


@pytest.mark.parametrize("lengths", [[5], [0, 0, 0, 0, 0, 3]], ids=["steady", "resting"])
def test_the_target_as_its_own_draft_is_always_right_since_they_share_their_noise(build, lengths):
    core, rng, stats = build("target", max_num_batched_tokens=12), random.Random(0), []
    core.policy.choose = lambda *_: DraftPlan(rng.choice(lengths))
    for seed in range(3):  # From the second on, with a prefix that is cached.
        sampling = SamplingParams(seed=seed, temperature=1.5)
        generate(
            core,
            [EngineCoreRequest(str(seed), REQUESTS[0].prompt_token_ids, 60, sampling, ignore_eos=True)],
            stats,
        )
    windows = [window for report in stats for window in report.windows]
    assert windows and all(drafts == accepted for _, drafts, accepted in windows)


def test_a_shared_prefix_is_reused_unless_the_salts_differ(build):
    core, request = build("draft"), REQUESTS[0]
    again = [replace(request, id="same"), replace(request, id="other", cache_salt="tenant")]
    first, same, other = (generate(core, [each])[0] for each in (request, *again))
    assert first.ids == same.ids == other.ids
    assert [r.last.cached_tokens for r in (first, same, other)] == [
        0,
        (len(request.prompt_token_ids) - 1) // 4 * 4,
        0,
    ]
