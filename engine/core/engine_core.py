"""The speculative step. Only the target's own samples are ever committed, so drafts change nothing but speed.

Whenever the host waits for the device, a forward pass is already queued behind what it waits for.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from thinkgate.engine.core.draft_window import Window
from thinkgate.engine.core.prefill_pacer import PrefillPacer
from thinkgate.engine.core.request_manager import Lifecycle
from thinkgate.engine.core.scheduler import Planned, Scheduler
from thinkgate.engine.core.sequence import NO_SEAT, Sequence
from thinkgate.engine.execution.buffers import Tables
from thinkgate.engine.execution.model_runner import Row, Runner
from thinkgate.engine.execution.sampler import Draw, Sampler, Samples
from thinkgate.engine.models.progress import Progress
from thinkgate.engine.protocol import EngineInfo, Output, Stats
from thinkgate.engine.spec_decode.base import Drafter, Verified
from thinkgate.engine.spec_decode.length_policy import LengthPolicy
from thinkgate.reasoning.formats import Phase

Send = Callable[[list[Output], Stats], None]


@dataclass(eq=False)
class EngineCore:
    info: EngineInfo
    requests: Lifecycle
    scheduler: Scheduler
    tables: Tables
    target: Runner
    sampler: Sampler
    drafter: Drafter
    policy: LengthPolicy
    pacer: PrefillPacer
    progress: Progress
    overlap: bool
    _uncommitted: tuple[list[tuple[Sequence, Window]], Samples] | None = None

    @torch.inference_mode()
    def step(self, send: Send) -> bool:
        """Run one step, and `send` the output of the one before. False if there was nothing to run."""
        started = time.perf_counter()
        streaming = any(len(s.tokens) > len(s.request.prompt) for s in self.scheduler.running)
        planned = self.scheduler.plan(self.requests.stats, self.pacer.budget(streaming))
        lines = (
            self.target.forward([Row(p.sequence.seat, p.start, p.tokens) for p in planned]) if planned else []
        )

        # While the target runs.
        self._commit()
        send(*self.requests.take_report())
        self.drafter.collect()
        rows, draws = self._prepare(planned, lines)

        if draws:
            windows = [(draw.sequence, draw.sequence.window) for draw in draws]
            self._uncommitted = windows, self.sampler.draw(draws)
        else:
            self.tables.masks.clear()
        length = self.policy.choose(len(draws))
        prefilled = any(row.length > self.tables.shape.window for row in rows)
        ordinary = self.drafter.catch_up(rows, length) and not prefilled

        if length or not self.overlap or any(draw.sequence.window.fed for draw in draws):
            committed = self._commit()
            if not self.overlap:
                send(*self.requests.take_report())
            self.drafter.propose(committed, length)
        else:
            self._run_ahead(draws)
        seconds = time.perf_counter() - started
        if draws:
            self.requests.stats.draft_lengths.append(length)
            self.policy.record_step(seconds, ordinary)
        if prefilled:
            self.pacer.record(sum(row.length for row in rows), seconds)
        return bool(planned)

    def _prepare(self, planned: list[Planned], lines: list[int]) -> tuple[list[Verified], list[Draw]]:
        """Fill the masks that are still missing, and list the places to sample."""
        rows, draws = [], []
        for (sequence, start, tokens), line in zip(planned, lines, strict=True):
            if sequence.seat == NO_SEAT:
                continue
            window, last = sequence.window, len(sequence.tokens) - 1 - start
            if 0 <= last < len(tokens):
                window.prepare(self.tables.masks)
                if window.masks:
                    draws.append(Draw(sequence, line + last, 0, window.masks))
                else:
                    self.requests.commit(sequence, [], None)
            if sequence.seat != NO_SEAT:
                rows.append(Verified(sequence, start, len(tokens), line, len(window.masks)))
        return rows, draws

    def _run_ahead(self, draws: list[Draw]) -> None:
        """With no drafts each sample is sure to stand, so the next forward can be launched before it arrives."""
        for sequence, *_ in draws:
            sequence.computed = len(sequence.tokens)
            sequence.window.fed = self.tables.samples.references(sequence.seat, 0, 1)

    def _commit(self) -> dict[Sequence, int]:
        """Wait for the target's samples and commit them. Returns the sequences that go on, with their counts."""
        if self._uncommitted is None:
            return {}
        (windows, samples), self._uncommitted = self._uncommitted, None
        tokens, logprobs = samples.tokens.wait(), samples.wait_logprobs()
        self.tables.masks.clear()
        going_on, outcomes, end = {}, [], 0
        for sequence, window in windows:
            first, end = end, end + len(window.masks)
            if sequence.window is not window:  # It was aborted or preempted in the meantime.
                continue
            phase = Phase.ANSWER if sequence.gate.answering else Phase.REASONING
            drafted = len(window.fed) if window.asked else 0
            sequence.drafted_tokens += drafted
            own = [logprobs[index] for index in range(first, end)] if first in logprobs else None
            count = self.requests.commit(sequence, tokens[first:end], own)
            if drafted:
                self.requests.stats.windows[phase, drafted, len(window.origins)] += 1
            if window.asked:
                outcomes.append((window.asked, len(window.origins)))
            if count and sequence.seat != NO_SEAT and not sequence.checking:
                going_on[sequence] = count
        self.policy.record_windows(outcomes)
        return going_on
