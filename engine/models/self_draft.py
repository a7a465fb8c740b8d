"""The model that `--draft self` runs: the target's own quantized copy, which owns no KV cache."""

from __future__ import annotations

from dataclasses import replace
from typing import Protocol, cast

from torch import Tensor

from thinkgate.engine.config import Quantization, StartupError
from thinkgate.engine.modeling.base import Model


class Quantizable(Model, Protocol):
    def quantized(self, scheme: Quantization) -> Model:
        """A copy with rounded matrices, which reads and writes this model's KV cache."""


class SelfDraft:
    def __init__(self, target: Model, scheme: Quantization) -> None:
        if not target.traits.paged:
            raise StartupError(
                f"--draft self needs a paged KV cache, and this model runs as {target.traits.description}; "
                "use a draft model, or --spec-method ngram."
            )
        quantized = cast(Quantizable, target).quantized(scheme)
        self.forward, self.logits = quantized.forward, quantized.logits
        description = f"its own {scheme} copy"
        self.traits = replace(
            target.traits, description=description, kv_bytes_per_token=0, cache_specs=(), slot_size=None
        )

    def allocate_cache(self, blocks: int, block_size: int) -> None:
        """The cache is the target's."""

    def move_kv(self, sources: Tensor, destinations: Tensor) -> None:
        """The target moves it."""

    def release(self, req_index: int) -> None:
        """All state is in that cache."""
