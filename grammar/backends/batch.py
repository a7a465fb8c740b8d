"""Fills many matchers' masks in one call, on several cores where that helps.

llguidance's batch call releases the GIL and spreads masks over a pool of threads. The matchers of one grammar share
a lock, so it helps only across grammars. Many matchers of one grammar are served by that grammar's cache instead.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher
from numpy.typing import NDArray

from thinkgate.grammar.backends.guidance import GuidanceMatcher
from thinkgate.grammar.backends.time_limit import QUICK_SECONDS
from thinkgate.grammar.backends.unique_keys import UniqueKeys
from thinkgate.grammar.matcher import Matcher

_MAX_THREADS = 8
_MIN_BATCH = 16
"""Fewer masks take less time than waking the threads does."""
_SECONDS_PER_MASK = 0.00005
_MASKS_TO_TIME = 64
"""A batch cannot say which mask made it slow, so each of its grammars then has this many timed one by one."""


class _Job(NamedTuple):
    position: int
    matcher: Matcher
    guidance: GuidanceMatcher
    native: LLMatcher


class MaskFiller:
    def __init__(self, threads: int | None = None) -> None:
        """By default it uses half of the cores that this process may run on, and at most eight."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        threads = min(cores // 2, _MAX_THREADS) if threads is None else threads
        self._executor = LLExecutor(threads) if threads > 1 else None

    def fill(
        self, matchers: Sequence[Matcher], table: NDArray[np.int32], rows: Sequence[int]
    ) -> dict[int, Exception]:
        """Writes each matcher's next mask into its row of `table`, a contiguous array of [rows, words].

        Returns what went wrong, by position in `matchers`. The other masks are filled all the same.
        """
        errors: dict[int, Exception] = {}
        jobs: list[_Job] = []
        in_parallel = self._executor is not None and len(matchers) >= _MIN_BATCH
        for position, matcher in enumerate(matchers):
            try:
                inner = matcher.inner if isinstance(matcher, UniqueKeys) else matcher
                if in_parallel and isinstance(inner, GuidanceMatcher) and (native := inner.start_mask()):
                    jobs.append(_Job(position, matcher, inner, native))
                else:
                    matcher.fill_mask(table[rows[position]])
            except Exception as error:
                errors[position] = error
        is_worth_it = len(jobs) >= _MIN_BATCH and len({job.guidance.masks for job in jobs}) > 1
        seconds = self._compute(jobs, table, rows) if is_worth_it else None
        for position, matcher, guidance, _ in jobs:
            try:
                if seconds is None:
                    matcher.fill_mask(table[rows[position]])
                    continue
                guidance.finish_mask(table[rows[position]], seconds / len(jobs))
                if isinstance(matcher, UniqueKeys):
                    matcher.ban_repeats(table[rows[position]])
            except Exception as error:
                errors[position] = error
        return errors

    def _compute(self, jobs: list[_Job], table: NDArray[np.int32], rows: Sequence[int]) -> float:
        assert self._executor is not None and table.flags.c_contiguous
        # Neighbours tend to share a thread, so those that share a lock go together.
        ordered = sorted(jobs, key=lambda job: id(job.guidance.masks))
        targets = [(job.native, rows[job.position]) for job in ordered]
        start = time.perf_counter()
        self._executor.unsafe_compute_mask_ptr(targets, table.ctypes.data, table.strides[0], len(table))
        seconds = time.perf_counter() - start
        if seconds > QUICK_SECONDS + _SECONDS_PER_MASK * len(jobs):
            for job in jobs:
                job.guidance.masks.masks_to_time = _MASKS_TO_TIME
        return seconds
