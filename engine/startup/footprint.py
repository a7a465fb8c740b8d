"""Estimates, from a checkpoint's headers alone, the memory that a model will take once it is loaded."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import Quantization, StartupError
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.types import INT4_GROUP_SIZE
from thinkgate.engine.models.base import LoadOptions
from thinkgate.engine.models.config import Architecture, is_native

_QUANTIZED_BYTES = {"int8": 1.0, "int4": 0.5 + 4 / INT4_GROUP_SIZE}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str
    """As safetensors names it."""
    shape: tuple[int, ...]


def stored_tensors(folder: Path) -> Iterator[StoredTensor]:
    for path in folder.glob("*.safetensors"):
        try:
            with safe_open(path, "pt") as file:
                parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  (not a dictionary)
                found = [StoredTensor(name, p.get_dtype(), tuple(p.get_shape())) for name, p in parts.items()]
        except Exception as error:
            raise StartupError(f"Cannot read {path}: {error}.") from error
        yield from found


class Footprint:
    def __init__(self, checkpoint: Checkpoint, options: LoadOptions) -> None:
        self._tensors = list(stored_tensors(checkpoint.folder))
        self._checkpoint, self._options = checkpoint, options
        self._kernels = kernels_for(options.device)
        self._native = is_native(checkpoint.config, options)

    def weight_bytes(self, scheme: Quantization | None) -> int:
        """At their peak: the Transformers backend quantizes only once it has loaded."""
        scheme = scheme if self._native else None
        return int(
            sum(math.prod(tensor.shape) * self._bytes_each(tensor, scheme) for tensor in self._tensors)
        )

    def copy_bytes(self, scheme: Quantization) -> int:
        """Of a quantized copy, which shares what cannot be quantized."""
        weights = sum(math.prod(tensor.shape) for tensor in self._tensors if self._is_linear(tensor))
        return int(weights * _QUANTIZED_BYTES[scheme])

    @property
    def kv_bytes_per_token(self) -> int:
        """0 for the Transformers backend, which learns it by running the model."""
        if not self._native:
            return 0
        arch = Architecture.from_config(self._checkpoint.config)
        return 2 * len(arch.windows) * arch.kv_heads * arch.head_size * self._options.dtype.itemsize

    def _is_linear(self, tensor: StoredTensor) -> bool:
        stacked = ".experts." in tensor.name and not (self._native and self._kernels.pack)
        return len(tensor.shape) > 1 and not stacked

    def _bytes_each(self, tensor: StoredTensor, scheme: Quantization | None) -> float:
        if scheme and self._is_linear(tensor):
            return 1 if "embed" in tensor.name or "lm_head" in tensor.name else _QUANTIZED_BYTES[scheme]
        if tensor.dtype.startswith(("U8", "I8")) or (
            tensor.dtype.startswith("F8") and self._kernels.fp8_gemm
        ):
            return 1
        stays_narrow = tensor.dtype in ("BF16", "F16") and self._kernels.pack and self._is_linear(tensor)
        return 2 if stays_narrow else self._options.dtype.itemsize
