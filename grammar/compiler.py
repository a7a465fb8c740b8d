"""Turns constraints into grammars, off the caller's thread."""

from __future__ import annotations

import json
import re
from concurrent.futures import Future, ThreadPoolExecutor

import jsonschema
import xgrammar

from grammar.constraints import (
    Choice,
    Constraint,
    ConstraintError,
    Ebnf,
    GrammarSettings,
    JsonSchema,
    Regex,
    StructuralTag,
)
from grammar.matcher import Grammar, Mask
from reasoning.vocabulary import Vocabulary


class _Matcher:
    def __init__(self, compiled: xgrammar.CompiledGrammar) -> None:
        self._inner = xgrammar.GrammarMatcher(compiled)

    def accept(self, token: int) -> bool:
        return self._inner.accept_token(token)

    def rollback(self, count: int) -> None:
        self._inner.rollback(count)

    def commit(self) -> None:
        pass

    def fill_mask(self, row: Mask) -> None:
        self._inner.fill_next_token_bitmask(row)

    def forced_tokens(self) -> list[int]:
        return self._inner.find_jump_forward_tokens()


class _Grammar:
    checked_afterwards = False

    def __init__(self, constraint: Constraint, compiled: xgrammar.CompiledGrammar) -> None:
        self._constraint, self._compiled = constraint, compiled

    def matcher(self) -> _Matcher:
        return _Matcher(self._compiled)

    def check(self, answer: bytes) -> Future[str | None]:
        verdict: Future[str | None] = Future()
        try:
            if isinstance(self._constraint, JsonSchema):
                jsonschema.validate(json.loads(answer), json.loads(self._constraint.schema))
            verdict.set_result(None)
        except (ValueError, jsonschema.ValidationError) as error:
            verdict.set_result(str(error))
        return verdict


class Compiler:
    def __init__(self, vocabulary: Vocabulary, settings: GrammarSettings) -> None:
        pieces = [b"" if i in vocabulary.control else piece for i, piece in enumerate(vocabulary.pieces)]
        info = xgrammar.TokenizerInfo(pieces, stop_token_ids=list(vocabulary.end_of_turn))
        self._library = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)
        self._settings = settings
        self._threads = ThreadPoolExecutor(2)
        self._cache: dict[Constraint, Future[Grammar]] = {}

    def compile(self, constraint: Constraint) -> Future[Grammar]:
        if constraint not in self._cache:
            self._cache[constraint] = self._threads.submit(self._build, constraint)
        return self._cache[constraint]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _build(self, constraint: Constraint) -> Grammar:
        try:
            return _Grammar(constraint, self._compile(constraint))
        except (RuntimeError, ValueError) as error:
            raise ConstraintError(str(error)) from error

    def _compile(self, constraint: Constraint) -> xgrammar.CompiledGrammar:
        match constraint:
            case JsonSchema(schema, spaced):
                return self._library.compile_json_schema(
                    schema,
                    any_whitespace=spaced and self._settings.any_whitespace,
                    strict_mode='"properties"' in schema,
                    max_whitespace_cnt=20,
                )
            case Regex(pattern):
                return self._library.compile_regex(pattern)
            case Choice(options):
                return self._library.compile_regex("|".join(map(re.escape, options)))
            case Ebnf(text):
                return self._library.compile_grammar(text)
            case StructuralTag(tag):
                return self._library.compile_structural_tag(tag)
        from grammar.calls import call_tag

        return self._library.compile_structural_tag(call_tag(constraint))
