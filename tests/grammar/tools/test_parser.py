import pytest

from tests.support.calls import awkward_calls, bytewise, parse, use_of
from tests.support.random_calls import fuzz_once
from thinkgate.grammar.constraints import JsonSchema
from thinkgate.grammar.tools import (
    CALL_FORMATS,
    ArgumentsDelta,
    Call,
    CallParser,
    CallStart,
    Content,
    IncrementalCallParser,
    find_call_format,
)
from thinkgate.server.inputs.tool_prompt import write_calls

every_format = pytest.mark.parametrize("form", CALL_FORMATS, ids=lambda form: form.name)
HERMES, XML = find_call_format("hermes"), find_call_format("qwen3_xml")


@every_format
def test_a_cut_call_is_neither_a_call_nor_content(form):
    calls = awkward_calls(form)
    data = write_calls(form, calls).encode()
    ends = [len(write_calls(form, calls[: n + 1]).removesuffix(form.end).encode()) for n in range(len(calls))]
    for size in range(len(data)):
        content, found, _ = parse(use_of(form), [b"Hm.\n\n", data[:size]], cut=True)
        assert (content.rstrip(), found) == (b"Hm.", calls[: sum(end <= size for end in ends)]), size


@every_format
def test_whitespace_around_calls_is_not_content(form):
    calls = awkward_calls(form)
    section = write_calls(form, calls).encode()
    assert parse(use_of(form), bytewise(b"\n\n" + section + b"\n")) == (b"", calls, None)
    assert parse(use_of(form), bytewise(b"One  moment. \n" + section)) == (b"One  moment.", calls, None)


@every_format
def test_a_false_start_of_a_call_stays_text(form):
    text = "".join(f"{trigger[:-1]}? \n" for trigger in form.triggers(["note"])).encode() + b"1 <"
    assert parse(use_of(form), bytewise(text)) == (text, [], None)


@every_format
def test_a_constrained_answer_may_quote_a_call(form):
    use = use_of(form, answer=JsonSchema("{}"))
    calls = awkward_calls(form)
    section = write_calls(form, calls).encode()
    answer = b'{"name": "notes", "text": "' + section + b'"}'
    assert parse(use, bytewise(answer)) == (answer, [], None)
    assert parse(use, bytewise(section)) == (b"", calls, None)
    assert parse(use, [section[:5]], cut=True)[:2] == (b"", [])


def test_text_is_released_as_it_comes_and_a_call_when_it_is_whole():
    parser = CallParser(use_of(HERMES))
    assert parser.feed(b"Let me look. <tool") == [Content(b"Let me look.")]
    assert parser.feed(b'_call>\n{"name": "note", "arguments": {"text": "a"}}\n</tool_call') == []
    assert parser.feed(b">") == [Call("note", '{"text": "a"}')]


@every_format
@pytest.mark.parametrize("kind", ["string", ["string", "null"]])
def test_the_incremental_parser_gives_a_long_argument_in_pieces_that_join_to_the_call(form, kind):
    use = use_of(form, {"f": {"properties": {"text": {"type": kind}}}})
    data = write_calls(form, [("f", {"text": 'é "x"\n' * 20})]).encode()
    parser = IncrementalCallParser(use)
    start, *deltas, call = [event for byte in bytewise(data) for event in parser.feed(byte)] + parser.finish()
    assert start == CallStart("f") and [call] == CallParser(use).feed(data)
    assert {type(delta) for delta in deltas} == {ArgumentsDelta} and len(deltas) > 100
    assert "".join(delta.text for delta in deltas) == call.arguments


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "  indented\n", "  indented\n"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "a </parameter> b", "a </parameter> b"),
        ({"type": "array"}, '["</parameter>\\n</function>"]', ["</parameter>\n</function>"]),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "1.5", "1.5"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "15", 15),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["true", 1]}, "true", "true"),
        ({"type": "string", "pattern": "x"}, "    x = 1\n", "    x = 1\n"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": "string"}, "None", "None"),
        ({"enum": ["None", None]}, "None", "None"),
        ({"allOf": [{"$ref": "#/$defs/Text"}]}, "true", "true"),
        ({"anyOf": [{"$ref": "#/properties/value"}, {"type": "boolean"}]}, "true", True),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "NaN", "NaN"),
        ({}, "[NaN]", "[NaN]"),
    ],
)
def test_the_schema_says_what_a_bare_value_is(schema, text, value):
    parameters = {"$defs": {"Text": {"type": "string"}}, "properties": {"value": schema}}
    data = write_calls(XML, [("f", {"value": text})]).encode()
    assert parse(use_of(XML, {"f": parameters}), bytewise(data)) == (b"", [("f", {"value": value})], None)


@pytest.mark.parametrize(
    ("values", "cause"), [([b"1", b"1"], "appears twice"), ([b"1e999"], "not a finite number")]
)
def test_a_call_that_is_not_strict_json_is_never_released(values, cause):
    parser = CallParser(use_of(HERMES))
    arguments = b", ".join(b'"count": ' + value for value in values)
    assert parser.feed(b'<tool_call>\n{"name": "note", "arguments": {%b}}\n</tool_call>' % arguments) == []
    assert cause in parser.error


@pytest.mark.parametrize(
    "rest",
    [b'"other", "arguments": {}}', b'"note", "arguments": []}', b'"note", "arguments": {"text": "\xff"}}'],
)
def test_a_malformed_call_is_a_fault(rest):
    content, calls, error = parse(use_of(HERMES), [b'<tool_call>\n{"name": ' + rest + b"\n</tool_call>"])
    assert (content, calls) == (b"", []) and error


def test_random_calls_parse_to_what_was_written_and_damaged_ones_the_same_however_they_are_cut():
    for seed in range(600):
        fuzz_once(seed)
