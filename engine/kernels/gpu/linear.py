"""A linear layer with the steps that follow it, run by whichever of our tiles and the libraries was timed fastest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from thinkgate.engine.kernels.gpu import elementwise, fp8
from thinkgate.engine.kernels.gpu import gemm as ours
from thinkgate.engine.kernels.gpu.gemm_tiles import BANDS, MAX_FEW_TOKENS, GemmTile, dense_tiles
from thinkgate.engine.kernels.gpu.hardware import Gpu
from thinkgate.engine.kernels.gpu.unpack import unpacked
from thinkgate.engine.kernels.matrices import Matrix
from thinkgate.engine.kernels.matrix_spec import Format, MatrixSpec, random_norm
from thinkgate.engine.kernels.planar import GpuMatrix
from thinkgate.engine.kernels.reference import gemm as reference
from thinkgate.engine.kernels.tuning.choices import Choices
from thinkgate.engine.kernels.tuning.operation import Case, Operation
from thinkgate.engine.kernels.types import Launch, RMSNorm, Stream

_SCRATCH_WEIGHTS = 1 << 27
_SQUARED_RUN = 64  # The outputs of a usual tile.


class Library(StrEnum):
    CUBLAS = "cuBLAS"
    """Packed weights are first unpacked into scratch memory."""
    SCALED_MM = "torch._scaled_mm"


class Epilogue(StrEnum):
    NONE = ""
    GATE = "gate"
    ADD_NORM = "sum and norm"


Candidate = GemmTile | Library


class Operands(NamedTuple):
    inputs: Tensor
    stream: Stream | None
    """Stands for the inputs, where they have a norm."""
    matrix: GpuMatrix
    residual: Tensor
    norm: RMSNorm


@dataclass(frozen=True)
class Gemm(Operation[Candidate, Operands]):
    name = "GEMM"
    bands = BANDS

    spec: MatrixSpec
    epilogue: Epilogue = Epilogue.NONE
    normed: bool = False
    """Whether its inputs are a `Stream`. It is timed with that norm unfinished, which costs a library a launch."""

    def __str__(self) -> str:
        return ", ".join(filter(None, ["norm" * self.normed, str(self.spec), self.epilogue]))

    @property
    def tolerance(self) -> float:  # type: ignore[override]
        return self.spec.tolerance

    def candidates(self, gpu: Gpu, band: int) -> Sequence[Candidate]:
        spec = self.spec
        tiles = dense_tiles(gpu, spec, band)
        if spec.format is Format.FLOATS:
            return [Library.CUBLAS, *tiles]
        libraries = [Library.CUBLAS]
        scales_fit = spec.group_size == 0 or (spec.group_size == 128 and gpu.capability == 90)
        if spec.format is Format.FP8 and scales_fit and spec.inputs % 16 == spec.outputs % 16 == 0:
            libraries += [Library.SCALED_MM] * (spec.dtype == torch.bfloat16)
        return [*tiles[:1], *libraries, *tiles[1:]] if band <= MAX_FEW_TOKENS else [*libraries, *tiles]

    def operands(self, case: Case, device: torch.device) -> Operands:
        spec, inputs, stream = self.spec, self.spec.random_inputs(case.tokens, device), None
        if self.normed:
            norm, wide = random_norm(spec.inputs, spec.dtype, device), inputs.float()
            padding = 0, -case.tokens % ours.SQUARES_MULTIPLE, 0, -spec.inputs % _SQUARED_RUN
            squares = (
                functional.pad(wide.square().T, padding).unflatten(0, (-1, _SQUARED_RUN)).sum(1).contiguous()
            )
            stream = Stream(inputs, norm, inputs * norm.weight / ours.HEADROOM.value, squares)
        size = spec.outputs if self.epilogue is Epilogue.ADD_NORM else 0
        residual = torch.randn(case.tokens, size, dtype=spec.dtype, device=device)
        return Operands(inputs, stream, spec.random(device), residual, random_norm(size, spec.dtype, device))

    def run(self, candidate: Candidate, operands: Operands) -> Sequence[Tensor]:
        inputs, stream, matrix, residual, norm = operands
        if self.epilogue is Epilogue.ADD_NORM:
            return [_gemm_add_norm(candidate, inputs, matrix, residual, norm).values]
        return [_gemm(candidate, stream or inputs, matrix, self.epilogue is Epilogue.GATE)]

    def reference(self, operands: Operands) -> Sequence[Tensor]:
        inputs, stream, matrix, residual, norm = operands
        if self.epilogue is Epilogue.ADD_NORM:
            return [reference.gemm_add_norm(inputs, matrix, residual, norm).values]
        return [reference.gemm(stream or inputs, matrix, self.epilogue is Epilogue.GATE)]

    def bytes_read(self, case: Case) -> int:
        return self.spec.weight_bytes


def gemm(
    choices: Choices,
    inputs: Tensor | Stream,
    matrix: GpuMatrix,
    gated: bool = False,
    launch: Launch = Launch.IN_TURN,
) -> Tensor:
    candidate = _choose(choices, inputs, matrix, Epilogue.GATE if gated else Epilogue.NONE, launch)
    return _gemm(candidate, inputs, matrix, gated, launch is Launch.DEPENDENT)


def gemm_add_norm(
    choices: Choices,
    inputs: Tensor,
    matrix: GpuMatrix,
    residual: Tensor,
    norm: RMSNorm,
    launch: Launch = Launch.IN_TURN,
) -> Stream:
    candidate = _choose(choices, inputs, matrix, Epilogue.ADD_NORM, launch)
    return _gemm_add_norm(candidate, inputs, matrix, residual, norm, launch is Launch.DEPENDENT)


def _choose(
    choices: Choices, inputs: Tensor | Stream, matrix: GpuMatrix, epilogue: Epilogue, launch: Launch
) -> Candidate:
    if launch is Launch.CUBLAS:
        return Library.CUBLAS
    values = _values(inputs)
    return choices.of(Gemm(MatrixSpec.of(matrix, values.dtype), epilogue, values is not inputs), len(values))


def _values(inputs: Tensor | Stream) -> Tensor:
    return inputs.values if isinstance(inputs, Stream) else inputs


def _gemm(
    candidate: Candidate, inputs: Tensor | Stream, matrix: GpuMatrix, gated: bool, dependent: bool = False
) -> Tensor:
    if isinstance(candidate, Library):
        output = _library_gemm(candidate, _normed(inputs) if isinstance(inputs, Stream) else inputs, matrix)
        return elementwise.silu_multiply(output) if gated else output
    values = _values(inputs)
    output = values.new_empty(len(values), len(matrix.weight) // (2 if gated else 1))
    if len(output):
        ours.gemm(candidate, inputs, matrix, output, gated=gated, dependent=dependent)
    return output


def _gemm_add_norm(
    candidate: Candidate,
    inputs: Tensor,
    matrix: GpuMatrix,
    residual: Tensor,
    norm: RMSNorm,
    dependent: bool = False,
) -> Stream:
    if isinstance(candidate, Library):
        normed, values = elementwise.add_norm(_library_gemm(candidate, inputs, matrix), residual, norm)
        return Stream(values, norm, normed)
    output = residual.new_empty(residual.shape)
    stream = ours.gemm(candidate, inputs, matrix, output, add_norm=(residual, norm), dependent=dependent)
    assert stream is not None
    return stream


def _normed(stream: Stream) -> Tensor:
    return (
        stream.scaled if stream.squares is None else elementwise.add_norm(stream.values, None, stream.norm)[0]
    )


def _library_gemm(library: Library, inputs: Tensor, matrix: GpuMatrix) -> Tensor:
    if isinstance(matrix, Matrix):
        if matrix.scales is None:
            return functional.linear(inputs, matrix.weight, matrix.bias)
        if library is Library.SCALED_MM:
            return fp8.scaled_mm(inputs, matrix)
    # An LM head, unpacked whole, would take gigabytes.
    width, depth = len(matrix.weight), inputs.shape[1]
    step = max(_SCRATCH_WEIGHTS // depth // 256, 1) * 256
    parts = []
    for first in range(0, width, step):
        outputs = range(first, min(first + step, width))
        bias = None if matrix.bias is None else matrix.bias[first : outputs.stop]
        parts.append(functional.linear(inputs, unpacked(matrix, depth, outputs, inputs.dtype), bias))
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
