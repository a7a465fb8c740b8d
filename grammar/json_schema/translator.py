"""Turns a schema's variants into rules.

The rules allow no text that the schema forbids, unless `findings` lists a keyword as checked afterwards.
They may allow less: one order of required keys, bounded digits and tidy whitespace.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from thinkgate.grammar.ir.emptiness import TooComplex, count_texts, is_empty
from thinkgate.grammar.ir.expressions import MAX_REPEATS, NOTHING, Expression, Text, both, either
from thinkgate.grammar.ir.rules import Many, Rule, Symbols, Unordered, prune
from thinkgate.grammar.ir.unordered import layout, simplified
from thinkgate.grammar.json_schema import scalars
from thinkgate.grammar.json_schema.document import Document, Node
from thinkgate.grammar.json_schema.explanation import why_empty
from thinkgate.grammar.json_schema.findings import Finding, Findings, LimitError, SchemaError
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
from thinkgate.grammar.json_schema.report import findings
from thinkgate.grammar.json_schema.value_syntax import (
    BARE_KEY,
    IDENTIFIER,
    MAX_WHITESPACE,
    Arguments,
    Gemma,
    Json,
    Literal,
    Texts,
    python_key,
)
from thinkgate.grammar.tools.formats import MARKUPS

MAX_VALUES = 50_000
"""Distinct subschemas, once combinators are multiplied out."""
MAX_UNIQUE_VALUES = 50
_PLENTY_OF_KEYS = 4096
"""An object whose patterns allow more keys than this is not expected to use them all."""
_UNCONSTRAINED = (Number(), Number(integer=True), Array(), Object())


@dataclass
class KeyUse:
    """What keeping keys distinct takes beyond the rules. One is shared by all schemas of a constraint."""

    declared: set[str] = field(default_factory=set)
    is_open: bool = False
    """Some object may have keys that its schema does not list."""
    is_narrow: bool = False
    """Some object's unlisted keys must fit patterns, so a key that has been begun may have no new ending."""
    is_large: bool = False
    """Some object lists more keys than its rules can remember."""
    string_arguments: set[str] = field(default_factory=set)
    """In an XML style, the arguments that may be bare strings."""


@dataclass(frozen=True)
class Syntax:
    literal: Literal
    style: str = "json"
    whitespace: int | None = MAX_WHITESPACE
    any_order: bool = False
    """Required keys too may come in any order."""
    is_arguments: bool = False
    """The value is an object, and one that lists no properties takes none."""
    is_scanned: bool = True
    """`UniqueKeys` will follow the text."""


class Translator:
    def __init__(self, document: Document, syntax: Syntax, keys: KeyUse) -> None:
        self._document, self._syntax, self._keys = document, syntax, keys
        self._normaliser = Normaliser(document)
        self._json = Gemma(syntax.literal) if syntax.style == "gemma" else Json(syntax.whitespace)
        self._markup = Arguments(MARKUPS[syntax.style], syntax.literal) if syntax.style in MARKUPS else None
        self._rules: dict[Conjunction, Rule] = {}
        self._waiting: list[Conjunction] = []
        self._skips_contrived = True

    def translate(self) -> Rule:
        root = conjunction([self._document.root])
        if self._syntax.is_arguments or self._markup or self._syntax.style == "python":
            objects = [variant for variant in self._offered(root) if isinstance(variant, Object)]
            start = Rule([found for variant in objects for found in self._arguments(variant, root)])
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
            return self.translate()
        if not start.alternatives:
            raise SchemaError(why_empty(root, self._normaliser, self._is_dead))
        return start

    def findings(self) -> Findings:
        return findings(self._document, self._normaliser)

    def _is_dead(self, wanted: Conjunction) -> bool:
        return wanted in self._rules and not self._rules[wanted].alternatives

    def _value(self, wanted: Conjunction) -> Rule:
        if wanted not in self._rules:
            if len(self._rules) == MAX_VALUES:
                raise LimitError(Finding("", "#", f"expands to more than {MAX_VALUES} subschemas"))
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
                return self._object(variant, wanted)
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
            if isinstance(variant, String) and variant.languages:
                raise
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
        json = self._json
        max_count = MAX_REPEATS + len(variant.prefix) if variant.max_count is None else variant.max_count
        found: list[Symbols] = [] if variant.min_count else [(json.open_array, Text("]"))]
        if max_count == 0 or variant.min_count > MAX_REPEATS:
            return found
        if variant.unique and max_count > 1:
            if (items := self._unique_items(variant)) is not None:
                return [*found, *((json.open_array, *symbols) for symbols in items)]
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

    def _unique_items(self, variant: Array) -> list[Symbols] | None:
        """What follows the bracket, where the items are drawn from a few listed values."""
        options = self._normaliser.variants(variant.rest)
        values = {identity(v): v for option in options if isinstance(option, Literals) for v in option.values}
        is_listed = all(isinstance(option, Literals) for option in options)
        if variant.prefix or len(values) > MAX_UNIQUE_VALUES or not is_listed:
            return None
        items = [self._value((Node({"const": value}),)) for value in values.values()]
        unordered = Unordered([], items, Rule(), (self._json.comma,), (self._json.close_array,))
        return simplified(_bounded(unordered, variant))

    def _arguments(self, variant: Object, wanted: Conjunction) -> list[Symbols]:
        """A call's outermost object, which some styles write without braces."""
        closed = self._document.root.keywords.get("properties") == {}
        if self._markup is None and self._syntax.style != "python":
            return self._object(variant, wanted, closed)
        serialize = self._markup_member if self._markup else self._python_member
        writable, separator = (BARE_KEY, ()) if self._markup else (IDENTIFIER, (Text(", "),))
        found = self._members(variant, wanted, closed, serialize, writable, separator, ())
        return found if variant.required or variant.min_count else [*found, ()]

    def _object(self, variant: Object, wanted: Conjunction, closed: bool = False) -> list[Symbols]:
        json = self._json
        found = self._members(
            variant,
            wanted,
            closed,
            self._json_member,
            json.writable_keys,
            (json.comma,),
            (json.close_object,),
        )
        found += [] if variant.required or variant.min_count else [(Text("}"),)]
        return [(json.open_object, Rule(found))]

    def _members(
        self,
        variant: Object,
        wanted: Conjunction,
        closed: bool,
        serialize: Callable[[Member], list[Symbols]],
        writable_keys: Expression,
        separator: tuple[Expression, ...],
        close: tuple[Expression, ...],
    ) -> list[Symbols]:
        """One or more members, and then `close`."""
        named, others = members(variant, self._normaliser, closed)
        other, other_keys = Rule(), []
        for member in others:
            # An object is valid without the unlisted keys that are too complex to mask.
            with suppress(TooComplex):
                other.alternatives += serialize(member)
                other_keys += [member.keys] if self._is_possible(member) else []
        required = [Rule(serialize(member)) for member in named if member.required]
        optional = [Rule(serialize(member)) for member in named if not member.required]
        unordered = Unordered(required, optional, other, separator, close, not self._syntax.any_order)
        _bounded(unordered, variant)
        if other_keys and (variant.patterns() or variant.names):
            num_optional = sum(not member.required and self._is_possible(member) for member in named)
            self._bound_by_keys(unordered, both([either(*other_keys), writable_keys]), num_optional, wanted)
        if other_keys and not self._syntax.is_scanned and self._syntax.style == "json":
            self._relax(wanted, "additionalProperties", "a structural tag cannot keep unlisted keys distinct")
        found = simplified(unordered)
        self._keys.declared.update(member.name for member in named if member.name is not None)
        self._keys.is_open |= bool(other.alternatives)
        if (unordered,) in found and not layout(unordered).is_exact:
            self._keys.is_large = True
            if not self._syntax.is_scanned:
                self._relax(wanted, "properties", "a structural tag cannot keep so many keys distinct")
        return found

    def _is_possible(self, member: Member) -> bool:
        return member.keys is not NOTHING and bool(self._normaliser.variants(member.value))

    def _bound_by_keys(
        self, unordered: Unordered, keys: Expression, num_optional: int, wanted: Conjunction
    ) -> None:
        """No separator may be written once every key has been, since only a repeat could follow it."""
        self._keys.is_narrow = True
        enough = _PLENTY_OF_KEYS if unordered.max_extra is None else min(unordered.max_extra, _PLENTY_OF_KEYS)
        keyword = (
            "propertyNames"
            if any("propertyNames" in node.keywords for node in wanted)
            else "patternProperties"
        )
        try:
            count = count_texts(keys, enough)
        except TooComplex:
            self._relax(wanted, keyword, "its keys cannot be counted, so the masks may let one come twice")
            return
        if count < enough:
            unordered.max_extra = min(count + num_optional, unordered.max_extra or MAX_REPEATS)

    def _json_member(self, member: Member) -> list[Symbols]:
        return [(_non_empty(self._json.key(member.keys)), self._value(member.value))]

    def _python_member(self, member: Member) -> list[Symbols]:
        return [(_non_empty(python_key(member.keys)), self._value(member.value))]

    def _may_be_misread(self, variants: list[Variant]) -> bool:
        """Where a call does not mark its strings, the parser takes `3` for a number if any number would do."""
        is_marked = bool(MARKUPS[self._syntax.style].string_begin)
        return self._syntax.is_arguments and not is_marked and any(map(_is_constrained_json, variants))

    def _markup_member(self, member: Member) -> list[Symbols]:
        assert self._markup is not None
        markup, found = self._markup, list[Symbols]()
        variants = self._offered(member.value)
        for variant in variants:
            raw = self._string(variant, member.value, markup.string)
            if raw is not NOTHING:
                if isinstance(variant, String) and self._may_be_misread(variants):
                    self._relax(
                        member.value, "type", "a bare string may be read as a value that does not fit"
                    )
                found.append((_non_empty(markup.key(member.keys, is_string=True)), raw))
                self._keys.string_arguments.update([member.name] if member.name is not None else [])
            if isinstance(variant, Literals):
                value = Rule([(scalars.literals(variant.values),), (markup.synonyms(variant.values),)])
            else:
                value = Rule([] if isinstance(variant, String) else self._variant(variant, member.value))
            found.append((_non_empty(markup.key(member.keys, is_string=False)), value, markup.value_end))
        return found


def _bounded(unordered: Unordered, variant: Array | Object) -> Unordered:
    """With those of the variant's bounds on its size that can have an effect."""
    required = len(unordered.required)
    unordered.min_extra = max(variant.min_count - required, 0)
    reachable = MAX_REPEATS if unordered.others.alternatives else len(unordered.optional)
    if variant.max_count is not None and variant.max_count - required < reachable:
        unordered.max_extra = variant.max_count - required
    return unordered


def _is_constrained_json(variant: Variant) -> bool:
    return not isinstance(variant, String | Literals) and variant not in _UNCONSTRAINED


def _is_contrived(variant: Object) -> bool:
    conditions = {key for rules in variant.property_rules if not rules.declares for key in rules.properties}
    needed = conditions.intersection(variant.required)
    return bool(needed and needed.difference(variant.declared()))


def _non_empty(expression: Expression) -> Expression:
    return NOTHING if is_empty(expression) else expression
