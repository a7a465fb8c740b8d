"""Constraints other than a lone schema: patterns, choices, grammars, structural tags and tools."""

import json
import random

import pytest

from tests.support import random_schemas as invariants
from tests.support.calls import parse
from tests.support.tokenizer import build_vocabulary
from tests.support.walks import LocalCompiler, Walker
from thinkgate.grammar.constraints import (
    Choice,
    ConstraintError,
    Ebnf,
    JsonSchema,
    Regex,
    StructuralTag,
    Tool,
    ToolUse,
)
from thinkgate.grammar.tools import CALL_FORMATS, find_call_format
from thinkgate.server.inputs.tool_prompt import write_calls

VOCABULARY = build_vocabulary(control=("<|tool_call>", "<tool_call|>", '<|"|>', "[TOOL_CALLS]", "[ARGS]"))
SET = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
PROPERTIES = {
    "name": {"type": "string", "pattern": "^[a-z]+$", "maxLength": 4},
    "size": {"anyOf": [{"type": "integer", "minimum": 1}, {"type": "null"}]},
    "tags": {"type": "array", "items": {"enum": ["x", "y"]}},
}
TOOL = Tool("save", json.dumps({"type": "object", "properties": PROPERTIES, "required": ["name"]}))
FORMATS = pytest.mark.parametrize("form", CALL_FORMATS, ids=lambda form: form.name)


@pytest.fixture(scope="module")
def compiler():
    return LocalCompiler(VOCABULARY)


def tag(kind, **fields):
    return StructuralTag(json.dumps({"type": "structural_tag", "format": {"type": kind, **fields}}))


def value(schema, **fields):
    return {"type": "json_schema", "json_schema": schema, **fields}


def call(name, schema):
    return {"type": "tag", "begin": f"<f={name}>", "content": value(schema), "end": "</f>"}


LEGACY = {"structures": [{"begin": "<f=a>", "schema": {"const": 1}, "end": "</f>"}], "triggers": ["<f="]}
CALLS = [call("a", {"const": 1}), call("ab", {"type": "string"})]
TEXT = {"type": "any_text"}
LANGUAGES = {
    "regex": (Regex(r"[A-Z]{2}-\d{3}"), ["AB-123"], ["AB-1234", "xAB-123"]),
    "choice": (Choice(("a", "a.b", "", "é")), ["a", "a.b", "", "é"], ["axb", "a."]),
    "gbnf": (Ebnf('root ::= [a-z]+ "z" | "(" root ")"'), ["((azz))"], ["(az", "<|im_start|>"]),
    "lark": (Ebnf('start: "(" start ")" | /[0-9]+/'), ["((12))"], ["(1"]),
    "legacy": (StructuralTag(json.dumps(LEGACY)), ["", "x <f=a>1</f> y<f=a>1</f>"], ["<f=a>2</f>", "<f=b>"]),
    "triggers": (
        tag("triggered_tags", triggers=["<f="], tags=CALLS, at_least_one=True),
        ['<f=ab>"</f>"</f> a < b <f=a>1</f>'],
        ["x", "<f=a>1</f><f="],
    ),
    "separators": (
        tag("tags_with_separator", separator=",", tags=CALLS),
        ["", '<f=a>1</f>,<f=ab>""</f>'],
        ["<f=a>1</f>,"],
    ),
    "text up to an end": (
        tag("tag", begin="<t>", content=TEXT, end="</t>"),
        ["<t>a</b></t>"],
        ["<t></t></t>"],
    ),
    "text before a value": (tag("sequence", elements=[TEXT, value(SET)]), ["So: [1]"], ["So"]),
    "repeats": (
        tag("repeat", min=2, max=3, content=CALLS[0]),
        ["<f=a>1</f>" * 2, "<f=a>1</f>" * 3],
        ["<f=a>1</f>", "<f=a>1</f>" * 4],
    ),
    "a grammar inside": (
        tag("tag", begin="<g>", content={"type": "grammar", "grammar": 'root ::= "(" root? ")"'}, end="</g>"),
        ["<g>(())</g>"],
        ["<g>(()</g>"],
    ),
    "control tokens": (
        tag("tag", begin="[TOOL_CALLS]", content=value({"type": "string"}), end="[ARGS]"),
        ['[TOOL_CALLS]"a"[ARGS]'],
        ['[TOOL_CALLS]"[ARGS]"[ARGS]'],
    ),
}


@pytest.mark.parametrize(("constraint", "good", "bad"), LANGUAGES.values(), ids=LANGUAGES)
def test_each_kind_of_constraint_allows_its_language(compiler, constraint, good, bad):
    grammar = compiler.grammar(constraint)
    assert [text for text in good + bad if grammar.takes(text)] == good
    assert not any(map(grammar.violation, good))


def test_a_control_token_may_also_be_spelled_byte_by_byte(compiler):
    matcher = compiler.grammar(tag("const_string", value="[ARGS]")).matcher()
    assert all(matcher.accept(VOCABULARY.pieces.index(bytes([byte]))) for byte in b"[ARGS]")


def test_walks_through_random_tags_pass_their_final_validation(compiler):
    rngs = map(random.Random, range(60))
    assert sum(invariants.check_tag(rng, invariants.random_tag(rng), compiler) for rng in rngs) > 40


def test_a_schema_in_a_tag_is_checked_afterwards_like_any_other(compiler):
    grammar = compiler.grammar(
        tag("triggered_tags", triggers=["<f="], tags=[call("set", SET), call("any", True)])
    )
    assert grammar.checked_afterwards and grammar.violation("a<f=set>[1, 2]</f><f=any>[1, 1]</f>") is None
    assert "uniqueItems" in grammar.violation("<f=any>[1, 1]</f><f=set>[1, 1]</f>")


def test_a_regex_that_is_not_regular_is_checked_afterwards(compiler):
    grammar = compiler.grammar(Regex(r"(\w)\1"))
    assert grammar.checked_afterwards and grammar.violation("aa") is None and grammar.violation("ab")


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (Regex("(a"), "not a regular expression"),
        (Regex("a?" * 501), "501 optional parts in a row"),
        (Ebnf(f"start: /{'a?' * 501}/"), "501 optional parts in a row"),
        (Ebnf("start: B\nB: A A A\nA: " + '"a"? ' * 200), "600 optional parts in a row"),
        (tag("regex", pattern="(x" + "a?" * 300 + ")" + "b?" * 300), "600 optional parts in a row"),
        (ToolUse("olmo3", (Tool("f", '{"type": "array"}'),)), "of type 'object'"),
        (Choice(()), "No text fits"),
        (Ebnf("root ::= missing"), "missing"),
        (Ebnf("start: missing"), "missing"),
        (Ebnf("root ::= root"), "no text can follow|recurs"),
        (tag("mystery"), "#/format has the type"),
        (tag("sequence", elements=[{"type": "regex"}]), "#/format/elements/0 needs `pattern`"),
        (tag("triggered_tags", triggers=["<g"], tags=CALLS), "none of the triggers"),
        (tag("optional", content=value({"enum": []})), "schema at #/format/content .* `enum`"),
        (
            tag("optional", content=value({"properties": {"a": SET}}, style="qwen_xml")),
            "`uniqueItems` at #/prop",
        ),
        (
            ToolUse("hermes", (TOOL, Tool("bad", '{"properties": {"a": {"type": 1}}}'))),
            '"bad" .* #/properties/a',
        ),
    ],
)
def test_a_malformed_constraint_is_refused_with_its_cause(compiler, constraint, message):
    with pytest.raises(ConstraintError, match=message):
        compiler.grammar(constraint)


@FORMATS
def test_arguments_are_masked_in_every_format(compiler, form):
    grammar = compiler.grammar(ToolUse(form.name, (TOOL,), "required"))
    good = write_calls(form, [("save", {"name": "abcd", "size": 2, "tags": ["x"]})])
    assert not grammar.checked_afterwards and grammar.takes(good) and grammar.violation(good) is None
    for bad in ({"name": "abcde"}, {"name": "a1"}, {"size": 2}, {"name": "a", "size": 0}):
        assert not grammar.takes(write_calls(form, [("save", bad)]))
    walker = Walker(VOCABULARY, random.Random(0))
    answers = [answer for _ in range(3) if (answer := walker.walk(grammar.matcher())) is not None]
    assert answers and not any(map(grammar.violation, answers)), answers


@FORMATS
def test_a_reply_may_be_a_call_or_an_answer_and_each_is_checked(compiler, form):
    tool = Tool("keep", json.dumps({"type": "object", "properties": {"name": SET}}))
    grammar = compiler.grammar(ToolUse(form.name, (tool,), answer=JsonSchema(tool.parameters)))
    for items in ([1, 2], [1, 1]):
        for text in (write_calls(form, [("keep", {"name": items})]), json.dumps({"name": items})):
            assert grammar.takes(text) and (grammar.violation(text) is None) == (items == [1, 2]), text
    assert grammar.checked_afterwards and not grammar.takes("Hello")


def test_a_tool_that_lists_no_properties_takes_none(compiler):
    grammar = compiler.grammar(ToolUse("mistral", (Tool("f", '{"type": "object", "properties": {}}'),)))
    assert grammar.takes("Well. [TOOL_CALLS]f[ARGS]{}") and not grammar.takes('[TOOL_CALLS]f[ARGS]{"a": 1}')


def test_an_error_says_whether_a_tool_or_the_answer_is_at_fault(compiler):
    broken, sets = (
        '{"properties": {"a": {"type": 1}}}',
        json.dumps({"type": "object", "properties": {"a": SET}}),
    )
    for tool, answer in ((broken, sets), (sets, broken)):
        with pytest.raises(ConstraintError) as caught:
            compiler.grammar(ToolUse("mistral", (Tool("f", tool),), answer=JsonSchema(answer)))
        assert caught.value.in_tools == (tool == broken)
    grammar = compiler.grammar(ToolUse("mistral", (Tool("f", sets),), answer=JsonSchema(sets)))
    assert grammar.violation('[TOOL_CALLS]f[ARGS]{"a": [1, 1]}').in_tools
    assert not getattr(grammar.violation('{"a": [1, 1]}'), "in_tools", False)


@pytest.mark.parametrize("name", ["qwen3_xml", "seed_oss"])
def test_an_xml_argument_keeps_its_indentation_and_may_be_a_python_literal(compiler, name):
    form = find_call_format(name)
    kinds = {
        "code": {"pattern": "return", "type": "string"},
        "on": {"type": "boolean"},
        "limit": PROPERTIES["size"],
    }
    use = ToolUse(name, (Tool("f", json.dumps({"properties": kinds})),))
    text = write_calls(form, [("f", {"code": "    return 1\n", "on": "True", "limit": "None"})])
    assert compiler.grammar(use).takes(text)
    assert parse(use, [text.encode()])[1] == [("f", {"code": "    return 1\n", "on": True, "limit": None})]
