"""Masks from xgrammar, whose parser needs no lexer and so follows any GBNF grammar exactly."""

from __future__ import annotations

import importlib
import importlib.util
import random
import re
import sys
import time
from typing import Any

import numpy as np

from thinkgate.grammar.backends.time_limit import SLOW_SECONDS, Pace
from thinkgate.grammar.constraints import ConstraintError
from thinkgate.grammar.matcher import Mask, MatcherError
from thinkgate.grammar.vocabulary import TokenizerInfo

_RAW_VOCABULARY = 0
_TRIAL_TOKENS = 24


def _bindings() -> Any:
    """The library's native classes. Its package imports torch and transformers, which take seconds."""
    if "xgrammar.base" not in sys.modules:
        specification = importlib.util.find_spec("xgrammar")
        assert specification is not None
        sys.modules["xgrammar"] = importlib.util.module_from_spec(specification)
        try:
            importlib.import_module("xgrammar.load_binding")
            importlib.import_module("xgrammar.base")
        finally:
            del sys.modules["xgrammar"]
    return sys.modules["xgrammar.base"]._core


class XGrammar:
    def __init__(self, tokenizer_info: TokenizerInfo) -> None:
        self.native, self.size = _bindings(), len(tokenizer_info.pieces)
        stops = list(tokenizer_info.end_of_turn)
        self._tokens = self.native.TokenizerInfo(
            tokenizer_info.text_pieces(), _RAW_VOCABULARY, self.size, stops, False
        )

    def compile(self, ebnf: str) -> XGrammarMasks:
        """Raises ConstraintError."""
        # One thread, no cache and no limit on it, every mask worked out now.
        compiler = self.native.GrammarCompiler(self._tokens, 1, False, -1, False)
        try:
            return XGrammarMasks(self, compiler.compile_grammar_from_strings(ebnf, "root"))
        except (RuntimeError, ValueError) as error:
            cause = re.sub(r"^\[[\d:]+\] \S+ ", "", str(error).strip()).splitlines()[0][:300]
            raise ConstraintError(f"The grammar cannot be compiled: {cause}") from error

    def load(self, serialized: str) -> XGrammarMasks:
        return XGrammarMasks(self, self.native.CompiledGrammar.deserialize_json(serialized, self._tokens))


class XGrammarMasks:
    def __init__(self, library: XGrammar, compiled: Any) -> None:
        self._library, self._compiled = library, compiled
        self.size = int(compiled.memory_size_bytes())

    def matcher(self) -> XGrammarMatcher:
        # The tokenizer's stop tokens, one of which must come; rollback without limit; no temperature.
        return XGrammarMatcher(self._library.native.GrammarMatcher(self._compiled, None, False, -1, None))

    def serialize(self) -> str:
        return str(self._compiled.serialize_json())

    def slowest_mask(self) -> float:
        """Seconds, on a short random walk. Raises MatcherError at a dead end."""
        matcher, rng, slowest = self.matcher(), random.Random(0), 0.0
        row = np.zeros((self._library.size + 31) // 32, np.int32)
        for _ in range(_TRIAL_TOKENS):
            start = time.thread_time()
            matcher.fill_mask(row)
            slowest = max(slowest, time.thread_time() - start)
            word = int(rng.choice(np.flatnonzero(row)))
            bit = rng.choice([bit for bit in range(32) if int(row[word]) >> bit & 1])
            if slowest > SLOW_SECONDS or not matcher.accept(word * 32 + bit) or matcher.has_ended():
                break
        return slowest


class XGrammarMatcher:
    __slots__ = ("_inner", "_pace")

    def __init__(self, inner: Any) -> None:
        self._inner, self._pace = inner, Pace()

    def accept(self, token: int) -> bool:
        return not self._inner.is_terminated() and bool(self._inner.accept_token(token, False))

    def rollback(self, count: int) -> None:
        self._inner.rollback(count)

    def commit(self) -> None:
        pass

    def has_ended(self) -> bool:
        return bool(self._inner.is_terminated())

    def fill_mask(self, row: Mask) -> None:
        clock = self._pace.clock
        start = clock()
        self._inner.fill_next_token_bitmask(row, 0, False)
        if (seconds := clock() - start) > SLOW_SECONDS:
            self._pace.charge(seconds)
        if not row.any():
            raise MatcherError("The grammar has a dead end: no text can follow.")

    def forced_tokens(self) -> list[int]:
        return [] if self._inner.is_terminated() else list(self._inner.find_jump_forward_tokens())
