"""Shows tools, earlier calls and their results to a model whose chat template cannot.

Such a template drops them without a word, or raises. Here they become ordinary turns, with the calls
written exactly as the grammar will ask for them.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from thinkgate.grammar.tools.formats import DESCRIBED, GEMMA_QUOTE, INDEX, MARKUPS, NAME, CallFormat, Markup

Message = dict[str, Any]

_TOOLS_VARIABLE = re.compile(r"""(?<!['"])\btools\b(?!['"])""")
_INSTRUCTIONS = """\
You can call tools. Each line below describes one, with the JSON schema of its arguments.

{tools}

To call a tool, write:
{example}

Its result comes in the next turn. If you need no tool, just answer."""


def present_tools(
    form: CallFormat, template: str, messages: Sequence[Message], tools: Sequence[dict[str, Any]] | None
) -> tuple[list[Message], list[dict[str, Any]] | None]:
    """The `messages` and `tools` to render `template` with. Both have OpenAI's shape, with text content."""
    if form is not DESCRIBED and _TOOLS_VARIABLE.search(template):
        return _with_call_ids(form, messages) if form.call_id else list(messages), list(tools or ()) or None
    turns = _as_plain_turns(form, messages)
    return _with_description(form, template, turns, tools) if tools else turns, None


def write_calls(form: CallFormat, calls: Iterable[tuple[str, Any]]) -> str:
    """A section of calls, each a name and its arguments, as the model would write it."""
    written = (
        form.heads[0].replace(INDEX, str(index)).replace(NAME, name)
        + _arguments(form.style, values)
        + form.tail
        for index, (name, values) in enumerate(calls)
    )
    return form.begin + ("\n" if form.separator is None else form.separator).join(written) + form.end


def _with_call_ids(form: CallFormat, messages: Sequence[Message]) -> list[Message]:
    ids: dict[Any, str] = {}
    turns, count = [], 0
    for message in messages:
        turn = dict(message)
        if turn.get("tool_calls"):
            turn["tool_calls"] = [dict(call) for call in turn["tool_calls"]]
            for call in turn["tool_calls"]:
                new = form.call_id.replace(INDEX, str(count)).replace(NAME, call["function"]["name"])
                ids[call.get("id")] = new
                call["id"], count = new, count + 1
        if turn.get("tool_call_id") in ids:
            turn["tool_call_id"] = ids[turn.get("tool_call_id")]
        turns.append(turn)
    return turns


def _as_plain_turns(form: CallFormat, messages: Sequence[Message]) -> list[Message]:
    turns: list[Message] = []
    after_result = False
    for message in messages:
        turn = {key: value for key, value in message.items() if key != "tool_calls"}
        text, is_result = message.get("content") or "", message["role"] == "tool"
        if message.get("tool_calls"):
            functions = (call["function"] for call in message["tool_calls"])
            calls = write_calls(form, ((f["name"], _decoded(f.get("arguments"))) for f in functions))
            turn["content"] = f"{text}\n{calls}" if text else calls
        elif is_result and form.result_role == "user":
            turn = {"role": "user", "content": f"<tool_response>\n{text}\n</tool_response>"}
        elif is_result:
            turn["role"] = form.result_role
        # Many templates insist that the user and the assistant take turns.
        if turns and (is_result or after_result) and turn["role"] == turns[-1]["role"] == "user":
            turns[-1]["content"] += "\n" + turn["content"]
        else:
            turns.append(turn)
        after_result = is_result
    return turns


def _with_description(
    form: CallFormat, template: str, turns: list[Message], tools: Sequence[dict[str, Any]]
) -> list[Message]:
    listing = "\n".join(_json(tool.get("function", tool)) for tool in tools)
    text = _INSTRUCTIONS.format(tools=listing, example=write_calls(form, [("tool_name", {"key": "value"})]))
    has_system_role = "system" in template and "System role not supported" not in template
    first, *rest = turns or [{"role": "system"}]
    if first["role"] == "system":
        first = {**first, "content": "\n\n".join(filter(None, [first.get("content"), text]))}
    elif has_system_role:
        first, rest = {"role": "system", "content": text}, turns
    else:
        first = {**first, "content": f"{text}\n\n{first.get('content') or ''}"}
    if form.tools_key:
        first[form.tools_key] = _json(list(tools))
    return [first, *rest]


def _decoded(arguments: Any) -> Any:
    """A client may send back a call that is not JSON, to have it corrected. It is shown as it came."""
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str | None) else arguments
    except (ValueError, RecursionError):
        return arguments


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _arguments(style: str, values: Any) -> str:
    if not isinstance(values, dict):
        return values if isinstance(values, str) else _json(values)
    if style in MARKUPS:
        return "".join(_marked_up(MARKUPS[style], key, value) for key, value in values.items())
    if style == "python":
        return ", ".join(f"{key}={_json(value)}" for key, value in values.items())
    return _gemma(values) if style == "gemma" else _json(values)


def _marked_up(markup: Markup, key: str, value: Any) -> str:
    is_string = isinstance(value, str)
    flag = (is_string and markup.string_begin) or markup.value_begin
    text = markup.padding + (value if is_string else _json(value)) + markup.padding
    return f"{markup.key_begin}{key}{markup.key_end}{flag}{text}{markup.value_end}\n"


def _gemma(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else _json(value)
