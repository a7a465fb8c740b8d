"""Start-up, second half: from loaded models to a core that is sized, warmed up and captured."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import cast

import torch

from thinkgate.engine.config import EngineConfig
from thinkgate.engine.core.block_pool import BlockPool
from thinkgate.engine.core.engine_core import EngineCore
from thinkgate.engine.core.prefill_pacer import PrefillPacer
from thinkgate.engine.core.request_manager import Lifecycle
from thinkgate.engine.core.scheduler import Scheduler
from thinkgate.engine.core.sequence_factory import Gates
from thinkgate.engine.distributed.driver import Leader
from thinkgate.engine.execution.buffers import Shape, Tables
from thinkgate.engine.execution.cuda_graphs import Launching, bucket_sizes
from thinkgate.engine.execution.model_runner import Runner
from thinkgate.engine.execution.model_worker import ModelWorker, capture_graphs, warm_up
from thinkgate.engine.execution.penalties import Penalties
from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.execution.sampler import Sampler
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.models.base import Head, LoadOptions, Model
from thinkgate.engine.protocol import EngineInfo
from thinkgate.engine.spec_decode.base import FORCED_TOKENS, FORCING_ROWS, Drafter
from thinkgate.engine.spec_decode.draft_model import ModelDrafter
from thinkgate.engine.spec_decode.eagle import HeadDrafter
from thinkgate.engine.spec_decode.length_policy import LengthPolicy
from thinkgate.engine.spec_decode.ngram import NgramDrafter
from thinkgate.engine.spec_decode.self_draft import SelfDrafter
from thinkgate.engine.startup.memory import CachePlan, cache_bytes, plan_cache
from thinkgate.engine.startup.self_check import check_graphs, check_kernels, checking_kernels
from thinkgate.grammar.compiler import Compiler
from thinkgate.reasoning.vocabulary import Vocabulary

logger = logging.getLogger(__name__)
_LARGEST_GRAPH = 2048  # Tokens. Past this, launches are a small part of a forward's time.
_FIRST_CPU_CHUNK = 128  # Tokens.


@dataclass(frozen=True)
class Networks:
    target: Model
    draft: Model | None
    options: LoadOptions
    platform: Platform

    @property
    def models(self) -> list[Model]:
        return [self.target] if self.draft is None else [self.target, self.draft]


@torch.inference_mode()
def assemble(
    config: EngineConfig, networks: Networks, vocabulary: Vocabulary, compiler: Compiler, padded: bool = False
) -> EngineCore:
    """`padded` pads batches as if for CUDA graphs, where there are none."""
    platform, speculative = networks.platform, config.speculative
    shape = _shape(config, networks.options.max_model_len)
    gates = Gates(vocabulary, config.reasoning)
    tables = Tables(shape, gates.boundary.words, platform)
    penalties = Penalties(shape.seats, len(vocabulary), platform)
    workers = _workers(config, networks, tables, penalties, vocabulary, padded)
    cache = _prepare_device(config, networks, workers, tables, penalties)

    def vacate(seat: int) -> None:
        networks.target.release(seat)
        drafter.release(seat)
        penalties.release(seat)

    prefix_caching = config.enable_prefix_caching and all(model.traits.paged for model in networks.models)
    scheduler = Scheduler(BlockPool(cache.blocks), tables, cache.seats, vacate, prefix_caching)
    drafter = _drafter(config, workers, tables, scheduler)
    return EngineCore(
        EngineInfo(
            cache.max_model_len, len(vocabulary), _summary(config, networks, workers[0].launching, cache)
        ),
        Lifecycle(config, gates, compiler, scheduler),
        scheduler,
        tables,
        workers[0].runner,
        workers[0].sampler,
        drafter,
        LengthPolicy(speculative.num_speculative_tokens, speculative.adaptive)
        if speculative
        else LengthPolicy(0),
        PrefillPacer(
            shape.prefill_tokens, shape.prefill_tokens if platform.asynchronous else _FIRST_CPU_CHUNK
        ),
        networks.options.progress,
        config.async_scheduling,
    )


def _shape(config: EngineConfig, max_model_len: int) -> Shape:
    speculative, seats = config.speculative, config.max_num_seqs
    length = speculative.num_speculative_tokens if speculative else 0
    forced = FORCED_TOKENS if speculative and speculative.forced_tokens else 0
    drafts = length + forced, seats * length + min(seats, FORCING_ROWS) * forced
    return Shape(seats, max_model_len, config.block_size, config.max_num_batched_tokens, *drafts)


def _workers(
    config: EngineConfig,
    networks: Networks,
    tables: Tables,
    penalties: Penalties,
    vocabulary: Vocabulary,
    padded: bool,
) -> list[ModelWorker]:
    graphs = networks.platform.asynchronous and not config.enforce_eager
    graphs = graphs and kernels_for(networks.platform.device).graphable
    plain = Launching(networks.platform, overlap=config.async_scheduling)
    sizes = bucket_sizes(min(tables.shape.batch_tokens, _LARGEST_GRAPH)) if graphs or padded else ()
    bucketed = replace(plain, sizes=sizes, graphs=graphs)
    if isinstance(networks.target, Leader):
        # For the draft too: a head borrows the target's embedding and output matrix.
        bucketed = replace(bucketed, announce=networks.target.announce)
    workers: list[ModelWorker] = []
    for model in networks.models:
        launching = bucketed if model.traits.graphable else plain
        if graphs and not model.traits.graphable:
            logger.warning("No CUDA graph can hold %s, so it is slower.", model.traits.description)
        states = None
        if workers and config.speculative and config.speculative.method in ("mtp", "eagle3"):
            states = cast(Head, model).project(workers[0].runner.hidden[:1])
        # Until the cache is sized, every position lands in the padding block.
        model.allocate_cache(1, config.block_size)
        runner = Runner(model, tables, launching, states)
        sampler = Sampler(runner, tables, penalties, vocabulary, launching, logprobs=not workers)
        workers.append(ModelWorker(runner, sampler, launching))
        with checking_kernels(networks.platform):
            workers[-1].forward(1, tables.shape)
    return workers


def _prepare_device(
    config: EngineConfig, networks: Networks, workers: list[ModelWorker], tables: Tables, penalties: Penalties
) -> CachePlan:
    """Check the kernels, warm up, give the cache what is left, then capture graphs and check those."""
    platform, scratch = networks.platform, 0
    if platform.asynchronous:
        check_kernels(workers, tables, platform, penalties.counts.shape[1])
        penalties.warm_up()
        scratch = warm_up(workers, tables.shape, platform)
    cache = plan_cache(
        config, networks.models, cache_bytes(config, platform, scratch), tables.shape.max_model_len
    )
    for model in networks.models:
        model.allocate_cache(cache.blocks, config.block_size)
    capture_graphs(workers)
    check_graphs(workers, tables, platform, cache.blocks)
    return cache


def _drafter(
    config: EngineConfig, workers: list[ModelWorker], tables: Tables, scheduler: Scheduler
) -> Drafter:
    speculative, draft = config.speculative, workers[-1]
    if speculative is None:
        return Drafter()
    if speculative.method == "ngram":
        return NgramDrafter(speculative, tables)
    if speculative.method == "self":
        return SelfDrafter(speculative, draft.runner, draft.sampler, tables)
    if speculative.method == "draft_model":
        return ModelDrafter(speculative, draft.runner, draft.sampler, tables, scheduler)
    return HeadDrafter(speculative, draft.runner, draft.sampler, tables, workers[0].runner)


def _summary(config: EngineConfig, networks: Networks, launching: Launching, cache: CachePlan) -> str:
    options, speculative = networks.options, config.speculative
    drafting = "no drafter"
    if speculative:
        bound = "up to " if speculative.adaptive else ""
        drafting = f"{bound}{speculative.num_speculative_tokens} drafts by {speculative.method}"
    parts = (
        f"{networks.platform.name} in {str(options.dtype).removeprefix('torch.')}",
        networks.target.traits.description,
        "CUDA graphs" if launching.graphs else "no CUDA graphs",
        drafting,
        f"a context of {cache.max_model_len:,} tokens",
        f"KV cache for {(cache.blocks - 1) * config.block_size:,} tokens",
    )
    return "; ".join(parts)
