"""Reads the constraints that are given as text: regular expressions and grammars. Raises ConstraintError."""

from __future__ import annotations

from collections.abc import Iterable

from llguidance.gbnf_to_lark import gbnf_to_lark

from thinkgate.grammar.constraints import ConstraintError, Ebnf
from thinkgate.grammar.frontend.lark import terminals
from thinkgate.grammar.ir.cost import excess
from thinkgate.grammar.ir.expressions import Expression
from thinkgate.grammar.ir.regex_lowering import Pattern, pattern
from thinkgate.grammar.ir.regex_parser import PatternError
from thinkgate.grammar.json_schema.findings import shorten, show


def as_lark(source: str) -> str:
    try:
        lark = source if Ebnf(source).is_lark else str(gbnf_to_lark(source))
    except Exception as error:
        raise ConstraintError(f"The grammar is neither GBNF nor Lark: {shorten(str(error), 300)}") from error
    refuse_excess("A terminal of the grammar", terminals(lark))
    return lark


def whole_pattern(source: str) -> Pattern:
    try:
        parsed = pattern(source, whole=True)
    except PatternError as error:
        raise ConstraintError(f"{show(source)} is not a regular expression: {error}.") from error
    refuse_excess(f"The regex {show(source)}", [parsed.narrow.expression])
    return parsed


def exact_pattern(source: str) -> Pattern:
    """For a part of an answer, which final validation does not match again."""
    parsed = whole_pattern(source)
    if not parsed.narrow.exact:
        cause = "looks behind, at word boundaries or at an earlier group"
        raise ConstraintError(f"The regex {show(source)} {cause}, which cannot be enforced here.")
    return parsed


def refuse_excess(subject: str, expressions: Iterable[Expression]) -> None:
    if cause := excess(expressions):
        raise ConstraintError(f"{subject} {cause}.")
