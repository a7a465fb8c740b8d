"""Keys in any order, each once: in the rules while they can remember them, and in `UniqueKeys` past that."""

import json
import random
from itertools import product

import pytest

from tests.support.tokenizer import build_vocabulary
from tests.support.walks import LocalCompiler, Walker, allows, new_row, oracle
from thinkgate.grammar.constraints import (
    ConstraintError,
    GrammarSettings,
    JsonSchema,
    StructuralTag,
    Tool,
    ToolUse,
)
from thinkgate.grammar.tools import CALL_FORMATS, CallParser, find_call_format
from thinkgate.server.inputs.tool_prompt import write_calls

VOCABULARY = build_vocabulary(control=('<|"|>',))
ONE = {"const": 1}
every_format = pytest.mark.parametrize("form", CALL_FORMATS, ids=lambda form: form.name)
every_style = pytest.mark.parametrize(
    "form", {form.style: form for form in CALL_FORMATS}.values(), ids=lambda form: form.style
)


@pytest.fixture(scope="module")
def compiler():
    return LocalCompiler(VOCABULARY)


def ones(keys, **keywords):
    return {"type": "object", "properties": dict.fromkeys(keys, ONE), **keywords}


def calling(form, schema):
    return ToolUse(form.name, (Tool("f", json.dumps(schema)),), "required", parallel=False)


class Repeating(dict):
    """Written with its keys as they are listed, repeats included."""

    def __init__(self, keys):
        super().__init__(dict.fromkeys(keys, 1))
        self.listed = keys

    def items(self):
        return [(key, 1) for key in self.listed]


def accepts(grammar, text):
    return all(map(grammar.matcher().accept, [*VOCABULARY.encode(text), VOCABULARY.end_of_turn[0]]))


@pytest.mark.parametrize("backend", ["guidance", "xgrammar"])
@pytest.mark.parametrize("style", ["answer", "hermes", "qwen3_xml", "olmo3"])
def test_a_list_of_keys_is_taken_just_if_it_is_valid_and_an_answers_required_keys_are_in_order(
    backend, style
):
    compiler, rng = LocalCompiler(VOCABULARY, GrammarSettings(backend=backend)), random.Random(style)
    lists = [keys for size in range(5) for keys in product("abcz", repeat=size) if len(set(keys)) >= size - 1]
    for _ in range(8):
        required = rng.sample("abc", rng.randint(0, 3))
        schema = ones("abc", required=required, additionalProperties=rng.choice([False, ONE]))
        schema |= rng.choice([{}, {"minProperties": 2}, {"maxProperties": max(len(required), 2)}])
        form = None if style == "answer" else find_call_format(style)
        grammar, reference = compiler.grammar(calling(form, schema) if form else schema), oracle(schema)
        for keys in lists:
            value, written = Repeating(keys), [key for key in keys if key in required]
            valid = len(value) == len(keys) and reference.is_valid(dict.fromkeys(keys, 1))
            text = write_calls(form, [("f", value)]) if form else json.dumps(value)
            assert accepts(grammar, text) == (valid and (bool(form) or written == sorted(written))), (
                schema,
                keys,
            )


@every_format
def test_arguments_come_in_any_order_at_every_depth(compiler, form):
    schema = ones("ab", required=["a", "b"])
    schema["properties"]["list"] = {"items": ones("xyz", required=["x", "y"]), "type": "array"}
    grammar = compiler.grammar(calling(form, schema))
    for inner, valid in (("zyx", True), ("yx", True), ("zy", False), ("yxy", False)):
        text = write_calls(form, [("f", {"list": [Repeating(inner)], "b": 1, "a": 1})])
        assert grammar.takes(text) == valid, inner


def test_the_last_key_is_forced(compiler):
    schema = ones(["name", "age"], required=["name", "age"])
    matcher = (
        LocalCompiler(VOCABULARY, GrammarSettings(any_whitespace=False))
        .grammar(calling(find_call_format("mistral"), schema))
        .matcher()
    )
    assert all(map(matcher.accept, VOCABULARY.encode('[TOOL_CALLS]f[ARGS]{"age": 1')))
    assert VOCABULARY.tokenizer.decode(matcher.forced_tokens()).startswith(', "name": 1')


@pytest.mark.parametrize(
    ("name", "required"), [("hermes", 0), ("gemma4", 66), ("olmo3", 0), ("qwen3_xml", 66), ("minimax_m2", 0)]
)
def test_more_keys_than_a_rule_can_remember_come_once_each_with_no_dead_end(compiler, name, required):
    form = find_call_format(name)
    keys, rng = [f"p{index}" for index in range(68)], random.Random(0)
    schema = ones(keys, required=keys[:required], minProperties=68, additionalProperties=False)
    schema["properties"]["p1"] = ones(keys[:66], required=keys[:66])
    grammar = compiler.grammar(calling(form, schema))
    assert not grammar.checked_afterwards
    answer = Walker(VOCABULARY, rng).walk(grammar.matcher(), 10_000)
    assert grammar.violation(answer) is None
    (call,) = CallParser(calling(form, schema)).feed(answer + b" ")
    assert list(json.loads(call.arguments)) != keys


@pytest.mark.parametrize("others", [False, True])
def test_a_large_answer_loses_no_optional_key_and_repeats_none(compiler, others):
    keys = [f"p{index}" for index in range(100)]
    grammar = compiler.grammar(ones(keys, required=["p10", "p20"], additionalProperties=others and ONE))
    lists = {"p99 p10 p1 p20 p0": True, "p20 p10": False, "p10 p5 p20 p5": False, "p55 p10 p55x p20": others}
    assert {text: grammar.takes(json.dumps(Repeating(text.split()))) for text in lists} == lists


@every_style
def test_keys_that_the_model_chooses_come_once_in_a_call_but_its_strings_are_free(compiler, form):
    schema = {
        "properties": {"text": {"type": "string"}, "map": {"type": "object"}},
        "additionalProperties": ONE,
    }
    grammar = compiler.grammar(ToolUse(form.name, (Tool("f", json.dumps(schema)),)))
    lookalike = '{"a": 1, "a": 1} (a=1, a=1)'
    good = [("f", {"text": lookalike, "a": 1, "map": {"a": 1}}), ("f", {"a": 1})][
        : 1 + (form.separator is not None)
    ]
    assert grammar.takes(lookalike + write_calls(form, good))
    for bad in (Repeating("aba"), {"map": Repeating("aba")}):
        assert not grammar.takes(write_calls(form, [("f", bad)]))


def digits_by(pattern, **keywords):
    return {"type": "object", "patternProperties": {pattern: ONE}, "additionalProperties": False, **keywords}


@pytest.mark.parametrize(
    ("schema", "size"),
    [
        (digits_by("^[a-c]{2}$"), 9),
        (digits_by("^(th|think|ink|age)_?$", properties={"thin": ONE, "no": False}, required=["thin"]), 9),
        (
            {
                "type": "object",
                "propertyNames": {"pattern": "^[ab]+$", "maxLength": 2},
                "additionalProperties": ONE,
            },
            6,
        ),
    ],
)
@pytest.mark.parametrize("style", ["answer", "slow", "xgrammar", "hermes", "qwen3_xml", "olmo3", "gemma4"])
def test_a_model_that_would_repeat_a_key_for_ever_writes_each_once(compiler, style, schema, size):
    form = None if style in ("answer", "slow", "xgrammar") else find_call_format(style)
    compiler = LocalCompiler(VOCABULARY, GrammarSettings(backend=style)) if style == "xgrammar" else compiler
    grammar = compiler.grammar(calling(form, schema) if form else schema, slow=style == "slow")
    assert not grammar.checked_afterwards
    # It prefers to go on, in long tokens.
    last = [VOCABULARY.encode(text)[0] for text in (" ", "  ", "\n", "\n\n", "\t", "}", "}}", ")")]
    order = sorted(range(len(VOCABULARY)), key=lambda token: (token in last, -len(VOCABULARY.pieces[token])))
    order.sort(key=lambda token: VOCABULARY.pieces[token].strip().startswith((b"</", b"/")))
    matcher, row, answer = grammar.matcher(), new_row(VOCABULARY), b""
    while True:
        matcher.fill_mask(row)
        token = next(token for token in order if allows(row, token))
        assert matcher.accept(token) and len(answer) < 1000
        if token in VOCABULARY.end_of_turn:
            break
        answer += VOCABULARY.pieces[token]
    assert grammar.violation(answer) is None
    assert answer.count(b"1") == size, answer


def test_an_object_that_needs_more_keys_than_its_pattern_has_is_refused(compiler):
    with pytest.raises(ConstraintError, match="minProperties"):
        compiler.grammar(digits_by("^[ab]$", minProperties=3))


def test_the_report_says_how_keys_are_kept_distinct(compiler):
    def reasons(pattern):
        found = compiler.jobs.report(JsonSchema(json.dumps(digits_by(pattern)))).findings
        return [
            [each.reason for each in kind if each.keyword == "patternProperties"]
            for kind in (found.masked, found.checked_afterwards)
        ]

    assert reasons("^[A-Z]{2}$") == [["the masks also keep a key from coming twice"], []]
    assert reasons("^[a-z]{2}x{40}$") == [
        [],
        ["its keys cannot be counted, so the masks may let one come twice"],
    ]


@pytest.mark.parametrize("pattern", ["", "^[ab]{2}$"])
def test_a_key_in_a_rejected_draft_has_not_been_written(compiler, pattern):
    matcher = compiler.grammar(digits_by(pattern)).matcher()
    start, draft = VOCABULARY.encode('{"aa": 1,'), VOCABULARY.encode(' "ab": 1, "b')
    assert all(map(matcher.accept, start + draft))
    matcher.rollback(len(draft))
    assert all(map(matcher.accept, draft))
    matcher.rollback(len(draft))
    assert not all(map(matcher.accept, VOCABULARY.encode(' "aa": 1')))


def test_a_structural_tag_may_ask_for_any_order_and_checks_a_large_object_afterwards(compiler):
    def tag(schema, **fields):
        content = {"type": "json_schema", "json_schema": schema, **fields}
        return compiler.grammar(StructuralTag(json.dumps({"type": "structural_tag", "format": content})))

    pair = ones("ab", required=["a", "b"])
    assert [tag(pair, any_order=flag).takes('{"b": 1, "a": 1}') for flag in (False, True)] == [False, True]
    assert tag({"type": "object"}).checked_afterwards and not tag(pair).checked_afterwards
    large = tag(ones(f"p{index}" for index in range(65)))
    assert large.checked_afterwards and "twice" in large.violation('{"p1": 1, "p1": 1}')


def test_keys_with_equal_values_share_one_terminal_so_a_mask_does_not_visit_each(compiler):
    lark = compiler.jobs.compile(JsonSchema(json.dumps(ones(f"p{index}" for index in range(200))))).source
    assert lark.count("%if") < 10
