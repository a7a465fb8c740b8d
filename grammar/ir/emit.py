"""Writes pruned rules as Lark for llguidance and as EBNF for xgrammar. Both describe the same texts."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial

from thinkgate.grammar.constraints import ConstraintError
from thinkgate.grammar.ir.expressions import (
    Alternation,
    Chars,
    Concat,
    Control,
    Expression,
    Intersection,
    Repeat,
    Text,
    either,
)
from thinkgate.grammar.ir.rules import Many, RawLark, Rule, Symbol, Symbols, Unordered, rules_in
from thinkgate.grammar.ir.unordered import expanded, parametric_rules

CONTROL_PREFIX = b"\xfe"
"""Put before a control token's bytes. UTF-8 never has it, so only a `Control` matches such a token."""

MAX_RULE_DEPTH = 10_000
"""llguidance recurses once for each rule that it enters, on a stack of a fixed size."""

# Longer parts get a name, which bounds nesting and writes a shared part once.
_INLINE_LENGTH = 60
_MAX_CHAINED_DIGITS = 40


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
    """Writes each rule after those that it uses, so that equal rules can share one name."""

    defines = ""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._rules: dict[Rule, str] = {}
        self._bodies: dict[tuple[str, str], str] = {}
        self._terminals: dict[str, str] = {}
        self._written: dict[Expression, str] = {}

    def write(self, start: Rule) -> str:
        self._rules[start] = "r0"
        entered, stack = {start}, [(start, self._used_by(start))]
        while stack:
            inner = next((rule for rule in stack[-1][1] if rule not in entered), None)
            if inner is None:
                self._define(stack.pop()[0])
            elif len(stack) == MAX_RULE_DEPTH:
                raise ConstraintError(
                    f"The constraint nests more than {MAX_RULE_DEPTH} rules deep, counting its references."
                )
            else:
                entered.add(inner)
                stack.append((inner, self._used_by(inner)))
        terminals = [f"{name}{self.defines}{body}" for body, name in self._terminals.items()]
        return "\n".join(self._lines + terminals)

    def _used_by(self, rule: Rule) -> Iterator[Rule]:
        return (inner for symbols in rule.alternatives for one in symbols for inner in self._rules_in(one))

    def _rules_in(self, symbol: Symbol) -> list[Rule]:
        return rules_in(symbol)

    def _define(self, rule: Rule) -> None:
        key = self._attributes(rule), " | ".join(dict.fromkeys(map(self._symbols, rule.alternatives)))
        # A recursive rule has been given its name already.
        if rule not in self._rules and key in self._bodies:
            self._rules[rule] = self._bodies[key]
        else:
            self._bodies[key] = name = self._symbol(rule)
            self._lines.append(f"{name}{key[0]}{self.defines}{key[1]}")

    def _symbols(self, symbols: Symbols) -> str:
        return " ".join(map(self._symbol, symbols)) or '""'

    def _symbol(self, symbol: Symbol) -> str:
        if isinstance(symbol, Rule):
            return self._rules.setdefault(symbol, f"r{len(self._rules)}")
        if isinstance(symbol, Many):
            return self._symbol(symbol.rule) + _count(symbol.min_count, symbol.max_count)
        if isinstance(symbol, Unordered):
            return self._unordered(symbol)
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

    def _unordered(self, members: Unordered) -> str:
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

    def _unordered(self, members: Unordered) -> str:
        write = partial(parametric_rules, members, self._symbols, cache(self._merged))
        key = "", write("u")
        if key not in self._bodies:
            self._bodies[key] = name = f"u{len(self._bodies)}"
            self._lines.append(write(name))
        return f"{self._bodies[key]}::0x0"

    def _merged(self, *members: Rule) -> str:
        """Any one member. Keys with equal values become one terminal, which keeps the parser's rows short."""
        keys: dict[str, list[Expression]] = defaultdict(list)
        values: dict[str, Symbols] = {}
        merged = Rule()
        for symbols in (symbols for member in members for symbols in member.alternatives):
            if len(symbols) > 1 and isinstance(symbols[0], Expression):
                values[value := self._symbols(symbols[1:])] = symbols[1:]
                keys[value].append(symbols[0])
            else:
                merged.alternatives.append(symbols)
        merged.alternatives += [(either(*keys[value]), *symbols) for value, symbols in values.items()]
        self._define(merged)
        return self._symbol(merged)


class _Ebnf(_Writer):
    defines = " ::= "

    def __init__(self) -> None:
        super().__init__()
        self._expanded = cache(expanded)

    def _rules_in(self, symbol: Symbol) -> list[Rule]:
        if not isinstance(symbol, Unordered):
            return rules_in(symbol)
        if (rule := self._expanded(symbol)) is None:
            raise NotExpressible
        return [rule]

    def _unordered(self, members: Unordered) -> str:
        return self._symbol(self._rules_in(members)[0])

    def _serialize(self, expression: Expression) -> str:
        match expression:
            case Repeat(Chars(((48, 48 | 57),)) | Text("0") as digit, min_count, int(max_count)) if (
                max_count <= _MAX_CHAINED_DIGITS
            ):
                # xgrammar would write a count out again at each use. These rules are shared by all numbers.
                item, rest = self._expression(digit), '""'
                for _ in range(max_count - min_count):
                    rest = self._name(f'"" | {item} {rest}')
                return f"({' '.join([item] * min_count + [rest])})"
        return super()._serialize(expression)

    def _chars(self, chars: Chars) -> str:
        return "[" + "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in chars.ranges) + "]"
