"""The gate: one object per sequence that joins the reasoning tracker to the grammar.

It holds a state for each uncommitted token. Drafts are pushed and rolled back; only `commit` moves it for
good. The matcher has always been fed exactly the answer bytes of those states, and nothing of the reasoning.
"""

from __future__ import annotations

from copy import copy
from dataclasses import replace

import numpy as np

from thinkgate.grammar.boundary_masks import BoundaryMasks, Flags
from thinkgate.grammar.matcher import Grammar, Mask, Matcher, MatcherError
from thinkgate.reasoning.tracker import (
    ANSWERING,
    CLOSING,
    DONE,
    GAP,
    OPENING,
    THINKING,
    ReasoningEnd,
    ThoughtLimit,
    TokenState,
    Tracker,
)


class Gate:
    __slots__ = (
        *("_boundary", "_committed", "_edge_masks", "_grammar", "_mark", "_matcher"),
        *("_min_tokens", "_pending", "_prefetched", "_stalled", "_tracker", "ending", "last"),
        *("_first_word", "fork", "notable", "visible"),
    )

    def __init__(
        self,
        tracker: Tracker,
        boundary: BoundaryMasks,
        first: TokenState,
        min_tokens: int = 0,
        must_think: bool = False,
    ) -> None:
        """With `must_think`, a thought that `first` opens must start with a word."""
        self._tracker = tracker
        self._boundary = boundary
        self._min_tokens = min_tokens
        self._grammar: Grammar | None = None
        self._matcher: Matcher | None = None
        self._stalled = False
        self._prefetched: tuple[TokenState, Mask | Exception] | None = None
        self._pending: list[TokenState] = []
        self._edge_masks: dict[object, Mask] = {}
        self._committed = first
        self._mark = first  # The end of reasoning, once it has been passed.
        opens_thought = must_think and (first.stage is THINKING or first.resumes)
        self._first_word = len(first.forced) if opens_thought else -1
        self.fork = first if first.stage in (OPENING, THINKING) else None
        """Where the committed thought could go on from: before its closing, or at the start while it is blank."""
        self.ending = first.ending
        """Why the thought ended, once that is committed."""
        self.last = first
        """The state after the last token pushed."""
        self.notable = tracker.notable
        """The tokens that must be pushed even while the gate is quiet: stops, and those that may begin a marker."""
        self.visible = tracker.markers.symbol_table.visible
        """The text of each token id when it is skipped. All gates share this list."""

    def bind(self, grammar: Grammar) -> None:
        """The constraint has compiled. Until then the gate is ready only where it needs no grammar."""
        self._grammar, self._matcher = grammar, grammar.matcher()

    @property
    def ready(self) -> bool:
        """The next token can be sampled now."""
        last, grammar = self.last, self._grammar
        if self._matcher is not None or not self._tracker.constrained:
            return last.stage is not DONE and not (grammar and grammar.slow and self.lacks_mask)
        return not self._stalled and not self.needs_grammar and last.stage is not DONE

    @property
    def needs_mask(self) -> bool:
        last, tracker = self.last, self._tracker
        if last.stage is CLOSING or last.length == self._first_word:
            return True
        if not tracker.constrained:
            return last.length < self._min_tokens
        return last.stage is not THINKING or bool(tracker.markers.scanner.overshooting(last.held))

    @property
    def needs_grammar(self) -> bool:
        """The next mask is the matcher's work."""
        last = self.last
        is_open = last.stage not in (CLOSING, DONE) and last.length != self._first_word
        return self._tracker.constrained and is_open and self.needs_mask

    @property
    def plain_matcher(self) -> Matcher | None:
        """The matcher, if the next mask is exactly its own and is quick to fill."""
        last, grammar = self.last, self._grammar
        is_plain = (
            last.stage is ANSWERING and last.length >= self._min_tokens and grammar and not grammar.slow
        )
        return self._matcher if is_plain else None

    @property
    def lacks_mask(self) -> bool:
        """And it has not been filled ahead."""
        return self.needs_grammar and (self._prefetched is None or self._prefetched[0] is not self.last)

    @property
    def answering(self) -> bool:
        """The committed tokens have left reasoning behind."""
        return self._committed.stage >= GAP

    @property
    def answer_start(self) -> int:
        """The reply's length at the end of reasoning."""
        return self._mark.length

    @property
    def quiet_tokens(self) -> int:
        """How many more tokens `skip` can take, unless one is `notable`. Nothing may be uncommitted.

        They are plain text of a thought or of an unconstrained answer. None of them needs a mask, nor does the next.
        """
        count = self._tracker.plain_tokens(self.last)
        return count if count and not self.needs_mask else 0

    def skip(self, tokens: list[int]) -> None:
        """Commit some of the `quiet_tokens` at once. The result is that of pushing and committing each."""
        if tokens:
            self.last = self._committed = self._tracker.skip(self.last, tokens)
            if self.last.stage is THINKING:
                self._mark = self.fork = self.last

    def push(self, token: int) -> bool:
        """Advance by `token`, unless it is forbidden here."""
        last = self.last
        state = self._tracker.advance(last, token)
        if state is None:
            return False
        if state.feed and self._tracker.constrained and not self._feed(state.feed):
            if last.stage not in (OPENING, GAP) or not last.left:
                return False
            # The whitespace that was taken for a gap may be the answer's own.
            state = self._tracker.advance(last._replace(left=0), token)
            if state is None or not self._feed(state.feed):
                return False
        self._pending.append(state)
        self.last = state
        return True

    def rollback(self, count: int) -> None:
        """Take back the last `count` uncommitted tokens."""
        if not count:
            return
        pending = self._pending
        if self._matcher is not None and (num_fed := sum([len(state.feed) for state in pending[-count:]])):
            self._matcher.rollback(num_fed)
        del pending[-count:]
        self.last = pending[-1] if pending else self._committed

    def commit(self) -> list[TokenState]:
        """Make every pushed token final."""
        states, previous = self._pending, self._committed
        self._pending, self._committed = [], self.last
        for state in states:
            if previous.stage >= GAP:
                break
            self._follow_thought(previous, state)
            previous = state
        if self.last.feed and self._matcher is not None:
            self._matcher.commit()
        return states

    def fill_mask(self, mask: Mask) -> None:
        """Overwrite `mask` with the tokens that may come next."""
        last, matcher = self.last, self._matcher
        if last.stage is CLOSING:
            token, _ = last.forced[0]
            mask[:] = 0
            mask.view(np.uint32)[token >> 5] = 1 << (token & 31)
            return
        if last.length == self._first_word:
            mask[:] = self._boundary.words_mask(self._tracker.markers.scanner.starters)
            self._boundary.forbid_unless_alone(mask, self._tracker.stops)
            return
        if self._prefetched is not None and self._prefetched[0] is last:
            if isinstance(outcome := self._prefetched[1], Exception):
                raise outcome
            mask[:] = outcome
        elif matcher is None:
            mask[:] = -1
        elif last.stage is ANSWERING:
            matcher.fill_mask(mask)
        else:
            mask[:] = self._edge_mask(matcher)
        if last.length < self._min_tokens and (matcher is None or last.stage is not THINKING):
            self._boundary.forbid_unless_alone(mask, self._tracker.stops)

    def new_mask(self) -> Mask:
        mask = np.empty(self._boundary.words, np.int32)
        self.fill_mask(mask)
        return mask

    def lend_matcher(self) -> Gate:
        """Returns a copy for another thread. Meanwhile this gate acts as it does before its grammar is bound."""
        borrower = copy(self)
        borrower._pending = []
        self._matcher, self._stalled = None, False
        return borrower

    def take_back_matcher(self, borrower: Gate, mask: Mask | Exception | None) -> None:
        """With the mask that the borrower filled, if it did, or what went wrong."""
        if self._matcher is None:  # Else it has gone back, with a new one.
            self._matcher = borrower._matcher
            if mask is not None:
                self._prefetched = borrower.last, mask

    def forced_tokens(self) -> list[int]:
        """Tokens that are all but certain to come next. They are still only drafts."""
        if self.last.stage is CLOSING:
            return [token for token, _ in self.last.forced]
        if (
            self.last.stage is not ANSWERING
            or self._matcher is None
            or (self._grammar and self._grammar.slow)
        ):
            return []
        return self._matcher.forced_tokens()

    def flush(self, state: TokenState) -> TokenState:
        return self._tracker.flush(state)

    def restart_answer(self) -> None:
        """Go back to the end of the thought, for another answer."""
        self._go_back(self._mark)

    def resume_thought(self, trials: range) -> None:
        """Go back to where the thought was closed for a trial, as if nothing had been tried."""
        assert self.fork is not None
        self._tracker, self.ending = replace(self._tracker, trials=trials), None
        self._go_back(self.fork)

    def think_again(self, text: str, limit: ThoughtLimit, room: int) -> int:
        """Go back to the thought, add `text`, and let the model think within `limit`.

        Returns the greatest length at which the answer can then start. If that is past `room`, nothing changes,
        and it returns 0.
        """
        if self.fork is None or not self._tracker.markers.end:
            return 0
        tracker = replace(self._tracker, limit=limit, trials=range(0))
        state = tracker.interject(self.fork, text, limit.budget)
        closing = tracker.closing.cost + len(tracker.markers.end_tokens)
        if (latest := state.length + len(state.forced) + limit.budget + closing) > room:
            return 0
        self._tracker, self._first_word = tracker, -1
        self._go_back(state)
        return latest

    def _go_back(self, state: TokenState) -> None:
        assert self._grammar is not None
        self.last = self._committed = self._mark = state
        self._prefetched = None
        self.bind(self._grammar)
        if not self._feed(state.feed):
            raise MatcherError("The grammar refuses the bytes that it took after the end marker.")

    def _follow_thought(self, previous: TokenState, state: TokenState) -> None:
        """Notes how the thought ends, where it ends, and where it could go on from."""
        self.ending = state.ending or self.ending
        if state.stage < GAP or previous.stage is not OPENING:
            self._mark = state
        if state.stage is THINKING and not state.held:
            if self.fork is None or self.fork.stage is THINKING or state.reasoning.strip():
                self.fork = state
        elif state.stage is CLOSING and state.ending and state.ending is not ReasoningEnd.END_OF_TURN:
            self.fork = state._replace(stage=THINKING, forced=(), ending=None)

    def _feed(self, tokens: tuple[int, ...]) -> bool:
        """Give the matcher all of `tokens` or none."""
        matcher = self._matcher
        if matcher is None:
            self._stalled = True
            return False
        for taken, token in enumerate(tokens):
            if token < 0 or not matcher.accept(token):
                if taken:
                    matcher.rollback(taken)
                return False
        return True

    def _edge_mask(self, matcher: Matcher) -> Mask:
        """The mask where a token could hold both a part of a marker, or whitespace, and the answer's start."""
        last, markers = self.last, self._tracker.markers
        # The matcher has seen nothing yet, so this key decides the mask.
        key = (last.stage, last.held, 0 if last.stage is THINKING else last.left)
        if key not in self._edge_masks:
            if last.stage is THINKING:
                allowed, doubtful = self._boundary.flags(True), markers.scanner.overshooting(last.held)
            else:
                allowed, doubtful = self._answer_starts(matcher), markers.continuing(last.stage, last.held)
            for token in doubtful:
                allowed[token] = pushed = self.push(token)
                self.rollback(pushed)
            if last.stage is not THINKING and not last.held:
                allowed = self._boundary.with_leading_whitespace(allowed, last.left)
            self._edge_masks[key] = self._boundary.pack(allowed)
        return self._edge_masks[key]

    def _answer_starts(self, matcher: Matcher) -> Flags:
        """What the grammar allows if the symbols now held turn out to begin the answer."""
        held = self._tracker.markers.symbol_table.to_tokens(self.last.held)
        if not self._feed(held):
            return self._boundary.flags(False)
        mask = self._boundary.pack(self._boundary.flags(False))
        matcher.fill_mask(mask)
        if held:
            matcher.rollback(len(held))
        return self._boundary.unpack(mask)
