"""The grammar of an answer that may call tools, as an xgrammar structural tag.

It covers the whole answer and none of the reasoning, which is the gate's. It accepts a call as its very
first bytes, and after the last call nothing but one newline, so the reply ends there. Where the
arguments' schema would be, it has the `Tool` itself.
"""

from __future__ import annotations

import re
from typing import Any

from thinkgate.grammar.constraints import ConstraintError, Tool, ToolUse
from thinkgate.grammar.tools.formats import INDEX, NAME, CallFormat, find_call_format

Node = dict[str, Any]

# The formats write a name bare, so it must hold none of their punctuation.
_TOOL_NAME = re.compile(r'(?!\s)[^\x00-\x1f"\\<>(){}\[\]]+(?<!\s)')


def call_tag(use: ToolUse) -> Node:
    """Where `use.answer` may stand in place of calls, this is the calls alone; the compiler adds it."""
    form = find_call_format(use.call_format)
    triggers = form.triggers(tool.name for tool in use.tools)
    text = {"type": "any_text", "excludes": triggers}
    if use.choice == "none" or (use.choice == "auto" and not use.tools):
        body = text
    elif use.choice == "required" or use.answer is not None:
        body = _section(form, use)
    else:
        body = _sequence(text, _optional(_section(form, use)))
    return {"type": "structural_tag", "format": body}


def _section(form: CallFormat, use: ToolUse) -> Node:
    if not use.tools:
        raise ConstraintError("A tool call is required, but there are no tools; give at least one.")
    call = _either(*(_call(form, tool) for tool in use.tools_by_name().values()))
    # Some models end every call with a newline. It must not commit them to one more call.
    newline = "" if form.end else _optional("\n")
    parts: list[Node | str] = [form.begin, call]
    if use.parallel and form.separator is not None:
        parts.append({"type": "star", "content": _sequence(form.separator or newline, call)})
    return _sequence(*parts, form.end or newline)


def _call(form: CallFormat, tool: Tool) -> Node:
    if not _TOOL_NAME.fullmatch(tool.name):
        raise ConstraintError(
            f"The tool name {tool.name!r} cannot be written in a call; use letters, digits, '_', '-' and '.'."
        )
    arguments = {"type": "json_schema", "json_schema": tool, "style": form.style}
    return _sequence(_either(*(_head(head, tool.name) for head in form.heads)), arguments, form.tail)


def _head(head: str, name: str) -> Node:
    before, indexed, after = head.replace(NAME, name).partition(INDEX)
    return _sequence(before, {"type": "regex", "pattern": "[0-9]{1,6}"} if indexed else "", after)


def _node(part: Node | str) -> Node:
    return {"type": "const_string", "value": part} if isinstance(part, str) else part


def _sequence(*parts: Node | str) -> Node:
    elements = [_node(part) for part in parts if part] or [_node("")]
    return elements[0] if len(elements) == 1 else {"type": "sequence", "elements": elements}


def _either(*elements: Node) -> Node:
    return elements[0] if len(elements) == 1 else {"type": "or", "elements": list(elements)}


def _optional(part: Node | str) -> Node:
    return {"type": "optional", "content": _node(part)}
