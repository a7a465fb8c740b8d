"""Sets up each request's gate, from tables that all requests share."""

from __future__ import annotations

from functools import cache, lru_cache, partial

from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.protocol import EngineCoreRequest
from thinkgate.grammar.boundary_masks import BoundaryMasks
from thinkgate.grammar.constraints import ToolUse
from thinkgate.grammar.gate import Gate
from thinkgate.grammar.tools import find_call_format
from thinkgate.reasoning.budget import grace_tokens
from thinkgate.reasoning.closing import Closing, opening
from thinkgate.reasoning.early_exit import first_trials
from thinkgate.reasoning.formats import ReasoningFormat
from thinkgate.reasoning.loops import ANSWER_LOOP, FREE_ANSWER_LOOP, THOUGHT_LOOP, LoopRule
from thinkgate.reasoning.markers import SymbolTable
from thinkgate.reasoning.tracker import UNLIMITED, Markers, ReasoningEnd, ThoughtLimit, Tracker
from thinkgate.reasoning.vocabulary import Vocabulary

_NO_PADDING = ("", "")


class SequenceFactory:
    def __init__(
        self, vocabulary: Vocabulary, reasoning_format: ReasoningFormat | None, stop_loops: bool = True
    ) -> None:
        self._stop_loops = stop_loops
        self._vocabulary = vocabulary
        self._symbol_table = symbol_table = SymbolTable(vocabulary)
        self.visible_texts = symbol_table.visible
        self.boundary = BoundaryMasks(symbol_table)
        self._markers = cache(partial(Markers, symbol_table, reasoning_format))
        plain = self._markers("")
        self._closing = lru_cache(64)(partial(Closing.of, symbol_table, plain.end))
        self._opening = lru_cache(64)(partial(opening, symbol_table, plain.start))
        spelled = (plain.start, plain.end, *plain.headers)
        self._marker_tokens = {token for marker in spelled for token in symbol_table.to_tokens(marker)}

    def create(self, request: EngineCoreRequest) -> Sequence:
        use, opener, banned = request.constraint, "", list[int]()
        if isinstance(use, ToolUse):
            opener = find_call_format(use.call_format).opener
            if use.choice == "none":
                opener, banned = "", self._own_tokens(opener)
        tracker = self._tracker(request, opener)
        first = tracker.begin(request.first_phase, request.continues_text, request.must_think)
        gate = Gate(tracker, self.boundary, first, request.min_tokens, request.must_think)
        swaps = tracker.turn_ends and tracker.markers.end
        return Sequence(request, gate, tracker.quiet_closing.mid_line[0][0] if swaps else -1, tuple(banned))

    def _tracker(self, request: EngineCoreRequest, opener: str) -> Tracker:
        constrained = request.constraint is not None
        conversation = request.conversation and not request.ignore_eos
        end_of_turn = frozenset(self._vocabulary.end_of_turn if constrained or not request.ignore_eos else ())
        turn_starts = frozenset(request.turn_start_token_ids if conversation else ())
        turn_starts -= end_of_turn.union(self._marker_tokens, self._own_tokens(opener))
        limit, closing, quiet_closing = self._limit(request)
        markers = self._markers(opener)
        stops = end_of_turn.union(turn_starts, () if constrained else request.stop_token_ids)
        has_trials = request.early_exit and constrained
        return Tracker(
            markers,
            constrained,
            closing,
            quiet_closing,
            limit,
            stops=stops,
            turn_ends=end_of_turn if constrained or conversation else frozenset(),
            turn_starts=turn_starts,
            notable=markers.notable(stops, has_trials),
            thought_loop=THOUGHT_LOOP if conversation else None,
            answer_loop=self._answer_loop(request),
            opening=self._opening(request.marker_padding[0]),
            trials=first_trials(request.max_tokens) if has_trials else range(0),
        )

    def _answer_loop(self, request: EngineCoreRequest) -> LoopRule | None:
        if not self._stop_loops or request.ignore_eos:
            return None
        return (
            ANSWER_LOOP
            if request.constraint is not None
            else FREE_ANSWER_LOOP
            if request.conversation
            else None
        )

    def _limit(self, request: EngineCoreRequest) -> tuple[ThoughtLimit, Closing, Closing]:
        """With the fullest closing that fits into the thought's room, and the same without its message."""
        budget = UNLIMITED if request.thinking_budget is None else request.thinking_budget
        deadline = request.max_tokens - request.answer_reserve if request.answer_reserve else UNLIMITED
        room = max(min(budget, deadline - len(self._markers("").end_tokens)), 0)
        message, padding = request.budget_message, request.marker_padding
        if self._closing(message, padding).cost > room:
            message = ""
        if self._closing(message, padding).cost > room:
            padding = _NO_PADDING
        closing = self._closing(message, padding)
        reason = ReasoningEnd.BUDGET if room == budget else ReasoningEnd.RESERVE
        grace = grace_tokens(room - closing.cost) if message else 0
        return ThoughtLimit(budget, deadline, reason, grace), closing, self._closing("", padding)

    def _own_tokens(self, opener: str) -> list[int]:
        """The added tokens that serve only to open a call. Banning them keeps calls out of reasoning too."""
        tokens = self._symbol_table.to_tokens(self._symbol_table.of_text(opener)) if opener else ()
        return [t for t in tokens if t not in self._marker_tokens and t in self._vocabulary.added.values()]
