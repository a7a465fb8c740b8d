"""Shows tools, earlier calls and their results to a model whose chat template cannot.

Such a template drops some or all of them without a word, or raises. What it drops becomes ordinary turns,
with the calls written exactly as the grammar will ask for them.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from thinkgate.grammar.tools.formats import GEMMA_QUOTE, INDEX, MARKUPS, NAME, CallFormat, Markup
from thinkgate.server.errors import Json
from thinkgate.server.inputs.template_caps import TemplateCaps
from thinkgate.server.inputs.tool_schemas import SchemaInliner

_RESULT = "<tool_response>\n{}\n</tool_response>"
_INSTRUCTIONS = """\
You can call tools. Each line below describes one, with the JSON schema of its arguments.

{tools}

To call a tool, write:
{example}

Its result comes in the next turn. If you need no tool, just answer."""


def present_tools(
    caps: TemplateCaps, form: CallFormat, messages: list[Json], tools: list[Json]
) -> tuple[list[Json], list[Json] | None]:
    """The `messages` and `tools` to render with. Arguments are decoded, unless the template shows them as text."""
    if not caps.shows_tools:
        role = form.result_role if caps.has_result_role else "user"
        turns = _with_plain_results([_with_calls_in_content(form, message) for message in messages], role)
        return _with_description(form, turns, tools) if tools else turns, None
    if not caps.shows_calls:
        messages = [_with_calls_in_content(form, message) for message in messages]
    if not caps.shows_results:
        messages = _with_plain_results(messages, "user")
    return _with_call_ids(form, messages) if form.call_id else messages, _shape_tools(caps, tools) or None


def _shape_tools(caps: TemplateCaps, tools: list[Json]) -> list[Json]:
    functions = [tool["function"] for tool in tools]
    if caps.needs_descriptions:
        functions = [{"description": ""} | function for function in functions]
    if caps.paraphrases_schemas:
        inliner = SchemaInliner(caps.needs_text_defaults)
        functions = [each | {"parameters": inliner.inline(each["parameters"])} for each in functions]
    return [{"type": "function", "function": function} for function in functions]


def write_calls(form: CallFormat, calls: Iterable[tuple[str, Any]]) -> str:
    """A section of calls, each a name and its arguments, as the model would write it."""
    written = (
        form.heads[0].replace(INDEX, str(index)).replace(NAME, name)
        + _arguments(form.style, values)
        + form.tail
        for index, (name, values) in enumerate(calls)
    )
    return form.begin + ("\n" if form.separator is None else form.separator).join(written) + form.end


def _with_call_ids(form: CallFormat, messages: list[Json]) -> list[Json]:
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


def _with_calls_in_content(form: CallFormat, message: Json) -> Json:
    turn = {key: value for key, value in message.items() if key != "tool_calls"}
    if message.get("tool_calls"):
        functions = (call["function"] for call in message["tool_calls"])
        calls = write_calls(form, ((function["name"], function["arguments"]) for function in functions))
        turn["content"] = f"{turn['content']}\n{calls}" if turn["content"] else calls
    return turn


def _with_plain_results(messages: list[Json], role: str) -> list[Json]:
    if role != "user":
        return [message | {"role": role} if message["role"] == "tool" else message for message in messages]
    # Many templates insist that the user and the assistant take turns, so results join the turns around them.
    turns: list[Json] = []
    for from_user, group in groupby(messages, lambda message: message["role"] in ("user", "tool")):
        run = list(group)
        if from_user and any(message["role"] == "tool" for message in run):
            texts = (_RESULT.format(m["content"]) if m["role"] == "tool" else m["content"] for m in run)
            run = [{"role": "user", "content": "\n".join(texts)}]
        turns += run
    return turns


def _with_description(form: CallFormat, turns: list[Json], tools: list[Json]) -> list[Json]:
    """As one more of the leading system messages."""
    listing = "\n".join(_json(tool["function"]) for tool in tools)
    text = _INSTRUCTIONS.format(tools=listing, example=write_calls(form, [("tool_name", {"key": "value"})]))
    described = {"role": "system", "content": text} | (
        {form.tools_key: _json(tools)} if form.tools_key else {}
    )
    at = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    return [*turns[:at], described, *turns[at:]]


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
