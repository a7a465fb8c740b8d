"""Reads slices of a checkpoint's tensors. Only what is asked for is read, so a rank never touches another's shard."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from thinkgate.engine.checkpoint.files import StoredTensor
from thinkgate.engine.config import StartupError

_STACKED = re.compile(r"(.*\bexperts\.(?:gate_up|up|down)_proj)(?:_\w+)?")


class TensorFiles:
    """A file is opened when it is first read, so the headers serve before a download."""

    def __init__(self, model: str, headers: Mapping[str, StoredTensor]) -> None:
        self.model, self.headers = model, headers
        self._open: dict[Path, Any] = {}

    def header(self, name: str) -> StoredTensor:
        if name not in self.headers:
            raise StartupError(f"The model {self.model!r} has no tensor {name}; its files are incomplete.")
        return self.headers[name]

    def lazy(self, name: str) -> Any:
        """Indexing the result reads it."""
        header = self.header(name)
        if header.path not in self._open:
            self._open[header.path] = safe_open(header.path, "pt")
        return self._open[header.path].get_slice(header.name)

    def read(self, name: str, shape: Sequence[int] | None = None, part: Sequence[range] = ()) -> Tensor:
        """On the host, perhaps in the file's own memory. `part` is of its first dimensions."""
        if shape is not None and self.header(name).shape != tuple(shape):
            raise self.misfit(name, self.header(name).shape, shape)
        return self.lazy(name)[tuple(slice(span.start, span.stop) for span in part) or ...]

    def misfit(self, name: str, found: Sequence[int], implied: Sequence[int]) -> StartupError:
        return StartupError(
            f"The model {self.model!r} has {name} of shape {list(found)}, where its config implies {list(implied)}."
        )


@dataclass(frozen=True)
class StoredModule:
    """The tensors of one linear layer, by the last part of their names, such as `weight` or `qzeros`."""

    files: TensorFiles
    name: str
    device: torch.device
    expert: int | None = None
    """Its index in tensors that stack all experts, whose names are like `gate_up_proj` and `gate_up_proj_scales`."""

    def __contains__(self, key: str) -> bool:
        return self.full_name(key) in self.files.headers

    def full_name(self, key: str) -> str:
        if self.expert is None:
            return f"{self.name}.{key}"
        return self.name + f"_{key}".removeprefix("_weight")

    def dtype(self, key: str) -> str | None:
        return self.files.header(self.full_name(key)).dtype if key in self else None

    def shape(self, key: str) -> tuple[int, ...]:
        return self.files.header(self.full_name(key)).shape[self.expert is not None :]

    def on_host(self, key: str, shape: Sequence[int] | None = None, *part: range) -> Tensor:
        if shape is not None and self.shape(key) != tuple(shape):
            raise self.files.misfit(self.full_name(key), self.shape(key), shape)
        if self.expert is None:
            return self.files.read(self.full_name(key), None, part)
        if self.expert >= self.files.header(self.full_name(key)).shape[0]:
            raise ValueError(f"no expert {self.expert}")
        return self.files.read(self.full_name(key), None, [range(self.expert, self.expert + 1), *part])[0]

    def read(self, key: str, shape: Sequence[int] | None = None, *part: range) -> Tensor:
        return self.on_host(key, shape, *part).to(
            self.device, copy=True, memory_format=torch.contiguous_format
        )


def module_of(tensor: str) -> tuple[str, bool]:
    """The name of the `StoredModule` that this tensor would belong to, and whether that stacks experts."""
    stacked = _STACKED.fullmatch(tensor)
    return (stacked[1], True) if stacked else (tensor.rpartition(".")[0], False)
