"""The end of reasoning, moved through every slot of a speculative window."""

import itertools
import json
import random
from concurrent.futures import Future

import pytest

from tests.support.scripted import generate, scripted_core, shared_compiler
from tests.support.tokenizer import build_vocabulary, spell
from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, Origin, SamplingParams
from thinkgate.grammar.constraints import JsonSchema
from thinkgate.reasoning.formats import Phase, find_format

SCHEMA = JsonSchema(json.dumps({"type": "object", "properties": {"age": {"const": 7}}, "required": ["age"]}))
ANSWER = '{"age":7}'
VOCABULARIES = {"special": build_vocabulary(), "text": build_vocabulary(added=())}
PROMPT = [1, 2, 3]


class Spy:
    """Stands for the compiler, its grammar and the matcher, and keeps the tokens that the matcher holds."""

    checked_afterwards = slow = False

    def __init__(self, vocabulary):
        self.grammar = shared_compiler(vocabulary).compile(SCHEMA).result()
        self.check, self.objections = self.grammar.check, self.grammar.objections

    def compile(self, constraint):
        future = Future()
        future.set_result(self)
        return future

    def matcher(self):
        self.inner, self.held = self.grammar.matcher(), []
        return self

    def accept(self, token):
        accepted = self.inner.accept(token)
        self.held += [token] * accepted
        return accepted

    def rollback(self, count):
        self.inner.rollback(count)
        del self.held[-count:]

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Writer:
    """A script that would rather write `preferred[n]` as its n-th token, and otherwise goes on with the answer."""

    def __init__(self, vocabulary):
        self.vocabulary, self.tokens, self.preferred = vocabulary, [], {}

    def __call__(self, context):
        reply = context[len(PROMPT) :]
        text = b"".join(self.vocabulary.pieces[token] for token in reply).decode(errors="replace")
        if reply == self.tokens[: len(reply)] and len(reply) < len(self.tokens):
            usual = self.tokens[len(reply)]
        else:
            rest = ANSWER.removeprefix(text.partition("</think>")[2].lstrip()) if "</think>" in text else ""
            usual = self.vocabulary.encode(rest or "<|im_end|>")[0]
        return [self.preferred.get(len(reply), usual), usual]


def engine(vocabulary, length, overlap=True, **speculation):
    target, draft, spy = Writer(vocabulary), Writer(vocabulary), Spy(vocabulary)
    speculative = SpeculativeConfig(
        "draft_model", num_speculative_tokens=length, adaptive=False, **speculation
    )
    settings = {
        "reasoning": find_format("qwen3"),
        "async_scheduling": overlap,
        "enable_prefix_caching": False,
    }
    if length:
        settings["speculative"] = speculative
    return (
        scripted_core(vocabulary, target, draft if length else None, compiler=spy, **settings),
        target,
        draft,
        spy,
    )


def ask(core, **fields):
    request = EngineCoreRequest(
        "r", PROMPT, 200, SamplingParams(temperature=0), SCHEMA, Phase.REASONING, **fields
    )
    return generate(core, [request])[0]


@pytest.mark.parametrize("overlap", [True, False], ids=["overlap", "no overlap"])
@pytest.mark.parametrize("masked", [True, False], ids=["masked drafts", "free drafts"])
@pytest.mark.parametrize("length", [0, 1, 4])
@pytest.mark.parametrize("kind", VOCABULARIES)
def test_the_grammar_holds_exactly_the_answer_wherever_the_marker_falls(kind, length, masked, overlap):
    vocabulary, rng = VOCABULARIES[kind], random.Random(0)
    core, target, draft, spy = engine(vocabulary, length, overlap, mask_drafts=masked, forced_tokens=masked)
    for slot, gap, stray in itertools.product(
        range(length + 2), ["", "\n\n"], ["", "```", "{{", ">`", ">{{"]
    ):
        thought = "a" * slot + rng.choice(["", " </thin", "</"])
        target.tokens = draft.tokens = spell(vocabulary, f"{thought}</think>{gap}{ANSWER}", rng)
        texts = itertools.accumulate(vocabulary.pieces[token] for token in target.tokens)
        last = next(index for index, text in enumerate(texts) if b"</think>" in text)
        target.preferred = draft.preferred = {}
        if (
            stray.startswith(">")
            and kind == "text"
            and vocabulary.pieces[target.tokens[last]].startswith(b">")
        ):
            target.preferred = draft.preferred = {last: vocabulary.encode(stray)[0]}
        elif stray:
            target.preferred = draft.preferred = {last + 1: vocabulary.encode(stray)[0]}

        reply = ask(core)

        assert (reply.reasoning, reply.answer, reply.finish) == (thought, ANSWER, "stop")
        assert b"".join(vocabulary.pieces[token] for token in spy.held).decode() == ANSWER + "<|im_end|>"
        assert [token.phase for token in reply.tokens].count(Phase.REASONING) == last + 1
        assert not length or Origin.DRAFTED in {token.origin for token in reply.tokens}


@pytest.mark.parametrize("kind", VOCABULARIES)
def test_a_marker_in_a_rejected_draft_has_no_effect(kind, caplog):
    vocabulary = VOCABULARIES[kind]
    core, target, draft, spy = engine(vocabulary, 6)
    target.tokens = vocabulary.encode(f"abcdefghijkl</think>{ANSWER}")
    for slot in range(12):
        draft.tokens = target.tokens[:slot] + vocabulary.encode(f"</think>{ANSWER}")
        reply = ask(core)
        assert (reply.reasoning, reply.answer) == ("abcdefghijkl", ANSWER)
        assert b"".join(vocabulary.pieces[token] for token in spy.held[:-1]).decode() == ANSWER
    assert not caplog.records


@pytest.mark.parametrize("length", [0, 4])
@pytest.mark.parametrize("kind", VOCABULARIES)
def test_an_end_of_turn_in_any_slot_ends_the_reasoning_and_not_the_reply(kind, length):
    vocabulary = VOCABULARIES[kind]
    core, target, draft, _ = engine(vocabulary, length)
    for slot in range(7):
        target.tokens = draft.tokens = vocabulary.encode("a" * slot + "<|im_end|>")
        reply = ask(core)
        assert (reply.reasoning, reply.answer, reply.finish) == ("a" * slot, ANSWER, "stop")
        assert reply.ids[: -len(vocabulary.encode(ANSWER)) - 1] == vocabulary.encode("a" * slot + "</think>")


@pytest.mark.parametrize("length", [0, 4])
@pytest.mark.parametrize("kind", VOCABULARIES)
def test_a_budget_ends_reasoning_on_its_token_in_any_slot(kind, length):
    vocabulary = VOCABULARIES[kind]
    core, target, draft, _ = engine(vocabulary, length)
    target.tokens = draft.tokens = vocabulary.encode("a" * 300)
    for budget in range(7):
        reply = ask(core, thinking_budget=budget)
        assert (reply.reasoning, reply.answer, reply.last.reasoning_cut) == ("a" * budget, ANSWER, True)
    reply = ask(core, answer_reserve=50)
    assert [token.phase for token in reply.tokens].count(Phase.REASONING) == 150
