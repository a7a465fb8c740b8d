"""Writes pruned rules as Lark for llguidance and as EBNF for xgrammar. Both describe the same texts."""

from __future__ import annotations

import json

from thinkgate.grammar.ir.expressions import (
    Alternation,
    Chars,
    Concat,
    Control,
    Expression,
    Intersection,
    Repeat,
    Text,
)
from thinkgate.grammar.ir.rules import Many, RawLark, Rule, Symbol, reachable

CONTROL_PREFIX = b"\xfe"
"""Put before a control token's bytes. UTF-8 never has it, so only a `Control` matches such a token."""

# Longer parts get a name, which bounds nesting and writes a shared part once.
_INLINE_LENGTH = 60


class NotExpressible(Exception):
    """The rules need something that xgrammar lacks."""


def to_lark(start: Rule) -> str:
    writer = _Lark()
    body = writer.write(start)
    # Without `no_forcing`, a mask has only the usual tokenization of forced bytes.
    options = {"no_forcing": True, "allow_invalid_utf8": writer.has_controls}
    return f"%llguidance {json.dumps(options)}\nstart: r0\n{body}\n"


def to_ebnf(start: Rule) -> str:
    return f"root ::= r0\n{_Ebnf().write(start)}\n"


def _count(min_count: int, max_count: int | None) -> str:
    short = {(0, None): "*", (1, None): "+", (0, 1): "?"}
    return short.get((min_count, max_count)) or f"{{{min_count},{'' if max_count is None else max_count}}}"


class _Writer:
    defines = ""

    def __init__(self) -> None:
        self._rules: dict[Rule, str] = {}
        self._terminals: dict[str, str] = {}
        self._written: dict[Expression, str] = {}

    def write(self, start: Rule) -> str:
        self._rules = {rule: f"r{index}" for index, rule in enumerate(reachable(start))}
        lines = []
        for rule, name in self._rules.items():
            options = (" ".join(map(self._symbol, symbols)) or '""' for symbols in rule.alternatives)
            lines.append(f"{name}{self._attributes(rule)}{self.defines}{' | '.join(options)}")
        lines += [f"{name}{self.defines}{body}" for body, name in self._terminals.items()]
        return "\n".join(lines)

    def _symbol(self, symbol: Symbol) -> str:
        if isinstance(symbol, Rule):
            return self._rules[symbol]
        if isinstance(symbol, Many):
            return self._rules[symbol.rule] + _count(symbol.min_count, symbol.max_count)
        if isinstance(symbol, RawLark):
            return self._special(symbol)
        body = self._expression(symbol)
        return body if isinstance(symbol, Text) or body.startswith("T") else self._name(body)

    def _name(self, body: str) -> str:
        return self._terminals.setdefault(body, f"T{len(self._terminals)}")

    def _expression(self, expression: Expression) -> str:
        if expression not in self._written:
            body = self._serialize(expression)
            long = len(body) > _INLINE_LENGTH and not isinstance(expression, Text)
            self._written[expression] = self._name(body) if long else body
        return self._written[expression]

    def _serialize(self, expression: Expression) -> str:
        match expression:
            case Text(value):
                return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
            case Chars():
                return self._chars(expression)
            case Concat(items):
                return f"({' '.join(map(self._expression, items))})"
            case Alternation(options):
                return f"({' | '.join(map(self._expression, options))})"
            case Repeat(item, min_count, max_count):
                return f"({self._expression(item)}{_count(min_count, max_count)})"
        return self._special(expression)

    def _attributes(self, rule: Rule) -> str:
        return ""

    def _chars(self, chars: Chars) -> str:
        raise NotImplementedError

    def _special(self, symbol: Intersection | Control | RawLark) -> str:
        raise NotExpressible


class _Lark(_Writer):
    defines = ": "
    has_controls = False

    def _attributes(self, rule: Rule) -> str:
        return f'[capture="{rule.capture}"]' if rule.capture else ""

    def _chars(self, chars: Chars) -> str:
        inside = "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in chars.ranges)
        return f"/(?u:[{inside}])/"

    def _special(self, symbol: Intersection | Control | RawLark) -> str:
        if isinstance(symbol, RawLark):
            return symbol.lark
        if isinstance(symbol, Control):
            self.has_controls = True
            return f"(/\\x{CONTROL_PREFIX.hex()}?/ {self._serialize(Text(symbol.value))})"
        unwanted = [f"~{self._expression(item)}" for item in symbol.exclude]
        return f"({' & '.join([*map(self._expression, symbol.include), *unwanted])})"


class _Ebnf(_Writer):
    defines = " ::= "

    def _chars(self, chars: Chars) -> str:
        return "[" + "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in chars.ranges) + "]"
