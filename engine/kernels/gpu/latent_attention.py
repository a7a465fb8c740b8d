"""Latent attention on a GPU: its candidates, and the batches on which the tuner checks and times them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from thinkgate.engine.kernels.gpu.hardware import Gpu
from thinkgate.engine.kernels.gpu.latent_kernel import LatentTile, launch
from thinkgate.engine.kernels.latent_types import LatentKeys, PagedRows, TokenPlaces
from thinkgate.engine.kernels.reference import latents as reference
from thinkgate.engine.kernels.reference.cache import encoded
from thinkgate.engine.kernels.tuning.choices import Choices
from thinkgate.engine.kernels.tuning.operation import Case, Operation

_SHORT_CONTEXT, _LONG_CONTEXT = 600, 16_000
_CASE_ENTRIES = 1 << 18


class Operands(NamedTuple):
    queries: Tensor
    rotary_queries: Tensor | None
    keys: LatentKeys
    places: TokenPlaces
    scale: float
    sinks: Tensor | None


class Paging(NamedTuple):
    """What is compiled in of a `PagedRows`."""

    dtype: torch.dtype
    stride: int
    block_size: int
    column_mask: int
    ratio: int

    @classmethod
    def of(cls, rows: PagedRows) -> Paging:
        return cls(rows.pages.dtype, rows.pages.stride(0), rows.block_size, rows.column_mask, rows.ratio)


def attend_latents(choices: Choices, *arguments: object) -> Tensor:
    operands = Operands._make(arguments)
    operation = LatentAttention.of(choices.gpu, operands)
    return operation.run(choices.of(operation, len(operands.queries)), operands)[0]
