"""Decides how much memory the KV cache and the recurrent states get, and refuses early what cannot fit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast, get_args

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import EngineConfig, Quantization, StartupError
from thinkgate.engine.execution.buffers import BufferLimits
from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.kv_cache.layout import addressable_blocks, blocks_for, pool_block_bytes, tokens_in
from thinkgate.engine.kv_cache.state_cache import log_tokens
from thinkgate.engine.modeling.base import LoadOptions, Model, WindowedModel
from thinkgate.engine.models.footprint import Footprint
from thinkgate.engine.spec_decode.base import DraftLoader

GIB = 1 << 30
_CPU_CACHE_BYTES = 4 * GIB
_OVERSUPPLY = 4  # Times what can be in use at once. The rest of a small model's memory is left alone.
_DRIVER_BYTES = (
    GIB // 2
)  # Left free on a GPU, for what the driver allocates beside torch: graphs and kernels.


@dataclass(frozen=True)
class CachePlan:
    blocks: int
    max_num_seqs: int
    max_model_len: int
    slots: int = 0
    """For recurrent states, running or saved."""


def available_bytes(config: EngineConfig, platform: Platform) -> int:
    """What this process may still take."""
    memory = platform.memory()
    if platform.device.type == "cpu":
        return memory.free
    return min(
        memory.free - _DRIVER_BYTES, int(memory.total * config.gpu_memory_utilization) - memory.reserved
    )


def check_fit(
    config: EngineConfig,
    target: Checkpoint,
    draft: DraftLoader | None,
    options: LoadOptions,
    platform: Platform,
) -> None:
    """Before the long load. What passes here may still fail once a step's scratch memory is known."""
    available, ranks = available_bytes(config, platform), config.tensor_parallel_size
    main = Footprint(target, options)
    weights, drafting = main.weight_bytes(config.quantization) // ranks, draft.weight_bytes if draft else 0
    per_token = main.kv_bytes_per_token // ranks + (draft.kv_bytes_per_token if draft else 0)
    if weights + drafting > available:
        sizes = {
            f"--quantization {scheme}": main.weight_bytes(scheme) // ranks
            for scheme in get_args(Quantization)
        }
        fitting = next(
            ((how, size) for how, size in ({"": weights} | sizes).items() if size <= available), None
        )
        advice = "choose a smaller model"
        if fitting:
            how = " and ".join(filter(None, (fitting[0], "no drafter" if drafting else "")))
            advice = f"with {how} they would need {_size(fitting[1])}"
        raise StartupError(
            f"The weights of {target.name!r}{' and its draft' if drafting else ''} need {_size(weights + drafting)} "
            f"and {options.device} has {_size(available)} to give; {advice}"
            + (", or raise --gpu-memory-utilization." if options.device.type != "cpu" else ".")
        )
    memory = cache_bytes(config, platform, weights + drafting)
    limits = BufferLimits(1, options.max_model_len, config.block_size, 1, 0, 0)
    _usable_blocks(config, memory, config.block_size * max(per_token, 1), limits)


def cache_bytes(config: EngineConfig, platform: Platform, spoken_for: int) -> int:
    """`spoken_for` is memory that is free now, and that weights or steps will need."""
    if config.kv_cache_memory_bytes is not None:
        limit = platform.memory().free - spoken_for
        if config.kv_cache_memory_bytes > limit:
            raise StartupError(
                f"--kv-cache-memory-bytes asks for {_size(config.kv_cache_memory_bytes)} and {platform.device} has "
                f"{_size(limit)} free beside the model; lower it."
            )
        return config.kv_cache_memory_bytes
    available = available_bytes(config, platform) - spoken_for
    return min(available // 2, _CPU_CACHE_BYTES) if platform.device.type == "cpu" else available


def plan_cache(config: EngineConfig, models: list[Model], memory: int, limits: BufferLimits) -> CachePlan:
    """A length that the operator did not set shrinks to what the cache holds."""
    max_num_seqs, per_sequence = config.max_num_seqs, blocks_for(limits, limits.max_model_len)
    if per_request := sum(model.traits.state_bytes_per_request for model in models):
        max_num_seqs = min(max_num_seqs, max(memory // 2 // per_request, 1))
        memory -= max_num_seqs * per_request
    per_block, slots = pool_block_bytes(limits, [model.traits for model in models]), 0
    if per_slot := slot_bytes(models, limits):
        context = (per_sequence + 1) * per_block if config.max_model_len else 0
        slots = max(min(memory // 2, memory - context) // per_slot, 1)
        slots = min(slots, max_num_seqs * (_OVERSUPPLY if config.enable_prefix_caching else 1))
        max_num_seqs, memory = min(max_num_seqs, slots), memory - slots * per_slot
    usable = _usable_blocks(config, memory, per_block, limits)
    usable = min(
        usable, _OVERSUPPLY * max_num_seqs * per_sequence, addressable_blocks(limits, models[0].traits)
    )
    return CachePlan(usable + 1, max_num_seqs, min(limits.max_model_len, tokens_in(limits, usable)), slots)


def allocate_blocks(model: Model, blocks: int, limits: BufferLimits, is_target: bool) -> None:
    if is_target and limits.windows:
        cast(WindowedModel, model).allocate_cache(blocks, limits.block_size, limits.windows)
    else:
        model.allocate_cache(blocks, limits.block_size)


def slot_bytes(models: list[Model], limits: BufferLimits) -> int:
    """Of one sequence's recurrent states, with their logs."""
    sizes = [model.traits.slot_size for model in models if model.traits.slot_size]
    return sum(size.state_bytes + log_tokens(limits) * size.bytes_per_logged_token for size in sizes)


def _usable_blocks(config: EngineConfig, memory: int, per_block: int, limits: BufferLimits) -> int:
    """All but the one for padding."""
    usable, context = memory // per_block - 1, limits.max_model_len
    if (held := tokens_in(limits, usable)) < (context if config.max_model_len else 1):
        shorter = f"lower --max-model-len to {held}, or " if held > 0 else ""
        needed = (blocks_for(limits, context) + 1) * per_block
        raise StartupError(
            f"A context of {context} tokens needs {_size(needed)} of KV cache and "
            f"there is {_size(memory)}; {shorter}raise --kv-cache-memory-bytes or --gpu-memory-utilization."
        )
    return usable


def _size(count: int) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{max(count, 0) / 2**20:.1f} MiB"
