"""What the masks of a schema allow, held to jsonschema and to examples."""

import json
import math
import random
from datetime import date
from decimal import Decimal

import pytest

from tests.support import random_schemas as invariants
from tests.support.tokenizer import build_vocabulary
from tests.support.walks import LocalCompiler, Walker, oracle, strict_parse
from thinkgate.grammar.constraints import ConstraintError, GrammarSettings, JsonSchema

VOCABULARY = build_vocabulary()
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


@pytest.fixture(scope="module")
def compiler():
    return LocalCompiler(VOCABULARY)


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def test_the_normal_form_admits_no_more_than_the_schema_unless_it_says_so():
    rngs = map(random.Random, range(300))
    assert sum(invariants.check_normal_form(rng, invariants.random_schema(rng)) for rng in rngs) > 250


@pytest.mark.parametrize(("backend", "seeds"), [("auto", 120), ("xgrammar", 40)])
def test_walks_through_the_masks_of_random_schemas_are_valid_or_held_back(backend, seeds):
    compiler = LocalCompiler(VOCABULARY, GrammarSettings(backend=backend))
    rngs = map(random.Random, range(seeds))
    assert sum(invariants.check_masks(rng, invariants.random_schema(rng), compiler) for rng in rngs) > seeds


def test_a_broken_schema_or_tag_raises_nothing_but_a_refusal(compiler):
    served = sum(invariants.check_junk(random.Random(seed), compiler) for seed in range(200))
    assert 20 < served < 180


CAT, DOG = record(kind={"const": "cat"}, lives=INTEGER), record(kind={"const": "dog"}, name=STRING)
POSTAL = record(country={"enum": ["US", "NL"]}, code=STRING) | {
    "if": {"properties": {"country": {"const": "US"}}},
    "then": {"properties": {"code": {"pattern": "^[0-9]{5}$"}}},
    "else": {"properties": {"code": {"maxLength": 3}}},
}
PAIR = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
MASKED = {
    "siblings of $ref": ({"$defs": {"n": INTEGER}, "$ref": "#/$defs/n", "maximum": 3}, 3, 4),
    "siblings of anyOf": ({"anyOf": [STRING, INTEGER], "maxLength": 1}, "a", "ab"),
    "allOf": ({"allOf": [record(a=INTEGER), record(b=STRING)]}, {"a": 1, "b": ""}, {"a": 1}),
    "tagged oneOf": ({"oneOf": [CAT, DOG]}, {"kind": "dog", "name": "x"}, {"kind": "cat", "name": "x"}),
    "one of two keys": (
        PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"b": 1},
        {"a": 1, "b": 1},
    ),
    "required alone": ({"type": "object", "required": ["a"]}, {"a": [], "z": 1}, {"z": 1}),
    "dependencies": (PAIR | {"dependencies": {"a": ["b"]}}, {"b": 1}, {"a": 1}),
    "if": (POSTAL, {"country": "US", "code": "12345"}, {"country": "NL", "code": "12345"}),
    "not": ({"type": "string", "not": {"enum": ["root"]}}, "roots", "root"),
    "an if that only an undeclared key can avoid": (
        {"type": "object", "minProperties": 1, "if": {"properties": {"a": STRING}}, "then": {"const": {}}},
        {"a": 1},
        {"a": ""},
    ),
    "a set": ({"items": {"enum": ["a", "b"]}, "uniqueItems": True}, ["b", "a"], ["a", "a"]),
    "a tuple of draft 7": ({"items": [INTEGER], "additionalItems": False}, [1], [1, 2]),
    "a bound of draft 4": ({"$schema": DRAFT_4, "minimum": 1, "exclusiveMinimum": True}, 1.5, 1),
    "an upper bound of draft 4": ({"$schema": DRAFT_4, "maximum": 3, "exclusiveMaximum": True}, 2.5, 3),
    "recursion": (
        record(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
        {"next": {"next": None}},
        {"next": {}},
    ),
    "recursion through two subschemas at once": (
        {"allOf": [{"properties": {"next": inner}} for inner in ({"$ref": "#"}, {"required": ["next"]})]},
        {"next": {"next": None}},
        {"next": {"next": {}}},
    ),
    "an anchor": ({"$defs": {"n": {"$anchor": "n", **INTEGER}}, "items": {"$ref": "#n"}}, [1], [""]),
    "a count of keys": (PAIR | {"maxProperties": 1}, {"b": 1}, {"a": 1, "b": 1}),
    "key patterns": ({"patternProperties": {"^x": INTEGER}}, {"x1": 1, "y": ""}, {"x1": ""}),
    "key names": ({"propertyNames": {"enum": ["a", "b"]}}, {"b": 1}, {"c": 1}),
    "unevaluated keys": ({"allOf": [PAIR], "unevaluatedProperties": STRING}, {"a": 1, "c": ""}, {"c": 1}),
    "a large constant": ({"const": 12345678901234567890123}, 12345678901234567890123, 1.2345678901234568e22),
    "cents": ({"multipleOf": 0.01}, 19.99, 19.999),
    "multiples": ({"type": "integer", "multipleOf": 7}, 700007, 700008),
    "escapes in a bounded string": ({"maxLength": 2}, '\n"', "abc"),
    "nullable": (record(a={"type": "string", "enum": ["x"], "nullable": True}), {"a": None}, {"a": 1}),
    "nullable beside $ref": (
        {
            "$schema": DRAFT_7,
            "definitions": {"n": INTEGER},
            "items": {"$ref": "#/definitions/n", "nullable": True},
        },
        [None, 1],
        [""],
    ),
    "not nullable": ({"not": STRING | {"nullable": True}}, 1, None),
    "a pattern against its format": ({"format": "date", "pattern": "^[0-9]{4}$"}, "2024", "2024-01-01"),
    "a pattern within its format": ({"format": "date", "pattern": "^2024"}, "2024-01-01", "2024"),
    "a long hostname": ({"format": "hostname"}, "a." * 126 + "a", "a." * 126 + "ab"),
    "bad punycode": ({"format": "hostname"}, "a.example", "a.XN--a.example"),
    "pattern and length": ({"pattern": "^[^a]+$", "maxLength": 2}, 'b"', "bbb"),
}


@pytest.mark.parametrize(("schema", "valid", "invalid"), MASKED.values(), ids=MASKED)
def test_what_can_be_rewritten_exactly_is_masked(compiler, schema, valid, invalid):
    grammar, valid, invalid = compiler.grammar(schema), json.dumps(valid), json.dumps(invalid)
    assert (grammar.checked_afterwards, grammar.takes(valid), grammar.takes(invalid)) == (False, True, False)
    assert grammar.violation(valid) is None and grammar.violation(invalid)


AFTERWARDS = {
    "uniqueItems": ({"items": INTEGER, "uniqueItems": True}, [1, 2], [1, 1]),
    "contains": ({"contains": {"const": 1}}, [2, 1], [2]),
    "oneOf": ({"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, 4, 6),
    "not": ({"not": {"items": INTEGER}}, [""], [1]),
    "pattern": ({"pattern": r"^([ab])\1$"}, "aa", "ab"),
    "format": ({"format": "regex"}, "a+", "("),
}


@pytest.mark.parametrize("keyword", AFTERWARDS)
def test_what_no_mask_can_say_is_named_and_checked_afterwards(compiler, keyword):
    schema, valid, invalid = AFTERWARDS[keyword]
    grammar, report = compiler.grammar(schema), compiler.jobs.report(JsonSchema(json.dumps(schema)))
    assert [found.keyword for found in report.findings.checked_afterwards if found.path == "#"] == [keyword]
    assert grammar.checked_afterwards and grammar.takes(json.dumps(valid))
    assert grammar.violation(json.dumps(valid)) is None and keyword in grammar.violation(json.dumps(invalid))


@pytest.mark.parametrize(
    ("schema", "masked"),
    [
        (
            {"items": STRING, "contains": {"$ref": "#/$defs/a"}, "$defs": {"a": {"pattern": "^a"}}},
            {"items", "type"},
        ),
        ({"maxItems": 2, "not": {"items": INTEGER, "minItems": 1}}, {"maxItems"}),
        ({"not": {"minItems": 1}}, {"not", "minItems"}),
        ({"if": {"multipleOf": 2}, "then": {"minimum": 1}, "maximum": 9}, {"maximum"}),
        ({"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, {"multipleOf"}),
    ],
)
def test_the_report_calls_nothing_masked_that_stands_under_a_keyword_that_is_not(compiler, schema, masked):
    findings = compiler.jobs.report(JsonSchema(json.dumps(schema))).findings
    assert {found.keyword for found in findings.masked} == masked


def test_sound_punycode_passes_final_validation_and_may_be_listed(compiler):
    name = "xn--bcher-kva.example"
    grammar = compiler.grammar({"format": "hostname", "enum": [name, "xn--a.example"]})
    assert grammar.takes(f'"{name}"') and grammar.violation(f'"{name}"') is None
    assert not grammar.takes('"xn--a.example"')


def test_the_format_regex_takes_only_the_syntax_of_ecma_262(compiler):
    grammar = compiler.grammar({"format": "regex"})
    good, bad = [r"^(?<a>\d)\k<a>$", r"\\A[(?P]"], ["(?P<a>x)", "(?i)a", r"\Aa", r"a\Z", r"[\x{41}]", "a{,2}"]
    assert [text for text in good + bad if grammar.violation(json.dumps(text)) is None] == good


def test_json_may_be_compact_or_indented_but_has_no_blank_line_or_carriage_return(compiler):
    grammar, value = compiler.grammar(True), {"a": [1, {"b": []}], "c": {}}
    layouts = [{}, {"separators": (",", ":")}, {"indent": 0}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}]
    assert all(grammar.takes(json.dumps(value, **layout)) for layout in layouts) and grammar.takes(
        '{ "a": 1 }'
    )
    for gap in ("\n\n", "\r\n", "\r", " \n", "  ", "\t", "\n \t", "\n \n"):
        assert not any(grammar.takes(text.replace("_", gap)) for text in ("[_1]", "[1,_2]", "[1_]")), gap


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (record(next={"$ref": "#"}), "`required` at # asks for the property .next. at every depth"),
        ({"$ref": "#"}, "`.ref` at # leads back"),
        (record(a={"enum": []}), "`enum` at #/properties/a"),
        (record(a=INTEGER | {"minimum": 5, "maximum": 1}), "`minimum` at #/properties/a"),
        (record(a=STRING | {"pattern": "^aaa$", "maxLength": 2}), "`pattern` at #/properties/a"),
        (
            record(**{"a/b": {"$ref": "other.json"}}),
            "`.ref` at #/properties/a~1b .* nothing outside it is fetched",
        ),
        (record(a={"type": "text"}), "`type` at #/properties/a is not valid in draft 2020-12"),
        ({"$schema": DRAFT_7, "minLength": -1}, "`minLength` at # is not valid in draft 7"),
        ({"items": {"pattern": "(a"}}, "`pattern` at #/items .* never closed"),
        ({"properties": {"a": 1}}, "#/properties/a must be an object or a boolean"),
        ({"maximum": float("inf")}, "`maximum` at # holds a number that is not finite"),
        ({"$schema": "http://json-schema.org/draft-03/schema#"}, "use a draft from 4"),
        ({"pattern": "^z" + "(a?b?)" * 300}, "`pattern` at # has 601 optional parts in a row"),
        (JsonSchema('{"not":' * 600 + "{}" + "}" * 600), "601 levels deep; the limit is 512"),
    ],
)
def test_a_refusal_names_the_keyword_and_its_path(compiler, schema, message):
    with pytest.raises(ConstraintError, match=message):
        compiler.grammar(schema)


def test_the_opposite_of_containing_anything_is_the_empty_array(compiler):
    grammar = compiler.grammar({"not": {"contains": True}})
    assert grammar.takes("[]") and grammar.violation("[]") is None and grammar.violation("[1]")


@pytest.mark.parametrize("dialect", [DRAFT_4, DRAFT_7, "https://json-schema.org/draft/2019-09/schema"])
@pytest.mark.parametrize("items", [True, False])
def test_boolean_items_are_validated_under_every_dialect(compiler, dialect, items):
    schema = {"$schema": dialect, "items": items, "additionalItems": False, "unevaluatedItems": False}
    grammar = compiler.grammar(schema)
    assert grammar.violation("[]") is None
    assert grammar.takes("[1]") == (grammar.violation("[1]") is None) == items


def test_a_word_boundary_is_that_of_ascii_words(compiler):
    grammar = compiler.grammar({"pattern": r"\bb"})
    assert grammar.violation('"éb"') is None and grammar.violation('"ab"')


def test_an_optional_property_that_nothing_fits_is_never_offered(compiler):
    grammar = compiler.grammar(
        {"properties": {"a": STRING | {"pattern": "^aa$", "maxLength": 1}, "b": INTEGER}}
    )
    assert grammar.takes('{"b": 1}') and not all(map(grammar.matcher().accept, VOCABULARY.encode('{"a')))


@pytest.mark.parametrize(
    "text",
    [
        *('"\t"', '"\\ud800"', '"<|im_start|>"', "1e999", "1" * 33, "0." + "1" * 33, "01", "NaN"),
        *(
            '{"a": 1, "a": 2}',
            '{"a": 1, "\\u0061": 2}',
            '{"":[{"":1}],"":2}',
            "[" + " " * 25 + "]",
            " 1",
            "1 ",
        ),
    ],
)
def test_even_the_empty_schema_allows_only_strict_and_bounded_json(compiler, text):
    assert not compiler.grammar(True).takes(text)


@pytest.mark.parametrize(
    "text", ['"a</think>"', '"\\ud83d\\ude00\\/"', '{"a": {"a": 1}, "ab": [{"a": "a"}]}', "-1.5E+07"]
)
def test_the_empty_schema_allows_ordinary_json(compiler, text):
    assert compiler.grammar(True).takes(text)


def test_separators_can_be_fixed(compiler):
    grammar = compiler.grammar(JsonSchema(json.dumps(PAIR), any_whitespace=False))
    texts = ['{"a": 1, "b": 2}', '{"a":1}', '{"a": 1,"b": 2}', '{ "a": 1}']
    assert [grammar.takes(text) for text in texts] == [True, False, False, False]


def test_an_object_is_open_only_if_it_says_so_or_declares_nothing(compiler):
    schemas = [PAIR, PAIR | {"additionalProperties": True}, {"type": "object"}]
    assert [compiler.grammar(schema).takes('{"a": 1, "z": 2}') for schema in schemas] == [False, True, True]


def test_number_ranges_are_exact(compiler):
    rng = random.Random(0)

    def number():
        return Decimal(rng.randint(-1200, 1200)).scaleb(rng.choice([0, 0, -1, -3, -9]))

    for _ in range(40):
        low, high = sorted([number(), number()])
        names = rng.choice(["minimum", "exclusiveMinimum"]), rng.choice(["maximum", "exclusiveMaximum"])
        schema = {"type": "number", names[0]: float(low), names[1]: float(high)}
        grammar, reference = compiler.grammar(schema), oracle(schema)
        near = [bound + step * Decimal("1e-9") for bound in (low, high) for step in (-1, 0, 1)]
        for text in (f"{value:f}" for value in [*near, number(), number(), low, high]):
            assert grammar.takes(text) == reference.is_valid(json.loads(text)), (schema, text)
        assert reference.is_valid(strict_parse(Walker(VOCABULARY, rng).walk(grammar.matcher())))


def usual_spellings(value):
    exact = Decimal(repr(value)).normalize()
    texts = {repr(value), f"{exact:e}", f"{exact:E}", f"{exact:e}".replace("+", ""), exact.to_eng_string()}
    texts.add(f"{exact.scaleb(-exact.adjusted()):.18f}e{exact.adjusted():+04}")
    return texts | ({f"{exact:f}"} if 1e-15 < abs(value) < 1e30 else set())


def test_every_usual_spelling_of_a_double_is_taken_just_if_it_is_in_range(compiler):
    rng = random.Random(0)

    def number():
        digits, power = (
            rng.choice([1, 1, 2, 17]),
            rng.choice([rng.randint(-6, 6), rng.randint(-300, 290), 22]),
        )
        return float(f"{rng.choice('-++')}{rng.randrange(1, 10**digits)}e{power}")

    for _ in range(30):
        low, high = sorted([number(), number()])
        bounds = {
            rng.choice(["minimum", "exclusiveMinimum"]): low,
            rng.choice(["maximum", "exclusiveMaximum"]): high,
        }
        schema = {"type": "number", **dict(rng.sample(list(bounds.items()), rng.choice([1, 2, 2])))}
        grammar, reference = compiler.grammar(schema), oracle(schema)
        near = [math.nextafter(bound, way) for bound in (low, high) for way in (-math.inf, math.inf)]
        for value in [*near, low, high, low * 2.5, high / 2.5, number()]:
            for text in usual_spellings(value):
                assert grammar.takes(text) == reference.is_valid(json.loads(text)), (schema, text)
        for _ in range(3):
            assert reference.is_valid(strict_parse(Walker(VOCABULARY, rng).walk(grammar.matcher())))


@pytest.mark.parametrize(
    ("keywords", "valid", "invalid"),
    [
        ({}, "1e-111 5e-324 1.7976931348623157e308 0.25e3 -0.0 602214076000000000000000", "1.8e308"),
        ({"minimum": 2e-5, "maximum": 500}, "5e-5 2e2 5E+02 20e-6 0.00002", "1.9e-5 5.01e2 501e0"),
        ({"maximum": 2**63 - 1}, "9223372036854775807 9.2e18", "9.223372036854775807e18"),
        ({"multipleOf": 0.01}, "5e-2 5.00e-2 1.25e1 1e6 1.000 1e15 -1.5e+200", "5e-3 1.25e-1 1.001"),
        ({"multipleOf": 1, "maximum": 1e21}, "2e2 2.5e1 3.0 3.00 1e21", "2.55e1 2e-1 1e22"),
        ({"multipleOf": 0.5}, "12.5 2.50 5e-1 -2.5e0 1.25e1 1.2345e6", "2.3 2.3e0 1.23e1 2.5e-1"),
        ({"multipleOf": 5e-5, "minimum": 0, "maximum": 1}, "5e-05 1.5e-4 1e0", "6e-5 5e-6 -5e-5 2e0"),
        ({"multipleOf": 3, "minimum": 0, "maximum": 5000}, "3e2 1.23e3 4002", "1e2 6e3 1.24e3"),
        ({"multipleOf": 0.25, "minimum": 0, "maximum": 9}, "2.5e-1 0.50 3.0", "2.5e1 2e-1"),
        ({"enum": [1e-5, 0.1, 1000]}, "0.00001 1e-5 1.0E-05 1e-1 0.10 1e3", "1e-3 1e5 0.0001"),
    ],
)
def test_a_number_keeps_its_value_whatever_its_spelling(compiler, keywords, valid, invalid):
    grammar = compiler.grammar({"type": "number", **keywords})
    assert [text for text in f"{valid} {invalid}".split() if grammar.takes(text)] == valid.split()
    assert not any(map(grammar.violation, valid.split()))


def test_no_number_rounds_onto_an_exclusive_bound(compiler):
    assert not compiler.grammar({"exclusiveMaximum": 1}).takes("0.99999999999999999999")


def test_dates_are_those_of_the_calendar(compiler):
    grammar = compiler.grammar({"format": "date"})
    for year, month, day in [
        (y, m, d) for y in (1900, 2000, 2023, 2024) for m in (2, 4, 12) for d in (29, 30, 31)
    ]:
        try:
            exists = bool(date(year, month, day))
        except ValueError:
            exists = False
        assert grammar.takes(f'"{year}-{month:02}-{day}"') == exists


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date-time", "2024-01-02T03:04:05.6+01:00", "2024-01-02T03:04:05"),
        ("duration", "P1DT2H", "P"),
        ("email", "a.b@example.com", "a..b@example.com"),
        ("ipv4", "192.0.2.1", "192.0.2.256"),
        ("ipv6", "2001:db8::192.0.2.1", "2001::db8::1"),
        ("uri", "https://example.com/a?b=%20#c", "example.com/a"),
        ("uri-reference", "../a", "a b"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
    ],
)
def test_known_formats_are_masked_and_asserted(compiler, name, good, bad):
    grammar = compiler.grammar({"format": name})
    assert grammar.takes(f'"{good}"') and not grammar.takes(f'"{bad}"')
    assert grammar.violation(f'"{good}"') is None and name in grammar.violation(f'"{bad}"')


@pytest.mark.parametrize(
    "answer", [b'{"a": 1, "a": 1}', b"1e999", b"NaN", b'"\\ud800"', b'"\xed\xa0\x80"', b"[1"]
)
def test_final_validation_wants_strict_json(compiler, answer):
    assert compiler.grammar(True).violation(answer)


def test_large_schemas_are_served(compiler):
    deep, value = STRING, ""
    for _ in range(50):
        deep, value = record(inner=deep), {"inner": value}
    assert compiler.grammar(deep).takes(json.dumps(value))
    assert compiler.grammar({"enum": [f"value {index}" for index in range(20_000)]}).takes('"value 19999"')
    # Each item is a rule inside the last, and so many overflow an ordinary stack.
    assert compiler.grammar({"prefixItems": [{"const": 1}] * 3000}).takes("[1, 1]")
