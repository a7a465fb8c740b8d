"""How the sampler's kernels read a row of logits, in groups of 64 tokens, and the noise that they add to it.

A `row` is the tuple that `open_row` returns. A `listing` is a row's scratch list of groups, and its length.
"""

import triton
import triton.language as tl

GROUP = tl.constexpr(64)
CHUNK = tl.constexpr(64)
"""The number of groups that a program reads at once."""
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def open_row(
    logits: tl.tensor, stride: tl.tensor, vocab_size: tl.tensor, penalized: tl.tensor, table_indices: tl.tensor,
    masks: tl.tensor, mask_stride: tl.tensor, mask_words: tl.tensor, mask_indices: tl.tensor, index: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """A row with penalties is read from `penalized`. No mask is a mask of no words, past which all is allowed."""
    is_penalized = tl.full([], 0, tl.int1)
    if table_indices is not None:
        is_penalized = tl.load(table_indices + index) >= 0
    mask_index = tl.load(mask_indices + index)
    mask = masks + mask_index.to(tl.int64) * mask_stride
    source = logits + index * stride, penalized + index * vocab_size, is_penalized
    return (
        source,
        vocab_size,
        (mask, tl.where(mask_index < 0, 0, mask_words), tl.where(mask_index < 0, -1, 0)),
    )


@triton.jit
def ids_of(groups: tl.tensor) -> tl.tensor:
    """Returns [groups, 64] token ids."""
    return groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]


@triton.jit
def is_allowed(row: tl.tuple, ids: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    mask, mask_words, beyond = row[2]
    words = tl.load(mask + ids // 32, wanted & (ids // 32 < mask_words), beyond)
    return ((words >> (ids % 32)) & 1) == 1


@triton.jit
def read(row: tl.tuple, ids: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Returns these tokens' logits, with -inf for those that are masked, NaN or not wanted."""
    logits, penalized, is_penalized = row[0]
    inside = wanted & (ids < row[1])
    if is_penalized:
        values = tl.load(penalized + ids, inside, -INFINITY)
    else:
        values = tl.load(logits + ids, inside, -INFINITY).to(tl.float32)
    return tl.where(is_allowed(row, ids, inside) & (values == values), values, -INFINITY)


@triton.jit
def list_groups(listed: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """Write down the chosen groups, in order, and return how many they are."""
    ones = chosen.to(tl.int32)
    # The threads that write an entry are not those that read it.
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(ones, 0) - 1, tl.arange(0, chosen.shape[0]), chosen)
    tl.debug_barrier()
    return tl.sum(ones)


@triton.jit
def read_listed(row: tl.tuple, listing: tl.tuple, first: tl.tensor) -> tl.tuple:
    """Returns the ids and logits of a chunk of the listed groups, each [64, 64]."""
    listed, length = listing
    entries = first + tl.arange(0, CHUNK)
    ids = ids_of(tl.load(listed + entries, entries < length, 0))
    return ids, read(row, ids, (entries < length)[:, None])


@triton.jit
def noise_keys(key_low: tl.tensor, key_high: tl.tensor, positions: tl.tensor, index: tl.tensor) -> tl.tuple:
    position = tl.load(positions + index).to(tl.uint32, bitcast=True)
    first = _mix(tl.load(key_low + index).to(tl.uint32, bitcast=True) + position * 0x9E3779B9)
    return first, _mix(first ^ tl.load(key_high + index).to(tl.uint32, bitcast=True))


@triton.jit
def noisy_scores(values: tl.tensor, ids: tl.tensor, temperature: tl.tensor, keys: tl.tuple) -> tl.tensor:
    """Returns what the sample is the argmax of: the tempered logits plus noise, or at temperature 0 the logits."""
    if temperature > 0:
        values = tl.div_rn(values, temperature) + gumbel_noise(ids, keys)
    return values


@triton.jit
def gumbel_noise(ids: tl.tensor, keys: tl.tuple) -> tl.tensor:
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
