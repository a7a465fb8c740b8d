"""The speculative step. Only the target's own samples are ever committed, so drafts change nothing but speed.

Whenever the host waits for the device, a forward pass is already queued behind what it waits for.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from thinkgate.engine.core.draft_window import DraftWindow
from thinkgate.engine.core.prefill_pacer import PrefillPacer
from thinkgate.engine.core.request_manager import RequestManager
from thinkgate.engine.core.scheduler import ScheduledRequest, Scheduler
from thinkgate.engine.core.sequence import NO_INDEX, Sequence
from thinkgate.engine.execution.buffers import DeviceBuffers
from thinkgate.engine.execution.model_runner import ForwardRequest, ModelRunner
from thinkgate.engine.execution.sampler import Sampler, SampleRequest, Samples
from thinkgate.engine.models.progress import Progress
from thinkgate.engine.protocol import EngineCoreOutput, EngineInfo, Stats
from thinkgate.engine.spec_decode.base import Drafter, TargetOutput
from thinkgate.engine.spec_decode.length_policy import LengthPolicy
from thinkgate.reasoning.formats import Phase

Send = Callable[[list[EngineCoreOutput], Stats], None]


@dataclass(eq=False)
class EngineCore:
    info: EngineInfo
    requests: RequestManager
    scheduler: Scheduler
    buffers: DeviceBuffers
    target: ModelRunner
    sampler: Sampler
    drafter: Drafter
    policy: LengthPolicy
    pacer: PrefillPacer
    progress: Progress
    overlap: bool
    _uncommitted: tuple[list[tuple[Sequence, DraftWindow]], Samples] | None = None

    @torch.inference_mode()
    def step(self, send: Send) -> bool:
        """Run one step, and `send` the output of the one before. False if there was nothing to run."""
        started = time.perf_counter()
        streaming = any(len(s.tokens) > len(s.request.prompt_token_ids) for s in self.scheduler.running)
        scheduled = self.scheduler.schedule(self.requests.stats, self.pacer.budget(streaming))
        lines = (
            self.target.forward([ForwardRequest(p.sequence.req_index, p.start, p.tokens) for p in scheduled])
            if scheduled
            else []
        )

        # While the target runs.
        self._commit()
        send(*self.requests.take_report())
        self.drafter.collect()
        rows, draws = self._prepare(scheduled, lines)

        if draws:
            windows = [(draw.sequence, draw.sequence.window) for draw in draws]
            self._uncommitted = windows, self.sampler.sample(draws)
        else:
            self.buffers.masks.clear()
        length = self.policy.choose(len(draws))
        prefilled = any(row.length > self.buffers.limits.window for row in rows)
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
        return bool(scheduled)

    def _prepare(
        self, scheduled: list[ScheduledRequest], lines: list[int]
    ) -> tuple[list[TargetOutput], list[SampleRequest]]:
        """Fill the masks that are still missing, and list the places to sample."""
        rows, draws = [], []
        for (sequence, start, tokens), line in zip(scheduled, lines, strict=True):
            if sequence.req_index == NO_INDEX:
                continue
            window, last = sequence.window, len(sequence.tokens) - 1 - start
            if 0 <= last < len(tokens):
                window.prepare(self.buffers.masks)
                if window.masks:
                    draws.append(SampleRequest(sequence, line + last, 0, window.masks))
                else:
                    self.requests.commit(sequence, [], None)
            if sequence.req_index != NO_INDEX:
                rows.append(TargetOutput(sequence, start, len(tokens), line, len(window.masks)))
        return rows, draws

    def _run_ahead(self, draws: list[SampleRequest]) -> None:
        """With no drafts each sample is sure to stand, so the next forward can be launched before it arrives."""
        for sequence, *_ in draws:
            sequence.num_computed_tokens = len(sequence.tokens)
            sequence.window.fed = self.buffers.samples.references(sequence.req_index, 0, 1)

    def _commit(self) -> dict[Sequence, int]:
        """Wait for the target's samples and commit them. Returns the sequences that go on, with their counts."""
        if self._uncommitted is None:
            return {}
        (windows, samples), self._uncommitted = self._uncommitted, None
        tokens, logprobs = samples.tokens.wait(), samples.wait_logprobs()
        self.buffers.masks.clear()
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
            if count and sequence.req_index != NO_INDEX and not sequence.checking:
                going_on[sequence] = count
        self.policy.record_windows(outcomes)
        return going_on
