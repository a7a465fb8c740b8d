"""Reads a checkpoint's tensors and matrices, in any weight format, checked against the shapes in its config."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.matrices import AnyMatrix, Matrix
from thinkgate.engine.kernels.types import RMSNorm
from thinkgate.engine.modeling.base import LoadOptions
from thinkgate.engine.modeling.tensor_files import StoredModule, TensorFiles, module_of
from thinkgate.engine.modeling.weight_formats import weight_format

FLOATS = ("F64", "F32", "F16", "BF16")


class Weights:
    def __init__(self, checkpoint: Checkpoint, options: LoadOptions) -> None:
        self.options, self.format = options, weight_format(checkpoint)
        self.files = TensorFiles(checkpoint.name, checkpoint.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self.files.headers

    def renamed(self, names: Mapping[str, str]) -> Weights:
        """Only these tensors, under new names. `names` is by the new name."""
        result = copy.copy(self)
        result.files = TensorFiles(
            self.files.model, {new: self.files.header(old) for new, old in names.items()}
        )
        return result

    def describe(self) -> str:
        """For the start-up line. Empty for an unquantized checkpoint."""
        if not self.format:
            return ""
        words = f", {self.format.name} weights"
        if any(each.dtype == "F8_E4M3" and "scale" not in each.name for each in self.files.headers.values()):
            words += " (FP8 GEMMs)" if kernels_for(self.options.device).has_fp8 else " (FP8 widened on load)"
        return words

    def is_quantized(self, tensor: str) -> bool:
        """Whether this tensor is, or is part of, a quantized weight."""
        module, stacked = module_of(tensor)
        stored = self._module(module, 0 if stacked else None)
        return self.format is not None and not tensor.endswith("bias") and self.format.holds(stored)

    def plain_name(self, tensor: str) -> str:
        """The tensor of an unquantized checkpoint that this one is, or is part of."""
        module, stacked = module_of(tensor)
        return tensor if not self.is_quantized(tensor) else module if stacked else f"{module}.weight"

    def has_matrix(self, module: str) -> bool:
        return f"{module}.weight" in self or self.is_quantized(f"{module}.weight")

    def tensor(self, name: str, shape: Sequence[int] | None = None) -> Tensor:
        """On the device. Floats take the model's dtype."""
        return self._owned(self.files.read(name, shape), self.files.header(name).dtype in FLOATS)

    def floats(self, name: str, shape: Sequence[int]) -> Tensor:
        """On the device, in float32."""
        return self.files.read(name, shape).to(self.options.device, torch.float32, copy=True)

    def norm(self, module: str, size: int, epsilon: float, zero_centred: bool = False) -> RMSNorm:
        if zero_centred:  # In 16 bits the sum would lose most of a small weight.
            return RMSNorm(1 + self.floats(f"{module}.weight", [size]), epsilon)
        return RMSNorm(self.tensor(f"{module}.weight", [size]), epsilon)

    def matrix(
        self,
        module: str,
        shape: Sequence[int],
        outputs: range | None = None,
        inputs: range | None = None,
        expert: int | None = None,
        transposed: bool = False,
    ) -> AnyMatrix:
        """A linear module of [outputs, inputs], or a part. Of parts to be summed, the first has the bias.

        `expert` picks one out of tensors that stack them all. `transposed` says that the weight, unless it is
        quantized, is stored as [inputs, outputs].
        """
        outputs, inputs = outputs or range(shape[0]), inputs or range(shape[1])
        matrix = self.weight(module, shape, outputs, inputs, expert, transposed)
        stored = self._module(module, expert)
        if "bias" in stored and inputs.start == 0:
            return replace(matrix, bias=self._owned(stored.on_host("bias", shape[:1], outputs), True))
        return matrix

    def weight(
        self,
        module: str,
        shape: Sequence[int],
        outputs: range | None = None,
        inputs: range | None = None,
        expert: int | None = None,
        transposed: bool = False,
    ) -> AnyMatrix:
        """As `matrix`, without the bias."""
        with self._refusing(module):
            stored = self._module(module, expert)
            return self._read(
                stored, shape, outputs or range(shape[0]), inputs or range(shape[1]), transposed
            )

    def dequantized(self, module: str, expert: int | None = None) -> Tensor:
        """The whole of a quantized module, in float32, in whatever shape it has."""
        assert self.format is not None
        with self._refusing(module):
            shape = self.format.shape(self._module(module, expert))
        return self.weight(module, shape, expert=expert).dequantized()

    def _read(
        self, stored: StoredModule, shape: Sequence[int], outputs: range, inputs: range, transposed: bool
    ) -> AnyMatrix:
        if self.format and self.format.holds(stored):
            if (found := self.format.shape(stored)) != tuple(shape):
                raise self.files.misfit(stored.full_name("weight"), found, shape)
            return self.format.read(stored, outputs, inputs)
        if stored.dtype("weight") not in (*FLOATS, None):
            raise ValueError(f"weights in {stored.dtype('weight')} that no quantization_config accounts for")
        if transposed:
            weight = stored.on_host("weight", shape[::-1], inputs, outputs).T
        else:
            weight = stored.on_host("weight", shape, outputs, inputs)
        # Kernels that pack it read the file's own memory, with no copy between.
        return Matrix(weight if kernels_for(self.options.device).pack else self._owned(weight, True))

    def _module(self, name: str, expert: int | None) -> StoredModule:
        return StoredModule(self.files, name, self.options.device, expert)

    def _owned(self, tensor: Tensor, is_float: bool) -> Tensor:
        """A copy, so that nothing depends on the file once it has been read."""
        dtype = self.options.dtype if is_float else None
        return tensor.to(self.options.device, dtype, copy=True, memory_format=torch.contiguous_format)

    @contextmanager
    def _refusing(self, module: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise StartupError(
                f"Cannot read {module} of the model {self.files.model!r}, which has {error}."
            ) from error
