import copy
import json
import random

import pytest

from tests.support import random_schemas
from tests.support.tokenizer import build_vocabulary
from tests.support.walks import LocalCompiler, Walker
from thinkgate.grammar.constraints import ConstraintError, Tool, ToolUse
from thinkgate.grammar.json_schema.repair import repair_schema

VOCABULARY = build_vocabulary()
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


@pytest.fixture(scope="module")
def compiler():
    return LocalCompiler(VOCABULARY)


def loose(**properties):
    return {"type": "object", "properties": properties}


def use(schema, strict=False, form="mistral"):
    return ToolUse(form, (Tool("f", json.dumps(schema), strict),), "required", parallel=False)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"type": "STRING"}, STRING),
        ({"type": "int, optional"}, INTEGER),
        ({"type": "list[str]"}, {"type": "array", "items": STRING}),
        (
            {"type": "Dict[str, int[]]"},
            {"type": "object", "additionalProperties": {"type": "array", "items": INTEGER}},
        ),
        ({"type": "Optional[float]"}, {"type": ["number", "null"]}),
        ({"type": "list[int] | None"}, {"anyOf": [{"type": "array", "items": INTEGER}, {"type": "null"}]}),
        ({"type": ["str", None, "string"]}, {"type": ["string", "null"]}),
        ({"type": "Person", "title": "x"}, {"title": "x"}),
        ({"type": {"type": "bool"}}, {"type": "boolean"}),
        ("string", STRING),
        (None, {}),
        ({"description": None, "items": None, "default": None}, {"default": None}),
        ({"properties": []}, {"properties": {}}),
        ({"properties": [{"name": "a", **STRING}]}, {"properties": {"a": STRING}}),
        ({"required": None}, {"required": []}),
        ({"required": "a, b"}, {"required": ["a", "b"]}),
        ({"required": ["a", 1]}, {"required": ["a"]}),
        (loose(a={"required": True}, b={"required": False}), loose(a={}, b={}) | {"required": ["a"]}),
        (loose(a={}, required=["a"]), loose(a={}) | {"required": ["a"]}),
        ({"maximum": "5", "uniqueItems": "true", "minLength": -1}, {"maximum": 5, "uniqueItems": True}),
        ({"type": "array", "enum": ["a"]}, {"type": "array", "items": {"enum": ["a"]}}),
        ({"type": "integer", "enum": ["1"]}, {"enum": ["1"]}),
        ({"type": ["str", *["int"] * 12_000]}, {"type": ["string", "integer"]}),
        ({"type": [None, *range(12_000)]}, {}),
        ({"dependentRequired": {"a": ["b", *range(12_000)]}}, {}),
        ({"dependentRequired": {"a": ["b"], "c": [], **{str(n): [n] for n in range(12_000)}}}, {}),
        ({"$ref": "#/definitions/Gone"}, {}),
        ({"$ref": "#/$defs/A", "$defs": {"A": {}}}, {"$ref": "#/properties/x/$defs/A", "$defs": {"A": {}}}),
        (
            {"$ref": "#/$defs/Page[a.io/b.C]", "$defs": {"Page[a.io/b.C]": {}}, "id": 7},
            {"$ref": "#/properties/x/$defs/Page%5Ba.io~1b.C%5D", "$defs": {"Page[a.io/b.C]": {}}, "id": 7},
        ),
    ],
)
def test_a_malformed_subschema_is_read_for_its_evident_meaning(written, meant):
    schema = loose(x=written)
    sent = copy.deepcopy(schema)
    repaired, readings = repair_schema(schema)
    assert (repaired, schema) == (loose(x=meant), sent)
    assert readings and all(reading.path.startswith("#/properties/x") for reading in readings)


@pytest.mark.parametrize("schema", [None, [], "", json.dumps(loose()), {"type": "OBJECT", "properties": []}])
def test_parameters_that_say_nothing_are_an_object_with_no_properties(schema):
    assert repair_schema(schema)[0] == loose()


def test_a_sound_schema_is_left_as_it_is():
    older = {"items": [STRING], "minimum": 1, "exclusiveMinimum": True}
    schema = loose(required=STRING, type={"$ref": "#/$defs/a%20b"}, id=older) | {"$defs": {"a b": True}}
    assert repair_schema(schema) == (schema, ())


@pytest.mark.parametrize(
    ("keyword", "broken"),
    [
        ("pattern", STRING | {"pattern": "(a"}),
        ("pattern", STRING | {"pattern": "^aa$", "maxLength": 1}),
        ("$ref", STRING | {"$ref": "#/properties/x"}),
    ],
)
def test_what_only_compiling_reveals_is_left_out_and_reported_unless_the_tool_is_strict(
    compiler, keyword, broken
):
    schema = loose(x=broken) | {"required": ["x"]}
    grammar = compiler.grammar(use(schema))
    good, bad = '[TOOL_CALLS]f[ARGS]{"x": "z"}', '[TOOL_CALLS]f[ARGS]{"x": 1}'
    assert grammar.takes(good) and grammar.violation(good) is None
    assert not grammar.takes(bad) and grammar.violation(bad)
    readings = compiler.jobs.report(use(schema).tools[0]).findings.readings
    assert [(reading.keyword, reading.path) for reading in readings] == [(keyword, "#/properties/x")]
    with pytest.raises(ConstraintError, match='the tool "f"'):
        compiler.grammar(use(schema, strict=True))


def takes(grammar, **arguments):
    text = f"[TOOL_CALLS]f[ARGS]{json.dumps(arguments)}"
    taken = grammar.takes(text)
    assert taken == (grammar.violation(text) is None)
    return taken


@pytest.mark.parametrize("broken", [{"pattern": r"^\d++$"}, {"minLength": 2, "maxLength": 1}])
def test_any_number_of_unreadable_places_leave_the_rest_in_force(compiler, broken):
    notes = {f"n{number}": STRING | broken for number in range(20)}
    grammar = compiler.grammar(use(loose(city={"enum": ["north"]}, **notes) | {"required": ["city", *notes]}))
    written = dict.fromkeys(notes, "x")
    assert takes(grammar, city="north", **written)
    assert not takes(grammar, city="west", **written) and not takes(grammar, **written)


def test_one_unreadable_entry_leaves_its_neighbours_in_force(compiler):
    patterns = {"patternProperties": {"^s_": STRING, "(n": INTEGER}, "additionalProperties": False}
    grammar = compiler.grammar(use(loose(a=INTEGER, b=False) | patterns | {"required": ["a", "b"]}))
    assert takes(grammar, a=1, s_1="x", n=2)
    assert not any(takes(grammar, **bad) for bad in ({}, {"a": 1, "s_1": 1}, {"a": 1, "n": "x"}))


@pytest.mark.parametrize("required", [[], ["city"]])
def test_an_empty_enum_admits_nothing(compiler, required):
    grammar = compiler.grammar(use(loose(city=STRING | {"enum": []}, unit=STRING) | {"required": required}))
    assert takes(grammar, unit="c") and not takes(grammar, city="Oslo")


@pytest.mark.parametrize("strict", [False, True])
def test_a_reference_with_unescaped_slashes_finds_its_definition(compiler, strict):
    name = "Page[example.com/maps.Town]"
    schema = loose(city={"$ref": f"#/$defs/{name}"}) | {"$defs": {name: {"const": "Ghent"}}}
    grammar, answers = compiler.grammar(use(schema, strict=strict)), compiler.grammar(schema)
    assert takes(grammar, city="Ghent") and not takes(grammar, city="Oslo")
    assert answers.takes('{"city": "Ghent"}') and answers.violation('{"city": "Oslo"}')


def test_of_two_tools_with_one_name_the_first_counts(compiler):
    tools = (Tool("f", json.dumps(loose(x=STRING))), Tool("f", json.dumps(loose(x=INTEGER))))
    grammar = compiler.grammar(ToolUse("mistral", tools))
    assert [grammar.takes(f'[TOOL_CALLS]f[ARGS]{{"x": {value}}}') for value in ('""', 1)] == [True, False]


def test_no_junk_in_a_tool_that_is_not_strict_is_refused_and_its_calls_are_valid(compiler):
    finished = 0
    for rng in map(random.Random, range(120)):
        schema = random_schemas.corrupted(rng, loose(x=random_schemas.random_schema(rng)))
        repaired, _ = repair_schema(schema)
        assert repair_schema(repaired) == (repaired, ()), schema
        grammar = compiler.grammar(use(schema))
        if answer := Walker(VOCABULARY, rng).walk(grammar.matcher(), 100):
            assert grammar.checked_afterwards or grammar.violation(answer) is None, (schema, answer)
            finished += 1
    assert finished > 90
