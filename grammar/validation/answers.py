"""Checks a finished answer against its constraint as the client sent it. Runs in a worker process."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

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
from thinkgate.grammar.tools import Call, CallParser, Content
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
            return _calls_validator(constraint, tokenizer_info)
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


def _calls_validator(use: ToolUse, tokenizer_info: TokenizerInfo) -> AnswerValidator:
    plain = answer_validator(use.answer, tokenizer_info) if use.answer is not None else None
    if use.choice == "none" or not use.tools:
        return plain or (lambda answer: None)

    @cache
    def validator(name: str) -> Validator:
        tool = replace(use.tools_by_name()[name], input_grammar=None)
        if tool.strict:
            return read_tool(tool, Validator)[0]
        # Only lowering it tells which of its keywords were left out.
        alone = ToolUse(use.call_format, (tool,), "required", parallel=False)
        return Validator(lower(alone, tokenizer_info).tools[name])

    def violation(answer: str) -> str | None:
        parser = CallParser(use)
        events = parser.feed(answer.encode()) + parser.finish()
        if parser.error:
            return blame_tools(Violation(parser.error))
        calls = [event for event in events if isinstance(event, Call)]
        for call in calls:
            if problem := validator(call.name).violation(call.arguments):
                return blame_tools(Violation(f"in the arguments of {show(call.name)}, {problem}"))
        if calls or plain is None:
            return None if calls or use.choice == "auto" else blame_tools(Violation("it calls no tool"))
        return plain(b"".join(event.data for event in events if isinstance(event, Content)).decode())

    return violation
