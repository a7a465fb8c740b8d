"""Start-up, second half: from loaded models to a core that is sized, warmed up and captured."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import numpy as np
import torch

from thinkgate.engine.config import LOOKUP_ONLY, EngineConfig
from thinkgate.engine.core.committer import Committer
from thinkgate.engine.core.engine_core import EngineCore
from thinkgate.engine.core.prefill_pacer import PrefillPacer
from thinkgate.engine.core.request_manager import RequestManager
from thinkgate.engine.core.scheduler import Scheduler
from thinkgate.engine.core.sequence_factory import SequenceFactory
from thinkgate.engine.distributed.driver import Driver
from thinkgate.engine.execution.buffers import MAX_TREE_NODES, BufferLimits, Buffers
from thinkgate.engine.execution.cuda_graphs import GraphConfig, bucket_sizes
from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.execution.penalties import Penalties
from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.execution.sample_inputs import SampleInputs
from thinkgate.engine.execution.sampler import Sampler
from thinkgate.engine.execution.warm_up import Forwards, capture_graphs, warm_up
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.reference.sampling import MAX_WIDTH
from thinkgate.engine.kv_cache.block_pool import BlockPool
from thinkgate.engine.kv_cache.kv_blocks import KvBlocks
from thinkgate.engine.kv_cache.layout import tokens_in, with_window_group
from thinkgate.engine.kv_cache.state_cache import SequenceStates, StateCache, log_tokens
from thinkgate.engine.kv_cache.windows import WindowedBlocks
from thinkgate.engine.modeling.base import LoadOptions, Model, RecurrentModel
from thinkgate.engine.protocol import EngineInfo
from thinkgate.engine.spec_decode.base import DraftContext
from thinkgate.engine.spec_decode.lookup import MAX_LOOKUP_TOKENS
from thinkgate.engine.spec_decode.methods import drafter_class
from thinkgate.engine.spec_decode.policy import DraftPolicy
from thinkgate.engine.spec_decode.trees import TreeBuilder
from thinkgate.engine.spec_decode.window_builder import MAX_FORCED_TOKENS, WindowBuilder
from thinkgate.engine.startup.images import connect_encoder, image_runner, plan_with_tower
from thinkgate.engine.startup.memory import CachePlan, allocate_blocks, cache_bytes, plan_cache, slot_bytes
from thinkgate.engine.startup.self_check import check_graphs, check_kernels, checking_kernels
from thinkgate.engine.state.batch import RowBatch
from thinkgate.engine.vision.feed import ImageFeed
from thinkgate.engine.vision.loader import Vision
from thinkgate.grammar.compiler import Compiler
from thinkgate.reasoning.vocabulary import Vocabulary

logger = logging.getLogger(__name__)
_LARGEST_GRAPH = 2048  # Tokens. Past this, launches are a small part of a forward's time.
_FULL_WINDOWS = (
    16  # A step has room for so many windows of the greatest length. More windows share that room.
)
_MAX_TREES = 32  # In a step. The nodes of one level of them all fill one launch of the drafter's sampler.
_TREE_TOKENS = (
    512  # Past this, verifying is bound by arithmetic on any GPU, and a tree's unlikely nodes cannot pay.
)
_FIRST_CPU_CHUNK = 128  # Tokens.


@dataclass(frozen=True)
class LoadedModels:
    target: Model
    draft: Model | None
    options: LoadOptions
    platform: Platform
    vision: Vision = field(default_factory=Vision)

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
    platform, drafting = loaded.platform, config.speculative or replace(LOOKUP_ONLY, adaptive=False)
    limits = buffer_limits(config, loaded)
    if drafting.tree_nodes and not limits.tree_rows:
        logger.warning("tree_nodes has no effect, since this model and its drafter can only make chains.")
    buffers = Buffers(limits, len(vocabulary), platform)
    penalties = Penalties(buffers.requests, len(vocabulary), platform)
    inputs = SampleInputs(buffers, penalties)
    images = ImageFeed(loaded.vision, limits, platform)
    runners = _runners(config, loaded, buffers, images, padded)
    sampler = Sampler(runners[0], buffers, inputs, vocabulary)
    drafter = drafter_class(config.speculative)(
        DraftContext(drafting, buffers, inputs, runners[0], runners[-1])
    )
    trees = TreeBuilder(buffers, drafter.ranking, runners[-1].graph_config) if limits.tree_rows else None
    launchers = [
        *drafter.launchers,
        *(trees.launchers if trees else ()),
        sampler,
        Forwards(runners[0], limits),
    ]
    scratch = 0
    if platform.asynchronous:
        check_kernels(runners, buffers, platform, len(vocabulary))
        ungraphed = [sampler.warm_up_logprobs, penalties.warm_up, *_ungraphed_work(runners, buffers)]
        scratch = warm_up(launchers, ungraphed, platform)
    cache = _allocate_cache(config, loaded, limits, scratch)
    loaded.vision.load_weights()
    capture_graphs(launchers)
    check_graphs(launchers, buffers, platform, cache.blocks)

    policy = DraftPolicy(drafting, limits)
    builder = WindowBuilder(drafting, buffers, drafter, trees, policy, config.async_scheduling)

    def free(row: int) -> None:
        loaded.target.release(row)
        builder.release(row)

    prefix_caching = config.enable_prefix_caching and all(model.traits.paged for model in loaded.models)
    blocks = (WindowedBlocks if limits.windows else KvBlocks)(
        BlockPool(cache.blocks), buffers, prefix_caching
    )
    states = _state_cache(loaded, buffers, cache.slots, prefix_caching)
    scheduler = Scheduler(blocks, states, buffers, penalties, images, cache.max_num_seqs, free)
    factory = SequenceFactory(vocabulary, config.reasoning, config.stop_loops)
    requests = RequestManager(config, factory, compiler, scheduler, buffers, cache.max_model_len)
    connect_encoder(images.encoder, scheduler, requests)
    summary = _summary(config, loaded, runners[0].graph_config, cache, limits)
    first_chunk = limits.prefill_tokens if platform.asynchronous else _FIRST_CPU_CHUNK
    return EngineCore(
        info=EngineInfo(
            cache.max_model_len, len(vocabulary), summary, loaded.vision.layout, loaded.vision.obstacle
        ),
        requests=requests,
        scheduler=scheduler,
        committer=Committer(requests, scheduler, buffers),
        buffers=buffers,
        target=runners[0],
        sampler=sampler,
        drafter=drafter,
        builder=builder,
        policy=policy,
        pacer=PrefillPacer(limits.prefill_tokens, first_chunk),
        progress=loaded.options.progress,
        async_scheduling=config.async_scheduling,
    )


def buffer_limits(config: EngineConfig, loaded: LoadedModels) -> BufferLimits:
    return with_window_group(_step_limits(config, loaded), [model.traits for model in loaded.models])


def _step_limits(config: EngineConfig, loaded: LoadedModels) -> BufferLimits:
    speculative, max_num_seqs = config.speculative, config.max_num_seqs
    limits = BufferLimits(
        max_num_seqs, loaded.options.max_model_len, config.block_size, config.max_num_batched_tokens, 0, 0
    )
    if speculative is None:
        return limits
    length = speculative.num_speculative_tokens
    extra = MAX_LOOKUP_TOKENS if speculative.looks_up else MAX_FORCED_TOKENS * speculative.forced_tokens
    batch_drafts = max_num_seqs * length + min(max_num_seqs, _FULL_WINDOWS) * extra
    limits = replace(limits, max_drafts=length + extra, batch_drafts=batch_drafts)
    depth = min(length, drafter_class(speculative).max_tree_depth)
    if not depth or not all(model.traits.takes_trees for model in loaded.models):
        return limits
    if not speculative.adaptive and not speculative.tree_nodes:
        return limits
    trees = min(max_num_seqs, _MAX_TREES)
    nodes = (
        trees * speculative.tree_nodes
        if speculative.tree_nodes
        else min(trees * MAX_TREE_NODES, _TREE_TOKENS)
    )
    batch_drafts = max(batch_drafts, nodes + trees * length, trees * MAX_WIDTH)
    return replace(limits, batch_drafts=batch_drafts, tree_rows=trees, tree_depth=depth)


def _runners(
    config: EngineConfig, loaded: LoadedModels, buffers: Buffers, images: ImageFeed, padded: bool
) -> list[ModelRunner]:
    """Returns the target's runner, and then that of the drafter's model, if there is one."""
    graphs = loaded.platform.asynchronous and not config.enforce_eager
    graphs = graphs and kernels_for(loaded.platform.device).graphable
    limits, drafter = buffers.limits, drafter_class(config.speculative)
    plain = GraphConfig(loaded.platform, limits.batch_tokens, overlap=config.async_scheduling)
    sizes = bucket_sizes(min(limits.batch_tokens, _LARGEST_GRAPH)) if graphs or padded else ()
    bucketed = replace(plain, sizes=sizes, graphs=graphs)
    if isinstance(loaded.target, Driver):
        # For the draft too: a head borrows the target's embedding and output matrix.
        bucketed = replace(bucketed, announce=loaded.target.announce)
    runners: list[ModelRunner] = []
    for model in loaded.models:
        if graphs and not model.traits.graphable:
            logger.warning("No CUDA graph can hold %s, so it is slower.", model.traits.description)
        state = drafter.example_state(model, runners[0]) if runners else None
        takes_trees = limits.tree_rows > 0 and (not runners or drafter.is_autoregressive)
        # Until the cache is sized, every position lands in the padding block.
        _allocate(loaded, model, 1, 1, limits)
        make = image_runner(model, loaded.target, loaded.vision, images)
        runners.append(
            make(model, buffers, bucketed if model.traits.graphable else plain, state, takes_trees)
        )
        with checking_kernels(loaded.platform, loaded.target):
            Forwards(runners[-1], limits).dummy_run(1)
    return runners


def _ungraphed_work(runners: list[ModelRunner], buffers: Buffers) -> Iterator[Callable[[], object]]:
    """Yields each model's largest forward, with a tree too, and the largest move of KV after trees."""
    limits, node = buffers.limits, np.array([~buffers.drafts.first_tree_entry])
    places = np.zeros(limits.tree_rows * limits.tree_depth, np.intp)
    for runner in runners:
        yield partial(Forwards(runner, limits).dummy_run, limits.batch_tokens)
        if places.size:
            yield partial(runner.forward, RowBatch.single(0, 0, 1), node, size=limits.batch_tokens)
            yield partial(runner.move_kv, places, places, places)


def _allocate_cache(
    config: EngineConfig, loaded: LoadedModels, limits: BufferLimits, scratch: int
) -> CachePlan:
    def plan(tower_bytes: int) -> CachePlan:
        # The slot that warming up has used is about to be given back.
        spoken_for = scratch + tower_bytes - slot_bytes(loaded.models, limits)
        return plan_cache(config, loaded.models, cache_bytes(config, loaded.platform, spoken_for), limits)

    cache = plan_with_tower(plan, loaded.vision)
    for model in loaded.models:
        _allocate(loaded, model, cache.blocks, cache.slots, limits)
    return cache


def _allocate(loaded: LoadedModels, model: Model, blocks: int, slots: int, limits: BufferLimits) -> None:
    if model.traits.slot_size:
        cast(RecurrentModel, model).allocate_states(slots, log_tokens(limits))
    allocate_blocks(model, blocks, limits, is_target=model is loaded.target)


def _state_cache(loaded: LoadedModels, buffers: Buffers, slots: int, prefix_caching: bool) -> SequenceStates:
    def copy(source: int, target: int) -> None:
        if loaded.target.traits.slot_size:
            cast(RecurrentModel, loaded.target).copy_state(source, target)

    recurrent_draft = bool(loaded.draft and loaded.draft.traits.slot_size)
    return StateCache(slots, buffers, copy, prefix_caching, recurrent_draft) if slots else SequenceStates()


def _summary(
    config: EngineConfig,
    loaded: LoadedModels,
    graph_config: GraphConfig,
    cache: CachePlan,
    limits: BufferLimits,
) -> str:
    options, speculative = loaded.options, config.speculative
    drafting = "no drafter"
    if speculative == LOOKUP_ONLY:
        drafting = "drafts by prompt lookup"
    elif speculative:
        bound = "up to " if speculative.adaptive else ""
        drafting = f"{bound}{speculative.num_speculative_tokens} drafts by {speculative.method}"
        if limits.tree_rows:
            nodes = speculative.tree_nodes
            drafting += f", in trees of {nodes} nodes" if nodes else ", in trees where they pay"
    parts = (
        f"{loaded.platform.name} in {str(options.dtype).removeprefix('torch.')}",
        loaded.target.traits.description,
        "CUDA graphs" if graph_config.graphs else "no CUDA graphs",
        drafting,
        f"a context of {cache.max_model_len:,} tokens",
        f"KV cache for {tokens_in(limits, cache.blocks - 1):,} tokens",
        *(["windows that free their blocks"] if limits.windows else []),
        *([f"{cache.slots} recurrent states"] if cache.slots else []),
        *([f"images of up to {loaded.vision.layout.max_tokens:,} tokens"] if loaded.vision.layout else []),
        *([f"no images, because {loaded.vision.obstacle}"] if loaded.vision.obstacle else []),
    )
    return "; ".join(parts)
