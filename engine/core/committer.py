"""Commits a step's accepted tokens: those of quiet rows as arrays, and the others through their gates."""

from __future__ import annotations

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from thinkgate.engine.core.reply import MaskEffects
from thinkgate.engine.core.request_manager import RequestManager
from thinkgate.engine.core.scheduler import Scheduler
from thinkgate.engine.execution.buffers import Buffers
from thinkgate.engine.execution.sampler import Samples
from thinkgate.engine.protocol import Origin
from thinkgate.engine.state.batch import Flags, Ints, RowBatch
from thinkgate.engine.state.windows import Paths, Source
from thinkgate.reasoning.formats import Phase
from thinkgate.reasoning.tracker import TokenState

_ORIGINS = np.array([Origin.DRAFTED, Origin.FORCED, Origin.TARGET], object)


class Committer:
    def __init__(self, requests: RequestManager, scheduler: Scheduler, buffers: Buffers) -> None:
        self._requests, self._scheduler = requests, scheduler
        self._table, self._windows, self._gates = buffers.requests, buffers.windows, buffers.gates

    def commit(self, paths: Paths, samples: Samples, epochs: Ints, caught_up: RowBatch) -> Ints:
        """`caught_up` is what a draft model has been fed. Returns the rows that have committed and go on."""
        table = self._table
        epochs_of_draft = table.epochs[caught_up.rows]
        if (sampled := paths.counts > 0).any():
            self._commit(paths.select(sampled), samples)
        rows = paths.rows[(table.epochs[paths.rows] == epochs) & table.is_running[paths.rows] & sampled]
        if len(caught_up):
            caught_up = caught_up.select(table.epochs[caught_up.rows] == epochs_of_draft)
            ends = np.minimum(caught_up.ends, table.lengths[caught_up.rows])
            self._scheduler.blocks.advance_draft(caught_up.rows, ends)
        return rows

    def fail_broken_gates(self) -> bool:
        """Fails each request whose gate has raised an error. Returns whether there was one."""
        if not (errors := self._gates.errors):
            return False
        for sequence in [each for each in self._requests.sequences.values() if each.gate in errors]:
            self._requests.fail(sequence, errors[sequence.gate])
        errors.clear()
        return True

    def _commit(self, paths: Paths, samples: Samples) -> None:
        rows, tokens = paths.rows, samples.tokens.take(paths.samples)
        is_quiet = self._gates.pass_quietly(rows, tokens, paths.counts)
        counts, loud = paths.counts.copy(), (~is_quiet).nonzero()[0]
        states = self._through_gates(rows[loud], tokens[loud], counts[loud])
        counts[loud] = list(map(len, states))
        accepted = np.minimum(paths.accepted, counts)
        origins = self._origins(rows[loud], accepted[loud], tokens.shape[1]) if states else []
        self._count_windows(rows, paths.drafted, accepted)
        self._scheduler.advance(rows, counts, accepted, paths.drafted)
        self._windows.clear(rows)
        if len(loud) < len(rows):
            self._requests.send_spans(rows[is_quiet], tokens[is_quiet], counts[is_quiet], accepted[is_quiet])
        if states:
            self._release(rows[loud], paths.samples[loud], states, origins, samples)

    def _through_gates(self, rows: Ints, tokens: NDArray[np.int32], counts: Ints) -> list[list[TokenState]]:
        columns = rows.tolist(), tokens.tolist(), counts.tolist()
        return [self._gates.commit(row, own[:count]) for row, own, count in zip(*columns, strict=True)]

    def _origins(self, rows: Ints, accepted: Ints, width: int) -> list[list[Origin]]:
        is_forced: Flags = (
            self._windows.sources[rows, 1 : width + 1] == Source.FORCED
        ) & ~self._windows.is_tree[rows, None]
        origins: list[list[Origin]] = _ORIGINS[
            np.where(np.arange(width) < accepted[:, None], is_forced, 2)
        ].tolist()
        return origins

    def _release(
        self,
        rows: Ints,
        indices: Ints,
        states: list[list[TokenState]],
        origins: list[list[Origin]],
        samples: Samples,
    ) -> None:
        running, logprobs, errors = self._scheduler.running, samples.logprobs, self._gates.errors
        masked = (
            samples.allowed_logprobs.take(indices).tolist(),
            samples.unmasked_tokens.take(indices).tolist(),
        )
        for row, path, own, origin, *effects in zip(
            rows.tolist(), indices.tolist(), states, origins, *masked, strict=True
        ):
            sequence = running[row]
            if sequence.gate not in errors:
                reports = [logprobs[index] for index in path[: len(own)]] if path[0] in logprobs else []
                self._requests.commit(sequence, own, origin, reports, MaskEffects(*effects))
        self.fail_broken_gates()

    def _count_windows(self, rows: Ints, num_drafted: Ints, num_accepted: Ints) -> None:
        if num_drafted.any():
            columns = self._gates.is_answering[rows], num_drafted, num_accepted
            windows = Counter(zip(*(column.tolist() for column in columns), strict=True))
            for (is_answering, drafted, accepted), count in windows.items():
                if drafted:
                    phase = Phase.ANSWER if is_answering else Phase.REASONING
                    self._requests.stats.windows[phase, drafted, accepted] += count
