"""Reads a JSON Lines file of prompts with expected answers. Any bad line stops the run before it starts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from thinkgate.server.bench.results import BenchError
from thinkgate.server.bench.scoring import as_number
from thinkgate.server.jsonl import Line, read_lines

_PROMPT_KEYS = ("messages", "prompt", "question", "problem", "input")
_EXPECTED_KEYS = ("expected", "answer", "target")


@dataclass(frozen=True)
class Question:
    line: int
    messages: list[dict[str, Any]]
    expected: Any
    schema: dict[str, Any] | None = None
    extra_body: dict[str, Any] = field(default_factory=dict)


def read_questions(path: Path, instruction: str = "") -> list[Question]:
    """`instruction` is added to the last message of each."""
    questions = []
    for line in read_lines(path):
        try:
            questions.append(_question(line, instruction))
        except ValueError as error:
            raise BenchError(f"Line {line.number} of {path} {error}.") from None
    if not questions:
        raise BenchError(f'{path} holds no question; write {{"prompt": ..., "answer": ...}} on each line.')
    return questions


def _question(line: Line, instruction: str) -> Question:
    row = {key.strip().lower(): value for key, value in line.parse().items()}
    prompt, expected = _first(row, _PROMPT_KEYS, "prompt"), _first(row, _EXPECTED_KEYS, "expected answer")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (isinstance(messages, list) and messages and all(isinstance(each, dict) for each in messages)):
        raise ValueError("has a prompt that is neither text nor a list of messages")
    if instruction:
        content = messages[-1].get("content") or ""
        parts = isinstance(content, list)
        content = (
            [*content, {"type": "text", "text": instruction}] if parts else f"{content}\n\n{instruction}"
        )
        messages[-1] = messages[-1] | {"content": content}
    for key in ("schema", "extra_body"):
        if not isinstance(row.get(key), dict | None):
            raise ValueError(f"has a {key!r} that is not a JSON object")
    if isinstance(expected, float) and not math.isfinite(expected):
        raise ValueError(f"expects {expected}, which no answer can match; correct or remove it")
    if isinstance(expected, str):
        # GSM8K as published has the working first.
        expected = f"\n{expected}".rpartition("\n#### ")[2].strip()
    return Question(line.number, messages, expected, row.get("schema"), row.get("extra_body") or {})


def _first(row: dict[str, Any], keys: Sequence[str], what: str) -> Any:
    for key in keys:
        value = row.get(key)
        if value is not None and (not isinstance(value, str) or value.strip()):
            return value
    raise ValueError(f"has no {what}; give it one of the keys {', '.join(keys)}")


def answer_schema(questions: Sequence[Question], key: str) -> dict[str, Any]:
    """For questions that come with no schema: one key, of the type that their expected answers share."""
    values = [question.expected for question in questions if question.schema is None]
    if any(isinstance(value, dict | list) for value in values):
        raise BenchError("Some expected answers are objects or lists; give their --schema, or --no-schema.")
    kind = "string"
    if all(isinstance(value, bool) for value in values):
        kind = "boolean"
    elif all(as_number(value) is not None for value in values):
        kind = "number"
    return {
        "type": "object",
        "properties": {key: {"type": kind}},
        "required": [key],
        "additionalProperties": False,
    }
