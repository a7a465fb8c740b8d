"""Random schemas and values over one small universe, so that they often meet, and the laws they obey."""

import contextlib
import copy
import json

from tests.support.walks import Walker, oracle, strict_parse
from thinkgate.grammar.constraints import ConstraintError, JsonSchema, StructuralTag
from thinkgate.grammar.json_schema.document import Document
from thinkgate.grammar.json_schema.normal_form import Array, Object, admits, goal
from thinkgate.grammar.json_schema.normaliser import Normaliser

KEYS = ("a", "b", "ab", "c", 'é"')
SCALARS = (None, True, False, 0, 1, 2, -3, 6, 1.5, 0.25, -0.5, 100, "", "a", "b", "ab", "ba1", 'é"', "12")
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
PATTERNS = (
    "^a",
    "b",
    "^[ab]+$",
    r"\d",
    r"^\D*$",
    "^(?!a)",
    "^(a|b)b?$",
    r"^(.)\1",
    r"(?<![a-z])b",
    "^.{2}$",
    "a$|^1",
)
JUNK = (
    None,
    True,
    -1,
    1.5,
    1e308,
    10**40,
    float("inf"),
    "",
    "#",
    "(",
    "\ud800",
    "\x00",
    [],
    [[]],
    {},
    {"a": 1},
    ["a", 1],
)


def random_value(chance, depth=2):
    kind = chance.random() if depth else 1
    if kind < 0.3:
        return {key: random_value(chance, depth - 1) for key in chance.sample(KEYS, chance.randint(0, 3))}
    if kind < 0.45:
        return [random_value(chance, depth - 1) for _ in range(chance.randint(0, 3))]
    return chance.choice(SCALARS)


def random_schema(chance):
    schema = _subschema(chance, 3)
    if isinstance(schema, dict) and "$defs" in json.dumps(schema):
        schema["$defs"] = {"shared": _subschema(chance, 2)}
    return schema


def _subschema(chance, depth):
    if chance.random() < 0.06:
        return chance.random() < 0.7

    def inner():
        return _subschema(chance, depth - 1)

    def several():
        return [inner() for _ in range(chance.randint(1, 3))]

    def keys():
        return chance.sample(KEYS, chance.randint(1, 2))

    leaves = {
        "type": lambda: chance.choice([chance.choice(TYPES), chance.sample(TYPES, 2)]),
        "const": lambda: random_value(chance, 1),
        "enum": lambda: [random_value(chance, 1) for _ in range(chance.randint(1, 5))],
        "pattern": lambda: chance.choice(PATTERNS),
        "multipleOf": lambda: chance.choice([1, 2, 3, 0.5, 0.25]),
        "required": keys,
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {chance.choice(KEYS): keys()},
        **dict.fromkeys(
            ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
            lambda: chance.choice([0, 1, 1.5, -3, 6]),
        ),
        **{
            end + noun: lambda: chance.randint(0, 3)
            for end in ("min", "max")
            for noun in ("Length", "Items", "Properties", "Contains")
        },
    }
    branches = {
        "properties": lambda: {key: inner() for key in keys()},
        "patternProperties": lambda: {chance.choice(PATTERNS): inner()},
        "dependentSchemas": lambda: {chance.choice(KEYS): inner()},
        "$ref": lambda: chance.choice(["#", "#/$defs/shared", "#/$defs/shared"]),
        **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), several),
        **dict.fromkeys(("not", "if", "items", "contains", "additionalProperties", "propertyNames"), inner),
        **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems"), inner),
    }
    makers = leaves | branches
    names = [*leaves, *["type"] * 6, *([*branches, "properties", "properties"] * 2 if depth else [])]
    schema = {name: makers[name]() for name in chance.sample(names, chance.randint(1, 4))}
    if "if" in schema:
        schema |= {name: inner() for name in chance.sample(["then", "else"], chance.randint(1, 2))}
    return schema


def random_tag(chance, depth=3):
    def inner():
        return random_tag(chance, depth - 1)

    def tag():
        return {"type": "tag", "begin": f"<f{chance.choice('ab')}>", "content": inner(), "end": "</f>"}

    flags = {"at_least_one": chance.random() < 0.5, "stop_after_first": chance.random() < 0.5}
    value = {"type": "json_schema", "json_schema": _subschema(chance, 1)}
    makers = [
        lambda: {"type": "const_string", "value": chance.choice(["", "x", "\n", "<|im_start|>"])},
        lambda: {"type": "regex", "pattern": chance.choice(["[xy]{1,3}", "x|y"])},
        lambda: {"type": "tag", "begin": "<v>", "content": value, "end": "</v>"},
    ]
    if depth:
        makers += [
            lambda: {"type": chance.choice(["sequence", "or"]), "elements": [inner(), inner()]},
            lambda: {"type": chance.choice(["optional", "star", "plus"]), "content": inner()},
            lambda: {
                "type": "repeat",
                "min": chance.randint(0, 2),
                "max": chance.choice([-1, 2, 3]),
                "content": inner(),
            },
            lambda: {"type": "triggered_tags", "triggers": ["<f"], "tags": [tag(), tag()], **flags},
            lambda: {"type": "tags_with_separator", "separator": ";", "tags": [tag()], **flags},
            tag,
        ]
    return chance.choice(makers)()


def corrupted(chance, document):
    """A copy with junk in one place."""
    holder = copy.deepcopy({"root": document})
    containers = [holder]
    for container in containers:
        inside = container.values() if isinstance(container, dict) else container
        containers += [item for item in inside if item and isinstance(item, dict | list)]
    container = chance.choice(containers)
    if isinstance(container, dict):
        extra = ["$id", "id", "$anchor", "$schema", "$dynamicRef", "format", "items", "dependencies", "$ref"]
        key = chance.choice(list(container) * 4 + extra * (container is not holder))
    else:
        key = chance.randrange(len(container))
    container[key] = chance.choice(JUNK)
    return holder["root"]


def fits(normaliser, wanted, value):
    """What the normal form says of a value."""

    def fits_shape(shape):
        if not isinstance(value, dict | list):
            return admits(shape, value)
        if not isinstance(shape, Object if isinstance(value, dict) else Array):
            return False
        if len(value) < shape.least or (shape.most is not None and len(value) > shape.most):
            return False
        if isinstance(value, list):
            repeats = shape.unique and not oracle({"uniqueItems": True}).is_valid(value)
            return not repeats and all(
                fits(normaliser, shape.item(at), item) for at, item in enumerate(value)
            )
        return set(shape.required) <= set(value) and all(
            fits(normaliser, shape.names, key) and fits(normaliser, shape.value(key), item)
            for key, item in value.items()
        )

    return any(map(fits_shape, normaliser.shapes(wanted)))


def hold_normal_form(chance, schema):
    """The normal form admits all that the schema does, and no more unless it says so."""
    with contextlib.suppress(ConstraintError):
        document = Document(copy.deepcopy(schema))
        normaliser, judge = Normaliser(document), oracle(schema)
        for value in [random_value(chance) for _ in range(30)]:
            admitted, valid = fits(normaliser, goal([document.root]), value), judge.is_valid(value)
            assert admitted == valid or (admitted and normaliser.relaxed), (schema, value, admitted)


def hold_masks(chance, schema, bench):
    """Masks let nothing invalid through unless they say so, and the last check agrees with jsonschema."""
    try:
        grammar = bench.grammar(schema)
    except ConstraintError as error:
        if "leads back" not in str(error):
            values = [
                value for value in (random_value(chance) for _ in range(30)) if oracle(schema).is_valid(value)
            ]
            assert not values, (schema, values[0], str(error))
        return 0
    walker, judge = Walker(bench.vocabulary, chance), oracle(schema)
    answers = [answer for _ in range(3) if (answer := walker.walk(grammar.matcher(), 200)) is not None]
    answers += [
        text.encode() for text in (json.dumps(random_value(chance)) for _ in range(5)) if grammar.takes(text)
    ]
    for answer in answers:
        try:
            valid = judge.is_valid(strict_parse(answer))
        except ValueError:
            valid = False
        assert valid or grammar.checked_afterwards, (schema, answer)
        assert valid == (grammar.fault(answer) is None), (schema, answer, grammar.fault(answer))
    return len(answers)


def hold_tag(chance, tag, bench):
    """Whatever a tag's masks finish passes its last check, unless they say that it may not."""
    with contextlib.suppress(ConstraintError):
        grammar = bench.grammar(StructuralTag(json.dumps({"type": "structural_tag", "format": tag})))
        answer = Walker(bench.vocabulary, chance).walk(grammar.matcher(), 200)
        fault = answer is not None and not grammar.checked_afterwards and grammar.fault(answer)
        assert not fault or "appears twice" in fault, (tag, answer, fault)


def hold_junk(chance, bench):
    """A broken schema or tag is refused or served. Nothing else is raised, then or when checking."""
    tag = {"type": "structural_tag", "format": random_tag(chance, 2)}
    broken = StructuralTag(json.dumps(corrupted(chance, tag))) if chance.random() < 0.3 else None
    with contextlib.suppress(ConstraintError):
        grammar = bench.grammar(broken or JsonSchema(json.dumps(corrupted(chance, random_schema(chance)))))
        grammar.fault(json.dumps(random_value(chance)))
