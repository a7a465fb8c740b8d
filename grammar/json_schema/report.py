"""Sorts a schema's keywords by how they are enforced. A keyword is called masked only if it always is."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from thinkgate.grammar.json_schema.document import Document, Node
from thinkgate.grammar.json_schema.findings import Finding, Findings
from thinkgate.grammar.json_schema.normaliser import Normaliser

_NOTES = dict.fromkeys(("patternProperties", "propertyNames"), "the masks also keep a key from coming twice")


def findings(document: Document, normaliser: Normaliser) -> Findings:
    relaxed = dict(normaliser.relaxed)
    for (keyword, path), reason in normaliser.relaxed.items():
        if keyword == "if":
            relaxed |= {(branch, path): reason for branch in ("then", "else")}
    unmasked = _unmasked_subschemas(document.root, relaxed, normaliser.dropped) if relaxed else {}
    masked: list[Finding] = []
    checked = [Finding(*location, reason) for location, reason in normaliser.relaxed.items()]
    for found in document.asserted:
        if (found.keyword, found.path) in normaliser.relaxed:
            continue
        reason_here = relaxed.get((found.keyword, found.path)) or unmasked.get(found.path)
        (checked if reason_here else masked).append(
            Finding(found.keyword, found.path, reason_here or _NOTES.get(found.keyword))
        )
    return Findings(tuple(masked), tuple(checked), tuple(document.annotations))


def _unmasked_subschemas(
    root: Node, relaxed: dict[tuple[str, str], str], dropped: set[tuple[Node, str | None]]
) -> dict[str, str]:
    """The reason, by path, for each subschema that some way from the root reaches past a relaxed keyword."""
    reasons = {node: "its subschema multiplies too far" for node, keyword in dropped if keyword is None}
    for node in _under([root]):
        for keyword, value in node.keywords.items():
            # Branches that overlap are still masked one by one.
            if (keyword, node.path) in relaxed and (keyword != "oneOf" or (node, keyword) in dropped):
                for inner in _nodes_in(value):
                    reasons.setdefault(inner, f"it is under `{keyword}`, which is checked afterwards")
    by_path: dict[str, str] = {}
    seen: set[Node] = set()
    for start, reason in reasons.items():
        # The shared nodes for `true` and `false`, and those that rewrites made, have no path of their own.
        own = (node for node in _under([start], seen) if node.origin is None)
        by_path |= {node.path: reason for node in own if node is root or node.path != root.path}
    return by_path


def _under(waiting: list[Node], seen: set[Node] | None = None) -> Iterator[Node]:
    seen = set() if seen is None else seen
    for node in waiting:
        if node not in seen:
            seen.add(node)
            waiting += [inner for value in node.keywords.values() for inner in _nodes_in(value)]
            yield node


def _nodes_in(value: Any) -> list[Node]:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return [item for item in inner if isinstance(item, Node)]
