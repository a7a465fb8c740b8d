"""Turns constraints into grammars, off the caller's thread, and keeps the latest within a budget of bytes.

A worker process lowers and compiles each new constraint first. Only what has come through there is loaded
into this process, by native code that does not hold the GIL.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

from thinkgate.grammar.backends.guidance import Guidance
from thinkgate.grammar.backends.key_scanner import KeySyntax
from thinkgate.grammar.backends.time_limit import MaskTimer
from thinkgate.grammar.backends.unique_keys import KeyTokens, UniqueKeys
from thinkgate.grammar.backends.xgrammar import XGrammar
from thinkgate.grammar.constraints import Constraint, ConstraintError, GrammarSettings, ToolUse, Violation
from thinkgate.grammar.matcher import Grammar, Matcher
from thinkgate.grammar.overruling import Objection, Wish
from thinkgate.grammar.vocabulary import TokenizerInfo
from thinkgate.grammar.workers.pool import WorkerLost, WorkerPool, as_refusal
from thinkgate.grammar.workers.protocol import Compiled
from thinkgate.reasoning.vocabulary import Vocabulary

_ENTRY_BYTES = 10_000
_Problem = TypeVar("_Problem", ConstraintError, Violation)


class _Masks(Protocol):
    timer: MaskTimer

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
    _keys: KeySyntax | None
    _key_tokens: KeyTokens
    _workers: WorkerPool

    @property
    def slow(self) -> bool:
        """A mask may take more than about 2 ms. This may turn true with use, and never turns false."""
        return self._masks.timer.slow

    def matcher(self) -> Matcher:
        matcher = self._masks.matcher()
        return UniqueKeys(matcher, self._key_tokens, self._keys, self._masks.timer) if self._keys else matcher

    def check(self, answer: bytes, cut: bool = False) -> Future[Violation | None]:
        if cut and not (answer and isinstance(self._constraint, ToolUse)):
            no_calls: Future[Violation | None] = Future()
            no_calls.set_result(None)
            return no_calls
        return self._workers.submit(
            "check", (self._constraint, answer, cut), partial(_as_violation, self._constraint)
        )

    def objections(self, answer: bytes, wishes: list[Wish]) -> Future[list[Objection]]:
        # A lost worker must not cost a valid answer.
        arguments = self._constraint, answer, wishes
        return self._workers.submit(
            "objections", arguments, lambda found: found if isinstance(found, list) else []
        )


@dataclass
class _Entry:
    future: Future[Grammar]
    num_waiting: int = 0
    own_bytes: int = _ENTRY_BYTES
    masks: _Masks | None = None

    @property
    def size(self) -> int:
        return self.own_bytes + (self.masks.size if self.masks else 0)


class Compiler:
    def __init__(self, vocabulary: Vocabulary, settings: GrammarSettings) -> None:
        self._tokenizer_info, self._settings = TokenizerInfo.of(vocabulary), settings
        self.workers = WorkerPool(self._tokenizer_info, settings)
        self._guidance = Guidance(self._tokenizer_info, vocabulary.encode)
        self._xgrammar: XGrammar | None = None
        self._key_tokens = KeyTokens(self._tokenizer_info.pieces)
        self._lock, self._xgrammar_lock = threading.RLock(), threading.Lock()
        self._cache: OrderedDict[Constraint, _Entry] = OrderedDict()

    def warm(self) -> None:
        """Block until a first schema would wait for nothing but its own compilation."""
        if self._settings.backend == "xgrammar":
            self._load_xgrammar()
        self.workers.warm()

    def compile(self, constraint: Constraint) -> Future[Grammar]:
        """Returns at once. The future fails with ConstraintError.

        A caller that leaves cancels its future. The work is shared, and stops once every caller has left.
        """
        with self._lock:
            if constraint not in self._cache:
                future = self.workers.submit("compile", (constraint,), partial(self._load, constraint))
                self._cache[constraint] = _Entry(future)
            self._cache.move_to_end(constraint)
            entry = self._cache[constraint]
            if entry.future.done():
                return entry.future
            entry.num_waiting += 1
        own: Future[Grammar] = Future()
        own.add_done_callback(lambda _: self._leave(constraint, entry) if own.cancelled() else None)
        entry.future.add_done_callback(partial(_forward, own))
        return own

    def close(self) -> None:
        self.workers.close()

    def _leave(self, constraint: Constraint, entry: _Entry) -> None:
        with self._lock:
            entry.num_waiting -= 1
            if not entry.num_waiting and entry.future.cancel() and self._cache.get(constraint) is entry:
                del self._cache[constraint]

    def _load_xgrammar(self) -> XGrammar:
        with self._xgrammar_lock:
            self._xgrammar = self._xgrammar or XGrammar(self._tokenizer_info)
            return self._xgrammar

    def _load(self, constraint: Constraint, outcome: Compiled | ConstraintError) -> Grammar:
        if isinstance(outcome, WorkerLost):
            with self._lock:
                self._cache.pop(constraint, None)
            raise _blamed(as_refusal(outcome), constraint)
        masks: _Masks | None = None
        try:
            if isinstance(outcome, ConstraintError):
                raise _blamed(outcome, constraint)
            library = self._guidance if outcome.backend == "guidance" else self._load_xgrammar()
            masks = library.load(outcome.source, outcome.slow, outcome.rules)
        finally:
            self._settle(constraint, masks)
        return CompiledGrammar(
            outcome.backend,
            outcome.checked_afterwards,
            constraint,
            masks,
            outcome.keys,
            self._key_tokens,
            self.workers,
        )

    def _settle(self, constraint: Constraint, masks: _Masks | None) -> None:
        """Weigh a finished entry, refused ones too, and drop the least recently used until all fit."""
        key_bytes = 4 * len(repr(constraint))
        with self._lock:
            if entry := self._cache.get(constraint):
                entry.own_bytes, entry.masks = _ENTRY_BYTES + key_bytes, masks
            total = sum(entry.size for entry in self._cache.values())
            while total > self._settings.cache_bytes and self._cache:
                total -= self._cache.popitem(last=False)[1].size


def _forward(own: Future[Grammar], shared: Future[Grammar]) -> None:
    if not shared.cancelled() and own.set_running_or_notify_cancel():
        if error := shared.exception():
            own.set_exception(error)
        else:
            own.set_result(shared.result())


def _blamed(problem: _Problem, constraint: Constraint) -> _Problem:
    """Where there are only tools, nothing else can be at fault."""
    problem.in_tools |= isinstance(constraint, ToolUse) and constraint.answer is None
    return problem


def _as_violation(constraint: Constraint, outcome: object) -> Violation | None:
    if outcome is None or isinstance(outcome, Violation):
        return outcome
    clause = f"validating it {outcome}" if isinstance(outcome, WorkerLost) else outcome
    return _blamed(Violation(clause), constraint)
