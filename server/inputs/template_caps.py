"""Puts a conversation in the shape that one chat template wants.

Templates differ, and the worst drop what they do not expect without a word. So each is asked, at start-up,
to render a few small conversations, and its capabilities are read from what comes out.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any

from thinkgate.reasoning.budget import EFFORT_BUDGETS
from thinkgate.server.errors import ApiError, Json

_EFFORTS = tuple(EFFORT_BUDGETS)
_SHORT_ID_LENGTH = 9
_USUAL_EFFORTS = ("low", "medium", "high")


@dataclass(frozen=True)
class TemplateCaps:
    has_system: bool
    has_later_system: bool
    arguments_as_text: bool
    several_calls: bool
    """In one message."""
    reasoning_beside_content: bool
    """In a message that also has calls."""
    needs_descriptions: bool
    needs_short_ids: bool
    """Of nine letters and digits, as Mistral's."""
    efforts: tuple[str, ...]
    """The values of `reasoning_effort` that it knows."""

    @classmethod
    def probe(cls, render: Callable[..., str], source: str) -> TemplateCaps:
        def shows(marks: str, *messages: Json, **variables: Any) -> bool:
            try:
                text = render(list(messages), **variables)
            except ApiError:
                return False
            return all(mark in text for mark in marks.split())

        user, answer = _turn("user", "Hello."), _turn("assistant", "Hello.")
        first, later = _turn("system", "Zq1"), _turn("system", "Zq2")
        as_text = not shows("Zq1", user, *_calling(["Zq1"], {"a": 1}))
        arguments = '{"a": 1}' if as_text else {"a": 1}
        beside = _calling(["Zq1"], arguments)
        beside[0] |= dict.fromkeys(("content", "reasoning_content", "thinking"), "Hm.")
        bare = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
        named = [name for name in _EFFORTS if name in _USUAL_EFFORTS or _quoted(name, source)]
        return cls(
            has_system=shows("Zq1", first, user),
            has_later_system=shows("Zq1 Zq2", first, user, answer, later, user),
            arguments_as_text=as_text,
            several_calls=shows("Zq1 Zq2", user, *_calling(["Zq1", "Zq2"], arguments)),
            reasoning_beside_content=shows("Zq1", user, *beside),
            needs_descriptions=not shows("", user, tools=[bare]),
            needs_short_ids=shows("Zq1", user, *_calling(["Zq1"], arguments))
            and not shows("Zq1", user, *_calling(["Zq1"], arguments, id_length=20)),
            efforts=tuple(
                name
                for name in named
                if "reasoning_effort" in source and shows("", user, reasoning_effort=name)
            ),
        )

    def nearest_effort(self, wanted: str) -> str | None:
        """Some thinking never becomes none."""
        known = [name for name in self.efforts if name != "none" or wanted == "none"]
        return min(known, key=lambda name: abs(_EFFORTS.index(name) - _EFFORTS.index(wanted)), default=None)

    def shape_system(self, messages: list[Json]) -> list[Json]:
        """One system message at most stands first. Where no other may follow, it takes theirs too."""
        if self.has_later_system:
            system = list(takewhile(lambda message: message["role"] == "system", messages))
            rest = messages[len(system) :]
        else:
            system = [message for message in messages if message["role"] == "system"]
            rest = [message for message in messages if message["role"] != "system"]
        if not system:
            return messages
        text = "\n\n".join(message["content"] for message in system if message["content"])
        if self.has_system:
            return [_turn("system", text), *rest]
        if rest and rest[0]["role"] == "user":
            return [rest[0] | {"content": f"{text}\n\n{rest[0]['content']}"}, *rest[1:]]
        return [_turn("user", text), *rest]

    def shape_calls(self, messages: list[Json]) -> list[Json]:
        shaped = [self._shape_message(message) for message in messages]
        return shaped if self.several_calls else list(_one_call_a_message(shaped))

    def shape_tools(self, tools: list[Json] | None) -> list[Json] | None:
        if not (tools and self.needs_descriptions):
            return tools
        return [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]

    def _shape_message(self, message: Json) -> Json:
        message = dict(message)
        reasoning = message.pop("reasoning", "")
        if "tool_call_id" in message:
            message["tool_call_id"] = self._shape_id(message["tool_call_id"])
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                call | {"id": self._shape_id(call["id"]), "function": self._shape_call(call["function"])}
                for call in calls
            ]
            if reasoning and message["content"] and not self.reasoning_beside_content:
                reasoning, message["content"] = f"{reasoning}\n\n{message['content']}", ""
        if reasoning:
            message |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), reasoning)
        return message

    def _shape_id(self, call_id: str) -> str:
        return (
            hashlib.sha256(call_id.encode()).hexdigest()[:_SHORT_ID_LENGTH]
            if self.needs_short_ids
            else call_id
        )

    def _shape_call(self, function: Json) -> Json:
        text = function["arguments"]
        if self.arguments_as_text:
            return function
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            value = None
        # A client may send a broken call back to have it corrected, and templates insist on a mapping.
        return function | {"arguments": value if isinstance(value, dict) else {"arguments": text}}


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
            yield (_turn("assistant", "") if index else run[-1]) | {"tool_calls": [call]}
            yield from answers[index]


def _turn(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def _calling(names: list[str], arguments: object, id_length: int = _SHORT_ID_LENGTH) -> list[Json]:
    calls: list[Json] = [
        {
            "id": str(index).zfill(id_length),
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        for index, name in enumerate(names)
    ]
    results = [_turn("tool", "Done.") | {"tool_call_id": call["id"]} for call in calls]
    return [_turn("assistant", "") | {"tool_calls": calls}, *results]


def _quoted(word: str, source: str) -> bool:
    return f'"{word}"' in source or f"'{word}'" in source
