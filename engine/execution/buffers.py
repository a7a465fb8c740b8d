"""What the target, the drafter and the sampler share on the device, with a line for each seat."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.execution.transfer import to_device
from thinkgate.grammar.matcher import Mask

NO_MASK = -1


@dataclass(frozen=True)
class BufferLimits:
    """The bounds that size every static buffer."""

    max_num_seqs: int
    max_model_len: int
    block_size: int
    prefill_tokens: int
    max_drafts: int
    """In one window."""
    batch_drafts: int
    """In all the windows of a step."""

    @property
    def window(self) -> int:
        return self.max_drafts + 1

    @property
    def batch_tokens(self) -> int:
        return self.prefill_tokens + self.max_num_seqs + self.batch_drafts


class BlockTable:
    """Each seat's blocks. The host writes its own copy, and `flush` sends the lines that changed."""

    def __init__(self, limits: BufferLimits, platform: Platform) -> None:
        self._platform = platform
        self.host = np.zeros((limits.max_num_seqs, -(-limits.max_model_len // limits.block_size)), np.int32)
        self.device = torch.zeros(self.host.shape, dtype=torch.int32, device=platform.device)
        self._changed: set[int] = set()

    def write(self, req_index: int, start: int, blocks: list[int]) -> None:
        self.host[req_index, start : start + len(blocks)] = blocks
        self._changed.add(req_index)

    def flush(self) -> None:
        if self._changed:
            max_num_seqs, platform = list(self._changed), self._platform
            self.device.index_copy_(
                0,
                to_device(max_num_seqs, np.int64, platform),
                to_device(self.host[max_num_seqs], np.int32, platform),
            )
            self._changed.clear()


class MaskTable:
    """The masks of the current windows. One filled for a draft serves again when the target samples there."""

    def __init__(self, limits: BufferLimits, words: int, platform: Platform) -> None:
        # A seat that changes hands in mid-step needs one line more.
        lines = 2 * limits.max_num_seqs + limits.batch_drafts
        self._host = platform.pinned((lines, words), torch.int32)
        self.device = torch.empty((lines, words), dtype=torch.int32, device=platform.device)
        self._lines: list[Mask] = list(self._host.numpy())
        self._used = self._sent = 0

    def take(self) -> tuple[int, Mask]:
        self._used += 1
        return self._used - 1, self._lines[self._used - 1]

    def flush(self) -> None:
        if self._sent < self._used:
            fresh = slice(self._sent, self._used)
            self.device[fresh].copy_(self._host[fresh], non_blocking=True)
        self._sent = self._used

    def clear(self) -> None:
        """Only once the samples that read these masks have arrived: then no upload is still in flight."""
        self._used = self._sent = 0


class SampleTable:
    """The latest samples, so that a forward can be launched on tokens that the host has not seen.

    In an upload, and only there, a negative token is a reference to a cell of this table.
    """

    def __init__(self, limits: BufferLimits, device: torch.device) -> None:
        self._window = limits.window
        self.padding_index = limits.max_num_seqs * limits.window
        """Where padding rows write."""
        self.device = torch.zeros(self.padding_index + 1, dtype=torch.int32, device=device)

    def index_of(self, req_index: int, place: int) -> int:
        return req_index * self._window + place

    def references(self, req_index: int, first: int, count: int) -> list[int]:
        start = ~self.index_of(req_index, first)
        return list(range(start, start - count, -1))

    def resolve(self, tokens: torch.Tensor) -> torch.Tensor:
        """[tokens], with references, to [tokens] without."""
        return torch.where(tokens < 0, self.device.index_select(0, (~tokens).clamp(min=0)), tokens)


class DeviceBuffers:
    def __init__(self, limits: BufferLimits, mask_words: int, platform: Platform) -> None:
        self.limits = limits
        self.blocks = BlockTable(limits, platform)
        self.masks = MaskTable(limits, mask_words, platform)
        self.samples = SampleTable(limits, platform.device)
