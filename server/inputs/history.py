"""Puts a conversation's messages in the shape that one chat template wants.

Nothing moves towards the front, so a conversation that grows keeps its prefix in the cache.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import groupby, pairwise, takewhile
from typing import Any

from thinkgate.server.errors import Json
from thinkgate.server.inputs.template_caps import REASONING_KEYS, SHORT_ID_LENGTH, TemplateCaps, turn

_SURROGATE = re.compile("[\ud800-\udfff]")
# Parsing holds the GIL, so arguments with more values than any model writes are shown as their text.
_MAX_ARGUMENT_VALUES = 100_000


def with_decoded_arguments(message: Json) -> Json:
    if not message.get("tool_calls"):
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": _decoded(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def _decoded(text: str) -> Any:
    """A client may send a broken call back to have it corrected. That stays text."""
    if text.count(",") > _MAX_ARGUMENT_VALUES:
        return text
    try:
        value = json.loads(text)
        # An escape may be half of a surrogate pair, which no tokenizer takes.
        whole, halves = _SURROGATE.subn("\ufffd", json.dumps(value, ensure_ascii=False))
        value = json.loads(whole) if halves else value
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, dict) else text


def in_call_order(messages: list[Json]) -> list[Json]:
    """Most templates show no ids, so a result's place is all that ties it to its call."""
    ordered: list[Json] = []
    places: dict[str, int] = {}
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if not are_results:
            places = {call["id"]: place for place, call in enumerate(run[-1].get("tool_calls") or ())}
        elif all(result.get("tool_call_id") in places for result in run):
            run.sort(key=lambda result: places[result["tool_call_id"]])
        ordered += run
    return ordered


def shape_system(caps: TemplateCaps, messages: list[Json]) -> list[Json]:
    """The leading system messages become one. A later one that the template cannot show joins a neighbour."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = messages[len(leading) :]
    if not caps.has_later_system:
        rest = _without_system(rest)
    if not leading:
        return rest
    text = _joined(leading)
    if caps.has_system and not (caps.needs_user and not rest):
        extras = {key: value for message in leading for key, value in message.items() if key != "name"}
        return [extras | turn("system", text), *rest]
    if rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": f"{text}\n\n{rest[0]['content']}"}, *rest[1:]]
    return [turn("user", text), *rest]


def _without_system(messages: list[Json]) -> list[Json]:
    """A system message is added to the turn before it, or after an assistant's turn, it starts the user's."""
    groups: list[list[Json]] = []
    for message in messages:
        first = groups[-1][0]["role"] if groups else "assistant"
        if (message["role"] == "system" and first != "assistant") or (first, message["role"]) == (
            "system",
            "user",
        ):
            groups[-1].append(message)
        else:
            groups.append([message])
    merged = (group[0] | {"content": _joined(group)} for group in groups)
    return [message | {"role": "user"} if message["role"] == "system" else message for message in merged]


def would_lose_text(caps: TemplateCaps, messages: list[Json], has_tools: bool) -> bool:
    """Whether the template would drop part of an irregular history without objecting, unless it alternates."""
    turns = [message for message in messages if message["role"] != "system"]
    has_user = any(message["role"] == "user" for message in turns)
    if has_tools and caps.tools_need_user and (not has_user or turns[0].get("tool_calls")):
        return True
    return (
        caps.shows_calls
        and not caps.shows_lone_results
        and any(
            message["role"] == "tool" and not (before["role"] == "tool" or before.get("tool_calls"))
            for before, message in pairwise([turn("system", ""), *turns])
        )
    )


def alternate(messages: list[Json]) -> list[Json]:
    """For a template that objects to a history: the user speaks first, and then the two take turns."""
    groups: list[list[Json]] = []
    for message in messages:
        last = groups[-1][-1] if groups else turn("system", "")
        speaker, calling = groups[-1][0]["role"] if groups else "system", bool(last.get("tool_calls"))
        if message["role"] == "tool" and not (calling or speaker == "tool"):
            message = turn("user", message["content"])
        role = message["role"]
        if role == "assistant" and not (
            message["content"] or message.get("tool_calls") or message is messages[-1]
        ):
            continue
        if role == "assistant" and speaker == "system":
            groups.append([turn("user", "")])
        if (role == "user" and speaker in ("user", "tool")) or (
            role == speaker == "assistant" and not calling
        ):
            groups[-1].append(message)
        else:
            groups.append([message])
    turns = [group[0] | group[-1] | turn(group[0]["role"], _joined(group)) for group in groups]
    return turns if turns[-1]["role"] != "system" else [*turns[:-1], turn("user", turns[-1]["content"])]


def shape_calls(caps: TemplateCaps, messages: list[Json]) -> list[Json]:
    shaped = [each for message in messages for each in _shape_message(caps, dict(message))]
    return shaped if caps.several_calls else list(_one_call_a_message(shaped))


def _shape_message(caps: TemplateCaps, message: Json) -> Iterator[Json]:
    reasoning = message.pop("reasoning", "")
    if "tool_call_id" in message:
        message["tool_call_id"] = _shape_id(caps, message["tool_call_id"])
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_shape_call(caps, call) for call in calls]
        if message["content"] and not caps.content_beside_calls:
            yield turn("assistant", message["content"])
            message["content"] = ""
        if reasoning and message["content"] and not caps.reasoning_beside_content:
            reasoning, message["content"] = f"{reasoning}\n\n{message['content']}", ""
    yield message | dict.fromkeys(REASONING_KEYS if reasoning else (), reasoning)


def _shape_id(caps: TemplateCaps, call_id: str) -> str:
    return hashlib.sha256(call_id.encode()).hexdigest()[:SHORT_ID_LENGTH] if caps.needs_short_ids else call_id


def _shape_call(caps: TemplateCaps, call: Json) -> Json:
    function = call["function"]
    if not (caps.arguments_as_text or isinstance(function["arguments"], dict)):
        # Templates insist on a mapping, for a broken call too.
        function = function | {"arguments": {"arguments": function["arguments"]}}
    return call | {"id": _shape_id(caps, call["id"]), "function": function}


def _one_call_a_message(messages: list[Json]) -> Iterator[Json]:
    """Each call is followed by its own result."""
    runs = [list(run) for _, run in groupby(messages, lambda message: message["role"] == "tool")]
    for run, results in zip(runs, [*runs[1:], []], strict=True):
        yield from run[:-1]
        calls = run[-1].get("tool_calls", ()) if run else ()
        if len(calls) < 2:
            yield from run[-1:]
            continue
        indices = {call["id"]: index for index, call in enumerate(calls)}
        answers: list[list[Json]] = [[] for _ in calls]
        for index, result in enumerate(results):
            answers[indices.get(result.get("tool_call_id"), min(index, len(calls) - 1))].append(result)
        results.clear()
        for index, call in enumerate(calls):
            yield (turn("assistant", "") if index else run[-1]) | {"tool_calls": [call]}
            yield from answers[index]


def _joined(messages: list[Json]) -> str:
    return "\n\n".join(message["content"] for message in messages if message["content"])
