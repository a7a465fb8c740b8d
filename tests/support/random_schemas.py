"""Random schemas and values over one small universe, so that they often meet, and their invariants."""

import contextlib
import copy
import json

from tests.support.walks import Walker, new_row, oracle, strict_parse
from thinkgate.grammar.constraints import ConstraintError, JsonSchema, StructuralTag, Tool, ToolUse
from thinkgate.grammar.json_schema.document import Document
from thinkgate.grammar.json_schema.normal_form import Array, Object, admits, conjunction
from thinkgate.grammar.json_schema.normaliser import Normaliser
from thinkgate.grammar.tools import CALL_FORMATS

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


def random_value(rng, depth=2):
    kind = rng.random() if depth else 1
    if kind < 0.3:
        return {key: random_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randint(0, 3))}
    if kind < 0.45:
        return [random_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return rng.choice(SCALARS)


def random_schema(rng):
    schema = _subschema(rng, 3)
    if isinstance(schema, dict) and "$defs" in json.dumps(schema):
        schema["$defs"] = {"shared": _subschema(rng, 2)}
    return schema


def _subschema(rng, depth):
    if rng.random() < 0.06:
        return rng.random() < 0.7

    def inner():
        return _subschema(rng, depth - 1)

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    def keys():
        return rng.sample(KEYS, rng.randint(1, 2))

    leaves = {
        "type": lambda: rng.choice([rng.choice(TYPES), rng.sample(TYPES, 2)]),
        "const": lambda: random_value(rng, 1),
        "enum": lambda: [random_value(rng, 1) for _ in range(rng.randint(1, 5))],
        "pattern": lambda: rng.choice(PATTERNS),
        "multipleOf": lambda: rng.choice([1, 2, 3, 0.5, 0.25]),
        "required": keys,
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {rng.choice(KEYS): keys()},
        **dict.fromkeys(
            ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
            lambda: rng.choice([0, 1, 1.5, -3, 6]),
        ),
        **{
            end + noun: lambda: rng.randint(0, 3)
            for end in ("min", "max")
            for noun in ("Length", "Items", "Properties", "Contains")
        },
    }
    branches = {
        "properties": lambda: {key: inner() for key in keys()},
        "patternProperties": lambda: {rng.choice(PATTERNS): inner()},
        "dependentSchemas": lambda: {rng.choice(KEYS): inner()},
        "$ref": lambda: rng.choice(["#", "#/$defs/shared", "#/$defs/shared"]),
        **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), several),
        **dict.fromkeys(("not", "if", "items", "contains", "additionalProperties", "propertyNames"), inner),
        **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems"), inner),
    }
    makers = leaves | branches
    names = [*leaves, *["type"] * 6, *([*branches, "properties", "properties"] * 2 if depth else [])]
    schema = {name: makers[name]() for name in rng.sample(names, rng.randint(1, 4))}
    if "if" in schema:
        schema |= {name: inner() for name in rng.sample(["then", "else"], rng.randint(1, 2))}
    return schema


def random_tag(rng, depth=3):
    def inner():
        return random_tag(rng, depth - 1)

    def tag():
        return {"type": "tag", "begin": f"<f{rng.choice('ab')}>", "content": inner(), "end": "</f>"}

    flags = {"at_least_one": rng.random() < 0.5, "stop_after_first": rng.random() < 0.5}
    value = {"type": "json_schema", "json_schema": _subschema(rng, 1)}
    makers = [
        lambda: {"type": "const_string", "value": rng.choice(["", "x", "\n", "<|im_start|>"])},
        lambda: {"type": "regex", "pattern": rng.choice(["[xy]{1,3}", "x|y"])},
        lambda: {"type": "tag", "begin": "<v>", "content": value, "end": "</v>"},
    ]
    if depth:
        makers += [
            lambda: {"type": rng.choice(["sequence", "or"]), "elements": [inner(), inner()]},
            lambda: {"type": rng.choice(["optional", "star", "plus"]), "content": inner()},
            lambda: {
                "type": "repeat",
                "min": rng.randint(0, 2),
                "max": rng.choice([-1, 2, 3]),
                "content": inner(),
            },
            lambda: {"type": "triggered_tags", "triggers": ["<f"], "tags": [tag(), tag()], **flags},
            lambda: {"type": "tags_with_separator", "separator": ";", "tags": [tag()], **flags},
            tag,
        ]
    return rng.choice(makers)()


def corrupted(rng, document):
    """A copy with junk in one place."""
    holder = copy.deepcopy({"root": document})
    containers = [holder]
    for container in containers:
        inside = container.values() if isinstance(container, dict) else container
        containers += [item for item in inside if item and isinstance(item, dict | list)]
    container = rng.choice(containers)
    if isinstance(container, dict):
        extra = ["$id", "id", "$anchor", "$schema", "$dynamicRef", "format", "items", "dependencies", "$ref"]
        key = rng.choice(list(container) * 4 + extra * (container is not holder))
    else:
        key = rng.randrange(len(container))
    container[key] = rng.choice(JUNK)
    return holder["root"]


def fits(normaliser, wanted, value):
    """What the normal form says of a value."""

    def fits_variant(variant):
        if not isinstance(value, dict | list):
            return admits(variant, value)
        if not isinstance(variant, Object if isinstance(value, dict) else Array):
            return False
        if len(value) < variant.min_count or (
            variant.max_count is not None and len(value) > variant.max_count
        ):
            return False
        if isinstance(value, list):
            repeats = variant.unique and not oracle({"uniqueItems": True}).is_valid(value)
            return not repeats and all(
                fits(normaliser, variant.item(at), item) for at, item in enumerate(value)
            )
        return set(variant.required) <= set(value) and all(
            fits(normaliser, variant.names, key) and fits(normaliser, variant.value(key), item)
            for key, item in value.items()
        )

    return any(map(fits_variant, normaliser.variants(wanted)))


def check_normal_form(rng, schema):
    """The normal form admits all that the schema does, and no more unless it says so. False if refused."""
    with contextlib.suppress(ConstraintError):
        document = Document(copy.deepcopy(schema))
        normaliser, reference = Normaliser(document), oracle(schema)
        for value in [random_value(rng) for _ in range(30)]:
            admitted, valid = fits(normaliser, conjunction([document.root]), value), reference.is_valid(value)
            assert admitted == valid or (admitted and normaliser.relaxed), (schema, value, admitted)
        return True
    return False


def check_masks(rng, schema, compiler):
    """Masks let nothing invalid through unless they say so, and final validation agrees with jsonschema."""
    try:
        grammar = compiler.grammar(schema)
    except ConstraintError as error:
        if "leads back" not in str(error):
            values = [
                value for value in (random_value(rng) for _ in range(30)) if oracle(schema).is_valid(value)
            ]
            assert not values, (schema, values[0], str(error))
        return 0
    walker, reference = Walker(compiler.vocabulary, rng), oracle(schema)
    answers = [answer for _ in range(3) if (answer := walker.walk(grammar.matcher(), 200)) is not None]
    answers += [
        text.encode() for text in (json.dumps(random_value(rng)) for _ in range(5)) if grammar.takes(text)
    ]
    for answer in answers:
        try:
            valid = reference.is_valid(strict_parse(answer))
        except ValueError:
            valid = False
        assert valid or grammar.checked_afterwards, (schema, answer)
        assert valid == (grammar.violation(answer) is None), (schema, answer, grammar.violation(answer))
    return len(answers)


def check_cached_masks(rng, constraint, compiler, answers=4):
    """Through drafts and rollbacks, cached masks equal those of a matcher that has neither. Counts the hits."""
    try:
        cached, plain = compiler.grammar(constraint, cached=True), compiler.grammar(constraint)
    except ConstraintError:
        return 0
    plain._masks.cache, vocabulary, hits = None, compiler.vocabulary, 0
    walker, row, expected = Walker(vocabulary, rng), new_row(vocabulary), new_row(vocabulary)
    for _ in range(answers):
        matcher, reference, written = cached.matcher(), plain.matcher(), b""
        for _ in range(60):
            drafts = []
            while len(drafts) < 3 and rng.random() < 0.4 and set(drafts).isdisjoint(vocabulary.end_of_turn):
                matcher.fill_mask(row)
                drafts.append(walker.pick(row, 0.3))
                assert matcher.accept(drafts[-1])
            matcher.rollback(len(drafts))
            hits += matcher.shared_mask() is not None
            matcher.fill_mask(row)
            reference.fill_mask(expected)
            assert (row == expected).all(), (constraint, written)
            if rng.random() < 0.3:
                assert matcher.forced_tokens() == reference.forced_tokens(), (constraint, written)
            token = walker.pick(row, 0.25)
            assert matcher.accept(token) and reference.accept(token), (constraint, written)
            matcher.commit()
            written += vocabulary.pieces[token]
            if token in vocabulary.end_of_turn:
                break
    return hits


def random_constraint(rng):
    """A schema as an answer or as a tool's arguments, or a structural tag."""
    kind = rng.randrange(5)
    if kind == 0:
        return StructuralTag(json.dumps({"type": "structural_tag", "format": random_tag(rng)}))
    if kind < 3:
        return JsonSchema(json.dumps(random_schema(rng)))
    properties = {key: _subschema(rng, 1) for key in rng.sample(KEYS, 3)}
    schema = {"type": "object", "properties": properties, "required": rng.sample(list(properties), 1)}
    tool = Tool("f", json.dumps(schema))
    return ToolUse(rng.choice(CALL_FORMATS).name, (tool,), rng.choice(["auto", "required", "required"]))


def check_tag(rng, tag, compiler):
    """Whatever a tag's masks finish passes final validation, unless they say that it may not. False if none did."""
    with contextlib.suppress(ConstraintError):
        grammar = compiler.grammar(StructuralTag(json.dumps({"type": "structural_tag", "format": tag})))
        answer = Walker(compiler.vocabulary, rng).walk(grammar.matcher(), 200)
        violation = answer is not None and not grammar.checked_afterwards and grammar.violation(answer)
        assert not violation, (tag, answer, violation)
        return answer is not None
    return False


def check_junk(rng, compiler):
    """A broken schema or tag is refused or served. Nothing else is raised, then or when checking. False if refused."""
    tag = {"type": "structural_tag", "format": random_tag(rng, 2)}
    broken = StructuralTag(json.dumps(corrupted(rng, tag))) if rng.random() < 0.3 else None
    with contextlib.suppress(ConstraintError):
        grammar = compiler.grammar(broken or JsonSchema(json.dumps(corrupted(rng, random_schema(rng)))))
        grammar.violation(json.dumps(random_value(rng)))
        return True
    return False
