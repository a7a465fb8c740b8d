"""Shows the model what its answer is held to: the schema, the choices or the regex.

The text goes into a user's turn, because a system message would replace the template's own. It is placed so
that as much as possible of the prompt stays in the prefix cache.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from thinkgate.grammar.constraints import Choice, JsonSchema, Regex
from thinkgate.grammar.needs import FORMATS, branches, describe, quoted
from thinkgate.grammar.pattern_words import in_words
from thinkgate.server.errors import Json
from thinkgate.server.inputs.request import AnswerFormat, Conversation, ToolDefinition

_ANY_JSON = ('{"type": "object"}', "{}", "true")
_PATTERN = re.compile(r'"pattern": ("(?:[^"\\]|\\.){1,120}")')
_NULLABLE = re.compile(r'"type": (?:\[(?:"\w+", ){0,6})?"null"|"nullable": true')
_NULL_HINT = "Write null for a value that is not given, if the schema allows null there."
_FORMAT = re.compile(r'"format": "([a-z0-9-]+)"')
# Clients that quote a schema in their prompt often leave these out, or add them only to the one they send.
_BOILERPLATE = re.compile(
    r'"(?:title|\$schema)": "[^"]*"|"(?:object|required|additionalProperties)"(?:: false)?'
)
_JSON_START = re.compile(r'[{["]|(?:[-+.\deE]+|true|false|null)\Z')
_WORD = re.compile(r"\w+")
_MAX_KEYS = 24
_MAX_PATTERNS = 12
_SHORT_CHOICES = 200
"""Choices of up to this many characters are shown in any case, since a text may hold them by chance."""
_SLICE = 1 << 16  # A regex holds the GIL for as long as it runs.


def showings(conversation: Conversation, answer: AnswerFormat) -> Iterator[tuple[str, Conversation]]:
    """Each text that could be added, the fullest first, and the conversation with that text in it."""
    messages = conversation.messages
    prompts = [message["content"] for message in messages if message["role"] in ("system", "user")]
    notes = [
        " ".join(_legend(json.dumps(each.parameters, ensure_ascii=False))) for each in conversation.tools
    ]
    noted = replace(conversation, tools=tuple(map(_with_note, conversation.tools, notes)))
    for lines in _wordings(answer, prompts):
        if text := "\n".join(filter(None, lines)):
            yield text + "".join(notes), replace(noted, messages=_placed(messages, text, answer))
    if any(notes):
        yield "".join(notes), noted


def _with_note(tool: ToolDefinition, note: str) -> ToolDefinition:
    """The chat template shows a tool's parameters, so only what they mean is added, to its description."""
    return replace(tool, description=f"{tool.description or ''} {note}".lstrip()) if note else tool


def _legend(text: str) -> list[str]:
    """What the formats and the simple patterns in a schema's text mean."""
    formats = [name for name in dict.fromkeys(_FORMAT.findall(text)) if name in FORMATS]
    patterns = list(dict.fromkeys(_PATTERN.findall(text)))[:_MAX_PATTERNS]
    return [
        *(f'The format "{name}" means {FORMATS[name]}.' for name in formats),
        *(f"The pattern {each} means {words}." for each in patterns if (words := in_words(json.loads(each)))),
    ]


def _wordings(answer: AnswerFormat, prompts: list[str]) -> Iterator[list[str]]:
    purpose = "" if any(answer.description in prompt for prompt in prompts) else answer.description
    match answer.constraint:
        case JsonSchema(source):
            yield from _schema_wordings(source, purpose, prompts)
        case Choice(options):
            listed = json.dumps(options, ensure_ascii=False)
            if len(listed) <= _SHORT_CHOICES or not _is_held(" ".join(options), prompts):
                yield [f"Write your final answer as exactly one of these, without the quotes: {listed[1:-1]}"]
        case Regex(pattern) if not any(pattern in prompt for prompt in prompts):
            meaning = f"That means {words}." if (words := in_words(f"^{pattern}$")) else ""
            yield [
                f"Write your final answer as nothing but a text that matches this regex: {pattern}",
                meaning,
            ]


def _schema_wordings(text: str, purpose: str, prompts: list[str]) -> Iterator[list[str]]:
    if text in _ANY_JSON:
        if not any("json" in prompt.lower() for prompt in prompts):
            yield ["Write your final answer as JSON.", purpose]
        return
    legend = _legend(text)
    if _is_held(_BOILERPLATE.sub("", text), prompts):
        yield [purpose, *legend]
        return
    schema = json.loads(text)
    if _NULLABLE.search(text):
        legend.append(_NULL_HINT)
    yield ["Your final answer must be JSON that fits this schema.", purpose, text, *legend, _reminder(schema)]
    if outline := _outline(schema):
        yield ["Your final answer must be JSON with these fields.", *outline]


def _reminder(schema: Any) -> str:
    """Without this, a small model's likeliest answer is a copy of the schema."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not isinstance(properties, dict) or not 0 < len(properties) <= _MAX_KEYS:
        return "Give the values, not the schema."
    required = schema.get("required")
    are_required = isinstance(required, list) and all(key in required for key in properties)
    keys = ", ".join(map(quoted, properties))
    return f"Give the values, not the schema: an object with {'the keys' if are_required else 'keys from'} {keys}."


def _outline(schema: Any) -> list[str]:
    """The top-level fields, without their descriptions and their own fields."""
    tables = [
        each["properties"] for each in branches(schema, [schema]) if isinstance(each.get("properties"), dict)
    ]
    fields = {key: describe(branches(schema, [inner])) for table in tables for key, inner in table.items()}
    return [f"- {key}: {need or 'any value'}" for key, need in fields.items()]


def _is_held(text: str, prompts: list[str]) -> bool:
    """Whether one prompt has every word of `text`, in whatever order, layout and quotes."""
    words = _words(text)
    longest = max(words, key=len, default=None)
    return longest is not None and any(longest in prompt and words <= _words(prompt) for prompt in prompts)


def _words(text: str) -> set[str]:
    return {word for at in range(0, len(text), _SLICE) for word in _WORD.findall(text, at, at + _SLICE)}


def _placed(messages: list[Json], text: str, answer: AnswerFormat) -> list[Json]:
    at = _first_turn_under(messages, answer)
    if at is None:
        at = next((index for index, each in enumerate(messages) if each["role"] != "system"), len(messages))
        return [*messages[:at], {"role": "user", "content": text}, *messages[at:]]
    # The longer goes first: many documents then share a long schema, and many schemas a long document.
    own = messages[at]["content"]
    content = f"{text}\n\n{own}" if len(text) > len(own) else f"{own}\n\n{text}"
    return [*messages[:at], messages[at] | {"content": content}, *messages[at + 1 :]]


def _first_turn_under(messages: list[Json], answer: AnswerFormat) -> int | None:
    """The earliest user turn since which every answer has had this format. Earlier requests showed it there."""
    found, next_role = None, ""
    for at, message in reversed(list(enumerate(messages))):
        role = message["role"]
        if role == "user" and next_role != "user":
            found = at
        is_answer = role == "assistant" and not message.get("tool_calls")
        if is_answer and found is not None and not _has_format(message["content"].strip(), answer):
            break
        next_role = role
    return found


def _has_format(content: str, answer: AnswerFormat) -> bool:
    """A guess. A client's regex is never run here, so any single line passes for a match."""
    if isinstance(answer.constraint, Choice):
        return content.endswith(answer.constraint.options)
    if isinstance(answer.constraint, Regex):
        return "\n" not in content
    return content.endswith(("}", "]")) or _JSON_START.match(content) is not None
