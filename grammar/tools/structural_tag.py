"""The grammar of an answer that may call tools, as an xgrammar structural tag.

It covers the whole answer and none of the reasoning, which is the gate's. It accepts a call as its very
first bytes, and after the last call nothing but one newline, so the reply ends there.
"""

from __future__ import annotations

import json
import re
from typing import Any

from thinkgate.grammar.constraints import ConstraintError, Tool, ToolUse
from thinkgate.grammar.tools.argument_types import Schema, branches, declared, parameters_of
from thinkgate.grammar.tools.formats import INDEX, NAME, CallFormat, find_call_format

Node = dict[str, Any]

_MAX_WHITESPACE = 8
# The formats write a name bare, so it must hold none of their punctuation.
_TOOL_NAME = re.compile(r'(?!\s)[^\x00-\x1f"\\<>(){}\[\]]+(?<!\s)')
_SAYS_ITS_TYPE = ("type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const")
_UNPORTABLE_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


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
    schema = _object_schema(tool)
    if form.style == "python":
        arguments = _either(*(_keywords(branch, schema) for branch in branches(schema, schema) or [{}]))
    else:
        arguments = _json(schema, form.style)
    return _sequence(_either(*(_head(head, tool.name) for head in form.heads)), arguments, form.tail)


def _head(head: str, name: str) -> Node:
    before, indexed, after = head.replace(NAME, name).partition(INDEX)
    return _sequence(before, {"type": "regex", "pattern": "[0-9]{1,6}"} if indexed else "", after)


def _object_schema(tool: Tool) -> Schema:
    """Arguments are an object, whether or not their schema says so."""
    schema = parameters_of(tool)
    schema = {} if schema is True else schema
    kind = schema.get("type", "object") if isinstance(schema, dict) else schema
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise ConstraintError(
            f"The parameters of the tool {tool.name!r} must be a schema of type 'object', not {kind!r}."
        )
    if isinstance(kind, list) or not any(keyword in schema for keyword in _SAYS_ITS_TYPE):
        return {**schema, "type": "object"}
    return dict(schema)


def _keywords(schema: Schema, root: Schema) -> Node:
    """`a=1, b="x"`, for which xgrammar has no style. Rules that span arguments are left to final validation."""
    required = schema.get("required")
    required = required if isinstance(required, list) else []
    extra = schema.get("additionalProperties", False)
    properties = {key: value for key, value in declared(schema).items() if value is not False}
    properties |= {key: extra or True for key in required if isinstance(key, str) and key not in properties}
    if not properties and extra:
        one = _sequence({"type": "regex", "pattern": "[A-Za-z_][A-Za-z0-9_]*="}, _value(extra, root))
        return _optional(_sequence(one, {"type": "star", "content": _sequence(", ", one)}))
    some: list[Node] = []  # One or more of the arguments so far, in order.
    may_be_empty = True
    for key, value in properties.items():
        first = _sequence(f"{key}=", _value(value, root))
        later = _sequence(", ", first) if key in required else _optional(_sequence(", ", first))
        if not some:
            some = [first]
        elif may_be_empty:
            some = [_either(_sequence(*some, later), first)]
        else:
            some.append(later)
        may_be_empty = may_be_empty and key not in required
    return _optional(_sequence(*some)) if some and may_be_empty else _sequence(*some)


def _value(schema: Any, root: Schema) -> Node:
    """One argument's schema, made to stand alone."""
    if isinstance(schema, dict) and '"$ref"' in json.dumps(schema):
        schema = {**schema, **{key: root[key] for key in ("$defs", "definitions") if key in root}}
    return _json(True if _UNPORTABLE_REFERENCE.search(json.dumps(schema)) else schema, "json")


def _json(schema: Any, style: str) -> Node:
    return {
        "type": "json_schema",
        "json_schema": schema,
        "style": style,
        "max_whitespace_cnt": _MAX_WHITESPACE,
    }


def _node(part: Node | str) -> Node:
    return {"type": "const_string", "value": part} if isinstance(part, str) else part


def _sequence(*parts: Node | str) -> Node:
    elements = [_node(part) for part in parts if part] or [_node("")]
    return elements[0] if len(elements) == 1 else {"type": "sequence", "elements": elements}


def _either(*elements: Node) -> Node:
    return elements[0] if len(elements) == 1 else {"type": "or", "elements": list(elements)}


def _optional(part: Node | str) -> Node:
    return {"type": "optional", "content": _node(part)}
