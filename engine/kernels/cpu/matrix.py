"""A weight matrix in the layout that the C GEMM reads. 16-bit weights stay 16-bit, and sums are float32."""

from __future__ import annotations

import copy
import mmap
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from thinkgate.engine.config import Quantization
from thinkgate.engine.kernels.cpu import abi
from thinkgate.engine.kernels.cpu.abi import FORMATS, INPUT_BLOCK, Backend, Format
from thinkgate.engine.kernels.matrices import INT4_GROUP_SIZE, AnyMatrix, Matrix4Bit, merge, merged_bias

_DTYPES = {form: dtype for dtype, form in FORMATS.items()} | {Format.INT8: torch.int8}
_PARAMETER_BYTES = {Format.INT4: 4, Format.MXFP4: 1, Format.NVFP4: 2}
"""Of a group of 4-bit weights."""
_HUGE_PAGE = 2 << 20


class PackedMatrix:
    """It owns the memory that `struct` points to."""

    def __init__(
        self,
        backend: Backend,
        form: Format,
        shape: tuple[int, int],
        bias: Tensor | None,
        round_inputs: bool,
        group_size: int = INT4_GROUP_SIZE,
    ) -> None:
        """All zeros. `shape` is (outputs, inputs)."""
        self.backend, self.format, self.shape = backend, form, shape
        self._bias = None if bias is None else bias.to(torch.float32, copy=True)
        outputs, inputs = shape
        if form in _PARAMETER_BYTES:
            output_bytes = -(-inputs // group_size) * (group_size // 2 + _PARAMETER_BYTES[form])
        else:
            output_bytes = -(-inputs // INPUT_BLOCK) * INPUT_BLOCK * _DTYPES[form].itemsize
        panels = -(-outputs // backend.panel)
        self.data = zero_bytes(panels * backend.panel * output_bytes).view(panels, -1)
        scaled = form in (Format.INT8, Format.NVFP4)
        self._scales = torch.ones(panels * backend.panel, dtype=torch.float32) if scaled else None
        pointers = [
            None if part is None else part.data_ptr() for part in (self.data, self._scales, self._bias)
        ]
        self.struct = abi.Matrix(*pointers, self.data.shape[1], form, *shape, group_size, round_inputs)

    @classmethod
    def pack(cls, backend: Backend, parts: Sequence[AnyMatrix], dtype: torch.dtype) -> PackedMatrix:
        """The outputs of `parts`, in turn, for a model that runs in `dtype`. Narrower weights are not widened."""
        # Weights are packed before any kernel runs, and after a tensor-parallel rank has taken its share of cores.
        abi.library().tg_set_threads(torch.get_num_threads())
        if isinstance(parts[0], Matrix4Bit):
            return cls._pack_4bit(backend, cast(Matrix4Bit, merge(parts)))
        weights = [part.dequantized() for part in parts]
        stored = reduce(torch.promote_types, (weight.dtype for weight in weights))
        stored = stored if stored.itemsize < dtype.itemsize else dtype
        weights = [(w if w.stride(1) == 1 else w.contiguous()).to(stored) for w in weights]
        rows = torch.cat([w.data_ptr() + torch.arange(len(w)) * w.stride(0) * w.itemsize for w in weights])
        shape = (len(rows), weights[0].shape[1])
        packed = cls(backend, FORMATS[stored], shape, merged_bias(parts), dtype == torch.bfloat16)
        backend.pack(rows.data_ptr(), packed.struct)
        return packed

    @classmethod
    def _pack_4bit(cls, backend: Backend, matrix: Matrix4Bit) -> PackedMatrix:
        outputs, panel, half = len(matrix.weight), backend.panel, matrix.group_size // 2
        form, shape = Format[matrix.encoding.name], (outputs, matrix.inputs)
        packed = cls(backend, form, shape, matrix.bias, False, matrix.group_size)
        groups = packed.data.view(len(packed.data), -1, panel * (half + _PARAMETER_BYTES[form]))
        targets = groups[..., : panel * half], groups[..., panel * half :]
        for target, source in zip(targets, (matrix.weight.view(torch.int32), matrix.parameters), strict=True):
            source = functional.pad(source, (0, 0, 0, -outputs % panel)).view(
                len(groups), panel, groups.shape[1], -1
            )
            target.view(source.dtype).unflatten(2, (-1, panel)).copy_(source.permute(0, 2, 3, 1))
        if matrix.output_scales is not None and packed._scales is not None:
            packed._scales[:outputs] = matrix.output_scales
        return packed

    def __call__(self, inputs: Tensor) -> Tensor:
        """[tokens, inputs] to [tokens, outputs]."""
        tokens, size = inputs.shape
        assert size == self.shape[1]
        wide = inputs.float().contiguous()
        outputs = wide.new_empty(tokens, self.shape[0])
        abi.check(self.backend.gemm(self.struct, wide.data_ptr(), tokens, outputs.data_ptr()))
        return outputs.to(inputs.dtype)

    def quantized(self, scheme: Quantization) -> PackedMatrix:
        """4-bit weights are shared as they are. Under int4, their inputs are then rounded to int8 too."""
        if self.format in _PARAMETER_BYTES:
            result = copy.copy(self)
            result.struct = abi.Matrix.from_buffer_copy(self.struct)
            result.struct.round_inputs |= scheme == "int4"
            return result
        result = PackedMatrix(self.backend, Format[scheme.upper()], self.shape, self._bias, True)
        self.backend.quantize(self.struct, result.struct)
        return result

    def rows(self, outputs: Tensor) -> Tensor:
        """[count] to [count, inputs]: those outputs' weights."""
        panel, paired = self.backend.panel, 2 if self.format is Format.BFLOAT16 else 1
        panels = self.data.view(_DTYPES[self.format]).view(len(self.data), -1, panel, paired)
        rows = panels[outputs // panel, :, outputs % panel].flatten(1)[:, : self.shape[1]]
        return rows if self._scales is None else rows * self._scales[outputs, None]


def zero_bytes(size: int) -> Tensor:
    """In huge pages where Linux has them, which fault in several times faster and miss the TLB less."""
    if size < _HUGE_PAGE:
        # A model may have more experts than a process may have mappings.
        return torch.zeros(size, dtype=torch.uint8)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
