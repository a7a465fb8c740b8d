"""The static device buffers that the target, the drafter and the sampler share."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.execution.transfer import to_device
from thinkgate.engine.modeling.base import STATE_COLUMNS
from thinkgate.grammar.matcher import Mask

NO_MASK = -1
NONE_PENDING = range(0)


@dataclass(frozen=True)
class BufferLimits:
    max_num_seqs: int
    max_model_len: int
    block_size: int
    prefill_tokens: int
    max_drafts: int
    """In one window."""
    batch_drafts: int
    """In all the windows of a step."""

    @property
    def window_size(self) -> int:
        """Samples of one sequence in a step."""
        return self.max_drafts + 1

    @property
    def batch_tokens(self) -> int:
        return self.prefill_tokens + self.max_num_seqs + self.batch_drafts


class BlockTable:
    """[request index, blocks + STATE_COLUMNS]. The host writes its copy, and `flush` uploads the changed rows."""

    def __init__(self, limits: BufferLimits, platform: Platform) -> None:
        self._platform = platform
        blocks = -(-limits.max_model_len // limits.block_size)
        self.host = np.zeros((limits.max_num_seqs, blocks + len(STATE_COLUMNS)), np.int32)
        self.device = torch.zeros(self.host.shape, dtype=torch.int32, device=platform.device)
        self._changed: set[int] = set()

    def write(self, req_index: int, start: int, block_ids: list[int]) -> None:
        self.host[req_index, start : start + len(block_ids)] = block_ids
        self._changed.add(req_index)

    def write_state(self, req_index: int, slot: int, settled: int) -> None:
        self.host[req_index, STATE_COLUMNS] = slot, settled
        self._changed.add(req_index)

    def flush(self) -> None:
        if self._changed:
            rows, platform = list(self._changed), self._platform
            self.device.index_copy_(
                0, to_device(rows, np.int64, platform), to_device(self.host[rows], np.int32, platform)
            )
            self._changed.clear()


class MaskTable:
    """The masks of the current windows. One filled for a draft serves again when the target samples there."""

    def __init__(self, limits: BufferLimits, words: int, platform: Platform) -> None:
        # One extra mask for each request index: an index can be reassigned while its last mask is in flight.
        shape = (2 * limits.max_num_seqs + limits.batch_drafts, words)
        self._host = platform.pinned(shape, torch.int32)
        self.device = torch.empty(shape, dtype=torch.int32, device=platform.device)
        self._bitmasks: list[Mask] = list(self._host.numpy())
        self._used = self._sent = 0

    def allocate(self) -> tuple[int, Mask]:
        """A mask index, and the bitmask to fill."""
        self._used += 1
        return self._used - 1, self._bitmasks[self._used - 1]

    def allows(self, mask_index: int, token: int) -> bool:
        return mask_index == NO_MASK or bool(int(self._bitmasks[mask_index][token >> 5]) >> (token & 31) & 1)

    def flush(self) -> None:
        if self._sent < self._used:
            fresh = slice(self._sent, self._used)
            self.device[fresh].copy_(self._host[fresh], non_blocking=True)
        self._sent = self._used

    def clear(self) -> None:
        """Only once the samples that read these masks have arrived: then no upload is still in flight."""
        self._used = self._sent = 0


class SampleTable:
    """The latest samples, by request and draft index, so that a forward can run on tokens that the host lacks."""

    def __init__(self, limits: BufferLimits, device: torch.device) -> None:
        self._window_size = limits.window_size
        self.padding_index = limits.max_num_seqs * limits.window_size
        self.device = torch.zeros(self.padding_index + 1, dtype=torch.int32, device=device)

    def index_of(self, req_index: int, draft_index: int) -> int:
        return req_index * self._window_size + draft_index


class DeviceBuffers:
    def __init__(self, limits: BufferLimits, mask_words: int, platform: Platform) -> None:
        self.limits = limits
        self.blocks = BlockTable(limits, platform)
        self.masks = MaskTable(limits, mask_words, platform)
        self.samples = SampleTable(limits, platform.device)
