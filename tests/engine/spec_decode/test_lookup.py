"""Prompt lookup beside a drafter, and windows that end by confidence. Costs are fixed, so no clock is read."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

from tests.support.scripted import ScriptedModel, generate, reciting, scripted_core
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.config import LOOKUP_ONLY, SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, Origin, SamplingParams
from thinkgate.engine.spec_decode.autoregressive import AutoregressiveDrafter
from thinkgate.engine.spec_decode.matching import LONGEST_MATCH, Matches
from thinkgate.engine.spec_decode.policy import DraftPolicy
from thinkgate.engine.spec_decode.step_cost import StepCost
from thinkgate.engine.state.requests import RequestTable
from thinkgate.grammar.constraints import JsonSchema
from thinkgate.reasoning.formats import Phase

VOCABULARY = build_vocabulary()
STOP = VOCABULARY.end_of_turn[0]
DOCUMENT = random.Random(0).sample(range(256), 120)
DRAFT_MODEL = SpeculativeConfig("draft_model", num_speculative_tokens=6)
GREEDY = SamplingParams(temperature=0)


@pytest.fixture(autouse=True)
def fixed_costs(monkeypatch):
    monkeypatch.setattr(AutoregressiveDrafter, "max_tree_depth", 0)
    monkeypatch.setattr(StepCost, "record", lambda *_: None)
    monkeypatch.setattr(DraftPolicy, "draft_cost", 0.2)
    monkeypatch.setattr(DraftPolicy, "round_cost", 0.3)


def run(prompt, reply, speculative, draft=None, constraint=None, **settings):
    """The reply, and its windows as (drafted, accepted)."""
    core = scripted_core(
        VOCABULARY, reciting(prompt, reply, STOP), draft, speculative=speculative, **settings
    )
    request = EngineCoreRequest("r", prompt, 300, GREEDY, constraint, Phase.ANSWER)
    (result,) = generate(core, [request], stats := [])
    assert result.ids == [*reply, STOP]
    return result, [window[1:] for report in stats for window in report.windows]


def test_a_match_is_real_and_at_least_as_long_as_the_longest_n_gram_that_occurred_before():
    rng, table, rows = random.Random(0), RequestTable(2, 4000), np.array([1])
    matches, misses = Matches(table, (8, 4, 2, 1)), 0
    for _ in range(100):
        tokens, table.epochs[1] = [], table.epochs[1] + 1
        for _ in range(20):
            tokens += rng.choices([1, 256, 151_000], k=rng.randint(1, 3))
            table.tokens[1, : len(tokens)], table.lengths[1] = tokens, len(tokens)
            (length,), (distance,) = match = matches.update(rows)
            assert length <= LONGEST_MATCH
            assert (
                tokens[len(tokens) - length :]
                == tokens[len(tokens) - length - distance : len(tokens) - distance]
            )
            assert (
                not length
                or matches.continuation(rows, table.lengths[rows], match.distances, 1) == tokens[-distance]
            )
            earlier = [
                n
                for n in (1, 2, 4, 8)
                if any(tokens[at : at + n] == tokens[-n:] for at in range(len(tokens) - n))
            ]
            misses += length < max(earlier, default=0)
    assert misses < 20  # Two n-grams may share an entry.


def test_a_batch_of_any_size_gets_lookups():
    prompt = [*DOCUMENT, 300]
    core = scripted_core(
        VOCABULARY, reciting(prompt, DOCUMENT[:30], STOP), speculative=LOOKUP_ONLY, max_num_seqs=40
    )
    replies = generate(core, [EngineCoreRequest(str(n), prompt, 300, GREEDY) for n in range(40)])
    assert all(reply.ids == [*DOCUMENT[:30], STOP] and reply.last.accepted_tokens > 15 for reply in replies)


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
