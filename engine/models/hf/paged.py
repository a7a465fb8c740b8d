"""Runs a backbone on a whole batch at once, with our paged attention in transformers' attention interface.

The model sees one long sequence with no cache and no mask. Attention is the only step that mixes tokens, and
it is ours, so it keeps the requests apart.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from thinkgate.engine.kernels.types import AttentionParams
from thinkgate.engine.layers.kv_cache import CachedLayer, PagedCache
from thinkgate.engine.modeling.base import Batch, LoadOptions
from thinkgate.engine.modeling.cache_spec import WindowLayout
from thinkgate.engine.models.hf.backbone import Backbone

_IMPLEMENTATION = "thinkgate"
_HARMLESS_TENSORS = ("position_ids", "cache_position", "input_ids", "s_aux")

HeadShape = tuple[int, int, int]
"""Heads, KV heads and head size."""


@dataclass(frozen=True)
class AttentionCall:
    """One call of attention in a forward pass."""

    shape: HeadShape
    layer: int
    """Of the cache."""
    stores: bool
    """False if it reads the keys and values of an earlier call."""
    params: AttentionParams


class PagedExecutor:
    def __init__(self, backbone: Backbone, calls: Sequence[AttentionCall], options: LoadOptions) -> None:
        self._backbone = backbone
        self._calls = calls
        layers = [
            CachedLayer(number, *call.shape, _widest_window(calls, call.layer))
            for number, call in enumerate(calls)
            if call.stores
        ]
        self.cache = PagedCache(layers, options)
        self.bytes_per_token = self.cache.bytes_per_token

    def allocate_cache(self, blocks: int, block_size: int, windows: WindowLayout | None = None) -> None:
        self.cache.allocate(blocks, block_size, windows)

    def move_kv(self, sources: Tensor, destinations: Tensor) -> None:
        self.cache.move(sources, destinations)

    def release(self, req_index: int) -> None:
        """All state is in the paged cache."""

    def run(self, batch: Batch, inputs: Tensor) -> Tensor:
        view, calls = self.cache.view(batch), iter(self._calls)

        def attend(queries: Tensor, keys: Tensor, values: Tensor, _: dict[str, Any]) -> Tensor:
            call = next(calls)
            if call.stores:
                view.store(call.layer, _by_token(keys), _by_token(values))
            return view.attend(call.layer, _by_token(queries).contiguous(), call.params)[None]

        return _run_with(attend, self._backbone, inputs, batch.true_positions)


def find_attention_calls(backbone: Backbone, inputs: Tensor, positions: Tensor) -> list[AttentionCall]:
    """Watch a pass in which attention does nothing. ValueError if it asks for more than ours can do."""
    calls: list[AttentionCall] = []
    stored: list[tuple[Tensor, Tensor, AttentionCall]] = []

    def record(queries: Tensor, keys: Tensor, values: Tensor, settings: dict[str, Any]) -> Tensor:
        tensors = {name for name, value in settings.items() if isinstance(value, Tensor)}
        if (
            keys.shape != values.shape
            or keys.shape[2] != len(inputs)
            or tensors.difference(_HARMLESS_TENSORS)
        ):
            raise ValueError("This attention takes more than queries, keys and values of one size.")
        shape = (queries.shape[1], keys.shape[1], keys.shape[3])
        scale = settings.get("scaling") or shape[2] ** -0.5
        params = AttentionParams(
            scale, settings.get("sliding_window"), settings.get("softcap"), settings.get("s_aux")
        )
        shared = [
            call.layer for its_keys, its_values, call in stored if its_keys is keys and its_values is values
        ]
        layer = shared[0] if shared else len(stored)
        calls.append(AttentionCall(shape, layer, not shared, params))
        if not shared:
            stored.append((keys, values, calls[-1]))
        return queries.transpose(1, 2).contiguous()

    _run_with(record, backbone, inputs, positions)
    return calls


def _widest_window(calls: Sequence[AttentionCall], layer: int) -> int | None:
    """Of all the calls that read this layer of the cache."""
    windows = [call.params.window or 0 for call in calls if call.layer == layer]
    return max(windows) if all(windows) else None


def _run_with(attend: Callable[..., Tensor], backbone: Backbone, inputs: Tensor, positions: Tensor) -> Tensor:
    with _our_attention(backbone.config):
        return backbone(inputs, positions, use_cache=False, thinkgate_attend=attend)[0]


@contextmanager
def _our_attention(config: Any) -> Iterator[None]:
    usual, config._attn_implementation = config._attn_implementation, _IMPLEMENTATION
    try:
        yield
    finally:
        config._attn_implementation = usual


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **settings: Any
) -> tuple[Tensor, None]:
    """transformers hands a forward's unknown keywords down to here, so no state need be global."""
    return settings["thinkgate_attend"](query, key, value, settings | {"mask": attention_mask}), None


def _by_token(heads: Tensor) -> Tensor:
    """[1, heads, tokens, head size] to [tokens, heads, head size]."""
    return heads[0].transpose(0, 1)


AttentionInterface.register(_IMPLEMENTATION, _dispatch)
