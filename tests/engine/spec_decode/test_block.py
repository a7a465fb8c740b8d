"""Block drafters in the real engine. At a high temperature the shared noise makes even a random one right."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.block_drafters import ROWS, TinyBlockDrafter, load_pair
from tests.support.decoders import random_texts
from tests.support.families import VOCAB_SIZE, save, tiny_model
from tests.support.scripted import generate, scripted_core
from tests.support.tokenizer import build_tokenizer, build_vocabulary
from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.kernels.reference.sampling import gumbel_noise
from thinkgate.engine.protocol import EngineCoreRequest, Origin, SamplingParams
from thinkgate.engine.spec_decode import block_sampler
from thinkgate.engine.spec_decode.policy import DraftPlan
from thinkgate.engine.state.windows import Source
from thinkgate.grammar.constraints import JsonSchema
from thinkgate.reasoning.formats import Phase, find_format
from thinkgate.reasoning.vocabulary import Vocabulary

VOCABULARY = Vocabulary.from_tokenizer(
    build_tokenizer(), list(build_vocabulary().end_of_turn), VOCAB_SIZE, ()
)
(END,) = VOCABULARY.encode("</think>")
FIELDS = {"name": {"type": "string", "maxLength": 4}, "character_age": {"enum": [7, 19, None]}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = JsonSchema(json.dumps(SCHEMA), False)
DIGITS = JsonSchema(json.dumps({"type": "integer", "minimum": 10, "maximum": 99}), False)
KINDS = ["dflash", "dflash2", "dspark"]
PROMPT = random_texts([11])[0]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    hf_model = tiny_model("qwen3")
    return hf_model, save(hf_model, tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def build(target, tmp_path_factory):
    def build(kind, keys=(), speculation=(), **settings):
        folder = tmp_path_factory.mktemp("drafter")
        reference = TinyBlockDrafter(folder, target[0], kind or "dflash", **dict(keys))
        model, drafter = load_pair(target[1], folder)
        if kind:
            speculative = SpeculativeConfig("dflash", None, None, drafter.block.num_drafts, False)
            settings["speculative"] = replace(speculative, **dict(speculation))
        settings |= {"max_model_len": 64, "block_size": 4, "reasoning": find_format("qwen3")}
        return scripted_core(VOCABULARY, model, drafter if kind else None, **settings), reference

    return build


def request(seed, constraint=SCHEMA, limit=50, budget=None, phase=Phase.REASONING, **sampling):
    sampling = SamplingParams(seed=seed, **{"temperature": 60.0} | sampling)
    return EngineCoreRequest(str(seed), PROMPT, limit, sampling, constraint, phase, thinking_budget=budget)


def slot_of_the_marker(reply):
    """Its draft index, or None if it was no accepted draft."""
    origins = [token.origin for token in reply.tokens[: reply.ids.index(END) + 1]]
    drafts = next(count for count, origin in enumerate(reversed(origins)) if origin is Origin.TARGET)
    return drafts - 1 if drafts else None


@pytest.fixture(scope="module")
def plain(build):
    """Thoughts that the model ends, that a budget ends and that a limit cuts, with their replies."""
    stops = ((END, 270.0), (VOCABULARY.end_of_turn[0], 180.0))
    requests = [request(seed, DIGITS, logit_bias=stops) for seed in range(20)]
    requests += [request(30 + n, DIGITS, budget=n, top_k=300, presence_penalty=9.0) for n in range(ROWS + 2)]
    requests += [request(40 + limit, None, limit) for limit in range(1, ROWS + 3)]
    return requests, generate(build(None)[0], requests)


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_are_the_same_wherever_the_marker_falls(build, plain, kind):
    requests, expected = plain
    keys, stats = {"selector_top_k": VOCAB_SIZE} if kind == "dflash2" else {}, []
    roomy = generate(build(kind, keys)[0], requests)
    limits = {"kv_cache_memory_bytes": 70 * 1408, "max_num_batched_tokens": 12, "padded": True}
    tight = generate(build(kind, keys, **limits)[0], requests, stats, lockstep=True)
    trees = generate(build(kind, keys, {"tree_nodes": 9})[0], requests)
    for replies in (roomy, tight, trees):
        assert [(r.ids, r.finish, r.answer) for r in replies] == [
            (r.ids, r.finish, r.answer) for r in expected
        ]
    assert {slot_of_the_marker(reply) for reply in roomy if END in reply.ids} >= set(range(ROWS - 1))
    assert sum(report.preemptions for report in stats) and sum(report.prefix_cache_hits for report in stats)


def windows(core, requests):
    """A copy of each window that was drafted, with its sequence as that then was."""
    found, state, masks = [], core.buffers.windows, core.buffers.masks

    def look():
        core.builder.collect()
        for row, sequence in core.scheduler.running.items():
            if (nodes := slice(1, state.known[row] + 1)).stop > 1:
                found.append(
                    SimpleNamespace(
                        text=sequence.tokens.tolist(),
                        rows=min(ROWS, sequence.max_length - sequence.length + 1),
                        key=core.buffers.requests.params[row, :2].tolist(),
                        drafts=state.drafts[row, nodes].tolist(),
                        origins=[
                            Origin.FORCED if s == Source.FORCED else Origin.DRAFTED
                            for s in state.sources[row, nodes]
                        ],
                        masks=[
                            torch.tensor(masks.allows(i, np.arange(VOCAB_SIZE)))
                            for i in state.masks[row, : nodes.stop]
                        ],
                    )
                )

    generate(core, requests, between_steps=look)
    return found


@pytest.mark.parametrize(("kind", "stored"), [("dflash", True), ("dflash2", True), ("dspark", False)])
def test_each_pick_is_the_masked_sample_after_the_token_before_it(build, monkeypatch, kind, stored):
    if not stored:
        monkeypatch.setattr(block_sampler, "MAX_SAMPLES", 4)
    core, reference = build(kind, padded=True)
    requests = [request(seed, budget=0, temperature=1.0) for seed in range(2)]
    after_forced = 0
    for window in windows(core, [*requests, request(2, None, 12, temperature=1.0)]):
        states, previous = reference.states(window.text, window.rows), [window.text[-1], *window.drafts]
        for index in (index for index, origin in enumerate(window.origins) if origin is Origin.DRAFTED):
            noise = torch.from_numpy(
                gumbel_noise(*window.key, len(window.text) + index, np.arange(VOCAB_SIZE))
            )
            masked, free = (
                int((reference.logits(states[index], previous[index], mask) + noise).argmax())
                for mask in (window.masks[index], None)
            )
            # DFlash 2's legal pick among the best of all tokens is not made again among the best legal ones.
            assert window.drafts[index] == masked or (kind == "dflash2" and window.drafts[index] == free)
            after_forced += Origin.FORCED in window.origins[:index]
    assert after_forced


@pytest.mark.parametrize("constraint", [None, SCHEMA], ids=["free", "masked"])
def test_a_window_ends_where_dspark_is_unsure(build, monkeypatch, constraint):
    core, reference = build(
        "dspark", speculation={"adaptive": True, "prompt_lookup": False, "forced_tokens": False}
    )
    monkeypatch.setattr(type(core.policy), "draft_cost", 0.1)
    monkeypatch.setattr(type(core.policy), "round_cost", 0)
    monkeypatch.setattr(core.policy, "choose", lambda *_: DraftPlan(1))
    lengths = set()
    for window in windows(core, [request(seed, constraint, 20, phase=Phase.ANSWER) for seed in range(3)]):
        if window.rows == ROWS and len(window.text) + ROWS < len(PROMPT) + 20:
            previous = [window.text[-1], *window.drafts]
            chances = np.cumprod(list(map(reference.confidence, reference.states(window.text), previous)))
            assert (
                len(window.drafts) == max((chances > 0.1).sum(), 1) or VOCABULARY.end_of_turn[0] in previous
            )
            lengths.add(len(window.drafts))
    assert len(lengths) > 2


def test_without_masks_for_drafts_an_illegal_pick_ends_its_window(build):
    requests = [request(seed, budget=3) for seed in range(2)]
    drafted = {}
    for masked in (True, False):
        replies = generate(build("dspark", speculation={"mask_drafts": masked})[0], requests)
        assert [reply.ids for reply in replies] == drafted.setdefault("ids", [reply.ids for reply in replies])
        drafted[masked] = sum(token.origin is Origin.DRAFTED for reply in replies for token in reply.tokens)
    assert drafted[True] > drafted[False]
