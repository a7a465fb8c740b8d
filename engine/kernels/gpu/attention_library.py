"""FlashAttention 3, where it is installed. It reads our paged cache in place."""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from thinkgate.engine.kernels.gpu.attention_plan import Plan
from thinkgate.engine.kernels.gpu.hardware import Gpu
from thinkgate.engine.kernels.types import AttentionParams, LayerCache

MODULE = "flash_attn_interface"


@dataclass(frozen=True)
class FlashAttention:
    def __str__(self) -> str:
        return "FlashAttention 3"

    @staticmethod
    def usable(gpu: Gpu, block_size: int) -> bool:
        """It loads a block of 64 slots or more whole, and so would multiply by slots that were never written."""
        return gpu.capability == 90 and block_size < 64 and find_spec(MODULE) is not None

    @staticmethod
    def attend(queries: Tensor, cache: LayerCache, plan: Plan, params: AttentionParams) -> Tensor:
        metadata = plan.metadata
        if not plan.library_inputs:
            starts, ends = metadata.query_start_loc[:-1], metadata.query_start_loc[1:]
            contexts = (metadata.positions.index_select(0, (ends - 1).clamp(min=0)) + 1) * (ends > starts)
            padding = torch.arange(len(queries), device=queries.device) >= ends[-1]
            plan.library_inputs.extend(
                [metadata.block_table.index_select(0, metadata.req_indices), contexts, padding]
            )
        table, contexts, padding = plan.library_inputs
        reach = params.window - 1 if params.window else -1
        output: Tensor = import_module(MODULE).flash_attn_with_kvcache(
            queries,
            cache.keys.unflatten(0, (-1, metadata.block_size)),
            cache.values.unflatten(0, (-1, metadata.block_size)),
            cache_seqlens=contexts,
            page_table=table,
            cu_seqlens_q=metadata.query_start_loc,
            max_seqlen_q=len(queries),
            softmax_scale=params.scale,
            causal=params.causal,
            window_size=(reach, 0 if params.causal else reach),
            softcap=params.softcap or 0.0,
        )
        return output.masked_fill_(padding[:, None, None], 0)
