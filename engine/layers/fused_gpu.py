"""Dense layers on a GPU, whose GEMMs take on the norms, the activation and the sums.

With our GEMMs, a layer is then five launches for a few tokens: four GEMMs and its attention.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from thinkgate.engine.kernels.dispatch import REFERENCE, Kernels, kernels_for
from thinkgate.engine.kernels.gpu.gemm_tiles import BANDS, dense_tiles
from thinkgate.engine.kernels.gpu.hardware import Gpu
from thinkgate.engine.kernels.matrix_spec import MatrixSpec, random_norm
from thinkgate.engine.kernels.planar import GpuMatrix
from thinkgate.engine.kernels.tuning.operation import Case, Operation
from thinkgate.engine.kernels.types import Launch, RMSNorm, Stream
from thinkgate.engine.layers.decoder_layer import Attention, DecoderLayer
from thinkgate.engine.layers.fused_cpu import Stage
from thinkgate.engine.layers.kv_cache import CacheView
from thinkgate.engine.layers.linear import GemmLinear
from thinkgate.engine.layers.mlp import Mlp


def fuse(layers: Sequence[DecoderLayer], breaks: Collection[int]) -> dict[int, Stage]:
    """Stages by their first layer. One starts at each of `breaks`. Only for a model on one rank."""
    stages: dict[int, Stage] = {}
    runs: dict[int, list[DecoderLayer]] = {}
    run: list[DecoderLayer] = []
    for index, layer in enumerate(layers):
        if not _linears(layer):
            stages[index], run = layer, []
            continue
        if not run or index in breaks:
            run = runs[index] = []
        run.append(layer)
    return dict(sorted((stages | {first: FusedLayers(run) for first, run in runs.items()}).items()))


class _Weights(NamedTuple):
    qkv: GpuMatrix
    out: GpuMatrix
    gate_up: GpuMatrix
    down: GpuMatrix
    mlp_norm: RMSNorm
    next_norm: RMSNorm


class FusedLayers:
    """Consecutive dense layers. Each one's last GEMM begins the next one's first norm."""

    def __init__(self, layers: Sequence[DecoderLayer]) -> None:
        self._first_norm, self._kernels = layers[0].attention_norm, _linears(layers[0])[0].kernels
        self._layers: list[tuple[Attention, _Weights, DenseLayer]] = []
        # What follows the last layer does its own norm, so any will do there.
        for layer, following in zip(layers, [*layers[1:], layers[-1]], strict=True):
            linears = _linears(layer)
            qkv, out, gate_up, down = matrices = [cast(GpuMatrix, each.matrix) for each in linears]
            weights = _Weights(qkv, out, gate_up, down, layer.mlp_norm, following.attention_norm)
            operation = DenseLayer(tuple(MatrixSpec.of(each, linears[0].dtype) for each in matrices))
            self._layers.append((cast(Attention, layer.attention), weights, operation))

    def __call__(self, update: Tensor, residual: Tensor | None, cache: CacheView) -> tuple[Tensor, None]:
        kernels = self._kernels
        assert kernels.choices is not None
        stream = _enter(kernels, update, residual, self._first_norm)
        for attention, weights, operation in self._layers:
            launch = kernels.choices.of(operation, len(update))
            # No name holds a tensor past its use, since the peak of memory comes out of the KV cache.
            hidden = kernels.gemm(stream, weights.qkv, False, launch)
            hidden = attention.mix(hidden, cache, launch is Launch.DEPENDENT)
            stream = kernels.gemm_add_norm(hidden, weights.out, stream.values, weights.mlp_norm, launch)
            del hidden
            stream = _mlp(kernels, stream, weights, launch)
        return stream.values, None


def _enter(kernels: Kernels, update: Tensor, residual: Tensor | None, norm: RMSNorm) -> Stream:
    normed, values = kernels.add_norm(update, residual, norm)
    return Stream(values, norm, normed)


def _mlp(kernels: Kernels, stream: Stream, weights: _Weights, launch: Launch) -> Stream:
    active = kernels.gemm(stream, weights.gate_up, True, launch)
    return kernels.gemm_add_norm(active, weights.down, stream.values, weights.next_norm, launch)


class Operands(NamedTuple):
    kernels: Kernels
    mixed: Tensor
    residual: Tensor
    weights: _Weights


@dataclass(frozen=True)
class DenseLayer(Operation[Launch, Operands]):
    """All that lies between one layer's attention and the next's.

    GEMMs that each win alone may still lose together, so cuBLAS competes again here.
    """

    name = "layer"
    bands = BANDS
    stage = 1

    specs: tuple[MatrixSpec, ...]
    """In the order of `_Weights`."""

    def __str__(self) -> str:
        return f"of {self.specs[-1]}"

    @property
    def tolerance(self) -> float:  # type: ignore[override]
        return max(spec.tolerance for spec in self.specs)

    def candidates(self, gpu: Gpu, band: int) -> Sequence[Launch]:
        if all(tile.fp8_inputs for spec in self.specs for tile in dense_tiles(gpu, spec, band)):
            return [Launch.IN_TURN]
        return [Launch.IN_TURN, Launch.CUBLAS, *[Launch.DEPENDENT] * (gpu.capability >= 90)]

    def operands(self, case: Case, device: torch.device) -> Operands:
        first, second = self.specs[:2]
        qkv, out, gate_up, down = (spec.random(device) for spec in self.specs)
        norms = (random_norm(first.inputs, first.dtype, device) for _ in range(2))
        mixed, residual = second.random_inputs(case.tokens, device), first.random_inputs(case.tokens, device)
        return Operands(kernels_for(device), mixed, residual, _Weights(qkv, out, gate_up, down, *norms))

    def run(self, candidate: Launch, operands: Operands) -> Sequence[Tensor]:
        kernels, mixed, residual, weights = operands
        stream = kernels.gemm_add_norm(mixed, weights.out, residual, weights.mlp_norm, candidate)
        stream = _mlp(kernels, stream, weights, candidate)
        return [stream.values, kernels.gemm(stream, weights.qkv, False, candidate)]

    def reference(self, operands: Operands) -> Sequence[Tensor]:
        return self.run(Launch.IN_TURN, operands._replace(kernels=REFERENCE))

    def bytes_read(self, case: Case) -> int:
        return sum(spec.weight_bytes for spec in self.specs)


def _linears(layer: DecoderLayer) -> list[GemmLinear]:
    """None for a layer that is recurrent, has experts, or has a projection that is not one GEMM."""
    attention, mlp = layer.attention, layer.mlp
    if not (isinstance(attention, Attention) and isinstance(mlp, Mlp)):
        return []
    linears = [attention.qkv, attention.out, mlp.gate_up, mlp.down]
    return cast(list[GemmLinear], linears) if all(isinstance(each, GemmLinear) for each in linears) else []
