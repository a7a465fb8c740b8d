"""Writes and follows JSON pointers, in the form that a schema's references have."""

from __future__ import annotations

from typing import Any
from urllib.parse import quote, unquote


def pointer(path: str, *steps: str | int) -> str:
    return path + "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in steps)


def escaped(reference: str, root: Any) -> str:
    """Go names a generic type's definition with slashes, and does not escape them in a reference. This does."""
    start, _, rest = reference.partition("/")
    keyword, _, name = rest.partition("/")
    table = root.get(keyword) if start == "#" and isinstance(root, dict) else None
    if keyword not in ("$defs", "definitions") or not isinstance(table, dict) or name not in table:
        return reference
    if _follow(reference, root) is not None:
        return reference
    return quote(pointer("#", keyword, name), "#/$~", errors="replace")


def resolve_pointer(reference: str, root: Any) -> Any:
    """What a reference such as `#/$defs/a` names in `root`. None for any other kind of reference."""
    is_pointer = reference == "#" or reference.startswith("#/")
    return _follow(escaped(reference, root), root) if is_pointer else None


def _follow(reference: str, root: Any) -> Any:
    node = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(key) if isinstance(node, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return node
