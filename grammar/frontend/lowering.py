"""Lowers a constraint to the grammar IR: rules for the masks, and a list of what they leave to final validation.

Plain Python that may take long on a hostile input, so it runs in a worker process.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from llguidance.gbnf_to_lark import any_to_lark

from thinkgate.grammar.constraints import (
    Choice,
    Constraint,
    ConstraintError,
    Ebnf,
    JsonSchema,
    Regex,
    StructuralTag,
    Tool,
    ToolUse,
    blame_tools,
)
from thinkgate.grammar.frontend.structural_tag import TagReader
from thinkgate.grammar.ir.emptiness import TooComplex, is_empty
from thinkgate.grammar.ir.expressions import either, text
from thinkgate.grammar.ir.fragments import Fragment, Joiner
from thinkgate.grammar.ir.regex_lowering import Pattern, pattern
from thinkgate.grammar.ir.regex_parser import PatternError
from thinkgate.grammar.ir.rules import RawLark, Rule, prune
from thinkgate.grammar.json_schema.document import Document, load
from thinkgate.grammar.json_schema.findings import Finding, Findings, SchemaError, shorten, show
from thinkgate.grammar.json_schema.translator import Translator
from thinkgate.grammar.json_schema.value_syntax import MAX_WHITESPACE, Arguments
from thinkgate.grammar.tools import call_tag, find_call_format
from thinkgate.grammar.tools.formats import MARKUPS
from thinkgate.grammar.vocabulary import TokenizerInfo


@dataclass
class Lowered:
    start: Rule = field(default_factory=Rule)
    checked_afterwards: bool = False
    findings: Findings = field(default_factory=Findings)
    """Of a constraint that is one schema."""
    has_open_keys: bool = False
    """The answer is one JSON value, with objects whose keys the model chooses."""
    embedded: dict[Rule, Document] = field(default_factory=dict)
    """The schemas that a structural tag has written as JSON, by the rule that matches each."""


def lower(constraint: Constraint, tokenizer_info: TokenizerInfo, any_whitespace: bool = True) -> Lowered:
    """Raises ConstraintError."""
    lowering = _Lowering(tokenizer_info, any_whitespace)
    try:
        lowering.lowered.start = lowering.join.close(lowering.constraint(constraint))
    except TooComplex:
        raise ConstraintError("The constraint is too complex to mask; simplify its patterns.") from None
    prune(lowering.lowered.start)
    if not lowering.lowered.start.alternatives:
        raise ConstraintError("No text fits the constraint.")
    lowering.lowered.has_open_keys &= isinstance(constraint, JsonSchema)
    return lowering.lowered


def as_lark(source: str) -> str:
    try:
        return str(any_to_lark(source))
    except Exception as error:
        raise ConstraintError(f"The grammar is neither GBNF nor Lark: {shorten(str(error), 300)}") from error


def whole_pattern(source: str) -> Pattern:
    try:
        return pattern(source, whole=True)
    except PatternError as error:
        raise ConstraintError(f"{show(source)} is not a regular expression: {error}.") from error


class _Lowering:
    def __init__(self, tokenizer_info: TokenizerInfo, any_whitespace: bool) -> None:
        self.lowered, self.join = Lowered(), Joiner()
        self._tokenizer_info, self._any_whitespace = tokenizer_info, any_whitespace
        self._schemas: dict[tuple[str, str, int], Rule] = {}
        self._calls: ToolUse | None = None
        """Set while the tag for these calls is read."""

    def constraint(self, constraint: Constraint) -> Fragment:
        match constraint:
            case JsonSchema(source, any_whitespace):
                whitespace = MAX_WHITESPACE if any_whitespace else None
                return self.join.nested(self._translate(Document(load(source)), "json", whitespace))
            case Regex(source):
                reading = whole_pattern(source).narrow
                self.lowered.checked_afterwards |= not reading.exact
                return Fragment() if is_empty(reading.expression) else Fragment(reading.expression)
            case Choice(options):
                return Fragment(either(*map(text, options)))
            case Ebnf(source):
                return self.grammar(source)
            case StructuralTag(source):
                try:
                    tag = load(source)
                except SchemaError as error:
                    raise SchemaError(error.finding, "The structural tag") from error
                return TagReader(self._tokenizer_info, self.join, self).read(tag)
        return self._tool_use(constraint)

    def schema(self, schema: Any, style: str, whitespace: int, path: str) -> Fragment:
        key = (json.dumps(schema), style, whitespace)
        if key not in self._schemas:
            try:
                self._schemas[key] = self._embedded(Document(json.loads(key[0])), style, whitespace)
            except SchemaError as error:
                if self._calls:
                    # Once more as the client sent it, for an error that names the tool.
                    for tool in self._calls.tools:
                        self._study(tool)
                raise SchemaError(
                    error.finding, "A tool's schema" if self._calls else f"The schema at {path}"
                ) from error
        value = self.join.nested(self._schemas[key])
        return self.join.concat(value, Fragment(Arguments.gap)) if style in MARKUPS else value

    def regex(self, source: str) -> Fragment:
        if not whole_pattern(source).narrow.exact:
            cause = "looks behind, at word boundaries or at an earlier group"
            raise ConstraintError(f"The regex {show(source)} {cause}, which a structural tag cannot enforce.")
        return self.constraint(Regex(source))

    def grammar(self, source: str) -> Fragment:
        return self.join.nested(RawLark(f"%lark {{\n{as_lark(source)}\n}}"))

    def _translate(
        self, document: Document, style: str, whitespace: int | None, arguments: bool = False
    ) -> Rule:
        translator = Translator(
            document, style, whitespace if self._any_whitespace else None, self._tokenizer_info.literal
        )
        rule = translator.translate(arguments)
        self.lowered.findings = translator.findings()
        self.lowered.checked_afterwards |= bool(self.lowered.findings.checked_afterwards)
        self.lowered.has_open_keys |= translator.has_open_keys
        return rule

    def _embedded(self, document: Document, style: str, whitespace: int) -> Rule:
        if self._calls:
            return self._translate(document, style, whitespace, not _splits_arguments(self._calls))
        rule = Rule([(self._translate(document, style, whitespace),)])
        if style == "json":
            self.lowered.embedded[rule] = document
        elif unmasked := self.lowered.findings.checked_afterwards:
            reason = f"cannot be masked, and the style {style} is not read back to be checked"
            raise SchemaError(Finding(unmasked[0].keyword, unmasked[0].path, reason))
        return rule

    def _study(self, tool: Tool) -> Document:
        try:
            document = Document(load(tool.parameters))
            self._translate(document, "json", MAX_WHITESPACE, arguments=True)
        except SchemaError as error:
            raise SchemaError(error.finding, f"The schema of the tool {show(tool.name)}") from error
        return document

    def _tool_use(self, use: ToolUse) -> Fragment:
        callable_tools = use.tools if use.choice != "none" else ()
        answer = use.answer if use.choice != "required" else None
        if answer is not None and not callable_tools:
            return self.constraint(answer)
        try:
            calls = self._call_section(use, callable_tools, beside_json=answer is not None)
        except ConstraintError as error:
            blame_tools(error)
            raise
        return calls if answer is None else self.join.either(calls, self.constraint(answer))

    def _call_section(self, use: ToolUse, callable_tools: tuple[Tool, ...], beside_json: bool) -> Fragment:
        for tool in callable_tools:
            if _splits_arguments(use):
                # Each argument has a grammar of its own, and none holds what is asked of them together.
                self.lowered.checked_afterwards |= not _PER_ARGUMENT.issuperset(
                    self._study(tool).root.keywords
                )
            else:
                _load_tool(tool)
        self._calls = use
        calls = TagReader(self._tokenizer_info, self.join, self, beside_json).read(call_tag(use))
        self._calls = None
        return calls


_PER_ARGUMENT = frozenset({"type", "properties", "required", "additionalProperties"})


def _splits_arguments(use: ToolUse) -> bool:
    return find_call_format(use.call_format).style == "python"


def _load_tool(tool: Tool) -> None:
    """The limits on size and depth hold before anything else reads the schema."""
    try:
        load(tool.parameters)
    except SchemaError as error:
        raise SchemaError(error.finding, f"The schema of the tool {show(tool.name)}") from error
