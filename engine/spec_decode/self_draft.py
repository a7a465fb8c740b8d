"""Drafts with a quantized copy of the target, which reads the target's KV cache and has none of its own.

It never runs a prompt. It writes KV only from the last committed token on, and the target overwrites all of
that when it verifies the window, so the cache that stays, and the prefix cache, hold the target's values alone.
"""

from __future__ import annotations

from thinkgate.engine.config import StartupError
from thinkgate.engine.models.footprint import Footprint
from thinkgate.engine.models.self_draft import SelfDraft
from thinkgate.engine.spec_decode.autoregressive import AutoregressiveDrafter
from thinkgate.engine.spec_decode.base import DraftLoader, DraftSource
from thinkgate.engine.state.batch import Ints


class SelfDrafter(AutoregressiveDrafter):
    @classmethod
    def prepare(cls, source: DraftSource) -> DraftLoader:
        config, scheme = source.config, source.speculative.quantization or "int4"
        if config.tensor_parallel_size > 1:
            raise StartupError(
                "--draft self runs on one device; drop --tensor-parallel-size, or use a draft model."
            )
        if config.quantization in ("int4", scheme):
            raise StartupError(
                f"--draft self makes an {scheme} copy, which is no faster than the model under --quantization "
                f"{config.quantization}; drop one of the two."
            )
        weight_bytes = Footprint(source.target, source.options).copy_bytes(scheme)
        return DraftLoader(lambda target: SelfDraft(target, scheme), weight_bytes)

    def begin(self, rows: Ints, rounds: int) -> Ints:
        self._fed_to[rows] = self._table.lengths[rows] - 1
        return rows
