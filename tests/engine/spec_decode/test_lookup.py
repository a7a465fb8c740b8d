"""Prompt lookup beside a drafter, and windows that end by confidence. Prices are fixed, so no clock is read."""

import json
import random
from dataclasses import replace

import pytest
import torch

from tests.support.scripted import ScriptedModel, generate, reciting, scripted_core
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.config import LOOKUP_ONLY, SpeculativeConfig
from thinkgate.engine.execution.confidence import rate
from thinkgate.engine.protocol import EngineCoreRequest, Origin, SamplingParams
from thinkgate.engine.spec_decode.matching import Match
from thinkgate.engine.spec_decode.policy import DraftPolicy
from thinkgate.engine.spec_decode.step_cost import StepCost
from thinkgate.grammar.constraints import JsonSchema
from thinkgate.reasoning.formats import Phase

VOCABULARY = build_vocabulary()
STOP = VOCABULARY.end_of_turn[0]
DOCUMENT = random.Random(0).sample(range(256), 120)
DRAFT_MODEL = SpeculativeConfig("draft_model", num_speculative_tokens=6)
GREEDY = SamplingParams(temperature=0)


@pytest.fixture(autouse=True)
def fixed_prices(monkeypatch):
    monkeypatch.setattr(StepCost, "record", lambda *_: None)
    monkeypatch.setattr(DraftPolicy, "draft_price", 0.2)
    monkeypatch.setattr(DraftPolicy, "round_price", 0.3)


def run(prompt, reply, speculative, draft=None, constraint=None, **settings):
    """The reply, and its windows as (drafted, accepted)."""
    core = scripted_core(
        VOCABULARY, reciting(prompt, reply, STOP), draft, speculative=speculative, **settings
    )
    request = EngineCoreRequest("r", prompt, 300, GREEDY, constraint, Phase.ANSWER)
    (result,) = generate(core, [request], stats := [])
    assert result.ids == [*reply, STOP]
    return result, [window[1:] for report in stats for window in report.windows]


def test_a_match_is_the_longest_end_that_occurred_before():
    rng = random.Random(0)
    for _ in range(300):
        tokens, match = [], Match(tuple(range(1, 40)))
        for _ in range(12):
            tokens += (fresh := rng.choices([1, 256, 0xD800, 151_000], k=rng.randint(1, 3)))
            match = match.extended(fresh)
            length, distance = match.length, match.distance
            assert (
                tokens[len(tokens) - length :]
                == tokens[len(tokens) - length - distance : len(tokens) - distance]
            )
            longer = tokens[-length - 1 :]
            assert not any(tokens[at : at + length + 1] == longer for at in range(len(tokens) - length - 1))
            assert match.continuation(1) == ([tokens[-distance]] if length else [])


@pytest.mark.parametrize("overlap", [False, True], ids=["waiting", "launching ahead"])
def test_with_no_drafter_a_copy_soon_comes_in_whole_windows(overlap):
    _, windows = run([*DOCUMENT, 300], DOCUMENT, LOOKUP_ONLY, async_scheduling=overlap)
    assert (15, 15) in windows and len(windows) < 16


def test_matches_that_keep_failing_are_no_longer_drafted():
    reply = [token for pair in zip(DOCUMENT[::4], DOCUMENT[1::4], strict=True) for token in pair]
    _, windows = run([*DOCUMENT, 300], reply[::-1], LOOKUP_ONLY, async_scheduling=False)
    assert len(windows) < 3
    _, windows = run([*DOCUMENT, 300], reply, LOOKUP_ONLY, async_scheduling=False)
    assert len(windows) > 20 and set(windows[-10:]) == {(1, 1)}


def test_a_long_match_takes_the_drafters_place():
    prompt, forwards = [*DOCUMENT, 300], []
    for speculative in (replace(DRAFT_MODEL, prompt_lookup=False), DRAFT_MODEL):
        draft = ScriptedModel(VOCABULARY, reciting(prompt, DOCUMENT, STOP))
        run(prompt, DOCUMENT, speculative, draft, async_scheduling=False)
        forwards.append(draft.forwards)
    assert forwards[1] < forwards[0] / 4


def test_a_match_that_begins_in_the_drafts_lengthens_their_window():
    prompt = [*DOCUMENT, 300]
    _, windows = run(
        prompt,
        [301, *DOCUMENT],
        DRAFT_MODEL,
        reciting(prompt, [301, *DOCUMENT], STOP),
        async_scheduling=False,
    )
    assert windows[0][0] > 6 and windows[0][0] == windows[0][1]


def test_a_lookup_stops_at_what_the_grammar_forbids_and_forced_tokens_go_on():
    fields = {"first": {"type": "string"}, "a_rather_long_key": {"type": "integer"}}
    schema = JsonSchema(json.dumps({"type": "object", "properties": fields, "required": list(fields)}))
    prompt = VOCABULARY.encode('{"first": "a value that is copied", "other": 1}')
    reply = VOCABULARY.encode('{"first": "a value that is copied", "a_rather_long_key": 2}')
    result, windows = run(prompt, reply, LOOKUP_ONLY, constraint=schema, async_scheduling=False)
    assert {token.origin for token in result.tokens} == set(Origin)
    assert sum(drafted - accepted for drafted, accepted in windows) <= 2


def test_a_model_whose_rollback_is_not_free_gets_no_lookup_unasked():
    target = ScriptedModel(VOCABULARY, lambda context: 5)
    assert "prompt lookup" in scripted_core(VOCABULARY, target, speculative=LOOKUP_ONLY).info.summary
    target.traits = replace(target.traits, paged=False)
    assert "no drafter" in scripted_core(VOCABULARY, target, speculative=LOOKUP_ONLY).info.summary


def test_confidence_counts_the_handicaps_that_a_sample_would_survive():
    logits = torch.tensor([[0, lead, -9] for lead in (0.4, 0.6, 1.6, 3.1)])
    rated = rate(logits, torch.ones(4, dtype=torch.int32), lambda rival: rival.argmax(1).int())
    assert rated.tolist() == [0, 1, 2, 3]


def test_a_window_ends_at_an_unsure_draft_and_runs_on_over_sure_ones():
    class Doubting(ScriptedModel):
        def logits(self, hidden):
            logits = super().logits(hidden)
            logits[hidden[:, 0] == 301, 302] = logits.max() - 0.1
            return logits

    def script(context):
        return 301 if len(context) % 9 == 0 else reciting([300], DOCUMENT, STOP)(context)

    wasted = []
    for use_confidence in (False, True):
        speculative = replace(DRAFT_MODEL, use_confidence=use_confidence)
        _, windows = run([300], DOCUMENT, speculative, Doubting(VOCABULARY, script), async_scheduling=False)
        wasted.append([drafted - accepted for drafted, accepted in windows])
    assert max(wasted[0]) > 1
    assert set(wasted[1][2:-1]) == {0, 1} and (6, 6) in windows
