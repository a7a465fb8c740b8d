"""Writes and follows JSON pointers, in the form that a schema's references have."""

from __future__ import annotations

from typing import Any
from urllib.parse import unquote


def pointer(path: str, *steps: str | int) -> str:
    return path + "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in steps)


def resolve_pointer(reference: str, root: Any) -> Any:
    """What a reference such as `#/$defs/a` names in `root`. None for any other kind of reference."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    node = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(key) if isinstance(node, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return node
