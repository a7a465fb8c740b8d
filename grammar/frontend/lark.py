"""Reads a Lark grammar as one regular expression, so that it can stand inside a call's quoted string.

No lexer takes part: a text fits if it can be derived at all. Rules that start or end with themselves become
loops. Other recursion is unrolled to a fixed depth, so the expression never matches more than the grammar.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from thinkgate.grammar.constraints import ConstraintError
from thinkgate.grammar.ir.expressions import EMPTY, NOTHING, Expression, concat, either, repeat, text
from thinkgate.grammar.ir.regex_lowering import pattern
from thinkgate.grammar.json_schema.findings import show

MAX_RECURSION = 48
"""How many recursive rules may be open at once."""
_MAX_SMALL_LENGTH = 1_000

_TOKEN = re.compile(
    r"""(?P<skip>[ \t\r\ufeff]+|(?://|\#)[^\n]*|%llguidance\s*\{[^{}]*\})
    |(?P<newline>\n)
    |(?P<string>"(?:[^"\\\n]|\\.)*"i?)
    |(?P<regex>/(?:[^/\\]|\\.)+/[a-z]*)
    |(?P<count>\{\s*\d{0,9}\s*(?:,\s*\d{0,9}\s*)?\}|~\s*\d{1,9}(?:\s*\.\.\s*\d{1,9})?)
    |(?P<name>[A-Za-z_](?:\w|-(?!>))*)
    |(?P<mark>->|\.\.|%\w+|\.-?\d+|.)""",
    re.VERBOSE | re.DOTALL,
)
_SUFFIXES = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_DECIMAL = r"[0-9]+\.[0-9]*|\.[0-9]+"
_FLOAT = rf"[0-9]+[eE][+-]?[0-9]+|(?:{_DECIMAL})(?:[eE][+-]?[0-9]+)?"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?(?:{_FLOAT})",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
}


@dataclass(frozen=True, eq=False)
class _Group:
    branches: list[list[_Item]]
    min_count: int = 1
    max_count: int | None = 1


_Item = _Group | str | Expression
"""A string is the name of a rule or a terminal."""


def lark_expression(source: str) -> Expression:
    """Raises ConstraintError."""
    grammar = _Grammar(source)
    return concat(grammar.expression("start", MAX_RECURSION), grammar.ignored)


def is_small_and_regular(source: str) -> bool:
    """It is short, has no count, and no recursion is left once loops are written as such."""
    if len(source) > _MAX_SMALL_LENGTH or re.search(r"[{~]\s*[\d,]|\(\?[=!]", source):
        return False
    grammar = _Grammar(source)
    return not any(map(grammar.is_recursive, grammar.definitions))


def terminals(source: str) -> Iterator[Expression]:
    """Those that can be read here, of a grammar that may use llguidance's extensions."""
    for token in _TOKEN.finditer(source):
        if token.lastgroup == "regex":
            with suppress(ConstraintError):
                yield _regex(*token[0][1:].rsplit("/", 1))
    with suppress(ConstraintError):
        grammar = _Grammar(source)
        yield from (grammar.expression(name, 0) for name in grammar.definitions if name.isupper())


def _error(cause: str) -> ConstraintError:
    return ConstraintError(f"The grammar cannot be served: {cause}.")


def _regex(source: str, flags: str = "") -> Expression:
    try:
        approximation = pattern(f"(?{flags}){source}" if flags else source, whole=True).narrow
    except ValueError as error:
        raise _error(f"{show(source)} is not a regular expression: {error}") from error
    if not approximation.exact:
        raise _error(f"{show(source)} looks behind, at word boundaries or at an earlier group")
    return approximation.expression


def _string(token: str) -> str:
    try:
        # As in Lark, a backslash that starts no escape stands for itself.
        literal = re.sub(r"\\(.)", lambda found: "\\" * (found[1] not in '\\"nrtfxuU') + found[0], token)
        return str(ast.literal_eval(literal.removesuffix("i")))
    except (SyntaxError, ValueError):
        raise _error(f"{show(token)} is not a string") from None


class _Parser:
    def __init__(self, source: str) -> None:
        self.definitions: dict[str, _Group] = {}
        self.ignored: list[_Group] = []
        found = [
            (token.lastgroup, token[0]) for token in _TOKEN.finditer(source) if token.lastgroup != "skip"
        ]
        self._tokens = [("end", ""), ("newline", "\n")]
        for token in reversed(found):
            # A line that starts with a bar continues the one before.
            if token[0] != "newline" or self._tokens[-1][1] not in ("|", "\n"):
                self._tokens.append((str(token[0]), token[1]))
        while self._tokens[-1][0] != "end":
            if not self._take("\n"):
                self._statement()
                self._expect("newline")

    def _take(self, *texts: str) -> str:
        return self._tokens.pop()[1] if self._tokens[-1][1] in texts else ""

    def _expect(self, kind: str, mark: str | None = None) -> str:
        found_kind, found = self._tokens[-1]
        if found_kind != kind or mark not in (None, found):
            raise _error(f"it has {show(found)} where {show(mark) if mark else f'a {kind}'} should be")
        return self._tokens.pop()[1]

    def _statement(self) -> None:
        if self._take("%ignore"):
            self.ignored.append(self._group())
        elif self._take("%import"):
            self._import()
        else:
            self._take("?", "!")
            name = self._expect("name")
            if re.fullmatch(r"\.-?\d+", self._tokens[-1][1]):  # A priority, which only chooses among parses.
                self._tokens.pop()
            self._expect("mark", ":")
            self.definitions[name] = self._group()

    def _import(self) -> None:
        self._expect("name", "common")
        is_list = self._take(".", "(") == "("
        while True:
            name = self._expect("name")
            if name not in _COMMON:
                raise _error(f"{show(name)} is not in Lark's `common`")
            alias = self._expect("name") if self._take("->") else name
            self.definitions[alias] = _Group([[_regex(_COMMON[name])]])
            if not is_list or self._take(",", ")") != ",":
                return

    def _group(self) -> _Group:
        branches: list[list[_Item]] = [[]]
        while self._tokens[-1][1] not in ("\n", ")", "]"):
            if self._take("|"):
                branches.append([])
            elif self._take("->"):
                self._expect("name")
            else:
                branches[-1].append(self._counted(self._atom()))
        return _Group(branches)

    def _counted(self, item: _Item) -> _Item:
        if suffix := self._take(*_SUFFIXES):
            return _Group([[item]], *_SUFFIXES[suffix])
        if self._tokens[-1][0] != "count":
            return item
        low, *high = (part.strip() for part in re.split(r",|\.\.", self._tokens.pop()[1].strip("{}~")))
        last = high[0] if high else low
        return _Group([[item]], int(low or 0), int(last) if last else None)

    def _atom(self) -> _Item:
        if opener := self._take("(", "["):
            inner = self._group()
            self._expect("mark", ")" if opener == "(" else "]")
            return _Group(inner.branches, int(opener == "("))
        kind, token = self._tokens[-1]
        if kind not in ("string", "regex"):
            return self._expect("name")
        self._tokens.pop()
        if kind == "regex":
            return _regex(*token[1:].rsplit("/", 1))
        if self._take(".."):
            return _regex(f"[{re.escape(_string(token))}-{re.escape(_string(self._expect('string')))}]")
        return _regex(re.escape(_string(token)), "i") if token.endswith("i") else text(_string(token))


class _Grammar:
    def __init__(self, source: str) -> None:
        parser = _Parser(source)
        self.definitions = {name: _as_loops(name, group) for name, group in parser.definitions.items()}
        self.expression = cache(self._expression)
        self.is_recursive = cache(self._reaches_itself)
        self.ignored: Expression = EMPTY
        self.ignored = repeat(either(*(self._item(group, 0, in_rule=False) for group in parser.ignored)))

    def _expression(self, name: str, depth: int) -> Expression:
        if name not in self.definitions:
            raise _error(f"{show(name)} is not defined")
        depth -= self.is_recursive(name)
        return NOTHING if depth < 0 else self._item(self.definitions[name], depth, not name.isupper())

    def _item(self, item: _Item, depth: int, in_rule: bool) -> Expression:
        if isinstance(item, _Group):
            options = (
                concat(*(self._item(one, depth, in_rule) for one in branch)) for branch in item.branches
            )
            return repeat(either(*options), item.min_count, item.max_count)
        expression = self.expression(item, depth) if isinstance(item, str) else item
        is_terminal = not isinstance(item, str) or item.isupper()
        return concat(self.ignored, expression) if in_rule and is_terminal else expression

    def _reaches_itself(self, name: str) -> bool:
        seen: set[str] = set()
        waiting: list[_Item] = [self.definitions[name]]
        for item in waiting:
            if isinstance(item, _Group):
                waiting += [one for branch in item.branches for one in branch]
            elif isinstance(item, str) and item not in seen and item in self.definitions:
                seen.add(item)
                waiting.append(self.definitions[item])
        return name in seen


def _as_loops(name: str, group: _Group) -> _Group:
    """`a: a x | y a | z` matches what `a: y* z x*` does."""
    suffixes = [branch[1:] for branch in group.branches if branch[:1] == [name]]
    rest = [branch for branch in group.branches if branch[:1] != [name]]
    prefixes = [branch[:-1] for branch in rest if branch[-1:] == [name]]
    middle = [branch for branch in rest if branch[-1:] != [name]]
    # In `a: a x a | z` the second `a` may as well be one that the loop has not extended.
    operand = [_Group(prefixes, 0, None), _Group(middle)]
    suffixes = [[*branch[:-1], *operand] if branch[-1:] == [name] else branch for branch in suffixes]
    return _Group([[*operand, _Group(suffixes, 0, None)]])
