"""Masks from llguidance.

Its own rollback can leave a stale mask, so a matcher goes back by replaying on a copy. A copy costs more the
longer the answer, so one trails behind and catches up only when it is needed. Copies share one lexer, which
grows as it is used and fails for all of them at once; a matcher then starts afresh, once.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from ctypes import addressof, c_char

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer, TokenizerWrapper

from thinkgate.grammar.backends.time_limit import QUICK_SECONDS, MaskTimer
from thinkgate.grammar.constraints import ConstraintError
from thinkgate.grammar.ir.emit import CONTROL_PREFIX
from thinkgate.grammar.ir.loading import new_matcher
from thinkgate.grammar.matcher import Mask, MatcherError
from thinkgate.grammar.vocabulary import TokenizerInfo

DEAD_END = "no text can follow."

# Where the lexer can take any text of a slice's form, all the slice's tokens are allowed at one stroke.
_PLAIN = r'(?u:[^"\\\x00-\x1F\x7F\u2028\u2029])'
# Free text and `[^/]` patterns refuse some of these characters, and still get the smaller slices.
_PLAINER = r'(?u:[^"\\\x00-\x1F\x7F\u2028\u2029</{\[])'
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    f"{_PLAIN}+",
    f"{_PLAINER}+",
    *(f"{_PLAINER}{{1,{n}}}" for n in (30, 10, 7, 4)),
]

# The library does not report its memory. These are upper estimates; `benchmarks.schema_memory` tests them.
_BASE_BYTES = 200_000
_BYTES_PER_CHARACTER = 60
_BYTES_PER_SECOND = 100_000_000
_MAX_LEXER_BYTES = 100_000_000
_LEXER_WORK_SECONDS = 0.0001
_MAX_LEXER_SECONDS = 2.0
_MAX_FORCED_BYTES = 256
_MAX_FORCED_TEXTS = 256
_MAX_TRAILED_TOKENS = 64


class _Tokens:
    """What `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokenizer_info: TokenizerInfo, encode: Callable[[str], list[int]]) -> None:
        # The library never lets a token that starts with 0xFF match text.
        self.tokens = [
            piece or b"\xff<%d>" % token for token, piece in enumerate(tokenizer_info.text_pieces())
        ]
        for token, piece in tokenizer_info.markers.items():
            self.tokens[token] = CONTROL_PREFIX + piece
        self.eos_token_id = tokenizer_info.end_of_turn[0]
        self._encode = encode

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("This is how the wrapper learns to pass text.")
        return self._encode(text)


class Guidance:
    def __init__(
        self, tokenizer_info: TokenizerInfo, encode: Callable[[str], list[int]] = lambda text: []
    ) -> None:
        """Only `forced_tokens` needs `encode`."""
        tokens = _Tokens(tokenizer_info, encode)
        self.stops = frozenset(tokenizer_info.end_of_turn)
        self.pieces = tokenizer_info.pieces
        self.mask_bytes = (len(tokenizer_info.pieces) + 31) // 32 * 4
        self.tokenizer = LLTokenizer(
            TokenizerWrapper(tokens), eos_token=list(tokenizer_info.end_of_turn), slices=_SLICES
        )
        tokens.tokens.clear()
        self._per_thread = threading.local()

    def load(self, lark: str, slow: bool = False) -> GuidanceMasks:
        """Raises ConstraintError. The library works without the GIL."""
        return GuidanceMasks(self, lark, slow)

    def consume_without_gil(self, matcher: LLMatcher, tokens: list[int]) -> None:
        """Only the library's batch call releases the GIL for this, and only for a batch of two or more."""
        local = self._per_thread
        if not hasattr(local, "executor"):
            local.executor, local.filler = LLExecutor(1), new_matcher(self.tokenizer, 'start: ""')
        for token in tokens:
            local.executor.consume_token_par([(matcher, token), (local.filler, self.tokenizer.eos_token)])


class GuidanceMasks:
    def __init__(self, library: Guidance, lark: str, slow: bool) -> None:
        self.library, self._lark = library, lark
        self.timer = MaskTimer(slow)
        self.forced: dict[bytes, list[int]] = {}
        self.renew()
        start = time.thread_time()
        # Every copy then starts with this mask at hand.
        self.first.compute_bitmask()
        self.timer.record(time.thread_time() - start)
        if self.first.is_error():
            raise ConstraintError(f"The constraint cannot be compiled: {_cause(self.first)}")

    @property
    def size(self) -> int:
        lexer = min(int(self.work * _BYTES_PER_SECOND), _MAX_LEXER_BYTES)
        return _BASE_BYTES + _BYTES_PER_CHARACTER * len(self._lark) + lexer

    def renew(self) -> None:
        self.first = new_matcher(self.library.tokenizer, self._lark)
        self.work = 0.0
        """Seconds of masks that may have grown the lexer."""

    def matcher(self) -> GuidanceMatcher:
        return GuidanceMatcher(self)


class GuidanceMatcher:
    """Once its grammar is slow, `accept` only reads the last mask, and `fill_mask` does all the library's work."""

    __slots__ = (
        *("_committed", "_ended", "_inner", "_mask", "_masks", "_num_deferred", "_origin", "_renewed"),
        *("_saved", "_saved_at", "_stops", "_timer", "_tokens"),
    )

    def __init__(self, masks: GuidanceMasks) -> None:
        self._masks, self._stops, self._timer = masks, masks.library.stops, masks.timer
        self._origin = masks.first
        """The matcher whose lexer this one shares."""
        self._inner = self._origin.deep_copy()
        self._tokens: list[int] = []
        self._ended = self._renewed = False
        self._saved: LLMatcher | None = None
        """A copy that has taken `_saved_at` tokens, all of them committed."""
        self._saved_at = self._committed = 0
        self._num_deferred = 0
        """Of a slow grammar: the last tokens, which `_inner` has yet to take."""
        self._mask: Mask | None = None
        """Of a slow grammar: the mask after `_tokens`, once it is known."""

    def accept(self, token: int) -> bool:
        inner = self._inner
        if self._ended:
            return False
        if self._timer.slow:
            return self._accept_by_mask(token)
        if token in self._stops:
            # The library counts an end of turn in some states and not in others, so it never sees one.
            self._ended = inner.is_accepting()
            return self._ended
        self._save()
        if inner.try_consume_tokens([token]):
            self._tokens.append(token)
            return True
        if inner.is_error():
            self._recover()
            return self.accept(token)
        return False

    def allows(self, tokens: list[int]) -> bool:
        """Whether all of `tokens` could come next. Only just after `fill_mask`."""
        return self._inner.validate_tokens(tokens) == len(tokens)

    def rollback(self, count: int) -> None:
        if count and self._ended:
            self._ended, count = False, count - 1
        if not count:
            return
        del self._tokens[-count:]
        self._mask = None
        if count <= self._num_deferred:
            self._num_deferred -= count
        else:
            assert self._saved is not None
            self._consume(self._saved, self._tokens[self._saved_at : self._committed])
            self._resume_from(self._saved)

    def commit(self) -> None:
        self._committed = len(self._tokens)
        if self._committed - self._saved_at > _MAX_TRAILED_TOKENS:
            self._saved = None

    def fill_mask(self, mask: Mask) -> None:
        timer = self._timer
        timer.check()
        if timer.slow:
            self._catch_up()
        # Off the clock, since allocating may set off a garbage collection.
        address = addressof(c_char.from_buffer(mask.data))
        start = time.thread_time()
        self._inner.unsafe_compute_mask_ptr(address, mask.nbytes)
        seconds = time.thread_time() - start
        timer.record(seconds)
        if seconds > _LEXER_WORK_SECONDS:
            self._masks.work += seconds
        if self._inner.is_error():
            self._recover()
            self.fill_mask(mask)
        elif timer.slow:
            self._mask = mask.copy()

    def forced_tokens(self) -> list[int]:
        # The library holds the GIL while it looks for them.
        if self._ended or self._timer.slow:
            return []
        # Finding forced bytes pushes them into the parser, so a copy does it.
        start, probe = time.thread_time(), self._inner.deep_copy()
        forced = probe.compute_ff_bytes()
        if (seconds := time.thread_time() - start) > QUICK_SECONDS:
            self._timer.record(seconds)
        known = self._masks.forced
        if not forced:
            return []
        if forced not in known:
            if len(known) == _MAX_FORCED_TEXTS or len(forced) > _MAX_FORCED_BYTES:
                return self._tokenize_forced(probe, forced)
            known[forced] = self._tokenize_forced(probe, forced)
        return list(known[forced])

    def _tokenize_forced(self, probe: LLMatcher, forced: bytes) -> list[int]:
        pieces, tokens = self._masks.library.pieces, probe.compute_ff_tokens()
        # A tokenizer may add a space in front, or read a control token into a constant.
        tokens = tokens[: self._inner.validate_tokens(tokens)]
        return tokens if forced.startswith(b"".join(pieces[token] for token in tokens)) else []

    def _accept_by_mask(self, token: int) -> bool:
        if (mask := self._mask) is None:
            self.fill_mask(mask := np.empty(self._masks.library.mask_bytes // 4, np.int32))
        if not int(mask[token >> 5]) >> (token & 31) & 1:
            return False
        if token in self._stops:
            self._ended = True
        else:
            self._tokens.append(token)
            self._mask, self._num_deferred = None, self._num_deferred + 1
        return True

    def _catch_up(self) -> None:
        masks = self._masks
        # The library bounds the lexer's states but not its memory, so a lexer that has worked long is dropped.
        if masks.work > _MAX_LEXER_SECONDS:
            masks.renew()
        if self._origin is not masks.first:
            self._move_to_new_lexer()
        elif self._num_deferred:
            self._save()
            self._consume(self._inner, self._tokens[-self._num_deferred :])
            self._num_deferred = 0

    def _save(self) -> None:
        if self._saved is None:
            self._saved, self._saved_at = self._inner.deep_copy(), len(self._tokens) - self._num_deferred

    def _consume(self, matcher: LLMatcher, tokens: list[int]) -> None:
        if self._timer.slow:
            self._masks.library.consume_without_gil(matcher, tokens)
        else:
            matcher.consume_tokens(tokens)

    def _recover(self) -> None:
        if self._renewed:
            raise MatcherError(f"The constraint is too complex to follow: {_cause(self._inner)}")
        self._renewed = True
        if self._origin is self._masks.first:
            self._masks.renew()
        self._move_to_new_lexer()

    def _move_to_new_lexer(self) -> None:
        self._origin = self._masks.first
        fresh = self._origin.deep_copy()
        self._consume(fresh, self._tokens[: self._committed])
        self._resume_from(fresh)

    def _resume_from(self, committed: LLMatcher) -> None:
        self._saved, self._saved_at, self._num_deferred = committed, self._committed, 0
        self._inner = committed.deep_copy()
        self._consume(self._inner, self._tokens[self._committed :])


def _cause(matcher: LLMatcher) -> str:
    error = matcher.get_error().strip()
    if "u16::MAX" in error:
        return "it needs more than 65,000 distinct rules and terminals, which is the limit."
    return DEAD_END if error.startswith("NoExtension") else error.splitlines()[0][:300]
