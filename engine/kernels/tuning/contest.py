"""Checks the candidates for one band of one operation against the reference, and times those that are right."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from thinkgate.engine.config import KernelFailure, first_line
from thinkgate.engine.kernels.checker import difference
from thinkgate.engine.kernels.tuning.dry_run import Prefilled
from thinkgate.engine.kernels.tuning.operation import Case, Operation
from thinkgate.engine.kernels.tuning.results import Result, Timing
from thinkgate.engine.kernels.tuning.stopwatch import Stopwatch

logger = logging.getLogger(__name__)
_FEWEST_RUNS = 4  # In a graph, so that runs overlap as layers do.


class Contest:
    def __init__(
        self,
        operation: Operation[Any, Any],
        band: int,
        candidates: Sequence[Any],
        cases: Sequence[Case],
        device: torch.device,
    ) -> None:
        self.operation, self.band, self.candidates, self.cases = operation, band, candidates, cases
        self._device = device

    def __str__(self) -> str:
        return f"{self.operation.name} ({self.operation}), up to {self.band} tokens"

    @property
    def fewest_entrants(self) -> int:
        """How many candidates are tried however short time is, so that no lack of it makes a user slower.

        Those are the default and the library's kernel. A whole layer comes last and gains most, so it has all.
        """
        return len(self.candidates) if self.operation.stage else 2

    def operands(self, case: Case) -> Any:
        """The same values each time."""
        torch.manual_seed(0)
        return self.operation.operands(case, self._device)

    def run(self, entrants: int, stopwatch: Stopwatch) -> Result:
        """Among the first `entrants` candidates, or among them all if none of those is right."""
        operation = self.operation
        timings = [Timing(str(candidate)) for candidate in self.candidates]
        result = Result(operation.name, str(operation), self.band, timings)
        field = list(zip(self.candidates, timings, strict=True))[:entrants]
        checked = []
        for case in (self._smallest_case(), *self.cases):
            with self._memory_allowing(case):
                self._check(case, field, stopwatch)
                checked.append(case)
        for case in filter(checked.__contains__, self.cases):
            with self._memory_allowing(case):
                self._time(case, field, stopwatch)
                result.cases.append(case)
                result.bytes_read.append(operation.bytes_read(case))
        if all(timing.problem for _, timing in field) and entrants < len(self.candidates):
            return self.run(len(self.candidates), stopwatch)
        return result

    def _smallest_case(self) -> Case:
        """The band's first token count, which leaves tiles part empty."""
        tokens = 1 + max((band for band in self.operation.bands if band < self.band), default=0)
        context = min(case.context for case in self.cases)
        return Case(tokens, 1, context and max(context, tokens))

    def _check(self, case: Case, field: list[tuple[Any, Timing]], stopwatch: Stopwatch) -> None:
        operands = self.operands(case)
        expected = reference_results(self.operation, operands)
        for candidate, timing in field:
            if timing.problem:
                continue
            if self.operation.in_place:
                operands = self.operands(case)
            # Without the NaNs, a candidate that wrote nothing would find the last one's result in its memory.
            with self._dropping_on_error(timing, stopwatch), Prefilled(math.nan):
                actual = self.operation.run(candidate, operands)
                if problem := mismatch(actual, expected, self.operation.tolerance):
                    self._drop(timing, f"differs from the reference ({problem})")

    def _time(self, case: Case, field: list[tuple[Any, Timing]], stopwatch: Stopwatch) -> None:
        copies = [self.operands(case) for _ in range(stopwatch.copies(self.operation.bytes_read(case)))]
        runs = copies * math.ceil(_FEWEST_RUNS / len(copies))
        graphs, timed = [], []
        for candidate, timing in field:
            if not timing.problem:
                with self._dropping_on_error(timing, stopwatch):
                    self._launch(candidate, copies)
                    graphs.append(stopwatch.capture(partial(self._launch, candidate, runs)))
                    timed.append(timing)
        for timing, microseconds in zip(timed, stopwatch.microseconds(graphs) if graphs else (), strict=True):
            timing.microseconds.append(microseconds / len(runs))

    def _launch(self, candidate: Any, runs: Sequence[Any]) -> None:
        for operands in runs:
            self.operation.run(candidate, operands)

    @contextmanager
    def _memory_allowing(self, case: Case) -> Iterator[None]:
        """The model is loaded already, so a large case may not fit beside it."""
        try:
            yield
        except torch.OutOfMemoryError:
            logger.info("There is too little free memory to tune %s, on %r.", self, case)

    @contextmanager
    def _dropping_on_error(self, timing: Timing, stopwatch: Stopwatch) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A compiler or a library fails as it pleases.
            self._drop(timing, f"failed ({type(error).__name__}: {first_line(error)})")
            error.__traceback__ = None  # Triton keeps the error, and its frames would keep the operands.
        try:
            stopwatch.synchronize()
        except RuntimeError as error:
            # After a fault such as an illegal address, CUDA refuses every call of this process.
            raise KernelFailure(
                f"The GPU faulted while {timing.candidate} was tried for {self} ({first_line(error)})."
            ) from error

    def _drop(self, timing: Timing, problem: str) -> None:
        timing.problem, timing.microseconds = problem, []
        logger.warning("The candidate %s is dropped for %s: it %s.", timing.candidate, self, problem)


def reference_results(operation: Operation[Any, Any], operands: Any) -> Sequence[Tensor]:
    return operation.reference(operands)


def mismatch(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> str | None:
    problems = (difference(*pair, tolerance) for pair in zip(actual, expected, strict=True))
    return next(filter(None, problems), None)
