"""Makes, crops, copies and weighs transformers' caches.

Keys and values that only grow are never copied: cutting them short restores them. All else that a cache
holds (recurrent states, compressed entries, an indexer's keys) is copied, without knowing what it is.
"""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer


class WindowLayer(DynamicLayer):
    """A sliding window that keeps what has slid out of it, so that it can be cropped to any length."""

    is_sliding = True

    def __init__(self, sliding_window: int) -> None:
        super().__init__()
        self.sliding_window = sliding_window

    def update(self, keys: Tensor, values: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
        _, first = self.get_mask_sizes(keys.shape[-2])
        keys, values = super().update(keys, values, *arguments, **keywords)
        return keys[..., first:, :], values[..., first:, :]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length = self.get_seq_length()
        first = max(length - self.sliding_window + 1, 0)
        return length - first + query_length, first


def new_cache(config: Any) -> Any:
    cache = DynamicCache(config=config)
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicSlidingWindowLayer:
            cache.layers[index] = WindowLayer(layer.sliding_window)
    return cache


def holds_only_keys_and_values(cache: Any) -> bool:
    """Of a cache that has seen some tokens. Such a cache is rolled back by `crop`."""
    growing = sum(_bytes(layer.keys) + _bytes(layer.values) for layer in _growing(cache).values())
    return type(cache) is DynamicCache and 0 < growing == weigh(cache)


def windows(cache: Any) -> list[int | None]:
    """One for each layer that keeps keys and values."""
    return [getattr(layer, "sliding_window", None) for layer in _growing(cache).values()]


def crop(cache: Any, length: int) -> None:
    for layer in _growing(cache).values():
        layer.keys, layer.values = layer.keys[..., :length, :], layer.values[..., :length, :]


class Snapshot:
    """A cache as it was at one length. It is good for as long as the tokens before that length stand."""

    def __init__(self, cache: Any, length: int) -> None:
        self.length = length
        left_out = {
            id(part): None for layer in _growing(cache).values() for part in (layer.keys, layer.values)
        }
        self._rest = copy.deepcopy(cache, left_out)

    def restore(self, later: Any) -> Any:
        """A new cache, from this snapshot and a later state of the same sequence."""
        cache = copy.deepcopy(self._rest)
        for index, layer in _growing(later).items():
            cache.layers[index].keys, cache.layers[index].values = layer.keys, layer.values
        crop(cache, self.length)
        return cache


def weigh(holder: Any) -> int:
    """The bytes of all tensors that can be reached from `holder`. Counters, and modules, count for none."""
    if isinstance(holder, Tensor):
        return _bytes(holder) if holder.ndim else 0
    if isinstance(holder, dict):
        return sum(map(weigh, holder.values()))
    if isinstance(holder, list | tuple):
        return sum(map(weigh, holder))
    if hasattr(holder, "__dict__") and not (callable(holder) or isinstance(holder, nn.Module)):
        return weigh(vars(holder))
    return 0


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _growing(cache: Any) -> dict[int, Any]:
    return {
        index: layer
        for index, layer in enumerate(getattr(cache, "layers", ()))
        if isinstance(layer, DynamicLayer)
        and not isinstance(layer, DynamicSlidingWindowLayer)
        and layer.keys is not None
        and layer.keys.ndim == 4
    }
