"""What the kernels need to know of a GPU."""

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
