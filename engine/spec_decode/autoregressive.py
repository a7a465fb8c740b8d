"""Drafting with one forward pass for each token: what draft models, the self draft and draft heads share.

Each forward is launched before the host waits for the token that it is fed, and the next mask is filled while
it runs. While no sequence needs a mask, the whole window is launched without a wait.
"""

from __future__ import annotations

from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.execution.buffers import NO_MASK
from thinkgate.engine.execution.model_runner import ForwardRequest
from thinkgate.engine.execution.sampler import SampleRequest, Samples
from thinkgate.engine.protocol import Origin
from thinkgate.engine.spec_decode.base import MAX_FORCING_SEQUENCES, DraftContext, Drafter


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

    def propose(self, committed: dict[Sequence, int], draft_length: int) -> None:
        first = self._caught_up
        hidden = {
            s: first[s] + count - 1 for s, count in committed.items() if s in first and s.max_drafts > 0
        }
        for sequence in hidden:
            sequence.window.request(draft_length)
        constrained = {sequence for sequence in hidden if sequence.gate.needs_mask}
        forcing = (
            constrained if self._config.forced_tokens and len(constrained) <= MAX_FORCING_SEQUENCES else set()
        )
        for remaining in reversed(range(draft_length)):
            if constrained and self._config.mask_drafts:
                self.collect()
            grown = self._extend(hidden, forcing)
            if not remaining or not grown:
                break
            ends = self._forward({s: self._new_tokens(s, index, hidden[s]) for s, index in grown.items()})
            hidden = {sequence: end - 1 for sequence, end in ends.items()}

    def collect(self) -> None:
        masks, origin = self._buffers.masks, Origin.DRAFTED
        for requests, samples in self._in_flight:
            for request, token in zip(requests, samples.wait(), strict=True):
                if request.sequence.window is request.window:
                    request.window.push(token, origin, masks)
        self._in_flight.clear()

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

    def _extend(self, hidden: dict[Sequence, int], forcing: set[Sequence]) -> dict[Sequence, int]:
        """Give each window its forced tokens, or else one draft. Returns those with room left, and their old sizes."""
        masks, requests, grown = self._buffers.masks, [], {}
        for sequence, hidden_index in hidden.items():
            window, mask_index = sequence.window, NO_MASK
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
