"""Drafting with a network, one forward for each token: what a draft model and a draft head have in common.

Each forward is launched before the host waits for the token that it is fed, and the next mask is filled while
it runs. While no row needs a mask, the whole window is launched without a wait.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.core.draft_window import DraftWindow
from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.execution.buffers import NO_MASK, DeviceBuffers
from thinkgate.engine.execution.model_runner import ForwardRequest, ModelRunner
from thinkgate.engine.execution.sampler import Sampler, SampleRequest, Samples
from thinkgate.engine.protocol import Origin
from thinkgate.engine.spec_decode.base import FORCING_ROWS, Drafter, TargetOutput


class AutoregressiveDrafter(Drafter, ABC):
    lag = 0
    """How far the network's positions are behind those of the tokens that it is fed."""

    def __init__(
        self, config: SpeculativeConfig, runner: ModelRunner, sampler: Sampler, buffers: DeviceBuffers
    ) -> None:
        self._config = config
        self._runner = runner
        self._sampler = sampler
        self._buffers = buffers
        self._first_lines: dict[Sequence, int] = {}
        """For each sequence that is caught up: the hidden line that follows its first sample."""
        self._unread: list[tuple[list[tuple[Sequence, DraftWindow]], Samples]] = []

    @abstractmethod
    def catch_up(self, rows: list[TargetOutput], length: int) -> bool:
        """Run the network over every sample of each window, since it is not known yet which will stand."""

    def propose(self, committed: dict[Sequence, int], length: int) -> None:
        first = self._first_lines
        lines = {s: first[s] + count - 1 for s, count in committed.items() if s in first and s.room > 0}
        for sequence in lines:
            sequence.window.asked = length
        constrained = {sequence for sequence in lines if sequence.gate.needs_mask}
        forcing = constrained if self._config.forced_tokens and len(constrained) <= FORCING_ROWS else set()
        for remaining in reversed(range(length)):
            if constrained and self._config.mask_drafts:
                self.collect()
            places = self._extend(lines, forcing)
            if not remaining or not places:
                break
            rows = {s: self._row(s, place, lines[s]) for s, place in places.items()}
            starts = self._runner.forward(list(rows.values()))
            lines = {
                s: start + len(row.tokens) - 1 for (s, row), start in zip(rows.items(), starts, strict=True)
            }

    def collect(self) -> None:
        masks, origin = self._buffers.masks, Origin.DRAFTED
        for windows, samples in self._unread:
            for (sequence, window), token in zip(windows, samples.tokens.wait(), strict=True):
                if sequence.window is window:
                    window.push(token, origin, masks)
        self._unread.clear()

    def release(self, req_index: int) -> None:
        self._runner.model.release(req_index)

    def _launch(self, rows: dict[Sequence, ForwardRequest], sampled: dict[Sequence, int]) -> None:
        """The catch-up. A row of a sequence in `sampled` ends in that many samples."""
        starts = self._runner.forward(list(rows.values())) if rows else []
        ends = {s: start + len(row.tokens) for (s, row), start in zip(rows.items(), starts, strict=True)}
        self._first_lines = {sequence: ends[sequence] - count for sequence, count in sampled.items()}

    def _extend(self, lines: dict[Sequence, int], forcing: set[Sequence]) -> dict[Sequence, int]:
        """Give each window its forced tokens, or else one draft. Returns, for those with room for more, where."""
        buffers, draws, places = self._buffers, [], {}
        for sequence, line in lines.items():
            window, mask = sequence.window, NO_MASK
            place, max_drafts = len(window.fed), min(buffers.limits.max_drafts, sequence.room)
            if place == len(window.drafts) and window.prepare(buffers.masks):
                if self._config.mask_drafts:
                    mask = window.masks[place]
                if sequence in forcing:
                    window.push_forced(max_drafts - place, buffers.masks)
            if not window.open:
                continue
            if place == len(window.fed):
                draws.append(SampleRequest(sequence, line, place, [mask]))
                window.fed.append(~buffers.samples.index_of(sequence.req_index, place))
            if len(window.fed) < max_drafts:
                places[sequence] = place
        if draws:
            self._unread.append(
                ([(d.sequence, d.sequence.window) for d in draws], self._sampler.sample(draws))
            )
        return places

    def _row(self, sequence: Sequence, place: int, line: int) -> ForwardRequest:
        tokens = sequence.window.fed[place:]
        # A head has no state of its own between forced tokens, so each is given the last one that there is.
        return ForwardRequest(
            sequence.req_index, len(sequence.tokens) + place - self.lag, tokens, [line] * len(tokens)
        )
