"""Lowers a constraint to the grammar IR: rules for the masks, and a list of what they leave to final validation.

Plain Python that may take long on a hostile input, so it runs in a worker process.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from typing import Any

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
from thinkgate.grammar.frontend.text_constraints import as_lark, exact_pattern, refuse_excess, whole_pattern
from thinkgate.grammar.frontend.tool_schema import has_predictable_input, read_tool
from thinkgate.grammar.ir.cost import is_predictable
from thinkgate.grammar.ir.emptiness import TooComplex, is_empty
from thinkgate.grammar.ir.expressions import Expression, either, text
from thinkgate.grammar.ir.fragments import Fragment, Joiner
from thinkgate.grammar.ir.rules import RawLark, Rule, prune, reachable
from thinkgate.grammar.json_schema.document import Document, load
from thinkgate.grammar.json_schema.findings import Finding, Findings, SchemaError
from thinkgate.grammar.json_schema.translator import KeyUse, Syntax, Translator
from thinkgate.grammar.json_schema.value_syntax import MAX_WHITESPACE, Arguments
from thinkgate.grammar.tools import call_tag
from thinkgate.grammar.tools.formats import MARKUPS
from thinkgate.grammar.vocabulary import TokenizerInfo

_TOO_COMPLEX = "The constraint is too complex to mask; simplify its patterns."


@dataclass
class Lowered:
    start: Rule = field(default_factory=Rule)
    checked_afterwards: bool = False
    findings: Findings = field(default_factory=Findings)
    """Of a constraint that is one schema or one tool."""
    keys: KeyUse = field(default_factory=KeyUse)
    is_predictable: bool = True
    """It has no grammar or pattern of the client's whose masks could cost anything."""
    embedded: dict[Rule, Document] = field(default_factory=dict)
    """The schemas that a structural tag has written as JSON, by the rule that matches each."""
    tools: dict[str, Document] = field(default_factory=dict)
    """Each tool's schema as it was read, by the tool's name."""


def lower(constraint: Constraint, tokenizer_info: TokenizerInfo, any_whitespace: bool = True) -> Lowered:
    """Raises ConstraintError."""
    lowering = _Lowering(tokenizer_info, any_whitespace)
    lowered = lowering.lowered
    try:
        lowered.start = lowering.join.close(lowering.constraint(constraint))
    except TooComplex:
        raise ConstraintError(_TOO_COMPLEX) from None
    prune(lowered.start, lowering.translated)
    if not lowered.start.alternatives:
        raise ConstraintError("No text fits the constraint.")
    if isinstance(constraint.answer if isinstance(constraint, ToolUse) else constraint, StructuralTag):
        symbols = (
            one for rule in reachable(lowered.start) for symbols in rule.alternatives for one in symbols
        )
        refuse_excess("The structural tag", (one for one in symbols if isinstance(one, Expression)))
    return lowered


class _Lowering:
    def __init__(self, tokenizer_info: TokenizerInfo, any_whitespace: bool) -> None:
        self.lowered, self.join = Lowered(), Joiner()
        self.translated: list[Rule] = []
        self._tokenizer_info, self._any_whitespace = tokenizer_info, any_whitespace
        self._schemas: dict[tuple[str | Tool, Syntax], Rule] = {}

    def constraint(self, constraint: Constraint) -> Fragment:
        match constraint:
            case JsonSchema(source, any_whitespace):
                syntax = self._syntax("json", MAX_WHITESPACE if any_whitespace else None)
                return self.join.nested(self._translate(Document(load(source)), syntax))
            case Regex(source):
                parsed = whole_pattern(source)
                self.lowered.checked_afterwards |= not parsed.narrow.exact
                self.lowered.is_predictable &= is_predictable(parsed)
                return (
                    Fragment() if is_empty(parsed.narrow.expression) else Fragment(parsed.narrow.expression)
                )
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

    def schema(self, schema: Any, style: str, whitespace: int, any_order: bool, path: str) -> Fragment:
        is_tool = isinstance(schema, Tool)
        syntax = replace(self._syntax(style, whitespace), is_arguments=is_tool, is_scanned=is_tool)
        # The styles other than JSON are only ever a call's arguments.
        syntax = replace(syntax, any_order=any_order or is_tool or style != "json")
        key = (schema if is_tool else json.dumps(schema), syntax)
        if key not in self._schemas:
            self._schemas[key] = (
                self._tool(schema, syntax) if is_tool else self._embedded(key[0], syntax, path)
            )
        value = self.join.nested(self._schemas[key])
        return self.join.concat(value, Fragment(Arguments.gap)) if style in MARKUPS else value

    def regex(self, source: str) -> Fragment:
        return self.constraint(Regex(exact_pattern(source).source))

    def grammar(self, source: str) -> Fragment:
        self.lowered.is_predictable = False
        return self.join.nested(RawLark(f"%lark {{\n{as_lark(source)}\n}}"))

    def _syntax(self, style: str, whitespace: int | None) -> Syntax:
        return Syntax(self._tokenizer_info.literal, style, whitespace if self._any_whitespace else None)

    def _translate(self, document: Document, syntax: Syntax) -> Rule:
        translator = Translator(document, syntax, self.lowered.keys)
        self.translated.append(rule := translator.translate())
        self.lowered.findings = translator.findings()
        self.lowered.checked_afterwards |= bool(self.lowered.findings.checked_afterwards)
        self.lowered.is_predictable &= all(map(is_predictable, document.patterns))
        return rule

    def _embedded(self, source: Any, syntax: Syntax, path: str) -> Rule:
        try:
            document = Document(json.loads(source))
            rule = Rule([(self._translate(document, syntax),)])
            if syntax.style == "json":
                self.lowered.embedded[rule] = document
            elif unmasked := self.lowered.findings.checked_afterwards:
                reason = f"cannot be masked, and the style {syntax.style} is not read back to be checked"
                raise SchemaError(Finding(unmasked[0].keyword, unmasked[0].path, reason))
        except SchemaError as error:
            raise SchemaError(error.finding, f"The schema at {path}") from error
        return rule

    def _tool(self, tool: Tool, syntax: Syntax) -> Rule:
        def translate(document: Document) -> Rule:
            self.lowered.tools[tool.name] = document
            return self._translate(document, syntax)

        rule, readings = read_tool(tool, translate)
        self.lowered.findings = replace(self.lowered.findings, readings=tuple(readings))
        self.lowered.is_predictable &= has_predictable_input(tool)
        return rule

    def _tool_use(self, use: ToolUse) -> Fragment:
        answer = use.answer if use.choice != "required" else None
        if answer is not None and (use.choice == "none" or not use.tools):
            return self.constraint(answer)
        try:
            calls = TagReader(self._tokenizer_info, self.join, self, answer is not None).read(call_tag(use))
        except TooComplex:
            raise blame_tools(ConstraintError(_TOO_COMPLEX)) from None
        except ConstraintError as error:
            blame_tools(error)
            raise
        return calls if answer is None else self.join.either(calls, self.constraint(answer))
