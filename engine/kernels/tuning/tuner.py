"""Settles every choice that a piece of work asks for: from the cache, or else by a contest, within a time limit."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import torch
from tqdm import tqdm

from thinkgate.engine.kernels.tuning.choices import Choices, Key
from thinkgate.engine.kernels.tuning.contest import Contest
from thinkgate.engine.kernels.tuning.dry_run import compiling_kernels, skipping_kernels
from thinkgate.engine.kernels.tuning.operation import Case
from thinkgate.engine.kernels.tuning.results import Result, ResultCache, Timing, digest
from thinkgate.engine.kernels.tuning.stopwatch import Stopwatch

logger = logging.getLogger(__name__)
_COMPILING_SHARE = 0.7  # Of a stage's time. The rest is for checking and timing.


class Tuner:
    def __init__(
        self, choices: Choices, device: torch.device, cache: ResultCache, longest_context: int, seconds: float
    ) -> None:
        self.results: list[Result] = []
        """Of every choice that has been settled."""
        self.contests = 0
        """How many of those were not in the cache."""
        self._choices, self._device, self._cache = choices, device, cache
        self._longest_context, self._seconds = longest_context, seconds
        self._deadline = time.monotonic() + seconds
        self._stopwatch = Stopwatch(device)
        self._settled: set[Key] = set()

    def tune(self, work: Callable[[], None]) -> None:
        """`work` is run without its kernels, and again for as long as new choices lead it to new operations."""
        while True:
            with skipping_kernels():
                work()
            if not self._unsettled():
                return
            self._settle()

    def cached_winner(self, name: str, subject: object, labels: Sequence[str]) -> str | None:
        """What `compare` found at an earlier start."""
        result = self._cache.results.get(digest(name, subject, labels))
        if result is None or result.winner is None or len(result.timings) != len(labels):
            return None
        return labels[result.winner]

    def compare(
        self,
        name: str,
        subject: object,
        launches: Mapping[str, Callable[[int], object]],
        sizes: Sequence[int],
    ) -> str:
        """The label of the fastest of several whole launches, each of which takes a token count."""
        labels = list(launches)
        timings = [Timing(label) for label in labels]
        for size in sizes:
            for launch in launches.values():
                launch(size)
            graphs = [self._stopwatch.capture(partial(launch, size)) for launch in launches.values()]
            for timing, microseconds in zip(timings, self._stopwatch.microseconds(graphs), strict=True):
                timing.microseconds.append(microseconds)
            del (
                graphs
            )  # The next ones would use cuBLAS's workspace in the pool of these, which goes with them.
        result = Result(name, "a forward pass", max(sizes), timings, [Case(size) for size in sizes])
        logger.info("Timed %s", result)
        self._cache.add(digest(name, subject, labels), result)
        self._cache.save()
        return labels[result.winner or 0]

    def _unsettled(self) -> list[Key]:
        return [key for key in self._choices.chosen if key not in self._settled]

    def _settle(self) -> None:
        contests: list[Contest] = []
        while keys := self._unsettled():
            self._settled.update(keys)
            fresh = [contest for contest in map(self._contest, keys) if not self._from_cache(contest)]
            contests += fresh
            with skipping_kernels():
                # This asks for the operations that the candidates of a whole layer are made of.
                for contest in (each for each in fresh if each.operation.stage):
                    for index in range(len(contest.candidates)):
                        _run_quietly(contest, index)
        waiting = sum(len(contest.candidates) for contest in contests)
        for stage in sorted({contest.operation.stage for contest in contests}):
            own = [contest for contest in contests if contest.operation.stage == stage]
            count = sum(len(contest.candidates) for contest in own)
            self._hold(own, (self._deadline - time.monotonic()) * count / waiting)
            waiting -= count
        self._cache.save()

    def _hold(self, contests: list[Contest], seconds: float) -> None:
        """Few tokens come first, since most steps have few."""
        started, contests = time.monotonic(), sorted(contests, key=lambda contest: contest.band)
        entrants = _compile(contests, started + _COMPILING_SHARE * seconds)
        for contest in tqdm(contests, "Tuning kernels"):
            late = time.monotonic() > self._deadline
            result = contest.run(contest.fewest_entrants if late else entrants[contest], self._stopwatch)
            self.contests += 1
            if result.winner is None:
                # The self-check still holds the default to its reference.
                logger.warning("No candidate was timed for %s, so it keeps its default.", contest)
                continue
            if not all(timing.microseconds or timing.problem for timing in result.timings):
                result.time_limit = self._seconds
            self._cache.add(_cache_key(contest), result)
            self._choose(contest, result, result.winner)

    def _contest(self, key: Key) -> Contest:
        operation, band = key
        candidates = operation.candidates(self._choices.gpu, band)
        return Contest(
            operation, band, candidates, operation.cases(band, self._longest_context), self._device
        )

    def _from_cache(self, contest: Contest) -> bool:
        """Whether the choice needs no contest. One that was cut short is held again only under a longer limit."""
        if len(contest.candidates) == 1:
            return True
        result = self._cache.results.get(_cache_key(contest))
        if result is None or result.winner is None or len(result.timings) != len(contest.candidates):
            return False
        if result.time_limit is not None and result.time_limit < self._seconds:
            return False
        self._choose(contest, result, result.winner)
        return True

    def _choose(self, contest: Contest, result: Result, winner: int) -> None:
        logger.debug("Tuned %s", result)
        self._choices.update({(contest.operation, contest.band): contest.candidates[winner]})
        self.results.append(result)


def _compile(contests: Sequence[Contest], deadline: float) -> dict[Contest, int]:
    """Every contest's first candidate, then every second one, and so on. Returns how many each got in time."""
    entrants = dict.fromkeys(contests, 0)
    jobs = [(index, contest) for contest in contests for index in range(len(contest.candidates))]
    with compiling_kernels():
        for index, contest in tqdm(sorted(jobs, key=lambda job: job[0]), "Compiling kernels"):
            if index < contest.fewest_entrants or time.monotonic() < deadline:
                _run_quietly(contest, index)
                entrants[contest] = index + 1
    return entrants


def _run_quietly(contest: Contest, index: int) -> None:
    """For a dry run. The contest meets any error again, and reports it."""
    with suppress(Exception):
        contest.operation.run(contest.candidates[index], contest.operands(contest.cases[0]))


def _cache_key(contest: Contest) -> str:
    return digest(contest.operation, contest.band, list(contest.cases), list(contest.candidates))
