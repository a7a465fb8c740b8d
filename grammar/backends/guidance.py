"""Masks from llguidance.

Its own rollback can leave a stale mask, so a matcher goes back by replaying on a copy. A copy costs more the
longer the answer, so one trails behind and catches up only when it is needed. Copies share one lexer, which
grows as it is used and fails for all of them at once; a matcher then starts afresh, once.
"""

from __future__ import annotations

from collections.abc import Callable
from ctypes import addressof, c_char

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from thinkgate.grammar.backends.time_limit import SLOW_SECONDS, Pace
from thinkgate.grammar.constraints import ConstraintError
from thinkgate.grammar.ir.emit import CONTROL_PREFIX
from thinkgate.grammar.ir.emptiness import limits
from thinkgate.grammar.matcher import Mask, MatcherError
from thinkgate.grammar.vocabulary import TokenizerInfo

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

    def load(self, lark: str) -> GuidanceMasks:
        """Raises ConstraintError. The library works without the GIL."""
        return GuidanceMasks(self, lark)


class GuidanceMasks:
    def __init__(self, library: Guidance, lark: str) -> None:
        self.library, self._lark = library, lark
        self.forced: dict[bytes, list[int]] = {}
        self.renew()
        # Every copy then starts with this mask at hand.
        self.first.compute_bitmask()
        if self.first.is_error():
            raise ConstraintError(f"The constraint cannot be compiled: {_cause(self.first)}")

    @property
    def size(self) -> int:
        lexer = min(int(self.work * _BYTES_PER_SECOND), _MAX_LEXER_BYTES)
        return _BASE_BYTES + _BYTES_PER_CHARACTER * len(self._lark) + lexer

    def renew(self) -> None:
        grammar = LLMatcher.grammar_from_lark(self._lark)
        self.first = LLMatcher(self.library.tokenizer, grammar, log_level=0, limits=limits())
        self.work = 0.0
        """Seconds of masks that may have grown the lexer."""

    def matcher(self) -> GuidanceMatcher:
        return GuidanceMatcher(self)


class GuidanceMatcher:
    __slots__ = (
        "_bytes",
        "_committed",
        "_ended",
        "_inner",
        "_masks",
        "_pace",
        "_renewed",
        "_saved",
        "_saved_at",
        "_stops",
        "_tokens",
    )

    def __init__(self, masks: GuidanceMasks) -> None:
        self._masks, self._stops, self._bytes = masks, masks.library.stops, masks.library.mask_bytes
        self._inner = masks.first.deep_copy()
        self._tokens: list[int] = []
        self._ended = False
        self._saved: LLMatcher | None = None
        """A copy that has taken `_saved_at` tokens, all of them committed."""
        self._saved_at = self._committed = 0
        self._pace, self._renewed = Pace(), False

    def accept(self, token: int) -> bool:
        inner = self._inner
        if self._ended:
            return False
        if token in self._stops:
            # The library counts an end of turn in some states and not in others, so it never sees one.
            self._ended = inner.is_accepting()
            return self._ended
        if self._saved is None:
            self._saved, self._saved_at = inner.deep_copy(), len(self._tokens)
        if inner.try_consume_tokens([token]):
            self._tokens.append(token)
            return True
        if inner.is_error():
            self._recover()
            return self.accept(token)
        return False

    def rollback(self, count: int) -> None:
        if count and self._ended:
            self._ended, count = False, count - 1
        if count:
            assert self._saved is not None
            del self._tokens[-count:]
            self._saved.consume_tokens(self._tokens[self._saved_at : self._committed])
            self._resume_from(self._saved)

    def commit(self) -> None:
        self._committed = len(self._tokens)
        if self._committed - self._saved_at > _MAX_TRAILED_TOKENS:
            self._saved = None

    def fill_mask(self, row: Mask) -> None:
        inner, clock = self._inner, self._pace.clock
        start = clock()
        inner.unsafe_compute_mask_ptr(addressof(c_char.from_buffer(row.data)), row.nbytes)
        seconds = clock() - start
        if seconds > _LEXER_WORK_SECONDS:
            self._masks.work += seconds
            if seconds > SLOW_SECONDS:
                self._pace.charge(seconds)
        if inner.is_error():
            self._recover()
            self.fill_mask(row)

    def forced_tokens(self) -> list[int]:
        if self._ended:
            return []
        # Finding forced bytes pushes them into the parser, so a copy does it.
        clock, probe = self._pace.clock, self._inner.deep_copy()
        start = clock()
        forced = probe.compute_ff_bytes()
        if (seconds := clock() - start) > SLOW_SECONDS:
            self._pace.charge(seconds)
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

    def _recover(self) -> None:
        if self._renewed:
            raise MatcherError(f"The constraint is too complex to follow: {_cause(self._inner)}")
        self._renewed = True
        self._masks.renew()
        fresh = self._masks.first.deep_copy()
        fresh.consume_tokens(self._tokens[: self._committed])
        self._resume_from(fresh)

    def _resume_from(self, committed: LLMatcher) -> None:
        self._saved, self._saved_at = committed, self._committed
        self._inner = committed.deep_copy()
        self._inner.consume_tokens(self._tokens[self._committed :])


def _cause(matcher: LLMatcher) -> str:
    error = matcher.get_error().strip()
    return "no text can follow." if error.startswith("NoExtension") else error.splitlines()[0][:300]
