"""What the tuner found, and the file that keeps it for later starts."""

from __future__ import annotations

import hashlib
import logging
import os
import statistics
import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import torch
from pydantic import PositiveFloat, StringConstraints, TypeAdapter

from thinkgate.engine.config import first_line
from thinkgate.engine.kernels.gpu.hardware import Gpu
from thinkgate.engine.kernels.tuning.operation import Case

logger = logging.getLogger(__name__)
_ENGINE = Path(__file__).parents[2]


@dataclass
class Timing:
    """How one candidate did. With neither times nor a problem, it was not tried."""

    candidate: Annotated[str, StringConstraints(pattern=r"\S")]
    microseconds: list[PositiveFloat] = field(default_factory=list)
    """Of one run, for each case."""
    problem: str | None = None
    """Why it was dropped."""


@dataclass
class Result:
    """The contest for one band of one operation."""

    name: str
    operation: str
    band: int
    timings: list[Timing]
    """In the order of the candidates."""
    cases: list[Case] = field(default_factory=list)
    bytes_read: list[int] = field(default_factory=list)
    """For each case."""
    time_limit: float | None = None
    """The tuner's limit in seconds, if that left a candidate untried."""

    @property
    def winner(self) -> int | None:
        """The index of the fastest candidate that is right."""
        means = {
            index: statistics.geometric_mean(timing.microseconds)
            for index, timing in enumerate(self.timings)
            if timing.microseconds and not timing.problem
        }
        return min(means, key=means.__getitem__, default=None)

    def __str__(self) -> str:
        def outcome(index: int, timing: Timing) -> str:
            times = " / ".join(f"{each:.1f}" for each in timing.microseconds)
            words = "dropped" if timing.problem else f"{times} us" if times else "not tried"
            return f"{timing.candidate}: {words}{' (chosen)' if index == self.winner else ''}"

        outcomes = "; ".join(outcome(*each) for each in enumerate(self.timings))
        return f"{self.name} ({self.operation}), up to {self.band} tokens. {outcomes}"


def winners(results: Iterable[Result]) -> str:
    """How often each kind of candidate won, by operation. The first word of a candidate's name is its kind."""
    counts: dict[str, Counter[str]] = {}
    for result in results:
        if result.winner is not None:
            kind = result.timings[result.winner].candidate.split()[0].rstrip(",:")
            counts.setdefault(result.name, Counter())[kind] += 1
    return ", ".join(
        f"{name}: {' + '.join(f'{count} {kind}' for kind, count in kinds.most_common())}"
        for name, kinds in counts.items()
    )


class ResultCache:
    """One JSON file for each GPU model and set of versions. Whatever is wrong with it costs only time."""

    _FORMAT = TypeAdapter(dict[str, Result])

    def __init__(self, path: Path) -> None:
        self.path = path
        self._added: dict[str, Result] = {}
        try:
            self.results = self._read()
        except (OSError, ValueError) as error:
            logger.warning(
                "The tuning cache %s cannot be read (%s), so it is rebuilt.", path, first_line(error)
            )
            self.results = {}

    @classmethod
    def of(cls, gpu: Gpu, folder: Path, triton_version: str) -> ResultCache:
        """The kernels' own source counts as a version."""
        sources = sorted([*_ENGINE.glob("kernels/**/*.py"), *_ENGINE.glob("layers/*.py")])
        versions = gpu, torch.__version__, torch.version.cuda, triton_version
        return cls(folder / f"{digest(versions, *map(Path.read_bytes, sources))}.json")

    def add(self, key: str, result: Result) -> None:
        self.results[key] = self._added[key] = result

    def save(self) -> None:
        """Keeps what other servers have added meanwhile. A reader sees the old file or the new one, whole."""
        if not self._added:
            return
        try:
            stored = self._read()
        except (OSError, ValueError):
            stored = {}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path.parent) as work:
                new = Path(work, self.path.name)
                new.write_bytes(self._FORMAT.dump_json(stored | self._added, indent=1))
                os.replace(new, self.path)
        except OSError as error:
            logger.warning(
                "The tuning cache %s cannot be written (%s), so the next start tunes again; set TRITON_CACHE_DIR "
                "to a folder that can.",
                self.path,
                error.strerror,
            )
        self._added = {}

    def _read(self) -> dict[str, Result]:
        try:
            return self._FORMAT.validate_json(self.path.read_bytes())
        except FileNotFoundError:
            return {}


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
