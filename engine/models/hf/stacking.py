"""Lets requests with a cache each go through attention together, as the rows of a padded batch.

This is for caches of sliding windows and compressed entries (DeepSeek-V4's), whose attention is hundreds of small
operations on little data. The caches are copied into one, in which all pasts end at the same column, and each takes
its own new state back after the pass. Where contexts are long the copies would cost more than they save, so such
requests run alone.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicSlidingWindowLayer

from thinkgate.engine.models.hf.caches import WindowLayer

_MAX_NEW_TOKENS = 32
"""Of a row: a window of drafts, after the tokens that run again from a snapshot."""
_MAX_STACK_TOKENS = 32768
"""Rows times the longest context. In a batch, torch copies the keys once for each head."""
_MIN_CONTEXT = 512
"""What a shorter one counts as, since its window costs as much."""
_COMPRESSED = "DynamicSlidingWindowCompressedLayer"
"""By name, as older versions of transformers lack it."""


@dataclass(frozen=True)
class Chunk:
    """One request's share of a pass."""

    inputs: Tensor
    start: int
    """The length of its cache."""
    cache: Any

    @property
    def positions(self) -> Tensor:
        return torch.arange(self.start, self.start + len(self.inputs), device=self.inputs.device)


class Rows:
    """The chunks that share a call of each stateful module. This one holds a single chunk, on its own cache."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.inputs = torch.cat([chunk.inputs for chunk in chunks])
        self.positions = torch.cat([chunk.positions for chunk in chunks])
        self.cache = chunks[0].cache
        self.arguments: dict[str, Tensor] = {}
        """What else the model must be told."""

    def pad(self, tokens: Tensor) -> Tensor:
        """[tokens, ...] to [rows, longest, ...]."""
        return tokens[None]

    def unpad(self, rows: Tensor) -> Tensor:
        return rows[0]

    def write_back(self) -> None:
        """After the pass."""


class StackedRows(Rows):
    """Pasts are padded on the left and new tokens on the right, and the attention mask hides both."""

    def __init__(self, chunks: Sequence[Chunk], config: Any) -> None:
        super().__init__(chunks)
        self._chunks, self._config, device = chunks, config, self.inputs.device
        starts, lengths = torch.tensor([(chunk.start, len(chunk.inputs)) for chunk in chunks]).T[..., None]
        past, self._longest = int(starts.max()), int(lengths.max())
        columns = torch.arange(-past, self._longest)
        mask = (columns >= -starts) & (columns < lengths)
        self.arguments = {"attention_mask": mask.to(device)}
        self._padding = (lengths.cumsum(0) - lengths + columns[past:].minimum(lengths - 1)).to(device)
        self._real = mask[:, past:].flatten().nonzero()[:, 0].to(device)
        self.cache = copy.copy(self.cache)
        self.cache.layers = [_stack(layers, past) for layers in self._own_layers()]

    def pad(self, tokens: Tensor) -> Tensor:
        return tokens[self._padding]

    def unpad(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1)[self._real]

    def write_back(self) -> None:
        for stacked, layers, kind in zip(
            self.cache.layers, self._own_layers(), self._config.layer_types, strict=True
        ):
            keys, values = (each[:, :, -self._longest :].split(1) for each in (stacked.keys, stacked.values))
            for row, (layer, chunk) in enumerate(zip(layers, self._chunks, strict=True)):
                count = len(chunk.inputs)
                layer.update(keys[row].narrow(2, 0, count), values[row].narrow(2, 0, count))
                # Copies, since a view would keep every row alive, also in a snapshot.
                for name, entries in getattr(stacked, "compressed_states", {}).items():
                    held = -(-(chunk.start + count) // self._config.compress_rates[kind])
                    layer.compressed_states[name] = entries[row : row + 1, :held].clone()
                    layer.compression_tails[name] = stacked.compression_tails[name][row : row + 1].clone()

    def _own_layers(self) -> list[tuple[Any, ...]]:
        return list(zip(*(chunk.cache.layers for chunk in self._chunks), strict=True))


def can_stack(cache: Any) -> bool:
    return {type(layer).__name__ for layer in cache.layers} - {WindowLayer.__name__} == {_COMPRESSED}


def plan_stacks(chunks: Sequence[Chunk]) -> list[list[int]]:
    """Groups of indices, which hold each chunk once. Similar contexts go together."""
    alone: list[list[int]] = []
    stacks: list[list[int]] = []
    for index, chunk in sorted(enumerate(chunks), key=lambda each: each[1].start):
        if not chunk.start or len(chunk.inputs) > _MAX_NEW_TOKENS:
            alone.append([index])
        elif stacks and (len(stacks[-1]) + 1) * max(chunk.start, _MIN_CONTEXT) <= _MAX_STACK_TOKENS:
            stacks[-1].append(index)
        else:
            stacks.append([index])
    return alone + stacks


def _stack(layers: Sequence[Any], past: int) -> Any:
    first = layers[0]
    kind: Any = DynamicSlidingWindowLayer if type(first) is WindowLayer else type(first)
    stacked, visible = kind(sliding_window=first.sliding_window), first.sliding_window - 1
    stacked.lazy_initialization(first.keys, first.values)
    stacked.keys = _right_aligned([layer.keys for layer in layers], visible)
    stacked.values = _right_aligned([layer.values for layer in layers], visible)
    stacked.cumulative_length = past
    # Else padding could push a row's new keys out of the window.
    stacked.activate_past_recording()
    for name in getattr(first, "compressed_states", ()):
        entries = [layer.compressed_states[name][0] for layer in layers]
        stacked.compressed_states[name] = pad_sequence(entries, batch_first=True)
        stacked.compression_tails[name] = torch.cat([layer.compression_tails[name] for layer in layers])
    return stacked


def _right_aligned(windows: Sequence[Tensor], limit: int) -> Tensor:
    """Each [1, heads, tokens, head size] to one [rows, heads, at most `limit`, head size]."""
    by_token = [window[0, :, -limit:].transpose(0, 1) for window in windows]
    return pad_sequence(by_token, batch_first=True, padding_side="left").transpose(1, 2)
