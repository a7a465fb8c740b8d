"""Checks an answer against its constraint as the client sent it. Runs in a worker process."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from thinkgate.grammar.constraints import (
    Choice,
    Constraint,
    JsonSchema,
    Regex,
    StructuralTag,
    ToolUse,
    Violation,
    blame_tools,
)
from thinkgate.grammar.frontend.lowering import lower
from thinkgate.grammar.frontend.text_constraints import whole_pattern
from thinkgate.grammar.frontend.tool_schema import read_tool
from thinkgate.grammar.ir.emit import to_lark
from thinkgate.grammar.ir.emptiness import captures
from thinkgate.grammar.json_schema.document import Document, load
from thinkgate.grammar.json_schema.findings import show
from thinkgate.grammar.tools import (
    ArgumentsDelta,
    Call,
    CallParser,
    CallStart,
    Content,
    IncrementalCallParser,
)
from thinkgate.grammar.validation.json_schema import Validator
from thinkgate.grammar.vocabulary import TokenizerInfo

AnswerValidator = Callable[[str], str | None]
"""Says what is wrong with an answer, as a clause, or None."""


def answer_validator(constraint: Constraint, tokenizer_info: TokenizerInfo) -> AnswerValidator:
    match constraint:
        case JsonSchema(source):
            return Validator(Document(load(source))).violation
        case Regex(source) if not whole_pattern(source).narrow.exact:
            matches = whole_pattern(source).matches
            return lambda answer: None if matches(answer) else f"it does not match {show(source)}"
        case Choice(options):
            return lambda answer: None if answer in options else f"{show(answer)} is not one of the choices"
        case StructuralTag():
            return _tag_validator(constraint, tokenizer_info)
        case ToolUse():
            return CallsValidator(constraint, tokenizer_info)
    # The masks are the grammar itself. Matching again could only backtrack for ever.
    return lambda answer: None


def _tag_validator(tag: StructuralTag, tokenizer_info: TokenizerInfo) -> AnswerValidator:
    """Parses the answer once more, to learn which parts of it stand for which schema."""
    lowered, validators = lower(tag, tokenizer_info), {}
    for index, (rule, document) in enumerate(lowered.embedded.items()):
        rule.capture = str(index)
        validators[rule.capture] = Validator(document)
    lark = to_lark(lowered.start)

    def violation(answer: str) -> str | None:
        found = captures(lark, answer.encode()) if validators else []
        if found is None:
            return "it does not fit the structural tag"
        # Where alternatives overlap, a text is captured for each. It must pass all: any may be the one taken.
        violations = (
            validators[name].violation(value.decode()) for name, value in found if name in validators
        )
        return next(filter(None, violations), None)

    return violation


class CallsValidator:
    """The `AnswerValidator` of a request with tools."""

    def __init__(self, use: ToolUse, tokenizer_info: TokenizerInfo) -> None:
        self._use, self._tokenizer_info = use, tokenizer_info
        self._plain = answer_validator(use.answer, tokenizer_info) if use.answer is not None else None
        self._arguments: dict[str, Validator] = {}

    def __call__(self, answer: str) -> str | None:
        parser = CallParser(self._use)
        events = parser.feed(answer.encode()) + parser.finish()
        if parser.error:
            return blame_tools(Violation(parser.error))
        if calls := [event for event in events if isinstance(event, Call)]:
            return self._first_violation(calls)
        if self._use.choice == "required" and self._use.tools:
            return blame_tools(Violation("it calls no tool"))
        content = b"".join(event.data for event in events if isinstance(event, Content))
        return self._plain(content.decode()) if self._plain else None

    def cut_violation(self, answer: bytes) -> str | None:
        """Checks every call whose arguments are whole. A stream shows them even if the closing tag is cut."""
        parser = IncrementalCallParser(self._use)
        started: list[tuple[str, list[str]]] = []
        for event in parser.feed(answer) + parser.finish(cut=True):
            if isinstance(event, CallStart):
                started.append((event.name, []))
            elif isinstance(event, ArgumentsDelta):
                started[-1][1].append(event.text)
        calls = [Call(name, "".join(pieces)) for name, pieces in started]
        if calls and parser.error and not _is_json(calls[-1].arguments):
            calls.pop()
        return self._first_violation(calls)

    def _first_violation(self, calls: Iterable[Call]) -> str | None:
        for call in calls:
            if call.name not in self._arguments:
                self._arguments[call.name] = self._arguments_validator(call.name)
            if problem := self._arguments[call.name].violation(call.arguments):
                return blame_tools(Violation(f"in the arguments of {show(call.name)}, {problem}"))
        return None

    def _arguments_validator(self, name: str) -> Validator:
        tool = replace(self._use.tools_by_name()[name], input_grammar=None)
        if tool.strict:
            return read_tool(tool, Validator)[0]
        # Only lowering it tells which of its keywords were left out.
        alone = ToolUse(self._use.call_format, (tool,), "required", parallel=False)
        return Validator(lower(alone, self._tokenizer_info).tools[name])


def _is_json(text: str) -> bool:
    with suppress(ValueError):
        json.loads(text)
        return True
    return False
