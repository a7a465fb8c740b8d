"""What the kernels need to know of a GPU, and the tiles that follow from it.

`tests/engine/kernels/gpu/test_compilation.py` holds each choice to every GPU's shared memory and registers.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

MIN_CAPABILITY = 80


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int
    """90 for sm_90."""
    shared_bytes: int
    """The most that one program can have."""
    multiprocessors: int

    @classmethod
    def of(cls, device: torch.device) -> Gpu:
        found = torch.cuda.get_device_properties(device)
        shared_bytes = getattr(found, "shared_memory_per_block_optin", 0)
        return cls(found.name, 10 * found.major + found.minor, shared_bytes, found.multi_processor_count)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_wide_mma(self) -> bool:
        """Its matrix instruction takes 64 rows, and reads operands from shared memory, which spares registers."""
        return self.capability // 10 in (9, 10)


@dataclass(frozen=True)
class Tile:
    """One program's share of a GEMM, and how it is launched."""

    rows: int
    """Queries, or tokens."""
    columns: int
    """Keys, or outputs."""
    depth: int
    """Inputs in each turn of a GEMM's loop."""
    warps: int
    stages: int


def quantized_tile(tokens: int, outputs: int, element_bytes: int, group_size: int, gated: bool) -> Tile:
    """Unpacking 4-bit weights takes registers, so their tiles are shallower or have more warps.

    `group_size` is 0 for int8.
    """
    four_bit = group_size > 0
    if tokens <= 16:
        # Narrow tiles give a small matrix enough programs to draw the memory's bandwidth.
        columns = 16 if outputs <= 2048 else 32
        return Tile(16, columns, (256 if four_bit else 512) // element_bytes, columns // 8, 4)
    # A gated GEMM unpacks two tiles of weights at once. Only groups of 64 then spill less in the wider tile.
    return Tile(
        64, 32 if gated and group_size not in (0, 64) else 64, 128 // element_bytes, 8 if four_bit else 4, 4
    )


def grouped_tile(rows_per_expert: float, element_bytes: int) -> Tile:
    """For FP8 and for experts. Hopper's matrix instruction wants 64 outputs, however few the tokens."""
    rows = 16 if rows_per_expert <= 16 else 64
    return Tile(rows, 64, 128 // element_bytes, 4, 6 if rows == 16 else 4)


def grouped_4bit_tile(rows_per_expert: float, element_bytes: int) -> Tile:
    rows = 16 if rows_per_expert <= 16 else 64
    return Tile(rows, 64, (256 if rows == 16 else 128) // element_bytes, 4, 4)
