"""Tries each stated limit of a constraint just under and just over, through the real workers.

python -m benchmarks.schema_limits [--tokenizer MODEL] [--only WORD]

Under a limit the constraint must be served and take a sample answer. Over it, the refusal must state the limit.
Exits with 1 otherwise. Without a tokenizer, a small one is built.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from tests.support.tokenizer import build_vocabulary
from tests.support.walks import new_row
from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.grammar.compiler import Compiler
from thinkgate.grammar.constraints import ConstraintError, GrammarSettings, JsonSchema, Regex, StructuralTag
from thinkgate.grammar.frontend.structural_tag import MAX_NESTED_REPEATS
from thinkgate.grammar.ir.cost import MAX_OPTIONAL_RUN
from thinkgate.grammar.ir.emit import MAX_RULE_DEPTH
from thinkgate.grammar.ir.regex_parser import MAX_GROUP_DEPTH
from thinkgate.grammar.json_schema import document
from thinkgate.grammar.json_schema.translator import MAX_UNIQUE_VALUES, MAX_VALUES
from thinkgate.grammar.matcher import MatcherError

STRING = {"type": "string"}


@dataclass(frozen=True)
class Limit:
    name: str
    size: int
    make: Callable
    """A constraint, or a schema, of a given size."""
    start: str
    """Of an answer."""
    stated: int | None = None
    """The number in the refusal, if it is not `size`."""
    is_refused: bool = True
    """False where a larger one is checked afterwards instead."""


def keys(count):
    return [f"{('name', 'Größe', 'zip_code', 'x')[index % 4]}{index}" for index in range(count)]


def optional(count):
    return {"type": "object", "properties": dict.fromkeys(keys(count), STRING)}


def distinct(count):
    return {"type": "object", "properties": {key: {"const": key} for key in keys(count)}}


def padded(length):
    return JsonSchema(json.dumps({"description": " " * (length - len('{"description": ""}'))}))


def nested(depth):
    return JsonSchema('{"type": "array", "items": ' * (depth - 1) + "{}" + "}" * (depth - 1))


def subschemas(count):
    """The root, the value that follows a tuple, ten tuples and their items."""
    sizes = [len(range(index, count - 12, 10)) for index in range(10)]
    rows = [{"type": "array", "prefixItems": [{"type": "null"}] * size} for size in sizes]
    return {"type": "array", "prefixItems": rows}


def chain(count):
    links = {
        str(index): {"type": "array", "items": {"$ref": f"#/$defs/{index + 1}"}} for index in range(count)
    }
    return {"$ref": "#/$defs/0", "$defs": links | {str(count): {"type": "null"}}}


def repeats(count):
    content = {"type": "json_schema", "json_schema": {"type": "null"}}
    tag = {"type": "repeat", "min": 1, "max": count, "content": content}
    return StructuralTag(json.dumps({"type": "structural_tag", "format": tag}))


LIMITS = (
    Limit("characters", document.MAX_CHARACTERS, padded, "[1]"),
    Limit("nesting", document.MAX_NESTING, nested, "[[[]]]"),
    Limit("optional properties", document.MAX_PROPERTIES, optional, '{"x4999": "a", "name0": "b"}'),
    Limit("distinct properties", document.MAX_PROPERTIES, distinct, '{"x4999": "x4999", "name0": "name0"}'),
    Limit(
        "required", document.MAX_PROPERTIES, lambda n: optional(n) | {"required": keys(n)}, '{"name0": "",'
    ),
    Limit("prefixItems", document.MAX_PREFIX_ITEMS, lambda n: {"prefixItems": [STRING] * n}, '["a", "b"]'),
    Limit("enum", document.MAX_ENUM_VALUES, lambda n: {"enum": keys(n)}, '"x99999"'),
    Limit("subschemas", MAX_VALUES, subschemas, "[[null], []]"),
    Limit("chained references", MAX_RULE_DEPTH - 5, chain, "[[[]]]", MAX_RULE_DEPTH),
    Limit("optional run", MAX_OPTIONAL_RUN, lambda n: Regex("z" + ("a?b?" * n)[: 2 * n]), "zabba"),
    Limit("group depth", MAX_GROUP_DEPTH, lambda n: Regex("(" * n + "a" + ")" * n), "a"),
    Limit("repeats in a tag", MAX_NESTED_REPEATS, repeats, "nullnull"),
    Limit(
        "uniqueItems",
        MAX_UNIQUE_VALUES,
        lambda n: {"items": {"enum": keys(n)}, "uniqueItems": True, "minItems": 2, "maxItems": n - 1},
        '["x3", "name0"]',
        is_refused=False,
    ),
)


def attempt(compiler, vocabulary, limit, size):
    """(what happened, the seconds of the compile, those of the slowest mask)"""
    constraint, start = limit.make(size), time.perf_counter()
    constraint = JsonSchema(json.dumps(constraint)) if isinstance(constraint, dict) else constraint
    try:
        grammar = compiler.compile(constraint).result()
        seconds, slowest = time.perf_counter() - start, 0.0
        matcher, mask = grammar.matcher(), new_row(vocabulary)
        for token in vocabulary.encode(limit.start):
            start = time.thread_time()
            matcher.fill_mask(mask)
            slowest = max(slowest, time.thread_time() - start)
            if not matcher.accept(token):
                return "refuses its answer", seconds, slowest
    except (ConstraintError, MatcherError) as error:
        return str(error), time.perf_counter() - start, 0.0
    return "checked afterwards" if grammar.checked_afterwards else "served", seconds, slowest


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer")
    parser.add_argument("--only", default="", help="only the limits whose names hold this")
    parser.add_argument("--seconds", type=float, default=GrammarSettings().compile_seconds)
    args = parser.parse_args()
    vocabulary = (
        Checkpoint.find(args.tokenizer, weights=False).vocabulary() if args.tokenizer else build_vocabulary()
    )
    failures = 0
    with closing(Compiler(vocabulary, GrammarSettings(compile_seconds=args.seconds))) as compiler:
        compiler.warm()
        for limit in (limit for limit in LIMITS if args.only in limit.name):
            over = f" {limit.stated or limit.size}" if limit.is_refused else "checked afterwards"
            for size, wanted in ((limit.size, "served"), (limit.size + 1, over)):
                outcome, seconds, mask = attempt(compiler, vocabulary, limit, size)
                is_right = outcome == wanted if size == limit.size else wanted in outcome
                failures += not is_right
                figures = f"{seconds:5.1f} s, slowest mask {mask * 1000:5.1f} ms"
                print(
                    f"{'ok' if is_right else 'WRONG':6}{limit.name:20}{size:8} {figures}  {outcome[-70:]}",
                    flush=True,
                )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
