"""The `Matcher` protocol, on both libraries."""

import itertools
import json
import random
import time
from unittest.mock import Mock

import numpy as np
import pytest
from llguidance import LLMatcher

from tests.support.random_schemas import check_cached_masks, random_constraint
from tests.support.tokenizer import build_vocabulary
from tests.support.walks import LocalCompiler, allows, new_row, takes
from thinkgate.grammar.backends.batch import MaskFiller
from thinkgate.grammar.backends.time_limit import MAX_DELAY_SECONDS, SLOW_SECONDS, MaskTimer
from thinkgate.grammar.constraints import Ebnf, GrammarSettings, JsonSchema, Regex
from thinkgate.grammar.matcher import MatcherError

VOCABULARY = build_vocabulary()
STRING = {"type": "string"}
# On this one, llguidance's own rollback leaves a wrong mask.
UNION = {
    "anyOf": [
        {"type": "object", "properties": {"a": STRING}, "required": ["a"]},
        {"type": "object", "properties": {"b": STRING, "c": {"type": "integer"}}, "required": ["b", "c"]},
    ]
}


@pytest.fixture(scope="module")
def compilers():
    return {
        name: LocalCompiler(VOCABULARY, GrammarSettings(backend=name)) for name in ("guidance", "xgrammar")
    }


def mask(matcher):
    row = new_row(VOCABULARY) - 1
    matcher.fill_mask(row)
    return [token for token in range(len(VOCABULARY)) if allows(row, token)]


def after(grammar, tokens):
    matcher = grammar.matcher()
    assert all(map(matcher.accept, tokens))
    return matcher


def choose(rng, allowed):
    marks = [token for token in allowed if set(VOCABULARY.pieces[token]) & set(b'"{}:,a<')]
    return rng.choice(marks if marks and rng.random() < 0.8 else allowed)


@pytest.mark.parametrize(
    ("backend", "schema"), [("guidance", UNION), ("xgrammar", UNION), ("guidance", {"type": "object"})]
)
@pytest.mark.parametrize("slow", [False, True])
def test_after_drafts_and_rollbacks_a_matcher_equals_a_fresh_one(compilers, backend, schema, slow):
    plain = compilers[backend].grammar(schema)
    grammar, stops = compilers[backend].grammar(schema, slow), set(VOCABULARY.end_of_turn)
    assert grammar.backend == backend
    for rng in map(random.Random, range(8)):
        matcher, tokens = grammar.matcher(), []
        while len(tokens) < 30 and stops.isdisjoint(tokens):
            allowed, drafts = mask(matcher), []
            assert allowed == mask(after(plain, tokens))
            assert (stray := rng.randrange(len(VOCABULARY))) in allowed or not matcher.accept(stray)
            while len(drafts) < 4 and stops.isdisjoint(drafts):
                matcher.forced_tokens()
                drafts.append(choose(rng, mask(matcher)))
                assert matcher.accept(drafts[-1])
            kept = rng.randint(0, len(drafts))
            matcher.rollback(len(drafts) - kept)
            matcher.commit()
            tokens += drafts[:kept]


@pytest.mark.parametrize("slow", [False, True])
def test_the_mask_of_a_rejected_draft_is_not_taken_for_that_of_the_token_in_its_place(compilers, slow):
    grammar = compilers["guidance"].grammar(UNION, slow)
    start, draft, target = (
        [VOCABULARY.encode(char)[0] for char in text] for text in ('{"', 'a":"x', 'b":"x')
    )
    matcher = after(grammar, start + draft)
    mask(matcher)
    matcher.rollback(len(draft))
    assert all(map(matcher.accept, target))
    assert mask(matcher) == mask(after(grammar, start + target))


def test_a_rollback_neither_copies_the_librarys_matcher_nor_replays_the_answer(compilers):
    grammar = compilers["guidance"].grammar({"type": "array", "items": UNION})
    tokens = VOCABULARY.encode("[" + '{"a":"x"},{"b":"y","c":12},' * 30 + '{"a":"x"}')
    matcher = after(grammar, tokens)
    mask(matcher)
    matcher._inner = inner = Mock(wraps=matcher._inner)
    matcher.rollback(4)
    matcher.forced_tokens()
    assert mask(matcher) == mask(after(grammar, tokens[:-4]))
    assert matcher._inner is inner and not inner.deep_copy.called and not inner.consume_tokens.called


def test_a_grammar_that_the_library_cannot_roll_back_is_replayed(compilers):
    grammar = compilers["guidance"].grammar(Ebnf('start: word "!"\nword[max_tokens=9]: /[a-z]+/'), slow=True)
    matcher = after(grammar, VOCABULARY.encode("a") * 3)
    mask(matcher)
    matcher.rollback(3)
    assert mask(matcher) == mask(grammar.matcher())


def test_cached_masks_equal_the_librarys(compilers):
    rngs = map(random.Random, range(40))
    assert sum(check_cached_masks(rng, random_constraint(rng), compilers["guidance"]) for rng in rngs) > 500


def test_answers_that_differ_share_masks_once_a_grammar_is_in_heavy_use(compilers):
    grammar = compilers["guidance"].grammar({"type": "array", "items": UNION})
    first, second = (
        VOCABULARY.encode(text) for text in ('[{"b":"漢字","c":1},{"a":"no', '[{"a":"on"},{"a":"字')
    )
    assert all(takes(grammar.matcher(), VOCABULARY, '[{"a":"on"}]') for _ in range(20))
    assert grammar._masks.cache.cold_masks
    grammar._masks.cache.cold_masks = 0
    matchers = [after(grammar, tokens) for tokens in (first, second)]
    for matcher in matchers * 50:
        mask(matcher)
    assert matchers[0].shared_mask() is matchers[1].shared_mask() is not None


@pytest.mark.parametrize("threads", [1, 2])
def test_masks_that_are_filled_together_equal_those_filled_alone_and_fail_alone(compilers, threads):
    texts = {json.dumps(UNION): '{"b": "x", "c": 1', '{"type": "object"}': '{"a": 1, "a', "true": "[1, [true"}
    grammars = [compilers["guidance"].grammar(JsonSchema(schema)) for schema in texts]
    places = [
        (grammar, VOCABULARY.encode(text[:size]))
        for grammar, text in zip(grammars, texts.values(), strict=True)
        for size in range(len(text) + 1)
    ]
    matchers = [after(*place) for place in places]
    matchers[3]._inner = LLMatcher(compilers["guidance"].guidance.tokenizer, "start: missing", log_level=0)
    matchers[3]._renewed = True
    table, rows = np.tile(new_row(VOCABULARY), (len(places), 1)), range(len(places))[::-1]
    errors = MaskFiller(threads).fill(matchers, table, rows)
    assert list(errors) == [3] and isinstance(errors[3], MatcherError)
    for position, (row, place) in enumerate(zip(rows, places, strict=True)):
        allowed = [token for token in range(len(VOCABULARY)) if allows(table[row], token)]
        assert position == 3 or allowed == mask(after(*place))


def test_both_libraries_give_the_same_masks(compilers):
    for rng in map(random.Random, range(10)):
        matchers, token = [compiler.grammar(UNION).matcher() for compiler in compilers.values()], None
        while token not in VOCABULARY.end_of_turn:
            first, second = map(mask, matchers)
            assert first == second
            token = choose(rng, first)
            assert all(matcher.accept(token) for matcher in matchers)


@pytest.mark.parametrize("backend", ["guidance", "xgrammar"])
def test_every_end_of_turn_is_allowed_just_where_the_answer_may_end(compilers, backend):
    grammar = compilers[backend].grammar({"type": "integer", "minimum": 10})
    short, enough = (set(mask(after(grammar, VOCABULARY.encode(text)))) for text in ("1", "10"))
    assert (short & VOCABULARY.control, enough & VOCABULARY.control) == (set(), set(VOCABULARY.end_of_turn))


@pytest.mark.parametrize("backend", ["guidance", "xgrammar"])
def test_forced_tokens_spell_what_must_come_next(compilers, backend):
    schema = {"type": "object", "properties": {"name": {"type": "boolean"}}, "required": ["name"]}
    matcher = compilers[backend].grammar(JsonSchema(json.dumps(schema), any_whitespace=False)).matcher()
    forced = matcher.forced_tokens()
    assert forced[:2] == VOCABULARY.encode('{"name') and all(map(matcher.accept, forced))


def test_xgrammar_gives_way_where_it_cannot_express_a_schema(compilers):
    assert compilers["xgrammar"].grammar({"pattern": "^a+$", "maxLength": 3}).backend == "guidance"


def test_a_matcher_outlives_one_failure_of_the_lexer_that_it_shares(compilers):
    grammar, tokens = compilers["guidance"].grammar(UNION), VOCABULARY.encode('{"b": "x')
    broken = LLMatcher(compilers["guidance"].guidance.tokenizer, "start: missing", log_level=0)
    matcher = after(grammar, tokens)
    matcher._inner = broken
    assert mask(matcher) == mask(after(grammar, tokens))
    matcher._inner = broken
    with pytest.raises(MatcherError, match="too complex"):
        mask(matcher)


def test_slow_masks_spend_a_budget_that_comes_back_with_time():
    now = [0.0]
    timer = MaskTimer(clock=lambda: now[0])
    timer.record(MAX_DELAY_SECONDS + SLOW_SECONDS - 0.01)
    timer.check()
    timer.record(SLOW_SECONDS + 0.02)
    with pytest.raises(MatcherError, match="too slow"):
        timer.check()
    now[0] += 1
    timer.check()


@pytest.mark.parametrize("backend", ["guidance", "xgrammar"])
def test_all_matchers_of_a_grammar_share_one_budget_from_its_first_mask(compilers, backend, monkeypatch):
    grammar = compilers[backend].grammar(STRING)
    for clock in ("thread_time", "perf_counter"):
        monkeypatch.setattr(time, clock, itertools.count(0, 3).__next__)
    mask(grammar.matcher())
    with pytest.raises(MatcherError, match="too slow"):
        mask(grammar.matcher())


def test_a_grammar_turns_slow_on_steady_overruns_but_not_on_a_few_cold_masks():
    cold, steady = (MaskTimer(clock=itertools.count(0, 0.02).__next__) for _ in range(2))
    for _ in range(50):
        steady.record(0.003)
        for seconds in (0.008, *[0.0001] * 40):
            cold.record(seconds)
    assert (cold.slow, steady.slow) == (False, True)
    cold.record(0.1)
    assert not cold.slow
    cold.record(0.1)
    assert cold.slow


@pytest.mark.parametrize(
    ("seconds", "every", "slow"), [(0.001, 0.001, True), (0.001, 0.004, False), (0.0002, 0.0002, False)]
)
def test_a_grammar_turns_slow_when_its_many_quick_masks_take_the_engines_time(seconds, every, slow):
    timer = MaskTimer(clock=itertools.count(0, every).__next__)
    for _ in range(1000):
        timer.record(seconds)
    assert timer.slow == slow


@pytest.mark.parametrize(
    ("constraint", "slow"),
    [
        (JsonSchema(json.dumps(UNION)), False),
        (Regex(r"[a-z]+(-[a-z]+)*@\w{2,4}"), False),
        (Regex(".{1,500}"), False),
        (Regex(".*a.{20}"), True),
        (Regex(r"(\w+\s?){1,50}"), True),
        (JsonSchema(json.dumps({"pattern": "a?b?" * 100})), True),
        (Ebnf('start: "(" start? ")"'), True),
    ],
)
def test_a_grammar_whose_cost_cannot_be_foreseen_is_slow_from_the_start(compilers, constraint, slow):
    assert compilers["guidance"].jobs.compile(constraint).slow == slow


def test_a_slow_grammar_accepts_a_masked_token_without_the_library_and_outlives_its_lexer(compilers):
    grammar, tokens = compilers["guidance"].grammar(UNION, slow=True), VOCABULARY.encode('{"b": "x')
    matcher = after(grammar, tokens[:-1])
    mask(matcher)
    inner, matcher._inner = matcher._inner, None
    assert matcher.accept(tokens[-1])
    matcher.commit()
    matcher._inner, first = inner, grammar._masks.first
    grammar._masks.work = 60
    assert mask(matcher) == mask(after(compilers["guidance"].grammar(UNION), tokens))
    assert grammar._masks.first is not first
