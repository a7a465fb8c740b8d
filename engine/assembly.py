"""Start-up, second half: from loaded models to a core that is sized, warmed up and captured."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from tqdm import tqdm

from engine.blocks import BlockPool
from engine.config import EngineConfig
from engine.core import EngineCore
from engine.drafters.draft_model import ModelDrafter
from engine.drafters.head import HeadDrafter
from engine.drafters.interface import FORCED_TOKENS, Drafter
from engine.drafters.length import LengthPolicy
from engine.drafters.ngram import NgramDrafter
from engine.drafters.self_draft import SelfDrafter
from engine.gates import Gates
from engine.graphs import Launching, bucket_sizes
from engine.lifecycle import Lifecycle
from engine.memory import CachePlan, cache_bytes, plan_cache
from engine.messages import EngineInfo
from engine.models.interface import Head, LoadOptions, Model
from engine.pacing import PrefillPacer
from engine.parallel.leader import Leader
from engine.penalties import Penalties
from engine.runner import Row, Runner
from engine.sampler import MAX_ROWS, Sampler
from engine.scheduler import Scheduler
from engine.tables import Shape, Tables
from grammar.compiler import Compiler
from reasoning.vocabulary import Vocabulary

_LARGEST_GRAPH = 2048  # Tokens. Past this, launches are a small part of a forward's time.
_FIRST_CPU_CHUNK = 128  # Tokens.


@dataclass(frozen=True)
class Networks:
    target: Model
    draft: Model | None
    options: LoadOptions

    @property
    def models(self) -> list[Model]:
        return [self.target] if self.draft is None else [self.target, self.draft]


@dataclass(frozen=True)
class _Lane:
    """One model, with what launches it."""

    runner: Runner
    sampler: Sampler
    launching: Launching


@torch.inference_mode()
def assemble(
    config: EngineConfig, networks: Networks, vocabulary: Vocabulary, compiler: Compiler, padded: bool = False
) -> EngineCore:
    """`padded` pads batches as if for CUDA graphs, where there are none."""
    device, speculative = networks.options.device, config.speculative
    length = speculative.num_speculative_tokens if speculative else 0
    max_drafts = length + (FORCED_TOKENS if speculative and speculative.forced_tokens else 0)
    context = networks.options.max_model_len
    shape = Shape(config.max_num_seqs, context, config.block_size, config.max_num_batched_tokens, max_drafts)
    gates = Gates(vocabulary, config.reasoning)
    tables = Tables(shape, gates.boundary.words, device)
    lanes = _lanes(config, networks, tables, vocabulary, padded)

    scratch = _measure_scratch(lanes, shape, device) if device.type == "cuda" else 0
    cache = plan_cache(config, networks.models, cache_bytes(config, device, scratch), context)
    for model in networks.models:
        model.allocate_cache(cache.blocks, config.block_size)
    _capture(lanes)

    def vacate(seat: int) -> None:
        networks.target.release(seat)
        drafter.release(seat)

    prefix_caching = config.enable_prefix_caching and all(model.traits.paged for model in networks.models)
    scheduler = Scheduler(BlockPool(cache.blocks), tables, cache.seats, vacate, prefix_caching)
    drafter = _drafter(config, lanes, tables, scheduler)
    return EngineCore(
        EngineInfo(
            cache.max_model_len, len(vocabulary), _summary(config, networks, lanes[0].launching, cache)
        ),
        Lifecycle(config, gates, compiler, scheduler),
        scheduler,
        tables,
        lanes[0].runner,
        lanes[0].sampler,
        drafter,
        LengthPolicy(length, speculative is not None and speculative.adaptive),
        PrefillPacer(
            shape.prefill_tokens, shape.prefill_tokens if device.type == "cuda" else _FIRST_CPU_CHUNK
        ),
        networks.options.progress,
        config.async_scheduling,
    )


def _lanes(
    config: EngineConfig, networks: Networks, tables: Tables, vocabulary: Vocabulary, padded: bool
) -> list[_Lane]:
    device = networks.options.device
    graphs = device.type == "cuda" and not config.enforce_eager
    plain = Launching(device, overlap=config.async_scheduling)
    sizes = bucket_sizes(min(tables.shape.batch_tokens, _LARGEST_GRAPH)) if graphs or padded else ()
    bucketed = replace(plain, sizes=sizes, graph_pool=torch.cuda.graph_pool_handle() if graphs else None)
    if isinstance(networks.target, Leader):
        # For the draft's lane too: a head borrows the target's embedding and output matrix.
        bucketed = replace(bucketed, announce=networks.target.announce)
    penalties = Penalties(tables.shape.seats, len(vocabulary), device)
    lanes: list[_Lane] = []
    for model in networks.models:
        launching = bucketed if model.traits.graphable else plain
        states = None
        if lanes and config.speculative and config.speculative.method in ("mtp", "eagle3"):
            states = cast(Head, model).project(lanes[0].runner.hidden[:1])
        # Until the cache is sized, every position lands in the padding block.
        model.allocate_cache(1, config.block_size)
        runner = Runner(model, tables, launching, states)
        runner.forward([Row(0, 0, [0], [0])])
        model.release(0)
        lanes.append(_Lane(runner, Sampler(runner, tables, penalties, vocabulary, launching), launching))
    return lanes


def _measure_scratch(lanes: list[_Lane], shape: Shape, device: torch.device) -> int:
    """The GPU memory that the largest step needs beside the weights and the cache."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    count = min(-(-shape.batch_tokens // shape.seats), shape.max_model_len)
    for lane in lanes:
        # A model that keeps its state by seat runs one row at a time, and its longest is the largest.
        paged = lane.runner.model.traits.paged
        seats, tokens = (shape.seats, count) if paged else (1, min(shape.prefill_tokens, shape.max_model_len))
        tokens = min(tokens, shape.batch_tokens // seats)
        lane.runner.forward([Row(seat, 0, [0] * tokens, [0] * tokens) for seat in range(seats)])
        lane.runner.model.release(0)
        lane.sampler.warm_up(MAX_ROWS, capture=False)
    torch.cuda.synchronize(device)
    peak = torch.cuda.max_memory_allocated(device) - before
    torch.cuda.empty_cache()
    return max(peak, lanes[0].sampler.adjustment_bytes)


def _capture(lanes: list[_Lane]) -> None:
    jobs: list[tuple[int, Callable[[int], None]]] = []
    for lane in lanes:
        for size in lane.launching.sizes if lane.launching.graph_pool is not None else ():
            jobs.append((size, lane.runner.capture))
            if size <= MAX_ROWS:
                jobs.append((size, partial(lane.sampler.warm_up, capture=True)))
    # The largest first, so that the others fit into the memory that it leaves in the pool.
    for size, capture in tqdm(
        sorted(jobs, key=lambda job: -job[0]), "Capturing CUDA graphs", disable=not jobs
    ):
        capture(size)


def _drafter(config: EngineConfig, lanes: list[_Lane], tables: Tables, scheduler: Scheduler) -> Drafter:
    speculative, draft = config.speculative, lanes[-1]
    if speculative is None:
        return Drafter()
    if speculative.method == "ngram":
        return NgramDrafter(speculative, tables)
    if speculative.method == "self":
        return SelfDrafter(speculative, draft.runner, draft.sampler, tables)
    if speculative.method == "draft_model":
        return ModelDrafter(speculative, draft.runner, draft.sampler, tables, scheduler)
    return HeadDrafter(speculative, draft.runner, draft.sampler, tables, lanes[0].runner)


def _summary(config: EngineConfig, networks: Networks, launching: Launching, cache: CachePlan) -> str:
    options, speculative = networks.options, config.speculative
    drafting = "no drafter"
    if speculative:
        bound = "up to " if speculative.adaptive else ""
        drafting = f"{bound}{speculative.num_speculative_tokens} drafts by {speculative.method}"
    parts = (
        f"{options.device} in {str(options.dtype).removeprefix('torch.')}",
        networks.target.traits.description,
        "CUDA graphs" if launching.graph_pool is not None else "no CUDA graphs",
        drafting,
        f"a context of {cache.max_model_len:,} tokens",
        f"KV cache for {(cache.blocks - 1) * config.block_size:,} tokens",
    )
    return "; ".join(parts)
