"""Finds the keyword to name when a schema has no finite instance."""

from __future__ import annotations

from collections.abc import Callable

from thinkgate.grammar.json_schema.assertions import own_shapes
from thinkgate.grammar.json_schema.document import FALSE, Node, in_place
from thinkgate.grammar.json_schema.findings import Finding, show
from thinkgate.grammar.json_schema.normal_form import Array, Goal, Object, goal
from thinkgate.grammar.json_schema.normaliser import Normaliser

_SUSPECTS = (
    *("enum", "const", "not", "oneOf", "allOf", "anyOf", "if", "pattern", "format", "multipleOf", "minimum"),
    *("exclusiveMinimum", "minLength", "minItems", "contains", "minProperties", "required", "$ref", "type"),
)
_NO_VALUE = "leaves no value that fits the schema"


def why_empty(root: Goal, normaliser: Normaliser, is_dead: Callable[[Goal], bool]) -> Finding:
    """Follows required members down to the subschema that nothing fits."""
    wanted, seen = root, {root}
    while wanted and wanted != (FALSE,):
        node = _holder(wanted[0], normaliser)
        shapes = normaliser.shapes(wanted) or own_shapes(node)
        needs = [
            (f"the property {show(key)}", "required", shape.value(key))
            for shape in shapes
            if isinstance(shape, Object)
            for key in shape.required
        ]
        needs += [
            (f"item {index}", "minItems", shape.item(index))
            for shape in shapes
            if isinstance(shape, Array)
            for index in range(min(shape.least, len(shape.prefix) + 1))
        ]
        blocked = next((need for need in needs if is_dead(need[2]) or not normaliser.shapes(need[2])), None)
        if blocked is None:
            return Finding(
                next((name for name in _SUSPECTS if name in node.keywords), ""), node.path, _NO_VALUE
            )
        member, keyword, wanted = blocked
        if wanted == (FALSE,):
            return Finding(keyword, node.path, f"asks for {member}, which the schema forbids")
        if wanted in seen:
            return Finding(keyword, node.path, f"asks for {member} at every depth, so no answer could end")
        seen.add(wanted)
    return Finding("", "#", _NO_VALUE)


def _holder(node: Node, normaliser: Normaliser) -> Node:
    """Past references that are only in the way."""
    for keyword, inner in in_place(node):
        is_cause = len(node.keywords) == 1 or not normaliser.shapes(goal([inner]))
        if keyword == "$ref" and inner is not FALSE and is_cause:
            return _holder(inner, normaliser)
    return node
