"""Which candidate runs each operation on one GPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from thinkgate.engine.kernels.gpu.hardware import Gpu
from thinkgate.engine.kernels.tuning.operation import Candidate, Operation

Key = tuple[Operation[Any, Any], int]
"""An operation, and one of its bands."""


class Choices:
    """Kernels read it at each call. It is written only at start-up, before any graph is captured."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._chosen: dict[Key, Any] = {}

    def of(self, operation: Operation[Candidate, Any], tokens: int) -> Candidate:
        """The tuned candidate, or else the default. Asking is also how the tuner learns of an operation."""
        key = operation, operation.band(tokens)
        if key not in self._chosen:
            self._chosen[key] = operation.candidates(self.gpu, key[1])[0]
        candidate: Candidate = self._chosen[key]
        return candidate

    @property
    def operations(self) -> list[Operation[Any, Any]]:
        """Those that have been asked for, in the order of the first call."""
        return list(dict.fromkeys(operation for operation, _ in self._chosen))

    @property
    def chosen(self) -> dict[Key, Any]:
        """The candidate for each band that has been asked for."""
        return dict(self._chosen)

    def update(self, chosen: Mapping[Key, Any]) -> None:
        self._chosen.update(chosen)

    def clear(self) -> None:
        self._chosen.clear()
