"""The speculative step. Only the target's own samples are ever committed, so drafts change nothing but speed.

The host does its slow work, such as sending, filling masks and committing, while a forward pass is running.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from thinkgate.engine.core.committer import Committer
from thinkgate.engine.core.prefill_pacer import PrefillPacer
from thinkgate.engine.core.request_manager import RequestManager
from thinkgate.engine.core.scheduler import Scheduler
from thinkgate.engine.execution.buffers import Buffers
from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.execution.sample_inputs import SamplePoints
from thinkgate.engine.execution.sampler import Sampler, Samples
from thinkgate.engine.modeling.progress import Progress
from thinkgate.engine.outputs import Outputs
from thinkgate.engine.protocol import EngineInfo, Stats
from thinkgate.engine.spec_decode.base import Drafter
from thinkgate.engine.spec_decode.policy import DraftPlan, DraftPolicy
from thinkgate.engine.spec_decode.window_builder import WindowBuilder
from thinkgate.engine.state.batch import Ints, RowBatch
from thinkgate.engine.state.windows import Paths

Send = Callable[[Outputs, Stats], None]


@dataclass(eq=False)
class EngineCore:
    info: EngineInfo
    requests: RequestManager
    scheduler: Scheduler
    committer: Committer
    buffers: Buffers
    target: ModelRunner
    sampler: Sampler
    drafter: Drafter
    builder: WindowBuilder
    policy: DraftPolicy
    pacer: PrefillPacer
    progress: Progress
    async_scheduling: bool
    _launched_ahead: tuple[RowBatch, Ints] | None = None
    _drafting_seconds: float | None = None
    """What the last step took after its commit. It is None if the drafter had a backlog."""

    @torch.inference_mode()
    def step(self, send: Send) -> bool:
        """Verifies, commits and drafts. Returns False if there was nothing to run."""
        started = time.perf_counter()
        launched, epochs = self._launched_ahead or self._launch_target()
        self._launched_ahead = None

        # While the target runs, the host sends the last output, takes in the last drafts and fills their masks.
        send(*self.requests.take_report())
        self.builder.collect()
        batch, nodes = self._nodes_to_sample(launched, epochs)
        if not len(batch):
            self.scheduler.images.spent = 0
            if not len(launched):  # A row whose slow grammar has just been bound waits for its first mask.
                self._start_slow_masks()
            return bool(len(launched))
        epochs = self.buffers.requests.epochs[batch.rows]
        self._score_prompts(batch)
        samples = self._sample(batch, nodes)
        plan = self.builder.plan(batch.rows[nodes.counts > 0])
        self.drafter.read_target(batch)
        if not plan.rounds:
            self._launched_ahead = self._launch_ahead(batch, nodes)

        paths = self._accept(nodes, samples, epochs)
        caught_up = self.drafter.catch_up(batch, paths, plan.rounds)
        self._straighten_kv(paths)
        shape = self.builder.observe(paths, samples.tokens)
        rows = self.committer.commit(paths, samples, epochs, caught_up)
        verified = time.perf_counter()
        ordinary = self._pace(batch, paths, caught_up, verified - started)
        if shape:
            self.requests.stats.draft_lengths.append(plan.rounds)
            seconds = verified - started + (self._drafting_seconds or 0)
            self.policy.record_step(shape, seconds, ordinary=ordinary and self._drafting_seconds is not None)
        if not self.async_scheduling:
            send(*self.requests.take_report())

        self._draft(rows, plan)
        self._drafting_seconds = time.perf_counter() - verified if ordinary else None
        return True

    def _launch_target(self) -> tuple[RowBatch, Ints]:
        """Returns the batch, and the epoch of each of its rows."""
        running, table = self.scheduler.running.values(), self.buffers.requests
        streaming = any(each.length > len(each.request.prompt_token_ids) for each in running)
        batch = self.scheduler.schedule(self.requests.stats, self.pacer.budget(streaming))
        if len(batch):
            self.target.forward(batch, table.gather(batch))
        return batch, table.epochs[batch.rows]

    def _nodes_to_sample(self, batch: RowBatch, epochs: Ints) -> tuple[RowBatch, RowBatch]:
        """Fills the masks that are missing. Returns the rows that still run, and their nodes that can be sampled."""
        table = self.buffers.requests
        # A batch that was launched ahead may hold a row that has since ended, or that committed nothing.
        alive = (table.epochs[batch.rows] == epochs) & table.is_running[batch.rows]
        batch = batch.select(alive & (batch.starts <= table.computed[batch.rows]))
        counts, ends_prompt = np.zeros(len(batch), np.intp), batch.ends >= table.lengths[batch.rows]
        counts[ends_prompt] = self.buffers.gates.fill_masks(batch.rows[ends_prompt])
        if self.committer.fail_broken_gates():
            alive = table.is_running[batch.rows]
            batch, counts = batch.select(alive), counts[alive]
        return batch, RowBatch.of(batch.rows, np.zeros_like(counts), counts)

    def _score_prompts(self, batch: RowBatch) -> None:
        """For the few requests that want their prompt's log-probabilities. This waits for the device."""
        for sequence in list(self.requests.scoring_prompts):
            for index in (batch.rows == sequence.row).nonzero()[0]:
                request, scored = sequence.request, len(sequence.prompt_logprobs or ())
                token_ids = request.prompt_token_ids[scored + 1 : batch.ends[index] + 1]
                first = batch.offsets[index] + scored - batch.starts[index]
                scores = self.sampler.score(first, token_ids, request.sampling.prompt_logprobs or 0)
                self.requests.add_prompt_logprobs(sequence, scores)

    def _sample(self, batch: RowBatch, sampled: RowBatch) -> Samples:
        """Only a root's sample is ever fed onward from the device, so the others all go to the row's second entry."""
        windows, (rows, nodes) = self.buffers.windows, sampled.flat
        roots = batch.offsets + self.buffers.requests.lengths[batch.rows] - 1 - batch.starts
        points = SamplePoints(
            rows=rows,
            nodes=nodes,
            depths=windows.depths[rows, nodes],
            hidden=roots.repeat(sampled.counts) + nodes,
            masks=windows.masks[rows, nodes],
            entries=self.buffers.drafts.chain_entries(rows, np.minimum(nodes, 1)),
        )
        return self.sampler.sample(points)

    def _launch_ahead(self, batch: RowBatch, nodes: RowBatch) -> tuple[RowBatch, Ints] | None:
        """With no drafts each sample is sure to be committed, so the next forward can start before it arrives."""
        rows, lengths = batch.rows[nodes.counts > 0], self.buffers.requests.lengths[batch.rows]
        is_plain = np.where(nodes.counts > 0, batch.ends == lengths, batch.ends < lengths).all()
        if not self.async_scheduling or not rows.size or not is_plain or self.builder.is_promising(rows):
            return None
        self.scheduler.expect_samples(rows, self.buffers.drafts.chain_entries(rows, 0))
        return self._launch_target()

    def _accept(self, nodes: RowBatch, samples: Samples, epochs: Ints) -> Paths:
        """Waits for the target's samples, and puts those on each window's path after the row's tokens."""
        table = self.buffers.requests
        is_void = table.epochs[nodes.rows] != epochs  # Launching ahead may have preempted some.
        paths = self.buffers.windows.walk(nodes, samples.tokens, is_void)
        self.buffers.masks.clear()
        if (moving := paths.counts > 0).any():
            table.write_after(paths.rows[moving], 0, samples.fed_tokens.take(paths.samples[moving]))
        return paths

    def _straighten_kv(self, paths: Paths) -> None:
        """Moves the KV of a tree's accepted nodes into line, so that rollback stays a length."""
        depths = np.arange(paths.nodes.shape[1])
        if self.buffers.limits.tree_rows and (paths.nodes > depths).any():
            lines, depths = ((paths.nodes > depths) & (depths < paths.counts[:, None])).nonzero()
            rows = paths.rows[lines]
            roots = self.buffers.requests.lengths[rows] - 1
            for runner in (self.target, *self.drafter.written_by_target) if rows.size else ():
                runner.move_kv(rows, roots + paths.nodes[lines, depths], roots + depths)

    def _pace(self, batch: RowBatch, paths: Paths, caught_up: RowBatch, seconds: float) -> bool:
        """Returns whether the step was an ordinary one, with no prompt and no backlog of the drafter's."""
        longest = self.buffers.limits.window_size
        if prefilled := (batch.counts - paths.drafted).max() > longest or self.scheduler.images.spent > 0:
            self.pacer.record(int(batch.counts.sum()) + self.scheduler.images.spent, seconds)
            self.scheduler.images.spent = 0
        return not prefilled and caught_up.counts.max(initial=0) <= longest

    def _start_slow_masks(self) -> list[int]:
        guided = (self.buffers.gates.is_guided & self.buffers.requests.is_running).nonzero()[0].tolist()
        return self.requests.slow_masks.start(map(self.scheduler.running.__getitem__, guided))

    def _draft(self, rows: Ints, plan: DraftPlan) -> None:
        if slow := self._start_slow_masks():
            rows = rows[~np.isin(rows, slow)]
        if plan.nodes:
            self.scheduler.reserve(rows[~self.buffers.gates.is_guided[rows]], plan.places)
        self.builder.build(rows, plan, can_grow=self._launched_ahead is None)
        self.committer.fail_broken_gates()
