"""Turns constraints into grammars, off the caller's thread, and keeps the latest within a budget of bytes.

A worker process lowers and compiles each new constraint first. Only what has come through there is loaded
into this process, by native code that does not hold the GIL.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

from thinkgate.grammar.backends.guidance import Guidance
from thinkgate.grammar.backends.unique_keys import KeyTokens, UniqueKeys
from thinkgate.grammar.backends.xgrammar import XGrammar
from thinkgate.grammar.constraints import Constraint, ConstraintError, GrammarSettings, Violation
from thinkgate.grammar.matcher import Grammar, Matcher
from thinkgate.grammar.vocabulary import TokenizerInfo
from thinkgate.grammar.workers.pool import WorkerLost, WorkerPool, as_refusal
from thinkgate.grammar.workers.protocol import Compiled
from thinkgate.reasoning.vocabulary import Vocabulary

_ENTRY_BYTES = 10_000


class _Masks(Protocol):
    @property
    def size(self) -> int:
        """In bytes. It may grow with use."""

    def matcher(self) -> Matcher: ...


@dataclass(frozen=True)
class CompiledGrammar:
    backend: str
    checked_afterwards: bool
    _constraint: Constraint
    _masks: _Masks
    _keys: KeyTokens | None
    _workers: WorkerPool

    @property
    def slow(self) -> bool:
        """A mask may take more than about 2 ms, so matchers should run off the engine's thread."""
        return False

    def matcher(self) -> Matcher:
        matcher = self._masks.matcher()
        return UniqueKeys(matcher, self._keys) if self._keys else matcher

    def check(self, answer: bytes) -> Future[Any]:
        """Final validation. The result is None or a `Violation`."""
        return self._workers.submit("check", (self._constraint, answer), _as_violation)


@dataclass
class _Entry:
    future: Future[Grammar]
    own_bytes: int = _ENTRY_BYTES
    masks: _Masks | None = None

    @property
    def size(self) -> int:
        return self.own_bytes + (self.masks.size if self.masks else 0)


class Compiler:
    def __init__(self, vocabulary: Vocabulary, settings: GrammarSettings) -> None:
        self._tokenizer_info, self._budget = TokenizerInfo.of(vocabulary), settings.cache_bytes
        self.workers = WorkerPool(self._tokenizer_info, settings)
        self._guidance = Guidance(self._tokenizer_info, vocabulary.encode)
        self._keys = KeyTokens(self._tokenizer_info.text_pieces())
        self._lock = threading.Lock()
        self._cache: OrderedDict[Constraint, _Entry] = OrderedDict()

    def warm(self) -> None:
        """Block until a first constraint would wait for nothing but its own compilation."""
        _ = self._xgrammar
        self.workers.warm()

    def compile(self, constraint: Constraint) -> Future[Grammar]:
        """Returns at once. The future is shared, and fails with ConstraintError."""
        with self._lock:
            if constraint in self._cache:
                self._cache.move_to_end(constraint)
            else:
                future = self.workers.submit("compile", (constraint,), partial(self._load, constraint))
                self._cache[constraint] = _Entry(future)
            return self._cache[constraint].future

    def close(self) -> None:
        self.workers.close()

    @cached_property
    def _xgrammar(self) -> XGrammar:
        return XGrammar(self._tokenizer_info)

    def _load(self, constraint: Constraint, outcome: Compiled | ConstraintError) -> Grammar:
        if isinstance(outcome, WorkerLost):
            with self._lock:
                self._cache.pop(constraint, None)
            raise as_refusal(outcome)
        masks: _Masks | None = None
        try:
            if isinstance(outcome, ConstraintError):
                raise outcome
            masks = (self._guidance if outcome.backend == "guidance" else self._xgrammar).load(outcome.source)
        finally:
            self._settle(constraint, masks)
        keys = self._keys if outcome.has_open_keys else None
        return CompiledGrammar(
            outcome.backend, outcome.checked_afterwards, constraint, masks, keys, self.workers
        )

    def _settle(self, constraint: Constraint, masks: _Masks | None) -> None:
        """Weigh a finished entry, refused ones too, and drop the least recently used until all fit."""
        key_bytes = 4 * len(repr(constraint))
        with self._lock:
            if entry := self._cache.get(constraint):
                entry.own_bytes, entry.masks = _ENTRY_BYTES + key_bytes, masks
            total = sum(entry.size for entry in self._cache.values())
            while total > self._budget and self._cache:
                total -= self._cache.popitem(last=False)[1].size


def _as_violation(outcome: Any) -> Violation | None:
    if outcome is None or isinstance(outcome, Violation):
        return outcome
    return Violation(f"validating it {outcome}" if isinstance(outcome, WorkerLost) else outcome)
