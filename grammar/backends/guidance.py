"""Masks from llguidance.

A matcher keeps its own list of tokens, and brings the library up to date only when it needs an answer that the
grammar's `MaskCache` does not have. So a rollback is a shorter list, whatever the answer's length.

The library's matchers of one grammar share a lexer and its lock. The lexer grows as it is used and fails for all
of them at once; a matcher then starts afresh, once.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from ctypes import addressof, c_char

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer, TokenizerWrapper

from thinkgate.grammar.backends.mask_cache import KnownMask, MaskCache
from thinkgate.grammar.backends.time_limit import QUICK_SECONDS, MaskTimer
from thinkgate.grammar.constraints import ConstraintError
from thinkgate.grammar.ir.automaton import OutOfCredit, State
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
        self.spellings = tokens.tokens
        """Each token's bytes as the rules see them."""
        self._per_thread = threading.local()

    def load(self, lark: str, slow: bool = False, rules: bytes | None = None) -> GuidanceMasks:
        """Raises ConstraintError. The library works without the GIL. With `rules`, masks are cached."""
        return GuidanceMasks(self, lark, slow, MaskCache(rules, self.spellings) if rules else None)

    def consume_without_gil(self, matcher: LLMatcher, tokens: list[int]) -> None:
        """Only the library's batch call releases the GIL for this, and only for a batch of two or more."""
        local = self._per_thread
        if not hasattr(local, "executor"):
            local.executor, local.filler = LLExecutor(1), new_matcher(self.tokenizer, 'start: ""')
        for token in tokens:
            local.executor.consume_token_par([(matcher, token), (local.filler, self.tokenizer.eos_token)])


class GuidanceMasks:
    def __init__(self, library: Guidance, lark: str, slow: bool, cache: MaskCache | None) -> None:
        self.library, self._lark, self.cache = library, lark, cache
        self.masks_to_time = 0
        """How many more masks are filled one at a time, because it was part of a batch that took long."""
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
        return (
            _BASE_BYTES
            + _BYTES_PER_CHARACTER * len(self._lark)
            + lexer
            + (self.cache.size if self.cache else 0)
        )

    def renew(self) -> None:
        self.first = new_matcher(self.library.tokenizer, self._lark)
        self.work = 0.0
        """Seconds of masks that may have grown the lexer."""

    def matcher(self) -> GuidanceMatcher:
        return GuidanceMatcher(self)


class GuidanceMatcher:
    """Once its grammar is slow, `accept` only reads the last mask, and `fill_mask` does all the library's work."""

    __slots__ = (
        *("_ended", "_inner", "_known", "_masked_at", "_num_agreed", "_num_fed", "_origin", "_renewed"),
        *("_spellings", "_states", "_stops", "_timer", "_tokens", "masks"),
    )

    _num_fed: int
    """How many tokens the library's matcher, `_inner`, has taken."""
    _num_agreed: int
    """How many of those have not been rolled back since."""
    _masked_at: int
    """How many it had taken when it last computed a mask."""

    def __init__(self, masks: GuidanceMasks) -> None:
        self.masks, self._timer = masks, masks.timer
        self._stops, self._spellings = masks.library.stops, masks.library.spellings
        self._tokens: list[int] = []
        self._states: list[State] = []
        """The automaton's state at the start and after each of `_tokens`, as far as it has followed them."""
        self._known: KnownMask | None = None
        """The mask after `_tokens`, if it is cached or the grammar is slow."""
        self._ended = self._renewed = False
        self._restart()

    def accept(self, token: int) -> bool:
        if self._ended:
            return False
        if self._known is None and self._timer.slow:
            self.fill_mask(np.empty(self.masks.library.mask_bytes // 4, np.int32))
        known = self._known
        if not (known.bits[token >> 3] >> (token & 7) & 1 if known else self._library_accepts(token)):
            return False
        if token in self._stops:
            self._ended = True
            return True
        tokens, states = self._tokens, self._states
        tokens.append(token)
        self._known = None
        if len(states) == len(tokens) and not self._timer.slow:
            state = states[-1]
            try:
                for byte in self._spellings[token]:
                    state = state[byte]
            except OutOfCredit:
                return True
            states.append(state)
            self._known = state.mask
        return True

    def allows(self, tokens: list[int]) -> bool:
        """Whether all of `tokens` could come next."""
        return self._synced().validate_tokens(tokens) == len(tokens)

    def rollback(self, count: int) -> None:
        if count and self._ended:
            self._ended, count = False, count - 1
        if not count:
            return
        states, kept = self._states, len(self._tokens) - count
        del self._tokens[kept:], states[kept + 1 :]
        self._known = states[kept].mask if kept < len(states) else None
        if kept < self._num_agreed:
            self._num_agreed = kept

    def commit(self) -> None:
        pass

    def shared_mask(self) -> Mask | None:
        return self._known.words if self._known else None

    def fill_mask(self, mask: Mask) -> None:
        if known := self._known:
            mask[:] = known.words
            return
        if not self._timer.slow and (state := self._locate()) is not None and state.mask:
            self._known = state.mask
            mask[:] = state.mask.words
            return
        self._timer.check()
        inner = self._synced()
        # Off the clock, since allocating may set off a garbage collection.
        address = addressof(c_char.from_buffer(mask.data))
        # The thread's clock takes a system call, so it is read again only after a mask that may have been slow.
        start, wall_start = time.thread_time(), time.perf_counter()
        inner.unsafe_compute_mask_ptr(address, mask.nbytes)
        seconds = time.perf_counter() - wall_start
        if seconds > _LEXER_WORK_SECONDS:
            seconds = time.thread_time() - start
        self._timer.record(seconds)
        self.finish_mask(mask, seconds)

    def start_mask(self) -> LLMatcher | None:
        """For a caller that has the library fill many masks at once: its matcher, and then call `finish_mask`.

        None means that this mask should come from `fill_mask`.
        """
        if self._known or self._timer.slow:
            return None
        if self.masks.masks_to_time:
            self.masks.masks_to_time -= 1
            return None
        if (state := self._locate()) is not None and state.mask:
            self._known = state.mask
            return None
        return self._synced()

    def finish_mask(self, mask: Mask, seconds: float) -> None:
        """The library has written `mask`, in about so much time."""
        self._masked_at, states = self._num_fed, self._states
        if seconds > _LEXER_WORK_SECONDS:
            self.masks.work += seconds
        if self._inner.is_error():
            self._recover()
            self.fill_mask(mask)
        elif self._timer.slow:
            self._known = KnownMask.of(mask.tobytes())
        elif len(states) > self._num_fed and self.masks.cache:
            self._known = self.masks.cache.store(states[-1], mask)

    def forced_tokens(self) -> list[int]:
        # The library holds the GIL while it looks for them.
        if self._ended or self._timer.slow:
            return []
        states = self._states
        if len(states) <= len(self._tokens) or not states[-1].is_known:
            return self._find_forced()
        if states[-1].forced_tokens is None:
            states[-1].forced_tokens = self._find_forced()
        return list(states[-1].forced_tokens)

    def _find_forced(self) -> list[int]:
        # Finding forced bytes pushes them into the parser. Only a rollback takes them out again.
        inner = self._synced() if self._tokens else self._origin.deep_copy()
        start = time.thread_time()
        forced = inner.compute_ff_bytes()
        if (seconds := time.thread_time() - start) > QUICK_SECONDS:
            self._timer.record(seconds)
        if not forced:
            return []
        known = self.masks.forced
        if (tokens := known.get(forced)) is None:
            tokens = self._tokenize_forced(inner, forced)
            if len(known) < _MAX_FORCED_TEXTS and len(forced) <= _MAX_FORCED_BYTES:
                known[forced] = tokens
        if self._tokens:
            inner.rollback(1)
            inner.consume_token(self._tokens[-1])
        return list(tokens)

    def _tokenize_forced(self, inner: LLMatcher, forced: bytes) -> list[int]:
        pieces, tokens = self.masks.library.pieces, inner.compute_ff_tokens()
        # A tokenizer may add a space in front, or read a control token into a constant.
        tokens = tokens[: inner.validate_tokens(tokens)]
        return tokens if forced.startswith(b"".join(pieces[token] for token in tokens)) else []

    def _locate(self) -> State | None:
        cache = self.masks.cache
        return cache.locate(self._states, self._tokens) if cache else None

    def _library_accepts(self, token: int) -> bool:
        inner = self._synced()
        if token in self._stops:
            # The library counts an end of turn in some states and not in others, so it never sees one.
            if inner.is_accepting():
                return True
        elif inner.try_consume_tokens([token]):
            self._num_fed = self._num_agreed = self._num_fed + 1
            return True
        if not inner.is_error():
            return False
        self._recover()
        return self._library_accepts(token)

    def _synced(self) -> LLMatcher:
        """The library's matcher, once it has taken exactly `_tokens`."""
        masks, slow = self.masks, self._timer.slow
        if slow:
            # The library bounds the lexer's states but not its memory, so one that has worked long is dropped.
            if masks.work > _MAX_LEXER_SECONDS:
                masks.renew()
            if self._origin is not masks.first:
                self._restart()
        if self._num_fed > self._num_agreed:
            self._roll_library_back()
        if self._num_fed < len(self._tokens):
            if slow:
                masks.library.consume_without_gil(self._inner, self._tokens[self._num_fed :])
            else:
                self._inner.consume_tokens(self._tokens[self._num_fed :])
            self._num_fed = self._num_agreed = len(self._tokens)
        return self._inner

    def _roll_library_back(self) -> None:
        if not self._inner.rollback(self._num_fed - self._num_agreed):
            self._restart()  # A client's Lark with `stop` or `max_tokens` cannot go back.
            return
        self._num_fed = self._num_agreed
        if self._masked_at > self._num_fed:
            # The library keeps its last mask under the parser's row number, which other tokens may now reach
            # with another parse. Only computing a mask replaces it.
            self._inner.compute_bitmask()
            self._masked_at = self._num_fed

    def _recover(self) -> None:
        if self._renewed:
            raise MatcherError(f"The constraint is too complex to follow: {_cause(self._inner)}")
        self._renewed = True
        if self._origin is self.masks.first:
            self.masks.renew()
        self._restart()

    def _restart(self) -> None:
        self._origin = self.masks.first
        """The matcher whose lexer this one shares."""
        self._inner = self._origin.deep_copy()
        self._num_fed = self._num_agreed = self._masked_at = 0


def _cause(matcher: LLMatcher) -> str:
    error = matcher.get_error().strip()
    if "u16::MAX" in error:
        return "it needs more than 65,000 distinct rules and terminals, which is the limit."
    return DEAD_END if error.startswith("NoExtension") else error.splitlines()[0][:300]
