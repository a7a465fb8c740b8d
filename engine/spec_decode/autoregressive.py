"""Drafting with one forward pass for each token: what draft models, the self draft and draft heads share.

Each forward is launched before the host waits for the token that it is fed, and the next mask is filled while
it runs. While no sequence needs a mask, the whole window is one graph. Where the host sees each draft anyway, it
ends each window by the drafter's confidence.
"""

from __future__ import annotations

from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.execution.buffers import NO_MASK
from thinkgate.engine.execution.model_runner import ForwardRequest
from thinkgate.engine.execution.sampler import SampleRequest, Samples
from thinkgate.engine.protocol import Origin
from thinkgate.engine.spec_decode.base import SMALL_BATCH, DraftContext, Drafter
from thinkgate.engine.spec_decode.draft_loop import DraftLoop
from thinkgate.engine.spec_decode.stopping import Stopping


class AutoregressiveDrafter(Drafter):
    """A subclass's `catch_up` runs its model over every sample of each window, not knowing which will stand."""

    position_lag = 0
    """How far the model's positions are behind those of the tokens that it is fed."""

    def __init__(self, context: DraftContext) -> None:
        super().__init__(context)
        self._runner, self._sampler = context.worker.runner, context.worker.sampler
        self._caught_up: dict[Sequence, int] = {}
        """Each with the index of the hidden state that follows its first sample."""
        self._in_flight: list[tuple[list[SampleRequest], Samples]] = []
        self._overlap = context.worker.graph_config.overlap
        longest = self._config.num_speculative_tokens
        self._loop = DraftLoop(context.worker, range(longest + 1) if self._config.adaptive else [longest])
        self._stopping = Stopping(self._policy)

    @classmethod
    def max_rated(cls, config: SpeculativeConfig) -> int:
        return SMALL_BATCH if config.stops_when_unsure else 0

    def observe(self, committed: dict[Sequence, int]) -> None:
        self._stopping.observe(committed)

    def propose(self, committed: dict[Sequence, int], draft_length: int) -> None:
        first = self._caught_up
        hidden = {
            s: first[s] + count - 1 for s, count in committed.items() if s in first and s.max_drafts > 0
        }
        constrained = {sequence for sequence in hidden if sequence.gate.needs_mask}
        sees_drafts = not self._overlap or bool(constrained and self._config.mask_drafts)
        by_confidence = sees_drafts and len(hidden) <= self.max_rated(self._config)
        if constrained or by_confidence or not self._draft_in_one_graph(hidden, draft_length):
            forcing = constrained if self._config.forced_tokens and len(constrained) <= SMALL_BATCH else set()
            length = self._config.num_speculative_tokens if by_confidence else draft_length
            self._draft_in_rounds(hidden, length, forcing, sees_drafts, by_confidence)

    def collect(self) -> None:
        masks, origin = self._buffers.masks, Origin.DRAFTED
        for requests, samples in self._in_flight:
            for request, token in zip(requests, samples.wait(), strict=True):
                if request.sequence.window is request.window:
                    request.window.push(token, origin, masks)
            for request, confidence in zip(requests, samples.wait_confidence(), strict=False):
                if request.sequence.window is request.window:
                    self._stopping.add(request.sequence, request.draft_index, confidence)
        self._in_flight.clear()

    def chance(self, sequence: Sequence) -> float:
        rated = self._stopping.chance(sequence)
        return super().chance(sequence) if rated is None else rated

    def release(self, req_index: int) -> None:
        self._runner.model.release(req_index)

    def _launch_catch_up(
        self, requests: dict[Sequence, ForwardRequest], num_samples: dict[Sequence, int]
    ) -> None:
        """The request of a sequence in `num_samples` ends in that many of the target's samples."""
        ends = self._forward(requests)
        self._caught_up = {sequence: ends[sequence] - count for sequence, count in num_samples.items()}

    def _forward(self, requests: dict[Sequence, ForwardRequest]) -> dict[Sequence, int]:
        """Returns where each one's hidden states end."""
        starts = self._runner.forward(list(requests.values()))
        return {s: start + each.num_tokens for (s, each), start in zip(requests.items(), starts, strict=True)}

    def _draft_in_one_graph(self, hidden: dict[Sequence, int], length: int) -> bool:
        """False if there is none for these windows."""
        if not self._loop.serves(len(hidden), length) or not all(
            s.max_drafts >= length and s.window.fill_next_mask(self._buffers.masks) for s in hidden
        ):
            return False
        rounds, forwards = [], []
        for index in range(length):
            rounds.append([SampleRequest(s, s.window, at, index, [NO_MASK]) for s, at in hidden.items()])
            for sequence in hidden:
                sequence.window.add_pending()
                sequence.window.request(length)
            forwards.append([self._new_tokens(sequence, index, at) for sequence, at in hidden.items()])
            hidden = {sequence: row for row, sequence in enumerate(hidden)}
        samples = self._loop.launch(rounds, forwards[:-1])
        self._in_flight.append(([request for requests in rounds for request in requests], samples))
        return True

    def _draft_in_rounds(
        self,
        hidden: dict[Sequence, int],
        length: int,
        forcing: set[Sequence],
        waits: bool,
        by_confidence: bool,
    ) -> None:
        for done in range(1, length + 1):
            grown = self._extend(hidden, forcing, done)
            if not self._overlap:
                self.collect()
            if by_confidence:
                grown = {sequence: grown[sequence] for sequence in self._stopping.worth_a_round(grown)}
            if done == length or not grown:
                break
            ends = self._forward({s: self._new_tokens(s, index, hidden[s]) for s, index in grown.items()})
            hidden = {sequence: end - 1 for sequence, end in ends.items()}
            if waits:
                self.collect()

    def _extend(
        self, hidden: dict[Sequence, int], forcing: set[Sequence], length: int
    ) -> dict[Sequence, int]:
        """Give each window its forced tokens, or else one draft. Returns those with room left, and their old sizes."""
        masks, requests, grown = self._buffers.masks, [], {}
        for sequence, hidden_index in hidden.items():
            window, mask_index = sequence.window, NO_MASK
            window.request(length)
            index, max_size = window.size, self._max_size(sequence)
            if index == len(window.draft_ids) and window.fill_next_mask(masks):
                if self._config.mask_drafts:
                    mask_index = window.mask_indices[index]
                if sequence in forcing:
                    window.push_forced(max_size, masks)
            if not window.is_open:
                continue
            if window.size == index:
                requests.append(SampleRequest(sequence, window, hidden_index, index, [mask_index]))
                window.add_pending()
            if window.size < max_size:
                grown[sequence] = index
        if requests:
            self._in_flight.append((requests, self._sampler.sample(requests)))
        return grown

    def _new_tokens(self, sequence: Sequence, draft_index: int, hidden_index: int) -> ForwardRequest:
        """The window from `draft_index` on."""
        window, start = sequence.window, len(sequence.tokens) + draft_index - self.position_lag
        pending = range(max(draft_index, len(window.input_ids)), window.size)
        # A head has no state of its own between forced tokens, so each is given the last one that there is.
        states = [hidden_index] * (window.size - draft_index)
        return ForwardRequest(sequence.req_index, start, window.input_ids[draft_index:], pending, states)
