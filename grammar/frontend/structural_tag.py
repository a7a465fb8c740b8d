"""Reads a structural tag, in xgrammar's current form or the legacy one, into a fragment of grammar."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

from thinkgate.grammar.constraints import ConstraintError
from thinkgate.grammar.ir.expressions import ANY_CHAR, ANY_TEXT, EMPTY, Expression, Text, repeat, without
from thinkgate.grammar.ir.fragments import Fragment, Joiner
from thinkgate.grammar.ir.rules import Rule
from thinkgate.grammar.json_pointer import pointer
from thinkgate.grammar.json_schema.findings import show
from thinkgate.grammar.json_schema.value_syntax import MAX_WHITESPACE, STYLES
from thinkgate.grammar.vocabulary import TokenizerInfo

MAX_NESTED_REPEATS = 100

Format = dict[str, Any]
Ends = tuple[str, ...]
"""The enclosing tag's end markers, which free text inside it must not hold."""

_REQUIRED: Any = object()
_JSON_LEXEME = re.compile(r'"[^"]*"(?:: ?)?|, ?|.', re.DOTALL)
_NOUNS = {str: "a string", list: "a list", dict: "an object", bool: "true or false", int: "a whole number"}


class Contents(Protocol):
    """Compiles what a tag embeds."""

    def schema(self, schema: Any, style: str, whitespace: int, any_order: bool, path: str) -> Fragment: ...

    def regex(self, source: str) -> Fragment: ...

    def grammar(self, source: str) -> Fragment: ...


class TagReader:
    def __init__(
        self, tokenizer_info: TokenizerInfo, join: Joiner, contents: Contents, beside_json: bool = False
    ) -> None:
        """`beside_json` says that a JSON answer may stand in place of this tag."""
        self._tokenizer_info, self._join, self._contents, self._beside_json = (
            tokenizer_info,
            join,
            contents,
            beside_json,
        )
        self._literal: Callable[[str], Expression] = cache(tokenizer_info.literal)

    def read(self, tag: Any) -> Fragment:
        if isinstance(tag, dict) and "format" not in tag and "structures" in tag:
            return self._format(_from_legacy(tag), "#", ())
        return self._format(_field(tag, "format", dict, "#"), "#/format", ())

    def _format(self, node: Any, path: str, ends: Ends) -> Fragment:
        match kind := _field(
            node, "type", str, path, "tag" if isinstance(node, dict) and "begin" in node else _REQUIRED
        ):
            case "const_string":
                return self._constant(_field(node, "value", str, path))
            case "token":
                return self._constant(self._marker(node, path))
            case "any_text" | "any_tokens":
                return Fragment(self._free_text(node, path, ends))
            case "regex":
                return self._contents.regex(_field(node, "pattern", str, path))
            case "grammar":
                return self._contents.grammar(_field(node, "grammar", str, path))
            case "json_schema" | "qwen_xml_parameter":
                return self._schema(node, path, "json" if kind == "json_schema" else "qwen_xml")
            case "sequence" | "or":
                inner = [self._format(item, at, ends) for item, at in _items(node, "elements", path)]
                return self._join.concat(*inner) if kind == "sequence" else self._join.either(*inner)
            case "optional" | "star" | "plus" | "repeat":
                return self._repeat(node, path, ends)
            case "tag":
                return self._tag(node, path)
            case "tags_with_separator":
                return self._separated(node, path)
            case "triggered_tags" | "token_triggered_tags":
                return self._triggered(node, path, ends)
            case "dispatch" | "token_dispatch":
                return self._dispatch(node, path, ends)
        raise _error(path, f"has the type {show(kind)}, which is not supported")

    def _constant(self, value: str) -> Fragment:
        if self._beside_json and value.startswith('{"'):
            # Cut where JSON's own lexemes are, or the lexer would commit to the call at the first quote.
            return self._join.nested(Rule([tuple(map(Text, _JSON_LEXEME.findall(value)))]))
        return Fragment(self._literal(value))

    def _marker(self, marker: Any, path: str) -> str:
        """The text of a string, a token id or a `token` format."""
        marker = marker.get("token") if isinstance(marker, dict) else marker
        if type(marker) is int and 0 <= marker < len(self._tokenizer_info.pieces):
            return self._tokenizer_info.pieces[marker].decode(errors="replace")
        if not isinstance(marker, str):
            raise _error(path, f"has {show(marker)} where a string or a token of this model must be")
        return marker

    def _markers(self, node: Format, path: str, *names: str) -> list[str]:
        return [self._marker(item, path) for name in names for item in _field(node, name, list, path, [])]

    def _free_text(self, node: Format, path: str, ends: Ends) -> Expression:
        if node.get("max_tokens") is not None:
            raise _error(path, "has `max_tokens`, which is not supported; use `max_chars`")
        max_count = _field(node, "max_chars", int, path, None)
        within = ANY_TEXT if max_count is None else repeat(ANY_CHAR, 0, max_count)
        return without([*self._markers(node, path, "excludes", "exclude_tokens"), *ends], within)

    def _schema(self, node: Format, path: str, style: str) -> Fragment:
        style = _field(node, "style", str, path, style)
        if style not in STYLES:
            raise _error(path, f"has the style {show(style)}; choose one of {', '.join(STYLES)}")
        if node.get("excludes"):
            raise _error(path, "has `excludes`, which is not supported on a schema")
        if "json_schema" not in node:
            raise _error(path, "needs `json_schema`")
        whitespace = min(
            max(_field(node, "max_whitespace_cnt", int, path, MAX_WHITESPACE), 0), MAX_WHITESPACE
        )
        any_order = _field(node, "any_order", bool, path, False)
        return self._contents.schema(node["json_schema"], style, whitespace, any_order, path)

    def _repeat(self, node: Format, path: str, ends: Ends) -> Fragment:
        counts = {"optional": (0, 1), "star": (0, -1), "plus": (1, -1)}.get(node["type"])
        min_count, max_count = counts or (_field(node, "min", int, path), _field(node, "max", int, path))
        if min_count < 0 or (max_count != -1 and max_count < min_count):
            raise _error(
                path, f"has min {min_count} and max {max_count}; they must be in order, or max must be -1"
            )

        def content() -> Fragment:
            return self._format(_field(node, "content", dict, path), pointer(path, "content"), ends)

        last, join = content(), self._join
        if not last.entries or max_count == 0:
            return Fragment(repeat(last.through, min_count, None if max_count == -1 else max_count))
        if max(min_count, max_count) > MAX_NESTED_REPEATS:
            raise _error(path, f"repeats a schema or a grammar more than {MAX_NESTED_REPEATS} times")
        whole = join.plus(last) if max_count == -1 else last
        for written in reversed(range(1, min_count if max_count == -1 else max_count)):
            whole = join.concat(content(), whole if written < min_count else join.optional(whole))
        return whole if min_count else join.optional(whole)

    def _tag(self, node: Any, path: str) -> Fragment:
        content, end = _field(node, "content", dict, path), node.get("end")
        ends = tuple(self._marker(marker, path) for marker in (end if isinstance(end, list) else [end]))
        begin = self._constant(self._marker(node.get("begin"), path))
        closing = self._join.either(*map(self._constant, ends))
        return self._join.concat(begin, self._format(content, pointer(path, "content"), ends), closing)

    def _tags(self, node: Format, path: str) -> Fragment:
        return self._join.either(*(self._tag(tag, at) for tag, at in _items(node, "tags", path)))

    def _separated(self, node: Format, path: str) -> Fragment:
        join, whole = self._join, self._tags(node, path)
        separator = self._constant(_field(node, "separator", str, path))
        if not _field(node, "stop_after_first", bool, path, False):
            whole = join.concat(
                whole, join.optional(join.plus(join.concat(separator, self._tags(node, path))))
            )
        return whole if _field(node, "at_least_one", bool, path, False) else join.optional(whole)

    def _triggered(self, node: Format, path: str, ends: Ends) -> Fragment:
        triggers, tags = self._markers(node, path, "triggers", "trigger_tokens"), self._tags(node, path)
        if not all(triggers):
            raise _error(path, "has an empty trigger")
        for tag, at in _items(node, "tags", path):
            if not self._marker(tag["begin"], at).startswith(tuple(triggers)):
                raise _error(at, f"begins with {show(tag['begin'])}, which starts with none of the triggers")
        text = self._free_text(node, path, (*ends, *triggers))
        loop = not _field(node, "stop_after_first", bool, path, False)
        if not _field(node, "at_least_one", bool, path, False):
            return self._among_text(tags, text, loop)
        return self._join.plus(self._join.concat(tags, Fragment(text))) if loop else tags

    def _dispatch(self, node: Format, path: str, ends: Ends) -> Fragment:
        triggers, options = [], []
        for rule, at in _items(node, "rules", path):
            if not isinstance(rule, list) or len(rule) != 2:
                raise _error(at, "must be a pair of a trigger and a format")
            triggers.append(self._marker(rule[0], at))
            options.append(self._join.concat(self._constant(triggers[-1]), self._format(rule[1], at, ends)))
        text = self._free_text(node, path, (*ends, *triggers))
        return self._among_text(self._join.either(*options), text, _field(node, "loop", bool, path, True))

    def _among_text(self, tags: Fragment, text: Expression, loop: bool) -> Fragment:
        join = self._join
        rounds = join.plus(join.concat(tags, Fragment(text))) if loop else tags
        return join.concat(Fragment(text), join.either(rounds, Fragment(EMPTY)))


def _from_legacy(tag: Format) -> Format:
    tags = []
    for structure, path in _items(tag, "structures", "#"):
        begin, end = _field(structure, "begin", str, path), _field(structure, "end", str, path)
        content = {"type": "json_schema", "json_schema": structure.get("schema", True)}
        tags.append({"begin": begin, "content": content, "end": end})
    return {"type": "triggered_tags", "triggers": _field(tag, "triggers", list, "#"), "tags": tags}


def _error(path: str, cause: str) -> ConstraintError:
    return ConstraintError(f"The structural tag cannot be served: {path} {cause}.")


def _field(node: Any, name: str, kind: type, path: str, default: Any = _REQUIRED) -> Any:
    if not isinstance(node, dict):
        raise _error(path, f"must be an object, not {show(node)}")
    value = node.get(name)
    if value is None and default is not _REQUIRED:
        return default
    if type(value) is not kind:
        raise _error(path, f"needs `{name}` to be {_NOUNS[kind]}, not {show(value)}")
    return value


def _items(node: Format, name: str, path: str) -> list[tuple[Any, str]]:
    items = _field(node, name, list, path)
    if not items:
        raise _error(path, f"has no `{name}`")
    return [(item, pointer(path, name, index)) for index, item in enumerate(items)]
