"""Finds the keyword to name when a schema has no finite instance."""

from __future__ import annotations

from collections.abc import Callable

from thinkgate.grammar.json_schema.assertions import own_variants
from thinkgate.grammar.json_schema.document import FALSE, Node, in_place
from thinkgate.grammar.json_schema.findings import Finding, show
from thinkgate.grammar.json_schema.normal_form import Array, Conjunction, Object, conjunction
from thinkgate.grammar.json_schema.normaliser import Normaliser

_SUSPECTS = (
    *("enum", "const", "not", "oneOf", "allOf", "anyOf", "if", "pattern", "format", "multipleOf", "minimum"),
    *("exclusiveMinimum", "minLength", "minItems", "contains", "minProperties", "required", "$ref", "type"),
)
_NO_VALUE = "leaves no value that fits the schema"


def why_empty(root: Conjunction, normaliser: Normaliser, is_dead: Callable[[Conjunction], bool]) -> Finding:
    """Follows required members down to the subschema that nothing fits."""
    wanted, seen = root, {root}
    while wanted and wanted != (FALSE,):
        node = _holder(wanted[0], normaliser)
        variants = normaliser.variants(wanted) or own_variants(node)
        needs: list[tuple[str, str, Conjunction, str | None]] = [
            (f"the property {show(key)}", "required", variant.value(key), key)
            for variant in variants
            if isinstance(variant, Object)
            for key in variant.required
        ]
        needs += [
            (f"item {index}", "minItems", variant.item(index), None)
            for variant in variants
            if isinstance(variant, Array)
            for index in range(min(variant.min_count, len(variant.prefix) + 1))
        ]
        blocked = next((need for need in needs if is_dead(need[2]) or not normaliser.variants(need[2])), None)
        if blocked is None:
            return Finding(
                next((name for name in _SUSPECTS if name in node.keywords), ""), node.path, _NO_VALUE
            )
        member, keyword, wanted, entry = blocked
        if wanted == (FALSE,):
            return Finding(keyword, node.path, f"asks for {member}, which the schema forbids", entry)
        for holder in (_holder(each, normaliser) for each in wanted):
            if holder.keywords.get("enum") == []:
                reason = f"asks for {member}, but `enum` at {holder.path} is empty"
                return Finding(keyword, node.path, reason, entry)
        if wanted in seen:
            reason = f"asks for {member} at every depth, so no answer could end"
            return Finding(keyword, node.path, reason, entry)
        seen.add(wanted)
    return Finding("", "#", _NO_VALUE)


def _holder(node: Node, normaliser: Normaliser) -> Node:
    """Past references that are only in the way."""
    for keyword, inner in in_place(node):
        is_cause = len(node.keywords) == 1 or not normaliser.variants(conjunction([inner]))
        if keyword == "$ref" and inner is not FALSE and is_cause:
            return _holder(inner, normaliser)
    return node
