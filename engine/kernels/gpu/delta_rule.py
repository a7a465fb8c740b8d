"""Gated DeltaNet in two launches. `reference/delta_rule.py` defines the result.

Each program reads its request's lengths on the device, and walks from the checkpoint in chunks that fill the rows
of a matrix instruction. One CUDA graph therefore serves any mix of decode, verify and prefill, and the logged
tokens of a chunk take rows that would otherwise be empty. flash-linear-attention's kernels are not used, since
they copy whole states, cannot roll back, and differ for prompts and decoding.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels import types
from thinkgate.engine.kernels.types import DeltaParams, LayerState, StateMetadata

_CHUNK = tl.constexpr(types.DELTA_CHUNK)
_CHUNK_BITS = tl.constexpr(types.DELTA_CHUNK.bit_length() - 1)
_PADDING = tl.constexpr(types.PADDING_ROW)
_VALUE_TILE = 64
_FINISHED_HEADS = 8


def delta_rule(
    projected: Tensor, gates: Tensor, params: DeltaParams, cache: LayerState, metadata: StateMetadata
) -> Tensor:
    projected, gates = projected.contiguous(), gates.contiguous()
    (taps, channels), (_, heads, key_size, value_size) = params.conv.shape, cache.states.shape
    padded_key, padded_value = (max(triton.next_power_of_2(size), 16) for size in (key_size, value_size))
    tile, (_, log_rows, log_width) = min(padded_value, _VALUE_TILE), cache.log.shape
    output = projected.new_empty(len(projected), heads * value_size)
    _delta_rule[(heads * triton.cdiv(value_size, tile), len(metadata.requests))](
        projected, gates, params.conv, params.decay_rates, params.step_biases,
        cache.states, cache.log, metadata.requests, output,
        channels, taps, log_rows, log_width, heads, key_size, value_size, padded_key, tile,
        "ieee" if projected.dtype == torch.float32 else "tf32",
        num_warps=8, num_stages=1,
    )  # fmt: skip
    # Several programs read each key from the log, so it is written only once all have ended.
    groups = triton.cdiv(heads, _FINISHED_HEADS)
    _gate_and_log[(len(projected), groups)](
        projected, gates, params.norm.weight, params.norm.epsilon, cache.log, metadata.log_rows, output,
        channels, log_width, heads, value_size, padded_value, _FINISHED_HEADS,
        triton.next_power_of_2(triton.cdiv(channels, groups)), triton.next_power_of_2(2 * heads),
    )  # fmt: skip
    return output


@triton.jit
def _delta_rule(
    projected: tl.tensor, gates: tl.tensor, conv: tl.tensor, decay_rates: tl.tensor, step_biases: tl.tensor,
    states: tl.tensor, log: tl.tensor, requests: tl.tensor, output: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, LOG_ROWS: tl.constexpr, LOG_WIDTH: tl.constexpr,
    HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    PADDED_KEY: tl.constexpr, TILE: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One request, one value head and TILE columns of its state."""
    VALUES: tl.constexpr = HEADS * VALUE_SIZE
    KEYS: tl.constexpr = (CHANNELS - VALUES) // 2
    WIDTH: tl.constexpr = CHANNELS + VALUES
    DTYPE: tl.constexpr = projected.dtype.element_ty
    request = requests + 6 * tl.program_id(1)
    start, end = tl.load(request + 1), tl.load(request + 2)
    if start == end:
        return
    slot, checkpoint, next_checkpoint = (
        tl.load(request + 3).to(tl.int64),
        tl.load(request + 4),
        tl.load(request + 5),
    )
    # From here on, these are indexed by position.
    shift = (tl.load(request) - start).to(tl.int64)
    projected, gates, output = projected + shift * WIDTH, gates + shift * (2 * HEADS), output + shift * VALUES
    log += slot * (LOG_ROWS * LOG_WIDTH)

    head = tl.program_id(0) % HEADS
    rows, depths = tl.arange(0, _CHUNK), tl.arange(0, PADDED_KEY)
    columns = tl.program_id(0) // HEADS * TILE + tl.arange(0, TILE)
    in_key, in_value = depths < KEY_SIZE, columns < VALUE_SIZE
    query_channels = head // (HEADS * KEY_SIZE // KEYS) * KEY_SIZE + depths
    value_channels = head * VALUE_SIZE + columns
    states += (slot * HEADS + head) * (KEY_SIZE * VALUE_SIZE)
    cells, in_state = depths[:, None] * VALUE_SIZE + columns[None, :], in_key[:, None] & in_value[None, :]
    state = tl.where(checkpoint > 0, tl.load(states + cells, in_state, 0.0), 0.0)
    rate, bias = tl.load(decay_rates + head), tl.load(step_biases + head)

    # Hoisting the convolution's weights out of the loop would spill registers.
    for first in tl.range(checkpoint, end, _CHUNK, disable_licm=True):
        positions = first + rows
        own_gates = _inputs(gates, log + CHANNELS, positions, start, 2 * HEADS, LOG_ROWS, LOG_WIDTH) + head
        # Rows past the end change no earlier row, and their chunk's state is not kept.
        strengths = tl.sigmoid(tl.load(own_gates, positions < end, 0.0).to(tl.float32))[:, None]
        steps = tl.load(own_gates + HEADS, positions < end, 0.0).to(tl.float32) + bias
        decays = -rate * (tl.maximum(steps, 0.0) + tl.log(1 + tl.exp(-tl.abs(steps))))
        totals, total = tl.cumsum(decays, 0), tl.sum(decays)
        kept = tl.exp(totals)[:, None]
        left = tl.exp(
            tl.where(rows[:, None] >= rows[None, :], totals[:, None] - totals[None, :], -float("inf"))
        )

        source = projected, log, conv, positions, start, end
        keys = _convolved(source, KEYS + query_channels, in_key, CHANNELS, TAPS, WIDTH, LOG_ROWS, LOG_WIDTH)
        keys = _unit(keys).to(DTYPE)
        inverse = _inverse(strengths * left * tl.dot(keys, tl.trans(keys), input_precision="ieee"), PRECISION)
        rounded = state.to(DTYPE)
        values = _convolved(
            source, 2 * KEYS + value_channels, in_value, CHANNELS, TAPS, WIDTH, LOG_ROWS, LOG_WIDTH
        )
        known = strengths * (values - kept * tl.dot(keys, rounded, input_precision="ieee"))
        updates = tl.dot(inverse, known, input_precision=PRECISION)

        if first + _CHUNK > start:
            queries = _convolved(source, query_channels, in_key, CHANNELS, TAPS, WIDTH, LOG_ROWS, LOG_WIDTH)
            queries = _unit(queries).to(DTYPE)
            scores = left * tl.dot(queries, tl.trans(keys), input_precision="ieee")
            mixed = kept * tl.dot(queries, rounded, input_precision="ieee")
            mixed = tl.dot(scores.to(DTYPE), updates.to(DTYPE), mixed, input_precision="ieee")
            is_new = ((positions >= start) & (positions < end))[:, None] & in_value[None, :]
            targets = output + positions.to(tl.int64)[:, None] * VALUES + value_channels[None, :]
            tl.store(targets, mixed * KEY_SIZE**-0.5, is_new)
        if first + _CHUNK <= end:
            remaining = (updates * tl.exp(total - totals)[:, None]).to(DTYPE)
            state = tl.dot(tl.trans(keys), remaining, state * tl.exp(total), input_precision="ieee")
            if first + _CHUNK == next_checkpoint:
                tl.store(states + cells, state, in_state)


@triton.jit
def _inputs(
    new: tl.tensor, log: tl.tensor, positions: tl.tensor, start: tl.tensor,
    WIDTH: tl.constexpr, LOG_ROWS: tl.constexpr, LOG_WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each position's row: in the batch from `start` on, and in the log before."""
    return tl.where(
        positions >= start, new + positions.to(tl.int64) * WIDTH, log + positions % LOG_ROWS * LOG_WIDTH
    )


@triton.jit
def _convolved(
    source: tl.tensor, channels: tl.tensor, inside: tl.tensor, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    WIDTH: tl.constexpr, LOG_ROWS: tl.constexpr, LOG_WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[chunk, channels], after SiLU."""
    projected, log, conv, positions, start, end = source
    total = tl.zeros((_CHUNK, channels.shape[0]), tl.float32)
    # With all the taps' loads under way at once, Triton 3.8 spills registers.
    for tap in tl.range(TAPS, loop_unroll_factor=2):
        earlier = positions - (TAPS - 1 - tap)
        rows = _inputs(projected, log, earlier, start, WIDTH, LOG_ROWS, LOG_WIDTH)
        if WIDTH % 8 == 0:  # The choice between two tensors hides that every row is aligned.
            rows = tl.multiple_of(rows, 16)
        exists = ((earlier >= 0) & (positions < end))[:, None] & inside[None, :]
        weights = tl.load(conv + tap * CHANNELS + channels[None, :], inside[None, :], 0.0)
        total += tl.load(rows[:, None] + channels[None, :], exists, 0.0).to(tl.float32) * weights
    return total * tl.sigmoid(total)


@triton.jit
def _unit(rows: tl.tensor) -> tl.tensor:
    return rows * tl.rsqrt(tl.sum(rows * rows, 1) + 1e-6)[:, None]


@triton.jit
def _inverse(system: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Of the identity plus what lies under the diagonal, in blocks that double. A power series would cancel badly."""
    rows, columns = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    system = tl.where(rows > columns, system, 0.0)
    inverse = tl.where(rows == columns, 1.0, tl.where(rows ^ columns == 1, -system, 0.0))
    for level in tl.static_range(1, _CHUNK_BITS):
        corners = tl.where((rows ^ columns) >> level == 1, system, 0.0)
        inverse -= tl.dot(
            inverse, tl.dot(corners, inverse, input_precision=PRECISION), input_precision=PRECISION
        )
    return inverse


@triton.jit
def _gate_and_log(
    projected: tl.tensor, gates: tl.tensor, gains: tl.tensor, epsilon: tl.tensor,
    log: tl.tensor, log_rows: tl.tensor, output: tl.tensor,
    CHANNELS: tl.constexpr, LOG_WIDTH: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, GROUP: tl.constexpr, COPIED: tl.constexpr, PADDED_GATES: tl.constexpr,
) -> None:  # fmt: skip
    """One token: norms and gates GROUP heads of its output in place, and logs COPIED channels of its inputs."""
    token, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    log_row = tl.load(log_rows + token).to(tl.int64)
    projected += token * (CHANNELS + HEADS * SIZE)
    heads, columns = group * GROUP + tl.arange(0, GROUP)[:, None], tl.arange(0, PADDED)[None, :]
    cells, inside = heads * SIZE + columns, (heads < HEADS) & (columns < SIZE)
    output += token * (HEADS * SIZE)
    mixed = tl.where(log_row == _PADDING, 0.0, tl.load(output + cells, inside, 0.0).to(tl.float32))
    gate = tl.load(projected + CHANNELS + cells, inside, 0.0).to(tl.float32)
    mixed *= tl.rsqrt(tl.sum(mixed * mixed, 1) / SIZE + epsilon)[:, None]
    mixed *= tl.load(gains + columns, columns < SIZE, 0.0).to(tl.float32)
    tl.store(output + cells, mixed * gate * tl.sigmoid(gate), inside)
    if log_row >= 0:
        log += log_row * LOG_WIDTH
        channels, each = group * COPIED + tl.arange(0, COPIED), tl.arange(0, PADDED_GATES)
        tl.store(log + channels, tl.load(projected + channels, channels < CHANNELS), channels < CHANNELS)
        is_gate = each < tl.where(group == 0, 2 * HEADS, 0)
        tl.store(log + CHANNELS + each, tl.load(gates + token * (2 * HEADS) + each, is_gate), is_gate)
