"""Start-up, first half: from settings and checkpoints to loaded models."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import EngineConfig, StartupError
from thinkgate.engine.core.engine_core import EngineCore
from thinkgate.engine.distributed.driver import Driver
from thinkgate.engine.execution.devices import choose_device
from thinkgate.engine.execution.platform import Platform, platform_for
from thinkgate.engine.kernels.cpu.abi import library_path
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.modeling.base import LoadOptions
from thinkgate.engine.modeling.shard import Shard
from thinkgate.engine.models.loader import load_model
from thinkgate.engine.spec_decode.base import DraftLoader, DraftSource
from thinkgate.engine.spec_decode.methods import drafter_class
from thinkgate.engine.startup.assemble import LoadedModels, assemble
from thinkgate.engine.startup.draft_recognition import point_out_mtp, resolve
from thinkgate.engine.startup.memory import check_fit
from thinkgate.engine.vision.loader import Vision
from thinkgate.grammar.compiler import Compiler

if TYPE_CHECKING:
    from thinkgate.engine.startup.tune import KernelTuning

logger = logging.getLogger(__name__)
_UNSTATED_CONTEXT = 8192


def build_core(config: EngineConfig, platform: Platform | None = None) -> EngineCore:
    platform = platform or platform_for(choose_device(config.device))
    device = platform.device
    checkpoint = Checkpoint.find(
        config.model,
        config.revision,
        weights=False,
        download_dir=config.download_dir,
        hf_overrides=config.hf_overrides,
    )
    if config.speculative:
        config = replace(config, speculative=resolve(config.speculative, checkpoint, config.download_dir))
    dtype, context = _dtype(config, checkpoint, device), _context(config, checkpoint)
    options = LoadOptions(
        device,
        dtype,
        context,
        config.model_impl,
        config.quantization,
        fp8_kv_cache=config.kv_cache_dtype == "fp8",
    )
    draft_loader = _prepare_draft(config, checkpoint, options)
    ranks = config.tensor_parallel_size
    check_fit(config, checkpoint, draft_loader, replace(options, shard=Shard(0, ranks)), platform)
    if not platform.asynchronous:
        # A CPU's launch returns when its work is done, so running ahead would only hold tokens back.
        config = replace(config, async_scheduling=False)
        if library_path() is None:
            logger.warning(
                "The CPU kernels were not built, so this is several times slower, in twice the memory; "
                "install a C compiler, then thinkgate again."
            )
    vocabulary = checkpoint.vocabulary(config.reasoning)
    checkpoint.fetch_weights()
    point_out_mtp(config.speculative, checkpoint)
    tuning = _kernel_tuning(config, device)
    compiler = Compiler(vocabulary, config.grammar)
    try:
        vision = Vision.find(config, checkpoint, options)
        options = vision.with_spare_positions(config, options)
        target = Driver(checkpoint, options, ranks) if ranks > 1 else load_model(checkpoint, options)
        # No other name holds the draft, since it may be replaced.
        loaded = LoadedModels(
            target, draft_loader.load(target) if draft_loader else None, options, platform, vision
        )
        tuned, rounds_draft = tuning.run(loaded) if tuning else ("", False)
        if rounds_draft and draft_loader and draft_loader.load_in_int8:
            # The copy that was timed lies among the stored weights, whose memory it would keep from the KV cache.
            loaded = replace(loaded, draft=None)
            platform.empty_cache()
            loaded = replace(loaded, draft=draft_loader.load_in_int8())
        core = assemble(config, loaded, vocabulary, compiler)
        core.info = replace(core.info, summary="; ".join(filter(None, (core.info.summary, tuned))))
        compiler.warm()
        kernels_for(device).end_warm_up()
        return core
    except BaseException as error:
        compiler.close()
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            raise StartupError(
                f"{device} ran out of memory at start-up; lower --gpu-memory-utilization, --max-num-seqs or "
                "--max-num-batched-tokens, or choose a smaller model."
            ) from error
        raise


def _kernel_tuning(config: EngineConfig, device: torch.device) -> KernelTuning | None:
    kernels = kernels_for(device)
    # A reference that stands in for a kernel waits for the device, so no graph could time it.
    if device.type == "cpu" or kernels.choices is None or not kernels.graphable:
        return None
    # Triton is not installed everywhere that the CPU path runs.
    from thinkgate.engine.startup.tune import KernelTuning

    return KernelTuning(config, kernels.choices)


def _dtype(config: EngineConfig, checkpoint: Checkpoint, device: torch.device) -> torch.dtype:
    if config.dtype != "auto":
        dtype: torch.dtype = getattr(torch, config.dtype)
        return dtype
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if checkpoint.config.dtype == torch.float16 else torch.bfloat16


def _context(config: EngineConfig, checkpoint: Checkpoint) -> int:
    text = checkpoint.config.get_text_config()
    longest: int | None = getattr(text, "max_position_embeddings", None)
    rope = getattr(text, "rope_parameters", None) or {}
    if longest and rope.get("rope_type") in ("yarn", "linear", "dynamic"):
        trained = rope.get("original_max_position_embeddings") or longest
        longest = max(longest, int(trained * (rope.get("factor") or 1)))
    if config.max_model_len and longest and config.max_model_len > longest:
        raise StartupError(
            f"--max-model-len {config.max_model_len} is more than the {longest} positions of "
            f"{checkpoint.name!r}; lower it."
        )
    return config.max_model_len or longest or _UNSTATED_CONTEXT


def _prepare_draft(config: EngineConfig, target: Checkpoint, options: LoadOptions) -> DraftLoader | None:
    if config.speculative is None:
        return None
    if own := config.speculative.kv_cache_dtype:
        options = replace(options, fp8_kv_cache=own == "fp8")
    return drafter_class(config.speculative).prepare(DraftSource(config, config.speculative, target, options))
