"""Turns a schema's shapes into rules.

The rules allow no text that the schema forbids, unless `findings` lists a keyword as checked afterwards.
They may allow less: one order of keys, bounded digits and bounded whitespace.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from thinkgate.grammar.ir.emptiness import TooComplex, is_empty
from thinkgate.grammar.ir.expressions import MOST_REPEATS, NOTHING, Expression, Text
from thinkgate.grammar.ir.rules import Many, Rule, Symbol, prune
from thinkgate.grammar.json_schema import scalars
from thinkgate.grammar.json_schema.document import Document, Node
from thinkgate.grammar.json_schema.explanation import why_empty
from thinkgate.grammar.json_schema.findings import Finding, Findings, SchemaError
from thinkgate.grammar.json_schema.members import Member, members
from thinkgate.grammar.json_schema.normal_form import (
    Array,
    Goal,
    Literals,
    Number,
    Object,
    Shape,
    String,
    goal,
    identity,
)
from thinkgate.grammar.json_schema.normaliser import Normaliser
from thinkgate.grammar.json_schema.value_syntax import Arguments, Gemma, Json, Literal, Texts
from thinkgate.grammar.tools.formats import MARKUPS

MOST_VALUES = 50_000
"""Distinct subschemas, once combinators are multiplied out."""
_MOST_COUNTING_RULES = 5_000
_MOST_UNIQUE_VALUES = 8

Symbols = tuple[Symbol, ...]


class Translator:
    def __init__(self, document: Document, style: str, whitespace: int | None, literal: Literal) -> None:
        self._document = document
        self._normaliser = Normaliser(document)
        self._json = Gemma(literal) if style == "gemma" else Json(whitespace)
        self._arguments = Arguments(MARKUPS[style], literal) if style in MARKUPS else None
        self._rules: dict[Goal, Rule] = {}
        self._waiting: list[Goal] = []
        self._choosy = True
        self.has_open_keys = False
        """Some object may have keys that the schema does not list, so rules alone cannot stop a repeat."""

    def translate(self, arguments: bool = False) -> Rule:
        """With `arguments` the value is an object, and one that lists no properties takes none."""
        root = goal([self._document.root])
        if arguments or self._arguments:
            closed = self._document.root.keywords.get("properties") == {}
            objects = [shape for shape in self._offered(root) if isinstance(shape, Object)]
            start = Rule(
                [found for shape in objects for found in self._object(shape, self._arguments, closed)]
            )
        else:
            start = Rule([(self._value(root),)])
        for wanted in self._waiting:
            self._rules[wanted].alternatives = [
                symbols for shape in self._offered(wanted) for symbols in self._shape(shape, wanted)
            ]
        prune(start)
        if not start.alternatives and self._choosy:
            # The objects that `_offered` preferred may have been the impossible ones.
            self._rules, self._waiting, self._choosy = {}, [], False
            return self.translate(arguments)
        if not start.alternatives:
            raise SchemaError(why_empty(root, self._normaliser, self._is_dead))
        return start

    def findings(self) -> Findings:
        relaxed = self._normaliser.relaxed
        places = relaxed.keys() | {
            (branch, path) for name, path in relaxed if name == "if" for branch in ("then", "else")
        }
        masked = [found for found in self._document.asserted if (found.keyword, found.path) not in places]
        checked = [Finding(keyword, path, reason) for (keyword, path), reason in relaxed.items()]
        return Findings(tuple(masked), tuple(checked), tuple(self._document.annotations))

    def _is_dead(self, wanted: Goal) -> bool:
        return wanted in self._rules and not self._rules[wanted].alternatives

    def _value(self, wanted: Goal) -> Rule:
        if wanted not in self._rules:
            if len(self._rules) == MOST_VALUES:
                raise SchemaError(Finding("", "#", f"expands to more than {MOST_VALUES} subschemas"))
            self._rules[wanted] = Rule()
            self._waiting.append(wanted)
        return self._rules[wanted]

    def _offered(self, wanted: Goal) -> list[Shape]:
        """Leaves out objects that have a key only so as to fail some other subschema, if others remain."""
        shapes = self._normaliser.shapes(wanted)
        contrived = [shape for shape in shapes if isinstance(shape, Object) and _is_contrived(shape)]
        if not contrived or not self._choosy:
            return shapes
        rest = [shape for shape in shapes if shape not in contrived]
        possible = (isinstance(shape, Object) and not self._normaliser.is_impossible(shape) for shape in rest)
        return rest if any(possible) else shapes

    def _shape(self, shape: Shape, wanted: Goal) -> list[Symbols]:
        match shape:
            case Object():
                return self._object(shape)
            case Array():
                return self._array(shape)
            case Number():
                symbol = scalars.number(shape)
                if symbol is None:
                    self._relax(wanted, "multipleOf", "the step is too fine or too large to mask")
                    symbol = scalars.number(replace(shape, step=None))
                return [(symbol or NOTHING,)]
        others = scalars.literals(shape.values) if isinstance(shape, Literals) else NOTHING
        return [(self._string(shape, wanted, self._json.string),), (others,)]

    def _string(self, shape: Shape, wanted: Goal, spell: Callable[[Texts], Expression]) -> Expression:
        try:
            return _living(spell(scalars.texts_of(shape)))
        except TooComplex:
            self._relax(wanted, "pattern", "together with its neighbours it is too complex to mask")
            simpler = String(shape.least, shape.most) if isinstance(shape, String) else String()
            return spell(scalars.texts_of(simpler))

    def _relax(self, wanted: Goal, keyword: str, reason: str) -> None:
        holders = [node for node in wanted if keyword in node.keywords]
        for node in holders or wanted[:1] or [Node()]:
            self._normaliser.relax(node, keyword, reason)

    def _array(self, shape: Array) -> list[Symbols]:
        json, most = self._json, MOST_REPEATS + len(shape.prefix) if shape.most is None else shape.most
        found: list[Symbols] = [] if shape.least else [(json.open_array, Text("]"))]
        if most == 0 or shape.least > MOST_REPEATS:
            return found
        if shape.unique and most > 1:
            if items := self._unique_items(shape, most):
                return [*found, (json.open_array, items)]
            self._relax(shape.unique, "uniqueItems", "masks do not compare items")
        fixed = min(max(len(shape.prefix), 1), most)
        later = Rule([(json.comma, self._value(shape.rest))])
        bound = None if shape.most is None else min(most - fixed, MOST_REPEATS)
        more = (Many(later, max(shape.least - fixed, 0), bound),) if most > fixed else ()
        tail = Rule([(*more, json.close_array)])
        for index in range(fixed - 1, 0, -1):
            ending: list[Symbols] = [(json.close_array,)] if index >= shape.least else []
            tail = Rule([(json.comma, self._value(shape.item(index)), tail), *ending])
        return [*found, (json.open_array, self._value(shape.item(0)), tail)]

    def _unique_items(self, shape: Array, most: int) -> Rule | None:
        """For a few listed values, a rule for each set of them that may have been written."""
        options = self._normaliser.shapes(shape.rest)
        values = {identity(v): v for option in options if isinstance(option, Literals) for v in option.values}
        if (
            shape.prefix
            or len(values) > _MOST_UNIQUE_VALUES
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
                    if item not in used and len(used) < most
                ]
            )
            if len(used) >= max(shape.least, 1):
                rule.alternatives.append((self._json.close_array,))
            return rule

        return after(frozenset())

    def _object(self, shape: Object, markup: Arguments | None = None, closed: bool = False) -> list[Symbols]:
        named, others = members(shape, self._normaliser, closed)
        json, required = self._json, len(shape.required)
        least = shape.least if shape.least > required else 0
        most = None if shape.most is None or (shape.most >= len(named) and not others) else shape.most
        counting_rules = (len(named) + 1) * max(least, min(most or 0, len(named)))
        if (least > 1 or most is not None) and counting_rules > _MOST_COUNTING_RULES:
            for keyword in ("minProperties", "maxProperties"):
                if counters := tuple(node for node in shape.counted_by if keyword in node.keywords):
                    self._relax(counters, keyword, "there are too many properties to count")
            least, most = min(least, 1), None
        other = Rule([symbols for member in others for symbols in self._member(member, markup)])
        self.has_open_keys |= bool(other.alternatives)
        rules = [(Rule(self._member(member, markup)), member.required) for member in named]
        if markup:
            return [(_chain(rules, other, least, most, (), (), ()),)]
        return [
            (
                json.open_object,
                _chain(rules, other, least, most, (json.comma,), (json.close_object,), (Text("}"),)),
            )
        ]

    def _member(self, member: Member, markup: Arguments | None) -> list[Symbols]:
        try:
            if markup is None:
                return [(_living(self._json.key(member.keys)), self._value(member.value))]
            found: list[Symbols] = []
            for shape in self._offered(member.value):
                raw = self._string(shape, member.value, markup.string)
                found.append((_living(markup.key(member.keys, is_string=True)), raw))
                rest = Rule(self._shape(shape, member.value)[-1 if isinstance(shape, Literals) else 0 :])
                if not isinstance(shape, String):
                    found.append((_living(markup.key(member.keys, is_string=False)), rest, markup.value_end))
            return found
        except TooComplex:
            # Only unlisted keys can be, and an object is valid without those.
            return []


def _chain(
    named: list[tuple[Rule, bool]],
    other: Rule,
    least: int,
    most: int | None,
    comma: Symbols,
    close: Symbols,
    empty: Symbols,
) -> Rule:
    """The members of an object and its end. `rules[count]` is what may follow `count` members."""
    top = max(least, 1) if most is None else most
    later = Rule([(*comma, other)])

    def ending(count: int) -> Rule:
        fewest, room = max(least - count, 0), None if most is None else min(most - count, MOST_REPEATS)
        if count:
            return Rule([(Many(later, fewest, room), *close) if room != 0 else close])
        return Rule([*([(other, ending(1))] if room != 0 else []), *([] if least else [empty])])

    rules = [ending(count) for count in range(min(top, len(named)) + 1)]
    for index, (member, required) in reversed(list(enumerate(named))):
        earlier = []
        for count in range(min(top, index) + 1):
            written = (*(comma if count else ()), member, rules[min(count + 1, top)])
            alternatives: list[Symbols] = [] if count == most else [written]
            earlier.append(Rule(alternatives if required else [*alternatives, (rules[count],)]))
        rules = earlier
    return rules[0]


def _is_contrived(shape: Object) -> bool:
    conditions = {key for facet in shape.facets if not facet.declares for key in facet.properties}
    needed = conditions.intersection(shape.required)
    return bool(needed and needed.difference(shape.declared()))


def _living(expression: Expression) -> Expression:
    return NOTHING if is_empty(expression) else expression
