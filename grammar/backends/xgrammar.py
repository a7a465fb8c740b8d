"""Masks from xgrammar, whose parser needs no lexer and so follows any GBNF grammar exactly.

Its public classes cannot be imported without torch and transformers, which a worker has no room for. So this
calls the native classes under them, whose signatures change between releases: the version is pinned exactly.
Nothing is loaded until an `XGrammar` is made.
"""

from __future__ import annotations

import importlib
import importlib.util
import re
import sys
import time
from typing import Any

from thinkgate.grammar.backends.time_limit import MaskTimer
from thinkgate.grammar.constraints import ConstraintError
from thinkgate.grammar.matcher import Mask, MatcherError
from thinkgate.grammar.vocabulary import TokenizerInfo

_RAW_VOCABULARY = 0


def _bindings() -> Any:
    """The library's native classes, without running its package's `__init__`."""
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

    def load(self, serialized: str, slow: bool = False, rules: bytes | None = None) -> XGrammarMasks:
        """The library has its own cache of masks, so it needs no `rules`."""
        return XGrammarMasks(
            self, self.native.CompiledGrammar.deserialize_json(serialized, self._tokens), slow
        )


class XGrammarMasks:
    def __init__(self, library: XGrammar, compiled: Any, slow: bool = False) -> None:
        self._library, self._compiled = library, compiled
        self.size = int(compiled.memory_size_bytes())
        self.timer = MaskTimer(slow)

    def matcher(self) -> XGrammarMatcher:
        # The tokenizer's stop tokens, one of which must come; rollback without limit; no temperature.
        inner = self._library.native.GrammarMatcher(self._compiled, None, False, -1, None)
        return XGrammarMatcher(inner, self.timer)

    def serialize(self) -> str:
        return str(self._compiled.serialize_json())


class XGrammarMatcher:
    """The library works without the GIL."""

    __slots__ = ("_inner", "_timer")

    def __init__(self, inner: Any, timer: MaskTimer) -> None:
        self._inner, self._timer = inner, timer

    def accept(self, token: int) -> bool:
        return not self._inner.is_terminated() and bool(self._inner.accept_token(token, False))

    def rollback(self, count: int) -> None:
        self._inner.rollback(count)

    def commit(self) -> None:
        pass

    def shared_mask(self) -> None:
        return None

    def fill_mask(self, mask: Mask) -> None:
        self._timer.check()
        start = time.thread_time()
        self._inner.fill_next_token_bitmask(mask, 0, False)
        self._timer.record(time.thread_time() - start)
        if not mask.any():
            raise MatcherError("The grammar has a dead end: no text can follow.")

    def forced_tokens(self) -> list[int]:
        return [] if self._inner.is_terminated() else list(self._inner.find_jump_forward_tokens())
