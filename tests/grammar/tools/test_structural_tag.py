import random
from dataclasses import replace
from itertools import takewhile

import jsonschema
import numpy as np
import pytest

from tests.support.calls import SCHEMAS, awkward_calls, parse, use_of
from tests.support.tokenizer import build_vocabulary
from thinkgate.grammar.compiler import Compiler
from thinkgate.grammar.constraints import ConstraintError, GrammarSettings, JsonSchema
from thinkgate.grammar.tools import CALL_FORMATS, call_tag, find_call_format
from thinkgate.grammar.tools.formats import GEMMA_QUOTE, MARKUPS
from thinkgate.server.inputs.tool_prompt import write_calls

every_format = pytest.mark.parametrize("form", CALL_FORMATS, ids=lambda form: form.name)
VOCABULARY = build_vocabulary(control=("<|channel|>", "<|message|>", "<|tool_call>", '<|"|>', "[TOOL_CALLS]"))
STOP = VOCABULARY.end_of_turn[0]
CALL = [("note", {"text": "a"})]
OLMO = find_call_format("olmo3")


@pytest.fixture(scope="module")
def compiler():
    compiler = Compiler(VOCABULARY, GrammarSettings(compile_seconds=120))
    yield compiler
    compiler.close()


def accepts(compiler, use, text):
    matcher = compiler.compile(use).result().matcher()
    return all(map(matcher.accept, [*VOCABULARY.encode(text), STOP]))


@every_format
def test_auto_takes_text_or_calls_and_ends_after_the_calls(compiler, form):
    # An opener may be a control token, which no string may hold.
    use, section = use_of(form), write_calls(form, awkward_calls(replace(form, opener="")))
    assert all(accepts(compiler, use, text) for text in ("No need. 1 < 2", section, f"Sure.\n\n{section}"))
    wrong = (section + " Done.", section + "\n" * 20, write_calls(form, [("note", {"count": 1})]))
    assert not any(accepts(compiler, use, text) for text in wrong)


@every_format
def test_none_required_and_parallel_are_enforced(compiler, form):
    one, two = write_calls(form, CALL), write_calls(form, CALL * 2)
    texts = ("No need.", one, f"Sure. {one}", two)
    single, none = use_of(form, choice="required", parallel=False), use_of(form, choice="none")
    assert [accepts(compiler, single, text) for text in texts] == [False, True, False, False]
    assert [accepts(compiler, none, text) for text in texts] == [True, False, False, False]


@every_format
def test_with_a_schema_for_the_answer_a_reply_is_that_or_calls(compiler, form):
    use = use_of(form, answer=JsonSchema('{"const": {"name": "Ada"}}'))
    texts = ('{"name": "Ada"}', write_calls(form, CALL), "No need.")
    assert [accepts(compiler, use, text) for text in texts] == [True, True, False]


def random_answer(matcher, form, rng):
    """A walk through the masks, from inside a call."""
    mask, markup = np.zeros(len(VOCABULARY) // 32, np.int32), MARKUPS.get(form.style)
    # A bare string ends only with its whole closing tag, which chance would never spell.
    terminators = [markup.padding + markup.value_end if markup else GEMMA_QUOTE, '"', "}", "]", "<|im_end|>"]
    tokens = VOCABULARY.encode(write_calls(form, CALL).partition("note")[0] + "note")
    assert all(map(matcher.accept, tokens))
    while tokens[-1] not in VOCABULARY.end_of_turn:
        assert len(tokens) < 10_000, VOCABULARY.tokenizer.decode(tokens, skip_special_tokens=False)
        matcher.fill_mask(mask)
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
        step = (
            VOCABULARY.encode(rng.choice(terminators)) if rng.random() < 0.3 else [int(rng.choice(allowed))]
        )
        tokens += takewhile(matcher.accept, step)
    return b"".join(VOCABULARY.pieces[token] for token in tokens[:-1])


@every_format
def test_whatever_the_masks_allow_parses_to_valid_calls(compiler, form):
    use, rng = use_of(form, choice="required"), random.Random(0)
    for _ in range(10):
        data = random_answer(compiler.compile(use).result().matcher(), form, rng)
        content, calls, error = parse(use, [data])
        assert (content, error) == (b"", None) and calls, data
        for name, arguments in calls:
            jsonschema.validate(arguments, SCHEMAS[name])


@pytest.mark.parametrize(
    ("schemas", "words"),
    [({'a"b': {}}, "cannot be written"), ({}, "no tools")],
)
def test_a_tool_that_cannot_be_called_is_refused_with_the_cause(schemas, words):
    with pytest.raises(ConstraintError, match=words):
        call_tag(use_of(OLMO, schemas, choice="required"))
