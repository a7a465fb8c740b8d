"""Finds the values of an answer or of its tool calls: each one's path, its schema and the bytes that spell it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from thinkgate.grammar.constraints import Choice, Constraint, JsonSchema, Regex, ToolUse
from thinkgate.grammar.needs import branches_at, describe, description_of
from thinkgate.grammar.pattern_words import in_words
from thinkgate.grammar.tools import Call, CallParser, Content, find_call_format
from thinkgate.grammar.tools.formats import GEMMA_QUOTE, MARKUPS, PYTHON_LITERALS, CallFormat

Path = tuple[str | int, ...]

_JSON_TOKEN = re.compile(rb'("(?:[^"\\]++|\\.)*+")(\s*:)?|[][{},]|[^][{},\s"]+', re.DOTALL)
_QUOTE, _BARE_END = b'"', b",]}) \t\r\n<"
_AS_PYTHON = {spelled.encode(): literal.encode() for literal, spelled in PYTHON_LITERALS.items()}


@dataclass(frozen=True)
class Value:
    """A string, number, boolean or null. Under a regex or choices it is the whole answer."""

    path: Path
    start: int
    """This and `end` are offsets in the answer, inside any quotes."""
    end: int
    closers: bytes
    """The bytes that would end the value."""
    root: Any
    """The schema in which `path` starts."""
    call: int | None = None

    @property
    def pointer(self) -> str:
        return "".join(f"/{str(step).replace('~', '~0').replace('/', '~1')}" for step in self.path)

    def needs(self) -> tuple[str, str]:
        """What the schema asks of the value, and its description."""
        schemas = branches_at(self.root, self.path)
        return describe(schemas), description_of(schemas)


def values_of(constraint: Constraint | None, answer: bytes) -> Iterator[Value]:
    """In their order. Under a grammar or a structural tag there are none, since nothing tells values from layout."""
    match constraint:
        case JsonSchema(source):
            yield from _json_values(answer, json.loads(source))
        case Regex(pattern):
            anchored = f"^{pattern}$"
            yield Value((), 0, len(answer), b"", {"pattern": anchored if in_words(anchored) else pattern})
        case Choice(options):
            yield Value((), 0, len(answer), b"", {"enum": list(options)})
        case ToolUse():
            yield from _call_values(constraint, answer)


def _json_values(text: bytes, root: Any) -> Iterator[Value]:
    path: list[str | int] = []
    for found in _JSON_TOKEN.finditer(text):
        token = found[0]
        if found[2]:
            path[-1] = json.loads(found[1])
        elif token in (b"{", b"["):
            path.append("" if token == b"{" else 0)
        elif token in (b"}", b"]"):
            path.pop()
        elif token == b",":
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else ""
        elif found[1]:
            yield Value(tuple(path), found.start() + 1, found.end() - 1, _QUOTE, root)
        else:
            yield Value(tuple(path), found.start(), found.end(), _BARE_END, root)


def _call_values(use: ToolUse, answer: bytes) -> Iterator[Value]:
    parser, form, tools = CallParser(use), find_call_format(use.call_format), use.tools_by_name()
    events = parser.feed(answer) + parser.finish(cut=True)
    calls = [event for event in events if isinstance(event, Call)]
    position = sum(len(event.data) for event in events if isinstance(event, Content))
    if not calls and not parser.error:
        yield from values_of(use.answer, answer)
    for index, call in enumerate(calls):
        arguments, root = call.arguments.encode(), json.loads(tools[call.name].parameters)
        position = answer.find(call.name.encode(), position) + len(call.name.encode())
        start, previous = answer.find(arguments, position), Path()
        for value in _json_values(arguments, root):
            placed: Value | None
            if form.style == "json":
                placed = replace(value, start=start + value.start, end=start + value.end)
            elif not (placed := _respelled(form, answer, position, value, arguments, previous)):
                continue
            position, previous = placed.end, value.path
            yield replace(placed, call=index)


def _respelled(
    form: CallFormat, answer: bytes, position: int, value: Value, arguments: bytes, previous: Path
) -> Value | None:
    """Finds a value of the JSON `arguments` in a call of another style, after the value at `previous`."""
    markup = MARKUPS.get(form.style)
    shared = next((n for n, (a, b) in enumerate(zip(previous, value.path, strict=False)) if a != b), 0)
    for depth, key in enumerate(value.path[shared:], shared):
        if markup and not depth:
            flags = "|".join(map(re.escape, filter(None, (markup.string_begin, markup.value_begin))))
            head = re.escape(f"{markup.key_begin}{key}{markup.key_end}") + (
                rf"\s*(?:{flags})" if flags else ""
            )
        else:
            head = re.escape(key) + r'(?:"|<\|"\|>)?\s*[:=]' if isinstance(key, str) else ""
        if found := re.compile(head.encode()).search(answer, position):
            position = found.end()
    text = arguments[value.start : value.end]
    if value.closers != _QUOTE:
        options = [(b"", spelled, _BARE_END) for spelled in (text, _AS_PYTHON.get(text, text))]
    elif form.style == "gemma" or (markup and len(value.path) == 1):
        quote = GEMMA_QUOTE.encode() if form.style == "gemma" else b""
        options = [(quote, json.loads(b'"%s"' % text).encode(), b"<\n")]
    else:
        options = [(_QUOTE, text, _QUOTE)]
    places = [(answer.find(quote + text, position), quote, text, closers) for quote, text, closers in options]
    if not (places := [place for place in places if place[0] >= 0]):
        return None
    at, quote, text, closers = min(places)
    return replace(value, start=at + len(quote), end=at + len(quote + text), closers=closers)
