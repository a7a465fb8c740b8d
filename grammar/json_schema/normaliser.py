"""Multiplies references and combinators out into variants.

The variants of a subschema admit just the values that it does, or else more, and then `relaxed` names the
keyword that is to blame.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations, islice
from typing import Any

from thinkgate.grammar.ir.regex_lowering import are_disjoint, pattern
from thinkgate.grammar.json_schema.assertions import CONDITION, own_variants, value_variants
from thinkgate.grammar.json_schema.document import FALSE, NULLABLE, REFERENCES, TRUE, Document, Node, in_place
from thinkgate.grammar.json_schema.negation import Negation
from thinkgate.grammar.json_schema.normal_form import (
    EVERYTHING,
    Array,
    Conjunction,
    Literals,
    Object,
    PropertyRules,
    String,
    Variant,
    conjunction,
    identity,
    meet,
)
from thinkgate.grammar.json_schema.string_formats import REGEX_FORMAT

MAX_VARIANTS = 32
"""Combinators multiply. One that would pass this, and the sum of its factors, is checked afterwards."""
_MAX_OVERLAPS = 10
_LOOKAHEAD = 3
"""How many levels of required members are searched for a contradiction."""
_TOO_MANY = "it multiplies into too many alternatives"


class Normaliser:
    def __init__(self, document: Document) -> None:
        self.relaxed: dict[tuple[str, str], str] = {}
        """The reason, by keyword and path."""
        self.dropped: set[tuple[Node, str | None]] = set()
        """Keywords, or whole subschemas, that were left out because they multiply too far."""
        self._document = document
        self._variants: dict[Conjunction, list[Variant]] = {(): list(EVERYTHING)}
        self._unfinished: set[Conjunction] = set()
        self._negations: dict[tuple[str, str], Negation] = {}

    def relax(self, node: Node, keyword: str, reason: str) -> None:
        self.relaxed.setdefault((node.origin or keyword, node.path), reason)

    def variants(self, wanted: Conjunction) -> list[Variant]:
        if wanted not in self._variants:
            self._unfinished.add(wanted)
            if len(wanted) == 1:
                self._variants[wanted] = self._expand(wanted[0])
            else:
                keyword = next((keyword for keyword, _ in in_place(wanted[-1])), "enum")
                earlier = self.variants(wanted[:-1])
                self._variants[wanted] = self._narrow(earlier, self.of(wanted[-1]), wanted[-1], keyword)
                if self._variants[wanted] is earlier:
                    self.dropped.add((wanted[-1], None))
            self._unfinished.discard(wanted)
        return self._variants[wanted]

    def of(self, node: Node) -> list[Variant]:
        return self.variants(conjunction([node]))

    def is_impossible(self, variant: Variant, depth: int = _LOOKAHEAD) -> bool:
        """True only where no value fits. False may mean that the search was not deep enough."""
        if isinstance(variant, String):
            return len(variant.patterns) > 1 and are_disjoint(variant.patterns)
        needed: Iterable[Conjunction] = ()
        if isinstance(variant, Object):
            needed = map(variant.value, variant.required)
        elif isinstance(variant, Array):
            needed = map(variant.item, range(min(variant.min_count, len(variant.prefix) + 1)))
        return any(
            inner == (FALSE,)
            or (
                depth > 0
                and not self._is_unfinished(inner)
                and all(self.is_impossible(option, depth - 1) for option in self.variants(inner))
            )
            for inner in needed
        )

    def _is_unfinished(self, wanted: Conjunction) -> bool:
        """Its variants depend on some that are being worked out right now."""
        if wanted in self._variants:
            return False
        parts = [wanted[:-1], wanted[-1:]] if wanted[1:] else [(inner,) for _, inner in in_place(wanted[0])]
        return wanted in self._unfinished or any(map(self._is_unfinished, parts))

    def _expand(self, node: Node) -> list[Variant]:
        keywords, own = node.keywords, own_variants(node)
        # Properties keep the order in which they were written, so the node's own come in at their place.
        variants, pending = (list(EVERYTHING), own) if "properties" in keywords else (own, None)
        for keyword, value in keywords.items():
            if keyword == "properties" and pending is not None:
                variants = self._narrow(variants, pending, node, keyword)
            for factor in self._factors(node, keyword, value, own):
                earlier, variants = variants, self._narrow(variants, factor, node, keyword)
                if variants is earlier:
                    self.dropped.add((node, keyword))
        self._note_unmasked(node)
        variants = [self._with_unevaluated(variant, node) for variant in variants]
        return _union([variants, [Literals((None,))]]) if NULLABLE in keywords else variants

    def _factors(self, node: Node, keyword: str, value: Any, own: list[Variant]) -> list[list[Variant]]:
        """Lists of variants, each of which the keyword asks a value to fit."""
        match keyword:
            case "const" | "enum":
                return [value_variants([value] if keyword == "const" else value, node.path)]
            case "$dynamicRef" | "$recursiveRef" if self._document.has_inner_resources:
                self.relax(node, keyword, "its target depends on the way to it")
            case "$ref" | "$dynamicRef" | "$recursiveRef":
                return [self.of(value)]
            case "allOf":
                return [self.of(inner) for inner in value]
            case "anyOf":
                return [_union(self.of(inner) for inner in value)]
            case "oneOf":
                return [self._one_of(node, value, own)]
            case "not":
                return [self.of(self._negation(node, keyword).failures(value))]
            case "if" if "then" in node.keywords or "else" in node.keywords:
                negation = self._negation(node, keyword)
                met = negation.make({"allOf": [value, node.keywords.get("then", TRUE)]})
                unmet = negation.make({"allOf": [negation.of(value), node.keywords.get("else", TRUE)]})
                return [_union([self.of(met), self.of(unmet)])]
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                return [self._dependency(node, keyword, key, need) for key, need in value.items()]
        return []

    def _negation(self, node: Node, keyword: str) -> Negation:
        location = (node.origin or keyword, node.path)
        if location not in self._negations:
            reason = "it rules out values that no mask can describe"
            self._negations[location] = Negation(*location, lambda: self.relax(node, keyword, reason))
        return self._negations[location]

    def _dependency(self, node: Node, keyword: str, key: str, need: Node | list[str]) -> list[Variant]:
        absent = Node({"properties": {key: FALSE}, CONDITION: True}, node.path, keyword)
        also = {"required": [key, *need]} if isinstance(need, list) else {"required": [key], "allOf": [need]}
        return _union([self.of(absent), self.of(Node({"type": ["object"], **also}, node.path, keyword))])

    def _one_of(self, node: Node, branches: list[Node], own: list[Variant]) -> list[Variant]:
        """Branches that can hold together are kept apart, each by the other's opposite."""
        options = [self.of(branch) for branch in branches]
        within = [self._product(own, option) for option in options]
        pairs = combinations(range(len(branches)), 2)
        overlapping = (pair for pair in pairs if self._product(within[pair[0]], within[pair[1]], 0))
        overlaps = list(islice(overlapping, _MAX_OVERLAPS + 1))
        negation, apart = self._negation(node, "oneOf"), list(options)
        if len(overlaps) > _MAX_OVERLAPS:
            self.relax(node, "oneOf", _TOO_MANY)
            return _union(options)
        for kept, other in (ordered for pair in overlaps for ordered in (pair, pair[::-1])):
            apart[kept] = self._narrow(apart[kept], self.of(negation.of(branches[other])), node, "oneOf")
            if sum(map(len, apart)) > MAX_VARIANTS + sum(map(len, options)):
                self.relax(node, "oneOf", _TOO_MANY)
                return _union(options)
        return _union(apart)

    def _narrow(
        self, variants: list[Variant], factor: list[Variant], node: Node, keyword: str
    ) -> list[Variant]:
        max_count = max(MAX_VARIANTS, len(variants) + len(factor))
        product = self._product(variants, factor, max_count)
        if len(product) > max_count:
            self.relax(node, keyword, _TOO_MANY)
            return variants
        return product

    def _product(
        self, first: Sequence[Variant], second: Sequence[Variant], max_count: int | None = None
    ) -> list[Variant]:
        found: dict[int | Variant, Variant] = {}
        for one in first:
            for other in second:
                variant = meet(one, other)
                if variant is not None and (variant in (one, other) or not self.is_impossible(variant)):
                    found.setdefault(len(found) if isinstance(variant, Literals) else variant, variant)
            if max_count is not None and len(found) > max_count:
                break
        return list(found.values())

    def _note_unmasked(self, node: Node) -> None:
        keywords = node.keywords
        if "contains" in keywords:
            for keyword in {"contains", "minContains", "maxContains"}.intersection(keywords):
                self.relax(node, keyword, "masks do not count items")
        if keywords.get("format") == REGEX_FORMAT:
            self.relax(node, "format", "regular expressions are no regular language")
        sources = [("pattern", keywords["pattern"])] if "pattern" in keywords else []
        for keyword, source in sources + [
            ("patternProperties", key) for key in keywords.get("patternProperties", ())
        ]:
            if not pattern(source).narrow.exact:
                self.relax(node, keyword, "it looks behind, at word boundaries or at an earlier group")

    def _with_unevaluated(self, variant: Variant, node: Node) -> Variant:
        keyword = "unevaluatedProperties" if isinstance(variant, Object) else "unevaluatedItems"
        rest = node.keywords.get(keyword)
        if rest is None or not isinstance(variant, Object | Array):
            return variant
        sources = _unconditional(node)
        if sources is None:
            self.relax(node, keyword, "what counts as evaluated depends on the value")
            return variant
        covering = ("additionalProperties" if isinstance(variant, Object) else "items", keyword)
        if covering[0] in node.keywords or any(
            name in inner.keywords for inner in sources[1:] for name in covering
        ):
            return variant
        if isinstance(variant, Array):
            evaluated = max(len(inner.keywords.get("prefixItems", ())) for inner in sources)
            return meet(variant, Array(((),) * evaluated, conjunction([rest]))) or variant
        names = {key: TRUE for inner in sources for key in inner.keywords.get("properties", ())}
        patterns = [
            (pattern(key), TRUE) for inner in sources for key in inner.keywords.get("patternProperties", ())
        ]
        return replace(
            variant, property_rules=(*variant.property_rules, PropertyRules(names, tuple(patterns), rest))
        )


def _unconditional(node: Node) -> list[Node] | None:
    """`node` and the subschemas that apply with it, or None if some only may."""
    found = [node]
    for source in found:
        if "contains" in source.keywords:
            return None
        for keyword, inner in in_place(source):
            if keyword not in (REFERENCES[0], "allOf"):
                return None
            found += [inner] * (inner not in found)
    return found


def _union(options: Iterable[list[Variant]]) -> list[Variant]:
    variants = [variant for option in options for variant in option]
    values = {identity(v): v for variant in variants if isinstance(variant, Literals) for v in variant.values}
    others: list[Variant] = list(
        dict.fromkeys(variant for variant in variants if not isinstance(variant, Literals))
    )
    return [*others, Literals(tuple(values.values()))] if values else others
