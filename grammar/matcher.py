"""What the gate needs from a compiled constraint, whichever library is behind it."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from thinkgate.grammar.constraints import Violation
from thinkgate.grammar.overruling import Objection, Wish

Mask = NDArray[np.int32]
"""[ceil(vocabulary / 32)]: bit `id % 32` of word `id // 32` is set where the token is allowed."""


class MatcherError(RuntimeError):
    """A matcher cannot go on: its library gave up, or its masks are too slow. Fails one request."""


class Matcher(Protocol):
    """Follows one answer, from its first byte. `accept` and `fill_mask` always agree.

    Every end-of-turn id is allowed exactly where the answer may end. Other control tokens are allowed only
    where the grammar spells them out, never in a string. Any tokenization of legal bytes is accepted.
    """

    def accept(self, token: int) -> bool:
        """Advance by `token`. A refused token changes nothing."""

    def rollback(self, count: int) -> None:
        """Take back the last `count` accepted tokens, an end of turn included."""

    def commit(self) -> None:
        """Promise that no token accepted so far will be taken back."""

    def fill_mask(self, mask: Mask) -> None:
        """Overwrite `mask` with the tokens that may come next. Never called after an end of turn."""

    def shared_mask(self) -> Mask | None:
        """The next mask, if it is at hand: a read-only array, which matchers in an equal state share."""

    def forced_tokens(self) -> list[int]:
        """The likely tokenization of the bytes that must come next, less a last token that could grow."""


class Grammar(Protocol):
    """A compiled constraint, shared by every request that sends it."""

    @property
    def checked_afterwards(self) -> bool:
        """The masks are looser than the constraint, so an answer is held back until `check` has passed."""

    @property
    def slow(self) -> bool:
        """A mask may take long, so it is filled on another thread. This may turn true with use."""

    def matcher(self) -> Matcher: ...

    def check(self, answer: bytes, cut: bool = False) -> Future[Violation | None]:
        """Validate an answer, off the caller's thread and in bounded time: None, or what is wrong.

        Of an answer that was `cut`, only the calls whose arguments are whole are validated.
        """

    def objections(self, answer: bytes, wishes: list[Wish]) -> Future[list[Objection]]:
        """The values of a valid answer at which the mask overruled the model, found off the caller's thread."""
