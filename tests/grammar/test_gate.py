import json
import random
from collections import Counter
from itertools import takewhile

import numpy as np
import pytest

from tests.support.scripted import shared_compiler
from tests.support.tokenizer import build_vocabulary, spell
from thinkgate.engine.core.sequence_factory import SequenceFactory
from thinkgate.engine.protocol import EngineCoreRequest
from thinkgate.grammar.constraints import Choice, JsonSchema, Regex
from thinkgate.reasoning.formats import Phase, find_format
from thinkgate.reasoning.tracker import ANSWERING, CLOSING, DONE, THINKING

NAME = JsonSchema(
    json.dumps({"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]})
)
SPECIAL, PLAIN = build_vocabulary(), build_vocabulary(added=())
QWEN = find_format("qwen3")


class Subject:
    def __init__(self, vocabulary=SPECIAL, constraint=NAME, phase=Phase.UNDECIDED, bind=True, **fields):
        self.vocabulary, self.constraint = vocabulary, constraint
        self.factory = SequenceFactory(vocabulary, QWEN)
        request = EngineCoreRequest("", [0], 1000, constraint=constraint, first_phase=phase, **fields)
        self.gate = self.factory.create(request).gate
        if constraint and bind:
            self.bind()

    def bind(self):
        self.gate.bind(shared_compiler(self.vocabulary).compile(self.constraint).result())

    def write(self, text):
        """Commits `text`, and returns its reasoning and its answer."""
        for token in self.vocabulary.encode(text):
            assert self.gate.push(token), self.vocabulary.pieces[token]
        states = self.gate.commit()
        return b"".join(s.reasoning for s in states).decode(), b"".join(s.answer for s in states).decode()

    def allowed_ids(self):
        if not self.gate.needs_mask:
            return list(range(len(self.vocabulary)))
        mask = np.zeros(self.factory.boundary.words, np.int32)
        self.gate.fill_mask(mask)
        return np.flatnonzero(self.factory.boundary.unpack(mask)).tolist()

    def allowed(self):
        return {self.vocabulary.pieces[token].decode(errors="replace") for token in self.allowed_ids()}


def test_while_undecided_only_the_opener_whitespace_or_the_answer_may_come():
    assert {text.strip() for text in Subject().allowed()} == {"<think>", "", "{", '{"'}


def test_reasoning_needs_no_mask_and_no_grammar():
    subject = Subject(phase=Phase.REASONING, bind=False)
    subject.write("Step {{ ```json")
    assert subject.gate.ready and not subject.gate.needs_mask
    subject.write("</think>")
    assert not subject.gate.ready
    subject.bind()
    assert subject.gate.ready and "```" not in subject.allowed()


def test_whitespace_after_the_marker_is_bounded_and_not_returned():
    subject = Subject()
    assert subject.write("<think>So</think>" + "\n" * 8) == ("So", "")
    assert subject.allowed() == {"{", '{"'}
    assert subject.write('{"name":"a"}') == ("", '{"name":"a"}')


def test_each_mask_after_the_marker_allows_only_the_whitespace_that_is_left():
    subject = Subject()
    subject.write("<think>So</think>")
    for left in reversed(range(8)):
        subject.write("\n")
        assert subject.allowed() & {"\n", "\n\n"} == set(["\n", "\n\n"][:left])


def test_whitespace_that_the_grammar_wants_is_the_answers_own():
    subject = Subject(constraint=Choice((" {a", "no")), phase=Phase.ANSWER)
    assert subject.write(" {a") == ("", " {a")


def test_a_second_end_marker_is_text_in_a_string_and_control_tokens_are_not():
    subject = Subject()
    subject.write('<think></think>{"name":"Sir ')
    assert "</think>" in subject.allowed() and not {"<|im_start|>", "<|im_end|>"} & subject.allowed()
    assert subject.write('</think>"}') == ("", '</think>"}')
    assert {"<|im_end|>", "<|endoftext|>"} == subject.allowed()


def test_the_last_token_of_a_marker_may_carry_only_a_legal_start_of_the_answer():
    subject = Subject(PLAIN, phase=Phase.REASONING)
    subject.write("So </think")
    assert {">", ">{", '>{"', ">\n\n", "Step"} <= subject.allowed()
    assert not {">`", ">{{"} & subject.allowed()
    assert subject.write('>{"name":""}') == ("", '{"name":""}')


def test_a_false_start_of_the_opener_becomes_the_answer():
    assert Subject(PLAIN, Regex("<th[a-z]+>")).write("<thing>") == ("", "<thing>")


def test_an_end_of_turn_in_reasoning_forces_the_whole_marker():
    subject = Subject(PLAIN, phase=Phase.REASONING)
    assert subject.write("a </th<|im_end|>") == ("a </th", "")
    assert subject.gate.last.token == PLAIN.encode("</")[0]
    assert subject.allowed() == {"think"}
    assert subject.gate.forced_tokens() == PLAIN.encode("think>")


def test_a_budget_that_ends_inside_the_marker_forces_only_the_rest_of_it():
    subject = Subject(PLAIN, phase=Phase.REASONING, thinking_budget=2)
    assert subject.write("Step</") == ("Step", "")
    assert subject.gate.forced_tokens() == PLAIN.encode("think>")


def test_min_tokens_holds_back_the_end_unless_nothing_else_is_left():
    free = Subject(constraint=None, phase=Phase.ANSWER, min_tokens=2)
    free.write("a")
    assert "<|im_end|>" not in free.allowed()
    free.write("b")
    assert "<|im_end|>" in free.allowed()
    bound = Subject(constraint=Regex("ab?"), phase=Phase.ANSWER, min_tokens=9)
    bound.write("a")
    assert bound.allowed() == {"b"}
    bound.write("b")
    assert "<|im_end|>" in bound.allowed()


@pytest.mark.parametrize("vocabulary", [SPECIAL, PLAIN], ids=["special", "text"])
def test_drafts_that_are_rolled_back_leave_no_trace_and_every_unmasked_token_is_taken(vocabulary):
    rng = random.Random(0)
    for _ in range(12):
        drafted, plain = Subject(vocabulary), Subject(vocabulary)
        tokens = spell(vocabulary, '<think>a </thin</think>\n {"name": "b"}', rng)
        for index, token in enumerate(tokens):
            assert drafted.allowed_ids() == plain.allowed_ids()
            for candidate in drafted.allowed_ids():
                assert drafted.gate.push(candidate)
                drafted.gate.rollback(1)
            drafts = tokens[index : index + rng.randrange(6)] + rng.choices(range(len(vocabulary)), k=2)
            drafted.gate.rollback(sum(drafted.gate.push(draft) for draft in drafts))
            assert drafted.gate.push(token) and plain.gate.push(token)
            assert drafted.gate.commit() == plain.gate.commit()


@pytest.mark.parametrize("vocabulary", [SPECIAL, PLAIN], ids=["special", "text"])
@pytest.mark.parametrize("constraint", [Regex("[a-z ]+"), None], ids=["constrained", "free"])
def test_skipping_quiet_tokens_equals_pushing_each(vocabulary, constraint):
    rng, endings, skipped = random.Random(0), set(), Counter()
    for length, budget in [(300, None), (300, 200), (700, 640), (5000, None)]:
        fields = {"thinking_budget": budget, "min_tokens": rng.choice([0, 9]), "budget_message": "Go."}
        fast, slow = (
            Subject(vocabulary, constraint, Phase.REASONING, conversation=True, **fields).gate for _ in "ab"
        )
        words = rng.choices(["a", "b", "c", "d. ", "</th", "<"], [9, 9, 9, 2, 1, 1], k=length)
        thought = "a" * length if length > 1000 else "".join(words)
        script, answer = vocabulary.encode(thought + "</think>"), vocabulary.encode("a b" * 99 + "<|im_end|>")
        while slow.last.stage is not DONE:
            source = (
                slow.forced_tokens() if slow.last.stage is CLOSING else answer if slow.answering else script
            )
            run = list(takewhile(lambda token: token not in fast.notable, source[: fast.quiet_tokens]))  # noqa: B023
            run = run[: rng.choice([3, 999])]
            skipped[slow.last.stage] += len(run)
            fast.skip(run)
            for token in run:
                assert slow.push(token) and slow.ready and not slow.needs_mask
                (state,) = slow.commit()
                assert state.reasoning + state.answer == fast.visible[token]
            if not run:
                assert fast.push(source[0]) and slow.push(source[0]) and fast.commit() == slow.commit()
            del source[: len(run) or 1]
            assert (fast.last, fast.answer_start, fast.ending) == (slow.last, slow.answer_start, slow.ending)
        endings.add(fast.ending)
    assert endings == {"marker", "budget", "loop"}
    assert skipped[THINKING] > 4000 and bool(skipped[ANSWERING]) == (constraint is None)
