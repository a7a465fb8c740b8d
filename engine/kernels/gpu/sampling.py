"""The sampler in two launches, exact, with no sort. `reference/sampling.py` defines the result.

The first launch spreads over the vocabulary and sums up each group of 64 tokens. The second has one program
for each row, and reads again only the groups whose largest logit says that they matter:

- The k-th largest of the groups' maxima is at most the k-th largest logit, so top-k lies in about k groups.
- Top-p needs no threshold. If the winner among more tokens is itself in the nucleus, it is the nucleus's
  winner. If not, neither is any token below it, and the search is repeated above it with the same noise.

A `row` is the tuple that `_open_row` returns. A `listing` is a row's scratch list of groups, and its length.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.reference.sampling import SamplingMetadata

_GROUP = tl.constexpr(64)
_CHUNK = tl.constexpr(64)
"""Groups that a program reads at once."""
_INFINITY = tl.constexpr(float("inf"))
_SETTINGS = ["masks", "mask_stride", "mask_words", "mask_indices", "key_low", "key_high", "positions"]
_SETTINGS += ["temperatures", "top_ks"]


def sample(logits: Tensor, rows: SamplingMetadata) -> Tensor:
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    count, vocab_size = logits.shape
    chunks = triton.cdiv(vocab_size, _GROUP.value * _CHUNK.value)
    groups = triton.next_power_of_2(chunks) * _CHUNK.value
    summaries = logits.new_empty(count, 3, groups, dtype=torch.float32)
    lists = logits.new_empty(count, groups, dtype=torch.int32)
    tokens = lists.new_empty(count)
    shared = (
        logits, logits.stride(0), vocab_size, rows.masks, rows.masks.stride(0), rows.masks.shape[1],
        rows.mask_indices, rows.key_low, rows.key_high, rows.positions, rows.temperature, rows.top_k, summaries,
    )  # fmt: skip
    _summarize[(count, chunks)](*shared, groups, num_warps=8)
    _search[(count,)](*shared, rows.top_p, rows.min_p, lists, tokens, groups, num_warps=8, num_stages=1)
    return tokens


@triton.jit(do_not_specialize=_SETTINGS)
def _summarize(
    logits: tl.tensor, stride: tl.tensor, vocab_size: tl.tensor,
    masks: tl.tensor, mask_stride: tl.tensor, mask_words: tl.tensor, mask_indices: tl.tensor,
    key_low: tl.tensor, key_high: tl.tensor, positions: tl.tensor, temperatures: tl.tensor, top_ks: tl.tensor,
    summaries: tl.tensor, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """Each group's largest logit and, where top-k will not narrow the row, its mass and best noisy score."""
    index = tl.program_id(0).to(tl.int64)
    row = _open_row(logits + index * stride, vocab_size, masks, mask_stride, mask_words, mask_indices, index)
    groups = tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)
    summary = summaries + index * (3 * GROUPS) + groups
    ids, values = _read(row, groups, groups < GROUPS)
    maxima = tl.max(values, 1)
    tl.store(summary, maxima)
    temperature, top_k = tl.load(temperatures + index), tl.load(top_ks + index)
    if (temperature > 0) & ((top_k <= 0) | (top_k >= vocab_size)):
        below = values - tl.where(maxima > -_INFINITY, maxima, 0.0)[:, None]
        noise = _noise(ids, _keys(key_low, key_high, positions, index))
        tl.store(summary + GROUPS, tl.sum(tl.exp(below / temperature), 1))
        tl.store(summary + 2 * GROUPS, tl.max(tl.div_rn(values, temperature) + noise, 1))


@triton.jit(do_not_specialize=[*_SETTINGS, "top_ps", "min_ps"])
def _search(
    logits: tl.tensor, stride: tl.tensor, vocab_size: tl.tensor,
    masks: tl.tensor, mask_stride: tl.tensor, mask_words: tl.tensor, mask_indices: tl.tensor,
    key_low: tl.tensor, key_high: tl.tensor, positions: tl.tensor, temperatures: tl.tensor, top_ks: tl.tensor,
    summaries: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor, lists: tl.tensor, tokens: tl.tensor,
    GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    index, groups = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)
    row = _open_row(logits + index * stride, vocab_size, masks, mask_stride, mask_words, mask_indices, index)
    keys = _keys(key_low, key_high, positions, index)
    temperature, top_k = tl.load(temperatures + index), tl.load(top_ks + index)
    top_p, min_p = tl.load(top_ps + index), tl.load(min_ps + index)
    summary, real = summaries + index * (3 * GROUPS) + groups, groups * _GROUP < vocab_size
    listed, maxima = lists + index * GROUPS, tl.load(summary, real, -_INFINITY)
    best = tl.max(maxima)
    if tl.abs(best) == _INFINITY:
        tl.store(tokens + index, 0)
        return

    # The first search is among the listed groups' logits from `floor` up. `mass` is what top-k leaves.
    if temperature <= 0:
        floor, mass = best, 0.0
        length = _list(listed, groups == tl.min(tl.where(maxima == best, groups, GROUPS)))
    elif (top_k > 0) & (top_k < vocab_size):
        bound = _bound_kth(maxima, best, top_k)
        length = _list(listed, (maxima >= bound) & (maxima > -_INFINITY))
        floor = _find_kth(row, (listed, length), bound, best, top_k)
        mass = _weigh(row, (listed, length), floor, best, temperature)
    else:
        floor = tl.full([], -_INFINITY, tl.float32)
        mass = tl.sum(tl.load(summary + GROUPS, real, 0.0) * tl.exp((maxima - best) / temperature))
        noisy = tl.load(summary + 2 * GROUPS, real, -_INFINITY)
        length = _list(listed, noisy == tl.max(noisy))

    min_p_floor = best + temperature * tl.log(tl.minimum(tl.maximum(min_p, 1e-37), 1.0))
    token, searching = 0, True
    while searching:
        token, logit = _best_noisy(row, (listed, length), floor, temperature, keys)
        raised = floor
        if (min_p > 0) & (logit < min_p_floor):
            raised = tl.maximum(min_p_floor, floor)
            length = _list(listed, maxima >= raised)
        elif (top_p < 1) & (logit < best):
            length = _list(listed, maxima > logit)
            _count, _below, above = _split(row, (listed, length), logit)
            if _weigh(row, (listed, length), above, best, temperature) >= top_p * mass:
                raised = above
        # The floor only rises, so this ends whatever a padding row holds.
        searching, floor = raised > floor, raised
    tl.store(tokens + index, token)


@triton.jit
def _open_row(
    logits: tl.tensor, vocab_size: tl.tensor,
    masks: tl.tensor, mask_stride: tl.tensor, mask_words: tl.tensor, mask_indices: tl.tensor, index: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """A row with no mask has one of no words, beyond which all is allowed."""
    mask_index = tl.load(mask_indices + index)
    mask = masks + mask_index.to(tl.int64) * mask_stride
    return logits, vocab_size, mask, tl.where(mask_index < 0, 0, mask_words), tl.where(mask_index < 0, -1, 0)


@triton.jit
def _read(row: tl.tuple, groups: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """[groups, 64] ids and their logits: -inf for what is masked, NaN or not wanted."""
    logits, vocab_size, mask, mask_words, beyond = row
    ids = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    inside = wanted[:, None] & (ids < vocab_size)
    values = tl.load(logits + ids, inside, -_INFINITY).to(tl.float32)
    words = tl.load(mask + ids // 32, inside & (ids // 32 < mask_words), beyond)
    allowed = ((words >> (ids % 32)) & 1) == 1
    return ids, tl.where(allowed & (values == values), values, -_INFINITY)


@triton.jit
def _list(listed: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """Write down the chosen groups, in order, and return how many they are."""
    ones = chosen.to(tl.int32)
    # The threads that write an entry are not those that read it.
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(ones, 0) - 1, tl.arange(0, chosen.shape[0]), chosen)
    tl.debug_barrier()
    return tl.sum(ones)


@triton.jit
def _read_listed(row: tl.tuple, listing: tl.tuple, first: tl.tensor) -> tl.tuple:
    listed, length = listing
    entries = first + tl.arange(0, _CHUNK)
    return _read(row, tl.load(listed + entries, entries < length, 0), entries < length)


@triton.jit
def _bound_kth(maxima: tl.tensor, best: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """A logit that k groups reach, and few more than that; or -inf."""
    finite = maxima > -_INFINITY
    low, high, count = tl.min(tl.where(finite, maxima, best)), best, tl.sum(finite.to(tl.int32))
    low, steps = tl.where(count < top_k, -_INFINITY, low), 0
    while (count > tl.cdiv(top_k, _CHUNK) * _CHUNK) & (steps < 16):
        middle = low * 0.5 + high * 0.5
        reaching = tl.sum((maxima >= middle).to(tl.int32))
        if reaching >= top_k:
            low, count = middle, reaching
        else:
            high = middle
        steps += 1
    return low


@triton.jit
def _find_kth(
    row: tl.tuple, listing: tl.tuple, low: tl.tensor, high: tl.tensor, top_k: tl.tensor
) -> tl.tensor:
    """The k-th largest logit, by bisection. Each step lands on a real logit, so ties cost nothing."""
    while low < high:
        middle = low * 0.5 + high * 0.5
        count, below, above = _split(row, listing, tl.where((low <= middle) & (middle < high), middle, low))
        if count >= top_k:
            low = above
        else:
            high = below
    return low


@triton.jit
def _split(row: tl.tuple, listing: tl.tuple, pivot: tl.tensor) -> tl.tuple:
    """How many listed logits exceed the pivot, the largest that does not, and the smallest that does."""
    count = tl.zeros([_CHUNK, _GROUP], tl.int32)
    below = tl.full([_CHUNK, _GROUP], -_INFINITY, tl.float32)
    above = tl.full([_CHUNK, _GROUP], _INFINITY, tl.float32)
    for first in range(0, listing[1], _CHUNK):
        _ids, values = _read_listed(row, listing, first)
        count += (values > pivot).to(tl.int32)
        below = tl.maximum(below, tl.where(values > pivot, -_INFINITY, values))
        above = tl.minimum(above, tl.where(values > pivot, values, _INFINITY))
    return tl.sum(count), tl.max(below), tl.min(above)


@triton.jit
def _weigh(
    row: tl.tuple, listing: tl.tuple, floor: tl.tensor, best: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    """The mass of the listed logits from `floor` up, where the best weighs 1."""
    mass = tl.zeros([_CHUNK, _GROUP], tl.float32)
    for first in range(0, listing[1], _CHUNK):
        _ids, values = _read_listed(row, listing, first)
        mass += tl.where(values >= floor, tl.exp((values - best) / temperature), 0.0)
    return tl.sum(mass)


@triton.jit
def _best_noisy(
    row: tl.tuple, listing: tl.tuple, floor: tl.tensor, temperature: tl.tensor, keys: tl.tuple
) -> tl.tuple:
    """The first token with the best noisy score among the listed logits from `floor` up, and its logit."""
    token, logit, record = 0, tl.full([], -_INFINITY, tl.float32), tl.full([], -_INFINITY, tl.float32)
    for first in range(0, listing[1], _CHUNK):
        ids, values = _read_listed(row, listing, first)
        scores = values
        if temperature > 0:
            scores = tl.div_rn(values, temperature) + _noise(ids, keys)
        scores = tl.where(values >= floor, scores, -_INFINITY)
        top = tl.max(scores)
        if top > record:
            token = tl.min(tl.where(scores == top, ids, row[1] - 1))
            logit, record = tl.max(tl.where(ids == token, values, -_INFINITY)), top
    return token, logit


@triton.jit
def _keys(key_low: tl.tensor, key_high: tl.tensor, positions: tl.tensor, index: tl.tensor) -> tl.tuple:
    position = tl.load(positions + index).to(tl.uint32, bitcast=True)
    first = _mix(tl.load(key_low + index).to(tl.uint32, bitcast=True) + position * 0x9E3779B9)
    return first, _mix(first ^ tl.load(key_high + index).to(tl.uint32, bitcast=True))


@triton.jit
def _noise(ids: tl.tensor, keys: tl.tuple) -> tl.tensor:
    bits = _mix(_mix(ids.to(tl.uint32, bitcast=True) ^ keys[0]) + keys[1])
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log1p(-u). Its series keeps the small uniforms, which are the ones that win.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform * (1 / 5)))))
    return -tl.log(tl.where(uniform < 0.05, series, -tl.log(1 - uniform)))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
