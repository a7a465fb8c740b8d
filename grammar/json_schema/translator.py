"""Turns a schema's variants into rules.

The rules allow no text that the schema forbids, unless `findings` lists a keyword as checked afterwards.
They may allow less: one order of keys, bounded digits and bounded whitespace.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from thinkgate.grammar.ir.emptiness import TooComplex, is_empty
from thinkgate.grammar.ir.expressions import MAX_REPEATS, NOTHING, Expression, Text
from thinkgate.grammar.ir.rules import Many, Rule, Symbol, prune
from thinkgate.grammar.json_schema import scalars
from thinkgate.grammar.json_schema.document import Document, Node
from thinkgate.grammar.json_schema.explanation import why_empty
from thinkgate.grammar.json_schema.findings import Finding, Findings, SchemaError
from thinkgate.grammar.json_schema.members import Member, members
from thinkgate.grammar.json_schema.normal_form import (
    Array,
    Conjunction,
    Literals,
    Number,
    Object,
    String,
    Variant,
    conjunction,
    identity,
)
from thinkgate.grammar.json_schema.normaliser import Normaliser
from thinkgate.grammar.json_schema.value_syntax import Arguments, Gemma, Json, Literal, Texts
from thinkgate.grammar.tools.formats import MARKUPS

MAX_VALUES = 50_000
"""Distinct subschemas, once combinators are multiplied out."""
_MAX_COUNTING_RULES = 5_000
_MAX_UNIQUE_VALUES = 8

Symbols = tuple[Symbol, ...]


class Translator:
    def __init__(self, document: Document, style: str, whitespace: int | None, literal: Literal) -> None:
        self._document = document
        self._normaliser = Normaliser(document)
        self._json = Gemma(literal) if style == "gemma" else Json(whitespace)
        self._arguments = Arguments(MARKUPS[style], literal) if style in MARKUPS else None
        self._rules: dict[Conjunction, Rule] = {}
        self._waiting: list[Conjunction] = []
        self._skips_contrived = True
        self.has_open_keys = False
        """Some object may have keys that the schema does not list, so rules alone cannot stop a repeat."""

    def translate(self, arguments: bool = False) -> Rule:
        """With `arguments` the value is an object, and one that lists no properties takes none."""
        root = conjunction([self._document.root])
        if arguments or self._arguments:
            closed = self._document.root.keywords.get("properties") == {}
            objects = [variant for variant in self._offered(root) if isinstance(variant, Object)]
            start = Rule(
                [found for variant in objects for found in self._object(variant, self._arguments, closed)]
            )
        else:
            start = Rule([(self._value(root),)])
        for wanted in self._waiting:
            self._rules[wanted].alternatives = [
                symbols for variant in self._offered(wanted) for symbols in self._variant(variant, wanted)
            ]
        prune(start)
        if not start.alternatives and self._skips_contrived:
            # The objects that `_offered` preferred may have been the impossible ones.
            self._rules, self._waiting, self._skips_contrived = {}, [], False
            return self.translate(arguments)
        if not start.alternatives:
            raise SchemaError(why_empty(root, self._normaliser, self._is_dead))
        return start

    def findings(self) -> Findings:
        relaxed = self._normaliser.relaxed
        locations = relaxed.keys() | {
            (branch, path) for name, path in relaxed if name == "if" for branch in ("then", "else")
        }
        masked = [found for found in self._document.asserted if (found.keyword, found.path) not in locations]
        checked = [Finding(keyword, path, reason) for (keyword, path), reason in relaxed.items()]
        return Findings(tuple(masked), tuple(checked), tuple(self._document.annotations))

    def _is_dead(self, wanted: Conjunction) -> bool:
        return wanted in self._rules and not self._rules[wanted].alternatives

    def _value(self, wanted: Conjunction) -> Rule:
        if wanted not in self._rules:
            if len(self._rules) == MAX_VALUES:
                raise SchemaError(Finding("", "#", f"expands to more than {MAX_VALUES} subschemas"))
            self._rules[wanted] = Rule()
            self._waiting.append(wanted)
        return self._rules[wanted]

    def _offered(self, wanted: Conjunction) -> list[Variant]:
        """Leaves out objects that have a key only so as to fail some other subschema, if others remain."""
        variants = self._normaliser.variants(wanted)
        contrived = [
            variant for variant in variants if isinstance(variant, Object) and _is_contrived(variant)
        ]
        if not contrived or not self._skips_contrived:
            return variants
        rest = [variant for variant in variants if variant not in contrived]
        possible = (
            isinstance(variant, Object) and not self._normaliser.is_impossible(variant) for variant in rest
        )
        return rest if any(possible) else variants

    def _variant(self, variant: Variant, wanted: Conjunction) -> list[Symbols]:
        match variant:
            case Object():
                return self._object(variant)
            case Array():
                return self._array(variant)
            case Number():
                symbol = scalars.number(variant)
                if symbol is None:
                    self._relax(wanted, "multipleOf", "the divisor is too fine or too large to mask")
                    symbol = scalars.number(replace(variant, divisor=None))
                return [(symbol or NOTHING,)]
        others = scalars.literals(variant.values) if isinstance(variant, Literals) else NOTHING
        return [(self._string(variant, wanted, self._json.string),), (others,)]

    def _string(
        self, variant: Variant, wanted: Conjunction, serialize: Callable[[Texts], Expression]
    ) -> Expression:
        try:
            return _non_empty(serialize(scalars.texts_of(variant)))
        except TooComplex:
            self._relax(wanted, "pattern", "together with its neighbours it is too complex to mask")
            simpler = (
                String(variant.min_count, variant.max_count) if isinstance(variant, String) else String()
            )
            return serialize(scalars.texts_of(simpler))

    def _relax(self, wanted: Conjunction, keyword: str, reason: str) -> None:
        holders = [node for node in wanted if keyword in node.keywords]
        for node in holders or wanted[:1] or [Node()]:
            self._normaliser.relax(node, keyword, reason)

    def _array(self, variant: Array) -> list[Symbols]:
        json, max_count = (
            self._json,
            MAX_REPEATS + len(variant.prefix) if variant.max_count is None else variant.max_count,
        )
        found: list[Symbols] = [] if variant.min_count else [(json.open_array, Text("]"))]
        if max_count == 0 or variant.min_count > MAX_REPEATS:
            return found
        if variant.unique and max_count > 1:
            if items := self._unique_items(variant, max_count):
                return [*found, (json.open_array, items)]
            self._relax(variant.unique, "uniqueItems", "masks do not compare items")
        fixed = min(max(len(variant.prefix), 1), max_count)
        later = Rule([(json.comma, self._value(variant.rest))])
        bound = None if variant.max_count is None else min(max_count - fixed, MAX_REPEATS)
        more = (Many(later, max(variant.min_count - fixed, 0), bound),) if max_count > fixed else ()
        tail = Rule([(*more, json.close_array)])
        for index in range(fixed - 1, 0, -1):
            ending: list[Symbols] = [(json.close_array,)] if index >= variant.min_count else []
            tail = Rule([(json.comma, self._value(variant.item(index)), tail), *ending])
        return [*found, (json.open_array, self._value(variant.item(0)), tail)]

    def _unique_items(self, variant: Array, max_count: int) -> Rule | None:
        """For a few listed values, a rule for each set of them that may have been written."""
        options = self._normaliser.variants(variant.rest)
        values = {identity(v): v for option in options if isinstance(option, Literals) for v in option.values}
        if (
            variant.prefix
            or len(values) > _MAX_UNIQUE_VALUES
            or not all(isinstance(o, Literals) for o in options)
        ):
            return None
        items = [self._value((Node({"const": value}),)) for value in values.values()]

        @cache
        def after(used: frozenset[Rule]) -> Rule:
            comma = (self._json.comma,) if used else ()
            rule = Rule(
                [
                    (*comma, item, after(used | {item}))
                    for item in items
                    if item not in used and len(used) < max_count
                ]
            )
            if len(used) >= max(variant.min_count, 1):
                rule.alternatives.append((self._json.close_array,))
            return rule

        return after(frozenset())

    def _object(
        self, variant: Object, markup: Arguments | None = None, closed: bool = False
    ) -> list[Symbols]:
        named, others = members(variant, self._normaliser, closed)
        json, required = self._json, len(variant.required)
        min_count = variant.min_count if variant.min_count > required else 0
        max_count = (
            None
            if variant.max_count is None or (variant.max_count >= len(named) and not others)
            else variant.max_count
        )
        counting_rules = (len(named) + 1) * max(min_count, min(max_count or 0, len(named)))
        if (min_count > 1 or max_count is not None) and counting_rules > _MAX_COUNTING_RULES:
            for keyword in ("minProperties", "maxProperties"):
                if counters := tuple(node for node in variant.counted_by if keyword in node.keywords):
                    self._relax(counters, keyword, "there are too many properties to count")
            min_count, max_count = min(min_count, 1), None
        other = Rule([symbols for member in others for symbols in self._member(member, markup)])
        self.has_open_keys |= bool(other.alternatives)
        rules = [(Rule(self._member(member, markup)), member.required) for member in named]
        if markup:
            return [(_chain(rules, other, min_count, max_count, (), (), ()),)]
        return [
            (
                json.open_object,
                _chain(rules, other, min_count, max_count, (json.comma,), (json.close_object,), (Text("}"),)),
            )
        ]

    def _member(self, member: Member, markup: Arguments | None) -> list[Symbols]:
        try:
            if markup is None:
                return [(_non_empty(self._json.key(member.keys)), self._value(member.value))]
            found: list[Symbols] = []
            for variant in self._offered(member.value):
                raw = self._string(variant, member.value, markup.string)
                found.append((_non_empty(markup.key(member.keys, is_string=True)), raw))
                rest = Rule(
                    self._variant(variant, member.value)[-1 if isinstance(variant, Literals) else 0 :]
                )
                if not isinstance(variant, String):
                    found.append(
                        (_non_empty(markup.key(member.keys, is_string=False)), rest, markup.value_end)
                    )
            return found
        except TooComplex:
            # Only unlisted keys can be, and an object is valid without those.
            return []


def _chain(
    named: list[tuple[Rule, bool]],
    other: Rule,
    min_count: int,
    max_count: int | None,
    comma: Symbols,
    close: Symbols,
    empty: Symbols,
) -> Rule:
    """The members of an object and its end. `rules[count]` is what may follow `count` members."""
    top = max(min_count, 1) if max_count is None else max_count
    later = Rule([(*comma, other)])

    def ending(count: int) -> Rule:
        min_more, room = (
            max(min_count - count, 0),
            None if max_count is None else min(max_count - count, MAX_REPEATS),
        )
        if count:
            return Rule([(Many(later, min_more, room), *close) if room != 0 else close])
        return Rule([*([(other, ending(1))] if room != 0 else []), *([] if min_count else [empty])])

    rules = [ending(count) for count in range(min(top, len(named)) + 1)]
    for index, (member, required) in reversed(list(enumerate(named))):
        earlier = []
        for count in range(min(top, index) + 1):
            written = (*(comma if count else ()), member, rules[min(count + 1, top)])
            alternatives: list[Symbols] = [] if count == max_count else [written]
            earlier.append(Rule(alternatives if required else [*alternatives, (rules[count],)]))
        rules = earlier
    return rules[0]


def _is_contrived(variant: Object) -> bool:
    conditions = {key for rules in variant.property_rules if not rules.declares for key in rules.properties}
    needed = conditions.intersection(variant.required)
    return bool(needed and needed.difference(variant.declared()))


def _non_empty(expression: Expression) -> Expression:
    return NOTHING if is_empty(expression) else expression
