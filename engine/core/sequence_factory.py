"""Sets up each request's gate, from tables that all requests share."""

from __future__ import annotations

from functools import cache

from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.protocol import EngineCoreRequest
from thinkgate.grammar.boundary_masks import BoundaryMasks
from thinkgate.grammar.constraints import ToolUse
from thinkgate.grammar.gate import Gate
from thinkgate.grammar.tools import find_call_format
from thinkgate.reasoning.formats import ReasoningFormat
from thinkgate.reasoning.markers import SymbolTable
from thinkgate.reasoning.tracker import UNLIMITED, Markers, Tracker
from thinkgate.reasoning.vocabulary import Vocabulary


class SequenceFactory:
    def __init__(self, vocabulary: Vocabulary, reasoning_format: ReasoningFormat | None) -> None:
        self._vocabulary = vocabulary
        self._symbol_table = symbol_table = SymbolTable(vocabulary)
        self.boundary = BoundaryMasks(symbol_table)
        self._markers = cache(lambda call_opener: Markers(symbol_table, reasoning_format, call_opener))
        self._markers("")

    def create(self, request: EngineCoreRequest) -> Sequence:
        use, constrained = request.constraint, request.constraint is not None
        opener, banned = "", list[int]()
        if isinstance(use, ToolUse):
            opener = find_call_format(use.call_format).opener
            if use.choice == "none":
                opener, banned = "", self._own_tokens(opener)
        markers = self._markers(opener)
        stops = set(self._vocabulary.end_of_turn if constrained or not request.ignore_eos else ())
        tracker = Tracker(
            markers,
            frozenset(stops if constrained else stops.union(request.stop_token_ids)),
            constrained,
            UNLIMITED if request.thinking_budget is None else request.thinking_budget,
            request.max_tokens - request.answer_reserve if request.answer_reserve else UNLIMITED,
        )
        first = tracker.begin(request.first_phase, request.continues_text)
        reasoning_end_token_id = markers.closing[0] if constrained and markers.closing else -1
        return Sequence(
            request,
            Gate(tracker, self.boundary, first, request.min_tokens),
            reasoning_end_token_id,
            tuple(banned),
        )

    def _own_tokens(self, opener: str) -> list[int]:
        """The added tokens that serve only to open a call. Banning them keeps calls out of reasoning too."""
        plain = self._markers("")
        shared = {*plain.start, *plain.end, *(symbol for header in plain.headers for symbol in header)}
        tokens = self._symbol_table.to_tokens(
            tuple(s for s in self._symbol_table.of_text(opener) if s not in shared)
        )
        return [token for token in tokens if token in self._vocabulary.added.values()]
