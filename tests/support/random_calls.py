"""One round of fuzzing for the tool call parser.

Random calls must parse to what was written. Damaged ones must raise nothing, and parse the same however
their bytes are cut.
"""

from __future__ import annotations

import json
import random
from typing import Any

from thinkgate.grammar.constraints import JsonSchema, Tool, ToolUse
from thinkgate.grammar.tools import (
    CALL_FORMATS,
    ArgumentsDelta,
    Call,
    CallFormat,
    CallParser,
    Content,
    IncrementalCallParser,
)
from thinkgate.grammar.tools.formats import GEMMA_QUOTE, MARKUPS
from thinkgate.server.inputs.tool_prompt import write_calls

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_ANSWERS = (None, None, JsonSchema("{}"))
_SCRAPS = (*'"\\{}[]()<>,:= \n\té😀\u2028a1', "null", "true", "</", "<|", "\\u0041", "</think>")


def _text(rng: random.Random, form: CallFormat) -> str:
    """Anything but the one mark that ends a bare string, which no string in that format can hold."""
    markup = MARKUPS.get(form.style)
    terminator = markup.value_end if markup else GEMMA_QUOTE
    tags = (form.opener, form.tail, form.end, terminator[:-1] + "?", markup.key_begin if markup else "")
    return "".join(rng.choices(_SCRAPS + tags, k=rng.randrange(8))).replace(terminator, "?")


def _value(rng: random.Random, form: CallFormat, depth: int) -> Any:
    kind = rng.randrange(5 if depth < 3 else 3)
    if kind < 3:
        return _text(rng, form) if kind else rng.choice([None, True, False, -7, 10**25, 0.5, -1e-9])
    inner = [_value(rng, form, depth + 1) for _ in range(rng.randrange(4))]
    return inner if kind == 3 else {f"k{n}": value for n, value in enumerate(inner)}


def _parse(use: ToolUse, data: bytes, rng: random.Random | None, cut: bool) -> tuple[bytes, list[Call], bool]:
    parser, events, at = (IncrementalCallParser if rng else CallParser)(use), [], 0
    while at < len(data):
        size = rng.choice([1, 1, 2, 3, 7, 40]) if rng else len(data)
        events += parser.feed(data[at : at + size])
        at += size
    events += parser.finish(cut)
    streamed = ""
    for event in events if rng else ():
        assert not isinstance(event, Call) or event.arguments == streamed, (event, streamed)
        streamed = streamed + event.text if isinstance(event, ArgumentsDelta) else ""
    content = b"".join(event.data for event in events if isinstance(event, Content))
    return content, [event for event in events if isinstance(event, Call)], parser.error is not None


def _damage(rng: random.Random, data: bytes) -> bytes:
    start, source = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
    patches = [b"", rng.randbytes(1), rng.choice(_SCRAPS).encode(), data[source : source + rng.randrange(40)]]
    return data[:start] + rng.choice(patches) + data[start + rng.choice([0, 1, 5, 30, len(data)]) :]


def fuzz_once(seed: int) -> None:
    rng = random.Random(seed)
    form = rng.choice(CALL_FORMATS)
    calls, tools = [], []
    for name in rng.sample(["f", "f_2", "f.g-h"], 1 if form.separator is None else rng.randint(1, 3)):
        values = {f"key{n}": _value(rng, form, 0) for n in range(rng.randrange(4))}
        properties = {key: {"type": _TYPES.get(type(value), "null")} for key, value in values.items()}
        calls.append((name, values))
        tools.append(Tool(name, json.dumps({"type": "object", "properties": properties})))
    use = ToolUse(form.name, tuple(tools), rng.choice(["auto", "required"]), answer=rng.choice(_ANSWERS))
    preamble = rng.choice([b"", b"a < b {"]) if use.choice == "auto" and use.answer is None else b""
    data = preamble + write_calls(form, calls).encode()
    content, found, error = _parse(use, data, rng, cut=False)
    assert (content, error) == (preamble, False), seed
    assert [(call.name, json.loads(call.arguments)) for call in found] == calls, seed
    for _ in range(3):
        data, cut = _damage(rng, data), rng.random() < 0.5
        assert _parse(use, data, rng, cut) == _parse(use, data, None, cut), seed
