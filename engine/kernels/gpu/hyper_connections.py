"""Hyper-connections in two launches. `reference/hyper_connections.py` defines the result.

The first writes the streams, and multiplies each run of their columns by its part of the weight. The second adds
those terms up for one token, and makes the gates and the block's input.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.latent_types import HyperConnection

_TOKENS, _COLUMNS = 16, 64
_TERMS_AT_ONCE = tl.constexpr(64)


def mix_streams(
    streams: Tensor, update: Tensor | None, gates: Tensor | None, connection: HyperConnection
) -> tuple[Tensor, Tensor, Tensor]:
    (tokens, count, size), mixes, old = streams.shape, len(connection.weight), streams.contiguous()
    streams = old if update is None else torch.empty_like(old)
    # A term has the mixes, and then the sum of squares.
    runs, term_size = triton.cdiv(size, _COLUMNS), max(triton.next_power_of_2(mixes + 1), 16)
    terms = old.new_empty(tokens, runs, term_size, dtype=torch.float32)
    _write_streams[(triton.cdiv(tokens, _TOKENS), runs)](
        old, None if update is None else update.contiguous(), gates, connection.weight, streams, terms, tokens,
        count, size, mixes, term_size, _TOKENS, _COLUMNS, "ieee" if old.dtype == torch.float32 else "tf32",
    )  # fmt: skip
    inputs, gates = old.new_empty(tokens, size), terms.new_empty(tokens, 1 + count, count)
    padded = triton.next_power_of_2(size)
    _read_streams[(tokens,)](
        streams, terms, connection.scales, connection.biases, connection.norm.weight, inputs, gates,
        connection.norm.epsilon, connection.floor, connection.iterations,
        count, triton.next_power_of_2(count), size, padded, mixes, term_size, runs,
        num_warps=min(max(padded // 512, 1), 16), maxnreg=128,  # Given no limit, ptxas may spill to stay under 64.
    )  # fmt: skip
    return inputs, streams, gates


@triton.jit(do_not_specialize=["token_count"])
def _write_streams(
    old: tl.tensor, update: tl.tensor, gates: tl.tensor, weight: tl.tensor, new: tl.tensor, terms: tl.tensor,
    token_count: tl.tensor, COUNT: tl.constexpr, SIZE: tl.constexpr, MIXES: tl.constexpr, TERM: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns, mixes = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, TERM)
    present = tokens < token_count
    inside, places = present & (columns < SIZE), tokens * (COUNT * SIZE) + columns
    total, squares = tl.zeros([TOKENS, TERM], tl.float32), tl.zeros([TOKENS, COLUMNS], tl.float32)
    for stream in tl.range(COUNT, num_stages=1):
        if update is None:
            values = tl.load(old + places + stream * SIZE, inside, 0.0)
        else:
            own_gates = gates + tokens * ((1 + COUNT) * COUNT) + stream
            blend = tl.load(own_gates, present, 0.0) * tl.load(update + tokens * SIZE + columns, inside, 0.0)
            for source in tl.static_range(COUNT):
                share = tl.load(own_gates + (1 + source) * COUNT, present, 0.0)
                blend += share * tl.load(old + places + source * SIZE, inside, 0.0)
            values = blend.to(new.dtype.element_ty)
            tl.store(new + places + stream * SIZE, values, inside)
        wide, rows = values.to(tl.float32), weight + (mixes[:, None] * COUNT + stream) * SIZE
        part = tl.load(rows + columns, (mixes[:, None] < MIXES) & (columns < SIZE), 0.0)
        total = tl.dot(wide, tl.trans(part), total, input_precision=PRECISION)
        squares += wide * wide
    total = tl.where(mixes[None, :] == MIXES, tl.sum(squares, 1)[:, None], total)
    tl.store(terms + (tokens * tl.num_programs(1) + tl.program_id(1)) * TERM + mixes[None, :], total, present)


@triton.jit
def _read_streams(
    streams: tl.tensor, terms: tl.tensor, scales: tl.tensor, biases: tl.tensor, gains: tl.tensor,
    inputs: tl.tensor, gates: tl.tensor, epsilon: tl.tensor, floor: tl.tensor, ITERATIONS: tl.constexpr,
    COUNT: tl.constexpr, PADDED_COUNT: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    MIXES: tl.constexpr, TERM: tl.constexpr, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    token, at, columns = tl.program_id(0).to(tl.int64), tl.arange(0, TERM), tl.arange(0, PADDED)
    sums = tl.zeros([TERM], tl.float32)
    for first in tl.static_range(0, RUNS, _TERMS_AT_ONCE):
        runs = first + tl.arange(0, _TERMS_AT_ONCE)[:, None]
        sums += tl.sum(tl.load(terms + (token * RUNS + runs) * TERM + at[None, :], runs < RUNS, 0.0), 0)
    factor = tl.rsqrt(tl.sum(tl.where(at == MIXES, sums, 0.0)) / (COUNT * SIZE) + epsilon)
    mixes = sums * factor * tl.load(scales + at, at < MIXES, 0.0) + tl.load(biases + at, at < MIXES, 0.0)
    opened = tl.sigmoid(mixes)

    read = tl.zeros([PADDED], tl.float32)
    for stream in tl.static_range(COUNT):
        gate = tl.sum(tl.where(at == stream, opened, 0.0)) + floor
        read += gate * tl.load(streams + (token * COUNT + stream) * SIZE + columns, columns < SIZE, 0.0)
    read *= tl.rsqrt(tl.sum(read * read) / SIZE + epsilon) * tl.load(gains + columns, columns < SIZE, 0.0)
    tl.store(inputs + token * SIZE + columns, read, columns < SIZE)

    gates += token * ((1 + COUNT) * COUNT)
    sources, targets = tl.arange(0, PADDED_COUNT)[:, None], tl.arange(0, PADDED_COUNT)[None, :]
    cells, exists = sources * COUNT + targets, (sources < COUNT) & (targets < COUNT)
    if MIXES == COUNT:
        tl.store(gates + at, 0.0, at < COUNT)
        tl.store(gates + COUNT + cells, 0.0, exists)
    else:
        tl.store(gates + at - COUNT, 2 * opened, (at >= COUNT) & (at < 2 * COUNT))
        picks = tl.reshape(tl.where(exists, 2 * COUNT + cells, 0), [PADDED_COUNT * PADDED_COUNT])
        blend = tl.where(exists, tl.reshape(tl.gather(mixes, picks, 0), exists.shape), -1e30)
        blend = tl.exp(blend - tl.max(blend, 1)[:, None])
        blend = tl.where(exists, blend / tl.sum(blend, 1)[:, None] + floor, 0.0)
        blend /= tl.sum(blend, 0)[None, :] + floor
        for _ in range(ITERATIONS - 1):
            blend /= tl.sum(blend, 1)[:, None] + floor
            blend /= tl.sum(blend, 0)[None, :] + floor
        tl.store(gates + COUNT + cells, blend, exists)
