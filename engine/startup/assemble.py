"""Start-up, second half: from loaded models to a core that is sized, warmed up and captured."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import cast

import torch

from thinkgate.engine.config import LOOKUP_ONLY, EngineConfig
from thinkgate.engine.core.block_pool import BlockPool
from thinkgate.engine.core.engine_core import EngineCore
from thinkgate.engine.core.prefill_pacer import PrefillPacer
from thinkgate.engine.core.request_manager import RequestManager
from thinkgate.engine.core.scheduler import Scheduler
from thinkgate.engine.core.sequence_factory import SequenceFactory
from thinkgate.engine.core.state_cache import SequenceStates, StateCache, log_tokens
from thinkgate.engine.distributed.driver import Driver
from thinkgate.engine.execution.buffers import BufferLimits, DeviceBuffers
from thinkgate.engine.execution.cuda_graphs import GraphConfig, bucket_sizes
from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.execution.model_worker import ModelWorker, capture_graphs, warm_up
from thinkgate.engine.execution.penalties import Penalties
from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.execution.sampler import Sampler
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.modeling.base import LoadOptions, Model, RecurrentModel
from thinkgate.engine.protocol import EngineInfo
from thinkgate.engine.spec_decode.base import MAX_FORCED_TOKENS, SMALL_BATCH, DraftContext
from thinkgate.engine.spec_decode.lookup import MAX_LOOKUP_TOKENS, Lookup
from thinkgate.engine.spec_decode.methods import drafter_class
from thinkgate.engine.spec_decode.policy import DraftPolicy
from thinkgate.engine.startup.memory import CachePlan, cache_bytes, plan_cache, slot_bytes
from thinkgate.engine.startup.self_check import check_graphs, check_kernels, checking_kernels
from thinkgate.grammar.compiler import Compiler
from thinkgate.reasoning.vocabulary import Vocabulary

logger = logging.getLogger(__name__)
_LARGEST_GRAPH = 2048  # Tokens. Past this, launches are a small part of a forward's time.
_FIRST_CPU_CHUNK = 128  # Tokens.


@dataclass(frozen=True)
class LoadedModels:
    target: Model
    draft: Model | None
    options: LoadOptions
    platform: Platform

    @property
    def models(self) -> list[Model]:
        return [self.target] if self.draft is None else [self.target, self.draft]


@torch.inference_mode()
def assemble(
    config: EngineConfig,
    loaded: LoadedModels,
    vocabulary: Vocabulary,
    compiler: Compiler,
    padded: bool = False,
) -> EngineCore:
    """`padded` pads batches as if for CUDA graphs, where there are none."""
    if config.speculative == LOOKUP_ONLY and not loaded.target.traits.paged:
        config = replace(config, speculative=None)
    platform, speculative = loaded.platform, config.speculative
    limits = _limits(config, loaded.options.max_model_len)
    factory = SequenceFactory(vocabulary, config.reasoning)
    buffers = DeviceBuffers(limits, factory.boundary.words, platform)
    penalties = Penalties(limits.max_num_seqs, len(vocabulary), platform)
    workers = _workers(config, loaded, buffers, penalties, vocabulary, padded)
    cache = _prepare_device(config, loaded, workers, buffers, penalties)

    def free(req_index: int) -> None:
        loaded.target.release(req_index)
        drafter.release(req_index)
        lookup.release(req_index)
        penalties.release(req_index)

    prefix_caching = config.enable_prefix_caching and all(model.traits.paged for model in loaded.models)
    states = _state_cache(loaded, buffers, cache.slots, prefix_caching)
    scheduler = Scheduler(BlockPool(cache.blocks), states, buffers, cache.max_num_seqs, free, prefix_caching)
    drafting = speculative or replace(LOOKUP_ONLY, adaptive=False)
    policy = DraftPolicy(drafting.num_speculative_tokens, drafting.adaptive)
    drafter = drafter_class(speculative)(
        DraftContext(drafting, buffers, scheduler, workers[0].runner, workers[-1], policy)
    )
    lookup = Lookup(drafting, buffers, policy)
    return EngineCore(
        EngineInfo(
            cache.max_model_len, len(vocabulary), _summary(config, loaded, workers[0].graph_config, cache)
        ),
        RequestManager(config, factory, compiler, scheduler),
        scheduler,
        buffers,
        workers[0].runner,
        workers[0].sampler,
        drafter,
        lookup,
        policy,
        PrefillPacer(
            limits.prefill_tokens, limits.prefill_tokens if platform.asynchronous else _FIRST_CPU_CHUNK
        ),
        loaded.options.progress,
        config.async_scheduling,
    )


def _limits(config: EngineConfig, max_model_len: int) -> BufferLimits:
    speculative, max_num_seqs = config.speculative, config.max_num_seqs
    length = speculative.num_speculative_tokens if speculative else 0
    extra = MAX_FORCED_TOKENS if speculative and speculative.forced_tokens else 0
    extra = MAX_LOOKUP_TOKENS if speculative and speculative.looks_up else extra
    drafts = length + extra, max_num_seqs * length + min(max_num_seqs, SMALL_BATCH) * extra
    return BufferLimits(
        max_num_seqs, max_model_len, config.block_size, config.max_num_batched_tokens, *drafts
    )


def _workers(
    config: EngineConfig,
    loaded: LoadedModels,
    buffers: DeviceBuffers,
    penalties: Penalties,
    vocabulary: Vocabulary,
    padded: bool,
) -> list[ModelWorker]:
    graphs = loaded.platform.asynchronous and not config.enforce_eager
    graphs = graphs and kernels_for(loaded.platform.device).graphable
    plain = GraphConfig(loaded.platform, overlap=config.async_scheduling)
    sizes = bucket_sizes(min(buffers.limits.batch_tokens, _LARGEST_GRAPH)) if graphs or padded else ()
    bucketed = replace(plain, sizes=sizes, graphs=graphs)
    if isinstance(loaded.target, Driver):
        # For the draft too: a head borrows the target's embedding and output matrix.
        bucketed = replace(bucketed, announce=loaded.target.announce)
    workers: list[ModelWorker] = []
    for model in loaded.models:
        graph_config = bucketed if model.traits.graphable else plain
        if graphs and not model.traits.graphable:
            logger.warning("No CUDA graph can hold %s, so it is slower.", model.traits.description)
        drafter = drafter_class(config.speculative)
        state = drafter.example_state(model, workers[0].runner) if workers else None
        max_rated = drafter.max_rated(config.speculative) if workers and config.speculative else 0
        # Until the cache is sized, every position lands in the padding block.
        _allocate(model, 1, 1, buffers.limits)
        runner = ModelRunner(model, buffers, graph_config, state)
        sampler = Sampler(
            runner, buffers, penalties, vocabulary, graph_config, logprobs=not workers, max_rated=max_rated
        )
        workers.append(ModelWorker(runner, sampler, graph_config))
        with checking_kernels(loaded.platform):
            workers[-1].forward(1, buffers.limits)
        if model is loaded.draft and config.speculative:
            workers[-1] = drafter.equip(config.speculative, workers[-1], workers[0].runner, buffers)
    return workers


def _prepare_device(
    config: EngineConfig,
    loaded: LoadedModels,
    workers: list[ModelWorker],
    buffers: DeviceBuffers,
    penalties: Penalties,
) -> CachePlan:
    """Check the kernels, warm up, give the cache what is left, then capture graphs and check those."""
    platform, scratch = loaded.platform, 0
    if platform.asynchronous:
        check_kernels(workers, buffers, platform, penalties.counts.shape[1])
        penalties.warm_up()
        scratch = warm_up(workers, buffers.limits, platform)
    # The slot that warming up has used is about to be given back.
    memory = cache_bytes(config, platform, scratch - slot_bytes(loaded.models, buffers.limits))
    cache = plan_cache(config, loaded.models, memory, buffers.limits)
    for model in loaded.models:
        _allocate(model, cache.blocks, cache.slots, buffers.limits)
    capture_graphs(workers)
    check_graphs(workers, buffers, platform, cache.blocks)
    return cache


def _allocate(model: Model, blocks: int, slots: int, limits: BufferLimits) -> None:
    if model.traits.slot_size:
        cast(RecurrentModel, model).allocate_states(slots, log_tokens(limits))
    model.allocate_cache(blocks, limits.block_size)


def _state_cache(
    loaded: LoadedModels, buffers: DeviceBuffers, slots: int, prefix_caching: bool
) -> SequenceStates:
    def copy(source: int, target: int) -> None:
        if loaded.target.traits.slot_size:
            cast(RecurrentModel, loaded.target).copy_state(source, target)

    recurrent_draft = bool(loaded.draft and loaded.draft.traits.slot_size)
    return StateCache(slots, buffers, copy, prefix_caching, recurrent_draft) if slots else SequenceStates()


def _summary(config: EngineConfig, loaded: LoadedModels, graph_config: GraphConfig, cache: CachePlan) -> str:
    options, speculative = loaded.options, config.speculative
    drafting = "no drafter"
    if speculative == LOOKUP_ONLY:
        drafting = "drafts by prompt lookup"
    elif speculative:
        bound = "up to " if speculative.adaptive else ""
        drafting = f"{bound}{speculative.num_speculative_tokens} drafts by {speculative.method}"
    parts = (
        f"{loaded.platform.name} in {str(options.dtype).removeprefix('torch.')}",
        loaded.target.traits.description,
        "CUDA graphs" if graph_config.graphs else "no CUDA graphs",
        drafting,
        f"a context of {cache.max_model_len:,} tokens",
        f"KV cache for {(cache.blocks - 1) * config.block_size:,} tokens",
        *([f"{cache.slots} recurrent states"] if cache.slots else []),
    )
    return "; ".join(parts)
