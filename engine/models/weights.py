"""Reads tensors from a checkpoint's safetensors files, checked against the shapes that the config implies.

Only the slices that are asked for are read, so a rank never touches another's shard.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError, first_line
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.types import Matrix, RMSNorm
from thinkgate.engine.layers.quantization import fp8_format
from thinkgate.engine.models.base import LoadOptions

_FLOATS = ("F64", "F32", "F16", "BF16")


class Weights:
    def __init__(self, checkpoint: Checkpoint, options: LoadOptions) -> None:
        self.options = options
        self.fp8 = fp8_format(checkpoint)
        self._model = checkpoint.name
        self._files: dict[str, Any] = {}
        for path in _files(checkpoint):
            try:
                file = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise StartupError(f"Cannot read the weights in {path}: {first_line(error)}.") from error
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._stored(name).get_shape())

    def tensor(self, name: str, shape: Sequence[int] | None = None, part: Sequence[range] = ()) -> Tensor:
        """A tensor on the device, or `part` of its first dimensions. Floats take the model's dtype."""
        dtype = self.options.dtype if self._stored(name).get_dtype() in _FLOATS else None
        # A copy, so that nothing depends on the file once it has been read.
        return self._read(name, shape, part).to(
            self.options.device, dtype, copy=True, memory_format=torch.contiguous_format
        )

    def weight(self, name: str, shape: Sequence[int], part: Sequence[range]) -> Tensor:
        """As `tensor`, for a linear layer. Kernels that pack it read the file's own memory, with no copy between."""
        read = self._read if kernels_for(self.options.device).pack else self.tensor
        return read(name, shape, part)

    def norm(self, module: str, size: int, epsilon: float) -> RMSNorm:
        return RMSNorm(self.tensor(f"{module}.weight", [size]), epsilon)

    def matrix(
        self, module: str, shape: Sequence[int], outputs: range | None = None, inputs: range | None = None
    ) -> Matrix:
        """A linear module of [outputs, inputs], or a part. Of parts to be summed, the first has the bias."""
        outputs, inputs = outputs or range(shape[0]), inputs or range(shape[1])
        name = f"{module}.weight"
        stored = self._stored(name).get_dtype()
        if stored not in (*_FLOATS, "F8_E4M3"):
            raise StartupError(
                f"The model {self._model!r} stores {name} as {stored}, which is not supported."
            )
        weight = self.weight(name, shape, [outputs, inputs])
        scales = self._scales(module, shape, outputs, inputs) if stored == "F8_E4M3" else None
        biased = f"{module}.bias" in self and inputs.start == 0
        return Matrix(weight, scales, self.tensor(f"{module}.bias", shape[:1], [outputs]) if biased else None)

    def _scales(self, module: str, shape: Sequence[int], outputs: range, inputs: range) -> Tensor:
        """Whatever the layout on disk, a row of scales for each output, so that matrices merge and split."""
        names = [f"{module}.{suffix}" for suffix in ("weight_scale", "weight_scale_inv", "scale")]
        name = next((name for name in names if name in self), names[0])
        scales = self._read(name, None, ()).to(self.options.device).float()
        if self.fp8 and self.fp8.block:
            block_rows, block_columns = self.fp8.block
        else:
            block_rows, block_columns = shape[0] if scales.numel() == 1 else 1, shape[1]
        grid = [math.ceil(shape[0] / block_rows), math.ceil(shape[1] / block_columns)]
        if scales.numel() != math.prod(grid):
            raise self._misfit(name, grid)
        run = len(inputs) if grid[1] == 1 else math.gcd(block_columns, inputs.start, len(inputs))
        rows = torch.arange(outputs.start, outputs.stop, device=scales.device) // block_rows
        columns = torch.arange(inputs.start, inputs.stop, run, device=scales.device) // block_columns
        return scales.view(grid)[rows[:, None], columns]

    def _read(self, name: str, shape: Sequence[int] | None, part: Sequence[range]) -> Tensor:
        if shape is not None and self.shape(name) != tuple(shape):
            raise self._misfit(name, shape)
        if not part:
            return self._files[name].get_tensor(name)
        return self._stored(name)[tuple(slice(span.start, span.stop) for span in part)]

    def _stored(self, name: str) -> Any:
        if name not in self:
            raise StartupError(f"The model {self._model!r} has no tensor {name}; its files are incomplete.")
        return self._files[name].get_slice(name)

    def _misfit(self, name: str, shape: Sequence[int]) -> StartupError:
        return StartupError(
            f"The model {self._model!r} has {name} of shape {list(self.shape(name))}, "
            f"where its config implies {list(shape)}."
        )


def _files(checkpoint: Checkpoint) -> list[Path]:
    """Those that the index lists come last, and so win over a stray file with the same tensors."""
    listed = set(checkpoint.document("model.safetensors.index.json").get("weight_map", {}).values())
    listed = listed or {"model.safetensors"}
    return sorted(checkpoint.folder.glob("*.safetensors"), key=lambda path: (path.name in listed, path.name))
