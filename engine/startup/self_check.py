"""Before a GPU serves: each kernel against its reference at this model's shapes, and graphs against eager runs.

No GPU may give garbage just because nobody has tried it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from thinkgate.engine.config import KernelFailure
from thinkgate.engine.distributed.driver import Driver
from thinkgate.engine.execution.buffers import Buffers
from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.execution.warm_up import Forwards, Launcher
from thinkgate.engine.kernels.checker import difference
from thinkgate.engine.kernels.dispatch import Kernels, held_to_references, kernels_for
from thinkgate.engine.kernels.reference.penalties import PenaltyMetadata
from thinkgate.engine.kernels.reference.sampling import MAX_WIDTH, MaskReport, SamplingMetadata
from thinkgate.engine.kv_cache.layout import blocks_for, tokens_in
from thinkgate.engine.modeling.base import Model
from thinkgate.engine.startup.memory import allocate_blocks
from thinkgate.engine.state.batch import RowBatch

_PROMPT_TOKENS = 300  # Enough for the prefill tiles, and for attention to split a context.
_WINDOW = 3
# Temperature, top_k, top_p and min_p: each way through the sampler.
_FILTERS = [
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (0.6, 20, 0.95, 0),
    (1, 0, 0.8, 0),
    (1.2, 0, 1, 0.05),
    (2, 300, 0.5, 0.01),
]


@contextmanager
def checking_kernels(platform: Platform, target: Model) -> Iterator[None]:
    """Within this, every rank holds a kernel that meets new shapes to its reference first."""
    workers = target.checking_kernels() if isinstance(target, Driver) else nullcontext()
    with workers, held_to_references(platform.device, platform.name):
        yield


def check_kernels(
    runners: Sequence[ModelRunner], buffers: Buffers, platform: Platform, vocab_size: int
) -> None:
    """A prompt, a window of drafts, and a prompt for each other band of kernels. On a small cache of its own."""
    kernels, longest = (
        kernels_for(platform.device),
        min(buffers.limits.prefill_tokens, buffers.limits.max_model_len - 1),
    )
    length = min(_PROMPT_TOKENS, longest)
    window = min(_WINDOW, buffers.limits.max_model_len - length, length)
    operations = kernels.choices.operations if kernels.choices else []
    others = sorted({band + 1 for operation in operations for band in operation.bands[:-1] if band < longest})
    places = max([length + window, *others])
    blocks = blocks_for(buffers.limits, places)
    for runner in runners:
        allocate_blocks(runner.model, 1 + blocks, buffers.limits, is_target=runner is runners[0])
    with checking_kernels(platform, runners[0].model), _lent_blocks(buffers, places):
        for runner in runners:
            for start, count in ((0, length), (length, window)):
                states = _run(runner, start, count)[: 2 * len(_FILTERS)]
                _sample(kernels, runner.model.logits(states), vocab_size)
            runner.model.release(0)
            for count in others:
                _run(runner, 0, count)
                runner.model.release(0)


def check_graphs(launchers: Sequence[Launcher], buffers: Buffers, platform: Platform, blocks: int) -> None:
    """On the real cache, which has `blocks` blocks and no owner yet. A few sizes stand for all."""
    limits = buffers.limits
    longest = min(_PROMPT_TOKENS, limits.prefill_tokens, limits.max_model_len, tokens_in(limits, blocks - 1))
    with _lent_blocks(buffers, longest):
        # A forward goes before whatever reads its hidden states.
        for launcher in filter(lambda launcher: launcher.graph_config.graphs, reversed(launchers)):
            sizes = launcher.graph_config.sizes
            for size in sorted(
                {sizes[0], *(max(s for s in sizes if s <= most) for most in (min(24, longest), longest))}
            ):
                replayed, eager = (_outputs(launcher, size, eager) for eager in (False, True))
                if problem := next(
                    filter(None, (difference(*pair, 0.1) for pair in zip(replayed, eager, strict=True))), None
                ):
                    part = "forward pass" if isinstance(launcher, Forwards) else "sampler"
                    raise KernelFailure(
                        f"The self-check failed on {platform.name}: the CUDA graph of the {part} for {size} "
                        f"tokens differs from an eager run ({problem}). Use --enforce-eager."
                    )


@contextmanager
def _lent_blocks(buffers: Buffers, tokens: int) -> Iterator[None]:
    table, limits = buffers.blocks, buffers.limits
    blocks, full = list(range(blocks_for(limits, tokens), 0, -1)), -(-tokens // limits.block_size)
    table.write(0, 0, blocks[:full])
    if limits.windows:
        table.write_ring(0, 0, blocks[full:])
    yield
    table.write(0, 0, [0] * limits.table_columns)


def _run(runner: ModelRunner, start: int, count: int, eager: bool = False) -> Tensor:
    """The same arbitrary tokens each time, and for a draft head the same arbitrary states."""
    generator = torch.Generator().manual_seed(count)
    runner.hidden[:count] = torch.randn(count, runner.hidden.shape[1], generator=generator).to(runner.hidden)
    tokens = np.random.default_rng(count).integers(runner.model.traits.vocab_size, size=count)
    runner.forward(RowBatch.single(0, start, count), tokens, np.arange(count), eager=eager)
    return runner.hidden[:count]


def _outputs(launcher: Launcher, size: int, eager: bool) -> list[Tensor]:
    if isinstance(launcher, Forwards):
        results = [_run(launcher.runner, 0, size - (size > 1), eager)]  # With a token of padding.
    else:
        results = launcher.dummy_run(size, eager=eager)
    return [result.to("cpu", copy=True) for result in results]


def _sample(kernels: Kernels, logits: Tensor, vocab_size: int) -> None:
    """Samples and ranks with and without penalties and masks, under every filter."""
    count, generator = len(logits), torch.Generator().manual_seed(0)

    def integers(low: int, high: int, *limits: int) -> Tensor:
        return torch.randint(low, high, limits, generator=generator, dtype=torch.int32).to(logits.device)

    def floats(*limits: int) -> Tensor:
        return torch.rand(limits, generator=generator).to(logits.device)

    numbers = torch.arange(count, dtype=torch.int32, device=logits.device)
    buffers = integers(0, 4, 2, vocab_size).short(), floats(2, vocab_size)
    weights = 1 + floats(count), floats(count), floats(count)
    drafts, saved = integers(-1, vocab_size, 2, count), numbers - 1
    penalties = PenaltyMetadata(numbers % 3 - 1, drafts, *weights, *buffers, saved, floats(count, vocab_size))
    filters = torch.tensor((_FILTERS * 2)[:count], dtype=torch.float32, device=logits.device)
    temperature, top_k, top_p, min_p = filters.T.contiguous()
    keys, masks = integers(-(2**31), 2**31, 2, count), integers(-(2**31), 2**31, 1, -(-vocab_size // 32))
    masked = numbers // len(_FILTERS) - 1
    report = MaskReport(floats(count), integers(0, 1, count))
    metadata = SamplingMetadata(
        keys[0], keys[1], numbers, top_k.int(), masked, temperature, top_p, min_p, masks, penalties, report
    )
    kernels.sample(logits, metadata)
    kernels.rank(logits, metadata, MAX_WIDTH)
