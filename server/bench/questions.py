"""Reads a JSON Lines file of prompts with expected answers. Any bad line stops the run before it starts."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from thinkgate.server.bench.choices import Choices, label_of, read_choices, shared_readings, spellings
from thinkgate.server.bench.results import BenchError
from thinkgate.server.bench.scoring import as_number, is_right
from thinkgate.server.jsonl import Line, read_lines

_PROMPT_KEYS = ("messages", "prompt", "question", "problem", "input")
_EXPECTED_KEYS = ("expected", "answer", "target", "answerkey")
_SYSTEM_KEYS = ("system", "system_prompt")
_TEXT_KEYS = ("instruction", "context", "passage", "input")
"""Each goes before the question, in this order."""
_CHOICE_KEYS = ("choices", "options")
_SETTING_KEYS = ("schema", "extra_body")


@dataclass(frozen=True)
class Question:
    line: int
    messages: list[dict[str, Any]]
    expected: Any
    """With choices, the right one's label."""
    schema: dict[str, Any] | None = None
    extra_body: dict[str, Any] = field(default_factory=dict)
    choices: Choices = field(default_factory=dict)
    unread: tuple[str, ...] = ()
    """The line's keys that play no part."""

    def accepts(self, reply: str, key: str) -> bool:
        forms = spellings(self.choices, self.expected) if self.choices else [self.expected]
        return any(is_right(reply, form, key) for form in forms)


def read_questions(path: Path, instruction: str = "") -> list[Question]:
    """`instruction` is added to the last message of each."""
    questions, number = [], 0
    try:
        for line in read_lines(path):
            number = line.number
            questions.append(_question(line, instruction))
        multiple = [question for question in questions if question.choices]
        shared = shared_readings((question.choices, question.expected) for question in multiple)
        for index, question in enumerate(questions):
            if question.choices:
                number = question.line
                questions[index] = replace(
                    question, expected=label_of(question.choices, question.expected, shared)
                )
    except ValueError as error:
        raise BenchError(f"Line {number} of {path} {error}.") from None
    if not questions:
        raise BenchError(f'{path} holds no question; write {{"prompt": ..., "answer": ...}} on each line.')
    return questions


def _question(line: Line, instruction: str) -> Question:
    row = {key.strip().lower(): value for key, value in line.parse().items() if not _is_blank(value)}
    prompt, expected = _take(row, _PROMPT_KEYS, "prompt"), _take(row, _EXPECTED_KEYS, "expected answer")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (isinstance(messages, list) and messages and all(isinstance(each, dict) for each in messages)):
        raise ValueError("has a prompt that is neither text nor a list of messages")
    choices = read_choices(_take(row, _CHOICE_KEYS))
    before = [_text(row.pop(key)) for key in _TEXT_KEYS if key in row]
    after = ["\n".join(f"{label}. {_text(choice)}" for label, choice in choices.items()), instruction]
    messages[-1] = _surrounded(messages[-1], before, list(filter(None, after)))
    if system := _take(row, _SYSTEM_KEYS):
        has_own = messages[0].get("role") == "system"
        own = messages.pop(0) if has_own else {"role": "system", "content": ""}
        messages.insert(0, _surrounded(own, [_text(system)], []))
    for key in _SETTING_KEYS:
        if not isinstance(row.get(key), dict | None):
            raise ValueError(f"has a {key!r} that is not a JSON object")
    if isinstance(expected, float) and not math.isfinite(expected):
        raise ValueError(f"expects {expected}, which no answer can match; correct or remove it")
    if isinstance(expected, str):
        # GSM8K as published has the working first.
        expected = f"\n{expected}".rpartition("\n#### ")[2].strip()
    schema, extra_body = (row.pop(key, None) for key in _SETTING_KEYS)
    return Question(line.number, messages, expected, schema, extra_body or {}, choices, tuple(row))


def _surrounded(message: dict[str, Any], before: list[str], after: list[str]) -> dict[str, Any]:
    if not (before or after):
        return message
    if isinstance(content := message.get("content") or "", list):
        first, last = ([{"type": "text", "text": text} for text in texts] for texts in (before, after))
        return message | {"content": [*first, *content, *last]}
    return message | {"content": "\n\n".join(filter(None, [*before, _text(content), *after]))}


def _text(value: Any) -> str:
    """A list of texts is paragraphs, and any other value is shown as JSON."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _take(row: dict[str, Any], keys: Sequence[str], required: str = "") -> Any:
    """Removes the first of these keys from the row, and returns its value."""
    for key in keys:
        if key in row:
            return row.pop(key)
    if required:
        raise ValueError(f"has no {required}; give it one of the keys {', '.join(keys)}")
    return None


def answer_schema(questions: Sequence[Question], key: str) -> dict[str, Any]:
    """For questions that come with no schema: one key, of the type that their expected answers share."""
    values = [question.expected for question in questions if question.schema is None and not question.choices]
    if any(isinstance(value, dict | list) for value in values):
        raise BenchError("Some expected answers are objects or lists; give their --schema, or --no-schema.")
    kind = "string"
    if all(isinstance(value, bool) for value in values):
        kind = "boolean"
    elif all(as_number(value) is not None for value in values):
        kind = "number"
    return _record(key, {"type": kind})


def with_label_schema(question: Question, key: str) -> Question:
    """A question with choices and no schema must be answered with one of their labels."""
    if question.schema is not None or not question.choices:
        return question
    return replace(question, schema=_record(key, {"type": "string", "enum": list(question.choices)}))


def _record(key: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": {key: schema}, "required": [key], "additionalProperties": False}
