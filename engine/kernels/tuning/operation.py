"""What the tuner needs to know of an operation that can be run in several ways.

To add a candidate, list it in the `candidates` of its `Operation`, and launch it in `run`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from thinkgate.engine.kernels.gpu.hardware import Gpu

Candidate = TypeVar("Candidate", bound=Hashable)
Operands = TypeVar("Operands")


@dataclass(frozen=True)
class Case:
    """One batch on which candidates are checked and timed."""

    tokens: int
    requests: int = 1
    context: int = 0
    """The positions that each request has, its new tokens included. Only attention has any."""


class Operation(ABC, Generic[Candidate, Operands]):
    """A subclass is a frozen dataclass of shapes, dtypes and flags, with no tensors. Equal ones share their choices.
    Its `str` gives those in a few words, for logs.

    A candidate is any hashable value, such as a frozen dataclass of a tile. Its `repr` names it in the cache, so
    that must be the same in every process. Its `str` is shown to people, and starts with its kind, such as "cuBLAS".

    A CUDA graph is keyed by its token count alone, so a choice depends on nothing else. Token counts are divided
    into bands, each named by its largest count. A candidate must serve every count of its band with the kernels
    that it compiled for the largest, and the last band takes all larger counts too.

    `operands` and `run` must also work on torch's meta device, and `run` inside a graph capture.
    """

    name: ClassVar[str]
    """A word or two for the start-up line, such as "GEMM"."""
    bands: ClassVar[tuple[int, ...]] = (16, 32, 64, 256, 2048)
    stage: ClassVar[int] = 0
    """Stages are tuned in order. An operation that runs others, such as a whole layer, has a later one than they."""
    tolerance: ClassVar[float] = 0.03
    """The largest error that a row of a result may have, relative to that row of the reference."""
    in_place: ClassVar[bool] = False
    """Whether `run` writes to its operands. If so, the reference and each candidate are checked on their own."""

    @abstractmethod
    def candidates(self, gpu: Gpu, band: int) -> Sequence[Candidate]:
        """The safe default first, then the library's kernel, then the rest by promise. The last may go untried."""

    def cases(self, band: int, longest_context: int) -> Sequence[Case]:
        """The batches that stand for a band. The candidate with the least geometric mean of their times wins."""
        return [Case(band)]

    @abstractmethod
    def operands(self, case: Case, device: torch.device) -> Operands:
        """New random inputs and weights, from torch's global generator, which the tuner seeds."""

    @abstractmethod
    def run(self, candidate: Candidate, operands: Operands) -> Sequence[Tensor]:
        """Launch as serving does, with the epilogue. Returns all that it computed or wrote, each with rows first."""

    @abstractmethod
    def reference(self, operands: Operands) -> Sequence[Tensor]:
        """What `run` should return."""

    @abstractmethod
    def bytes_read(self, case: Case) -> int:
        """The bytes of weights or KV that a run must read. It decides how many copies keep the GPU's cache cold."""

    def band(self, tokens: int) -> int:
        return self.bands[min(bisect_left(self.bands, tokens), len(self.bands) - 1)]
