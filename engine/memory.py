"""Decides how much memory the KV cache gets, and refuses early what cannot fit."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from safetensors import safe_open

from engine.checkpoint import Checkpoint
from engine.config import EngineConfig, StartupError
from engine.models.interface import Model

GIB = 1 << 30
_CPU_CACHE_BYTES = 4 * GIB
_GRAPH_BYTES = GIB // 2  # The graphs themselves, and the libraries' workspaces.


@dataclass(frozen=True)
class CachePlan:
    blocks: int
    seats: int
    max_model_len: int


def available_bytes(config: EngineConfig, device: torch.device) -> int:
    """What this process may still take."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return min(free, int(total * config.gpu_memory_utilization) - torch.cuda.memory_reserved(device))
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # A container's limit, if there is one.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
    return int(available)


def check_weights_fit(
    config: EngineConfig, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
) -> None:
    needed = 0
    for path in checkpoint.folder.glob("*.safetensors"):
        try:
            with safe_open(path, "pt") as file:
                for part in map(file.get_slice, file.keys()):
                    narrow = part.get_dtype().startswith(("F8", "U8", "I8"))
                    needed += math.prod(part.get_shape()) * (1 if narrow else dtype.itemsize)
        except Exception as error:
            raise StartupError(f"Cannot read {path}: {error}.") from error
    needed //= config.tensor_parallel_size
    available = available_bytes(config, device)
    if needed > available:
        raise StartupError(
            f"The weights of {checkpoint.name!r} need {needed / GIB:.1f} GiB and {device} has "
            f"{max(available, 0) / GIB:.1f} GiB to give; choose a smaller model or --dtype"
            + (", or raise --gpu-memory-utilization." if device.type == "cuda" else ".")
        )


def cache_bytes(config: EngineConfig, device: torch.device, scratch_bytes: int) -> int:
    """`scratch_bytes` is what the largest step needs. Graphs keep their own copy of it."""
    available = available_bytes(config, device)
    if config.kv_cache_memory_bytes is not None:
        limit = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available
        if config.kv_cache_memory_bytes > limit:
            raise StartupError(
                f"--kv-cache-memory-bytes asks for {config.kv_cache_memory_bytes / GIB:.1f} GiB and {device} has "
                f"{limit / GIB:.1f} GiB free after the weights; lower it."
            )
        return config.kv_cache_memory_bytes
    if device.type == "cuda":
        return available - 2 * scratch_bytes - _GRAPH_BYTES
    return min(available // 2, _CPU_CACHE_BYTES)


def plan_cache(config: EngineConfig, models: list[Model], memory: int, max_model_len: int) -> CachePlan:
    """A length that the operator did not set shrinks to what the cache holds."""
    size, seats = config.block_size, config.max_num_seqs
    if per_seat := sum(model.traits.bytes_per_seat for model in models):
        seats = min(seats, max(memory // 2 // per_seat, 1))
    per_block = size * max(sum(model.traits.kv_bytes_per_token for model in models), 1)
    per_sequence = -(-max_model_len // size)
    # One block is for padding. The rest of a small model's memory could never be in use at once.
    usable = min((memory - seats * per_seat) // per_block - 1, 4 * seats * per_sequence)
    if usable < (per_sequence if config.max_model_len else 1):
        raise StartupError(
            f"A context of {max_model_len} tokens needs {(per_sequence + 1) * per_block / 2**20:,.0f} MiB of KV "
            f"cache and there is {max(memory, 0) / 2**20:,.0f} MiB; lower --max-model-len, or raise "
            "--kv-cache-memory-bytes or --gpu-memory-utilization."
        )
    return CachePlan(usable + 1, seats, min(max_model_len, usable * size))
