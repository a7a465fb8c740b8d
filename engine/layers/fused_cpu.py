"""Faster ways to run dense layers, with the signature and the result of the layers themselves."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import cast

import torch
from torch import Tensor

from thinkgate.engine.kernels.cpu import abi, ops
from thinkgate.engine.kernels.cpu.matrix import PackedMatrix
from thinkgate.engine.layers.decoder_layer import Attention, DecoderLayer
from thinkgate.engine.layers.kv_cache import CacheView
from thinkgate.engine.layers.linear import Linear
from thinkgate.engine.layers.mlp import Mlp

Stage = Callable[[Tensor, Tensor | None, CacheView], tuple[Tensor, Tensor | None]]
"""One layer or several in a row."""

_STAGE_BYTES = 128 << 20  # Of weights. A forward reports its progress between stages.


def fuse(layers: Sequence[DecoderLayer], breaks: Collection[int]) -> dict[int, Stage]:
    """Stages by their first layer. One starts at each of `breaks`. Only for a model on one rank."""
    stages: dict[int, Stage] = {}
    runs: dict[int, list[DecoderLayer]] = {}
    run: list[DecoderLayer] = []
    for index, layer in enumerate(layers):
        linears = _linears(layer)
        kinds = set(map(type, linears))
        if kinds == {PackedMatrix} and not _attention(layer).gated:
            size = sum(cast(PackedMatrix, each).data.nbytes for each in linears)
            # One call has one block table.
            changes_group = run and _attention(run[0]).params.window != _attention(layer).params.window
            if not run or index in breaks or changes_group or (len(run) + 1) * size > _STAGE_BYTES:
                run = runs[index] = []
            run.append(layer)
        else:
            run = []
            stages[index] = layer
    return dict(sorted((stages | {first: CLayers(run) for first, run in runs.items()}).items()))


class CLayers:
    """Consecutive layers in one call of the C kernels."""

    def __init__(self, layers: Sequence[DecoderLayer]) -> None:
        self._layers, self._arguments = layers, ops.Arguments()
        self._backend = cast(PackedMatrix, _attention(layers[0]).qkv).backend
        self._structs = (abi.DecoderLayer * len(layers))(*map(self._struct, layers))
        self._caches = (abi.KvCache * len(layers))()
        self._cache_owner: object = None

    def __call__(self, update: Tensor, residual: Tensor | None, cache: CacheView) -> tuple[Tensor, Tensor]:
        if cache.layers is not self._cache_owner:
            self._caches[:] = [ops.kv_cache(cache.layers[_attention(layer).layer]) for layer in self._layers]
            self._cache_owner = cache.layers
        stream = torch.zeros((2, *update.shape), dtype=torch.float32)
        stream[0] = update
        if residual is not None:
            stream[1] = residual
        slots, plan = cache.plans[_attention(self._layers[0]).layer]
        positions, slots = cache.batch.true_positions.contiguous(), slots.contiguous()
        new_update, new_residual = stream
        layers = self._structs, self._caches, len(self._layers)
        pointers = positions.data_ptr(), slots.data_ptr(), new_update.data_ptr(), new_residual.data_ptr()
        abi.check(abi.library().tg_decoder_layers(self._backend, *layers, plan.batch, *pointers))
        return new_update.to(update.dtype), new_residual.to(update.dtype)

    def _struct(self, layer: DecoderLayer) -> abi.DecoderLayer:
        arguments = self._arguments
        return abi.DecoderLayer(
            arguments.norm(layer.attention_norm),
            arguments.norm(layer.mlp_norm),
            *(cast(PackedMatrix, each).struct for each in _linears(layer)),
            arguments.rope(_attention(layer).rope),
            arguments.attention(_attention(layer).params),
        )


def _attention(layer: DecoderLayer) -> Attention:
    assert isinstance(layer.attention, Attention)
    return layer.attention


def _linears(layer: DecoderLayer) -> list[Linear]:
    """None for a layer that is recurrent or has experts."""
    attention, mlp = layer.attention, layer.mlp
    if isinstance(attention, Attention) and isinstance(mlp, Mlp):
        return [attention.qkv, attention.out, mlp.gate_up, mlp.down]
    return []
