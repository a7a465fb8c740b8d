"""Drafts with a smaller model that has the target's tokenizer.

It shares the target's block table and has a computed length of its own. At draft length 0 it rests, prompts
included, and it works off the backlog in chunks once it is wanted again.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError
from thinkgate.engine.modeling.base import LoadOptions
from thinkgate.engine.modeling.config import is_native
from thinkgate.engine.models.footprint import Footprint
from thinkgate.engine.models.loader import load_model
from thinkgate.engine.spec_decode.autoregressive import AutoregressiveDrafter
from thinkgate.engine.spec_decode.base import DraftLoader, DraftSource
from thinkgate.engine.state.batch import EMPTY, RowBatch
from thinkgate.engine.state.windows import Paths


class ModelDrafter(AutoregressiveDrafter):
    @classmethod
    def prepare(cls, source: DraftSource) -> DraftLoader:
        checkpoint = Checkpoint.find(
            str(source.speculative.model),
            source.speculative.revision,
            download_dir=source.config.download_dir,
        )
        if not checkpoint.shares_tokenizer(source.target):
            raise StartupError(
                f"The draft {checkpoint.name!r} has another tokenizer than {source.target.name!r}; choose a draft "
                'from the same family, or {"method": "ngram"}.'
            )
        options = replace(source.options, implementation="auto", quantization=source.speculative.quantization)
        if source.speculative.kv_cache_dtype is None and _suits_fp8_cache(checkpoint, options):
            options = replace(options, fp8_kv_cache=True)
        footprint = Footprint(checkpoint, options)
        sizes = footprint.weight_bytes(options.quantization), footprint.kv_bytes_per_token
        load_in_int8 = partial(load_model, checkpoint, replace(options, quantization="int8"))
        return DraftLoader(lambda target: load_model(checkpoint, options), *sizes, load_in_int8)

    def catch_up(self, batch: RowBatch, paths: Paths, rounds: int) -> RowBatch:
        rows, lengths = batch.rows, self._table.lengths[batch.rows]
        # It has already run those of a chain's accepted drafts that it was fed.
        fed, self._fed_to[rows] = (
            self._fed_to[rows] * (self._windows.rounds[rows] > 0) * ~self._windows.is_tree[rows],
            0,
        )
        if not rounds:
            return EMPTY
        ends = np.minimum(batch.ends, lengths) + paths.counts
        starts = np.maximum(self._table.draft_computed[rows], np.minimum(fed, ends - 1))
        if (backlogs := np.maximum(np.minimum(ends, lengths) - starts, 0)).any():
            room = np.maximum(self._buffers.limits.prefill_tokens - (backlogs.cumsum() - backlogs), 0)
            ends = np.where(backlogs > room, starts + room, ends)
        runs = ends > starts
        caught_up = RowBatch.of(rows[runs], starts[runs], (ends - starts)[runs])
        if len(caught_up):
            self._forward(caught_up)
        return caught_up


def _suits_fp8_cache(checkpoint: Checkpoint, options: LoadOptions) -> bool:
    """A CPU lacks time, not room. A bias in the keys, as Qwen2 has, would take up the few bits that FP8 keeps."""
    has_key_bias = any(name.endswith("k_proj.bias") for name in checkpoint.tensors)
    return options.device.type != "cpu" and is_native(checkpoint.config, options) and not has_key_bias
