import json

import pytest

from thinkgate.grammar.constraints import Choice, Ebnf, JsonSchema, Regex, Tool, ToolUse
from thinkgate.grammar.overruling import Overruled, Wish, objections
from thinkgate.grammar.tools import CALL_FORMATS
from thinkgate.grammar.values import values_of
from thinkgate.server.inputs.tool_prompt import write_calls

DAY = {"type": "string", "format": "date", "description": "When it\nwas sent"}
SCHEMA = {
    "$defs": {"Line": {"properties": {"a/b": {"anyOf": [DAY, {"type": "null"}]}}}},
    "properties": {"lines": {"items": {"$ref": "#/$defs/Line"}}, "n": {"type": "integer", "maximum": 5}},
}
ANSWER = JsonSchema(json.dumps(SCHEMA))


def found(marked, wanted, constraint=ANSWER):
    """The token at which the model wanted something else stands between bars."""
    before, token, after = (part.encode() for part in marked.split("|"))
    wish = Wish(len(before), len(before + token), wanted.encode())
    return objections(constraint, before + token + after, [wish])


@pytest.mark.parametrize(
    ("marked", "wanted", "path", "text"),
    [
        ('{"lines": [{}, {"a/b": "15|03|-03-20"}]}', ".", "/lines/1/a~1b", "15."),
        ('{"s": "|1|"}', "March", "/s", "March"),
        ('{"s": "|x|"}', '",', "/s", ""),
        ('{"s": "ab|c|"}', '"}', "/s", "ab"),
        ('{"s": "Te|",| "n": 1}', "xas", "/s", "Texas"),
        ('{"s":| "|x"}', " null", "/s", "null"),
        ('{"s|":"|x"}', '":null', "/s", "null"),
        ('{"n": |4|}', "8", "/n", "8"),
        ('{"n":| |4}', " -", "/n", "-"),
        ('{"n": 5|}|', ".", "/n", "5."),
        ('{"n": 1|2|}', ",", "/n", "1"),
        ('{"s": "é|x|"}', "ü", "/s", "éü"),
        ('{"n": 2,| "|s": "x"}', "400", "/n", "2,400"),
        ('{"n": 2.5|,| "s": "x"}', " +", "/n", "2.5 +"),
        ('{"lines": [1,|4|]}', "8", "/lines/1", "8"),
        ('{"s": "15|03|-03-20"}', " ", "/s", "15 "),
        ('{"s": "15|03|-03-20"}', " March", "/s", "15 March"),
    ],
)
def test_a_wish_inside_a_value_names_it_and_what_the_model_was_about_to_write(marked, wanted, path, text):
    assert [each.overruled for each in found(marked, wanted)] == [Overruled(path, text)]


@pytest.mark.parametrize(
    ("marked", "wanted"),
    [
        ('|{"|n": 1}', "Sure"),
        ('{"|n|": 1}', "number"),
        ('{"n|":|1}', "umber"),
        ('{"n|":"|1"}', "umber"),
        ('{"n": 1, |"|s": "x"}', "5"),
        ('{"n": 1|}|', ","),
        ('{"n": 1|,| "s": "x"}', " dollars"),
        ('{"n": 1|,| "s": "x"}', " //"),
        ('{"n": |1|}', '"'),
        ('{"s": "x|"}|', '",'),
        ('{"s":| "|12"}', " 12"),
        ('{"s": "|yes|"}', "Yes"),
        ('{"s": "a|b|"}', "\n"),
        ('{"n": 1}||', "Hope"),
        ('{"s": "PX|-|123"}', " "),
        ('{"s": "NL91|AB|NA"}', " AB"),
        ('{"s": "2025-03-15|T|10:00:00Z"}', " "),
    ],
)
def test_keys_punctuation_layout_and_case_never_count(marked, wanted):
    assert found(marked, wanted) == []


def test_the_sentence_says_what_the_field_needs_through_references_and_branches():
    (day,), (count,) = found('{"lines": [{"a/b": "15|03|-03-20"}]}', "."), found('{"n": |4|}', "8")
    assert day.sentence == (
        'I was about to write "15." for "lines.0.a/b", but that field has to be '
        "a date in the form YYYY-MM-DD, or null (When it was sent)."
    )
    assert count.sentence.endswith("has to be a whole number that is at most 5.")


def test_under_choices_or_a_regex_the_answer_is_one_value_and_under_a_grammar_there_is_none():
    (choice,) = found("|no|", "maybe", Choice(("yes", "no")))
    assert choice.overruled == Overruled("", "maybe") and 'one of "yes", "no"' in choice.sentence
    assert not found("|no|", "**", Choice(("yes", "no"))) and not found(
        "|no|", "maybe", Ebnf('root ::= "no"')
    )
    assert found("12||", "3", Regex(r"\d\d"))[0].overruled.wanted == "123"
    assert found("1|2|", "", Regex(r"\d\d"))[0].overruled.wanted == "1"


@pytest.mark.parametrize("form", CALL_FORMATS, ids=lambda form: form.name)
def test_the_values_of_calls_are_found_in_every_format(form):
    arguments = {"a": "a", "name": "e", "n": 12, "more": {"a": ["a", True], "e": 2}}
    kinds = {"a": "string", "name": "string", "n": "integer", "more": "object"}
    tool = Tool("f", json.dumps({"properties": {key: {"type": kind} for key, kind in kinds.items()}}))
    count = 1 if form.separator is None else 2

    def written(values):
        return write_calls(form, [("f", values)] * count).encode()

    answer = written(arguments)
    values = list(values_of(ToolUse(form.name, (tool,)), answer))
    paths = ["/a", "/name", "/n", "/more/a/0", "/more/a/1", "/more/e"]
    assert [(value.call, value.pointer) for value in values] == [
        (n, path) for n in range(count) for path in paths
    ]
    for value in reversed(values):
        spelled = answer[value.start : value.end].translate(bytes.maketrans(b"ae12", b"xy34"))
        answer = answer[: value.start] + (b"false" if spelled == b"truy" else spelled) + answer[value.end :]
    assert answer == written({"a": "x", "name": "y", "n": 34, "more": {"a": ["x", False], "e": 4}})
