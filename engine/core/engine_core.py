"""The speculative step. Only the target's own samples are ever committed, so drafts change nothing but speed.

Whenever the host waits for the device, a forward pass is already queued behind what it waits for.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from thinkgate.engine.core.prefill_pacer import PrefillPacer
from thinkgate.engine.core.request_manager import RequestManager
from thinkgate.engine.core.scheduler import ScheduledRequest, Scheduler
from thinkgate.engine.core.sequence import Sequence
from thinkgate.engine.execution.buffers import DeviceBuffers
from thinkgate.engine.execution.model_runner import ForwardRequest, ModelRunner
from thinkgate.engine.execution.sampler import Sampler, SampleRequest, Samples
from thinkgate.engine.modeling.progress import Progress
from thinkgate.engine.protocol import EngineCoreOutput, EngineInfo, Stats
from thinkgate.engine.spec_decode.base import Drafter, TargetOutput
from thinkgate.engine.spec_decode.lookup import Lookup
from thinkgate.engine.spec_decode.policy import DraftPolicy
from thinkgate.engine.spec_decode.step_cost import StepShape
from thinkgate.reasoning.formats import Phase

Send = Callable[[list[EngineCoreOutput], Stats], None]
LaunchedBatch = list[tuple[ScheduledRequest, int]]
"""Each request, with the index of its first hidden state in the target's output."""


@dataclass(eq=False)
class EngineCore:
    info: EngineInfo
    requests: RequestManager
    scheduler: Scheduler
    buffers: DeviceBuffers
    target: ModelRunner
    sampler: Sampler
    drafter: Drafter
    lookup: Lookup
    policy: DraftPolicy
    pacer: PrefillPacer
    progress: Progress
    async_scheduling: bool
    _launched_ahead: LaunchedBatch = field(default_factory=list)
    _drafting_seconds: float | None = None
    """What the last step took after its commit. None if its drafter had a backlog."""

    @torch.inference_mode()
    def step(self, send: Send) -> bool:
        """Verify, commit, draft. False if there was nothing to run."""
        started = time.perf_counter()
        batch = self._launched_ahead or self._launch_target()

        # While the target runs: the last step's output, the last drafts, and their masks.
        send(*self.requests.take_report())
        self.drafter.collect()
        outputs, windows = self._fill_masks(batch)

        self._score_prompts(outputs)
        samples = self.sampler.sample(windows)
        draft_length = self.policy.choose(len(windows))
        caught_up = self.drafter.catch_up(outputs, draft_length)
        self._launched_ahead = self._launch_ahead(windows) if not draft_length else []

        committed = self._commit(windows, samples)
        verified = time.perf_counter()
        self._record_step(outputs, windows, verified - started, draft_length, caught_up)
        if not self.async_scheduling:
            send(*self.requests.take_report())

        self._propose(committed, draft_length)
        self._drafting_seconds = time.perf_counter() - verified if caught_up else None
        return bool(batch)

    def _launch_target(self) -> LaunchedBatch:
        streaming = any(sequence.num_output_tokens for sequence in self.scheduler.running)
        scheduled = self.scheduler.schedule(self.requests.stats, self.pacer.budget(streaming))
        inputs = [ForwardRequest(s.req_index, start, ids, pending) for s, start, ids, pending in scheduled]
        return list(zip(scheduled, self.target.forward(inputs), strict=True))

    def _fill_masks(self, batch: LaunchedBatch) -> tuple[list[TargetOutput], list[SampleRequest]]:
        """Fill the masks that are still missing. Returns the target's outputs, and the windows to sample."""
        outputs, windows = [], []
        for (sequence, start, token_ids, pending), hidden_index in batch:
            if not self.scheduler.still_runs(sequence, start):
                continue
            window, count = sequence.window, len(token_ids) + len(pending)
            last_committed = len(sequence.tokens) - 1 - start
            if last_committed < count:  # Else this is a chunk in mid-prompt.
                window.fill_next_mask(self.buffers.masks)
                windows.append(
                    SampleRequest(sequence, window, hidden_index + last_committed, 0, window.mask_indices)
                )
            outputs.append(TargetOutput(sequence, start, count, hidden_index, len(window.mask_indices)))
        return outputs, windows

    def _score_prompts(self, outputs: list[TargetOutput]) -> None:
        """For the few requests that want their prompt's log-probabilities. This waits for the device."""
        for sequence, start, num_tokens, hidden_index, _ in outputs:
            if sequence.prompt_logprobs is not None:
                request, scored = sequence.request, len(sequence.prompt_logprobs)
                token_ids = request.prompt_token_ids[scored + 1 : start + num_tokens + 1]
                alternatives = request.sampling.prompt_logprobs or 0
                scores = self.sampler.score(hidden_index + scored - start, token_ids, alternatives)
                self.requests.add_prompt_logprobs(sequence, scores)

    def _launch_ahead(self, windows: list[SampleRequest]) -> LaunchedBatch:
        """With no drafts each sample is sure to stand, so the next forward can be launched before it arrives."""
        if not self.async_scheduling or any(each.window.size or not each.mask_indices for each in windows):
            return []
        if self.lookup.is_promising([each.sequence for each in windows]):
            return []
        for each in windows:
            self.scheduler.expect_sample(each.sequence)
        return self._launch_target() if windows else []

    def _commit(self, windows: list[SampleRequest], samples: Samples) -> dict[Sequence, int]:
        """Wait for the target's samples and commit them. Returns the sequences that go on, with their counts."""
        token_ids, logprobs = samples.wait(), samples.wait_logprobs()
        self.buffers.masks.clear()
        committed, outcomes, end = {}, [], 0
        for sequence, window, _, _, mask_indices in windows:
            first, end = end, end + len(mask_indices)
            if sequence.window is not window:  # Launching ahead preempted it.
                continue
            phase = Phase.ANSWER if sequence.gate.answering else Phase.REASONING
            own = (
                [logprobs[index] for index in range(first, end)] if first < end and first in logprobs else []
            )
            count = self.requests.commit(sequence, token_ids[first:end], own)
            if window.num_drafts:
                self.requests.stats.windows[phase, window.num_drafts, len(window.origins)] += 1
            if window.num_requested:
                outcomes.append((window.num_requested, len(window.origins)))
            if count and sequence.is_running:
                committed[sequence] = count
        self.policy.record_windows(outcomes)
        return committed

    def _propose(self, committed: dict[Sequence, int], draft_length: int) -> None:
        """Fill the next windows: by a lookup where that is worth more, else by the drafter and then a lookup."""
        self.drafter.observe(committed)
        self.lookup.observe(committed)
        for sequence in self.requests.slow_masks.start(self.scheduler.running):
            committed.pop(sequence, None)
        if draft_length:
            committed = self.lookup.draft_instead(committed, draft_length)
            self.drafter.propose(committed, draft_length)
            if not self.async_scheduling:
                self.drafter.collect()
        if not self._launched_ahead:
            self.lookup.draft_after(committed, self.drafter.chance)

    def _record_step(
        self,
        outputs: list[TargetOutput],
        windows: list[SampleRequest],
        seconds: float,
        length: int,
        caught_up: bool,
    ) -> None:
        prefilled = any(output.num_tokens > self.buffers.limits.window_size for output in outputs)
        if prefilled:
            self.pacer.record(sum(output.num_tokens for output in outputs), seconds)
        if verified := [each.window for each in windows if each.mask_indices]:
            self.requests.stats.draft_lengths.append(length)
            ordinary = caught_up and not prefilled and self._drafting_seconds is not None
            seconds += self._drafting_seconds or 0
            tokens = 1 + sum([len(window.origins) for window in verified]) / len(verified)
            self.policy.record_step(StepShape.of_windows(verified), tokens, seconds, ordinary=ordinary)
