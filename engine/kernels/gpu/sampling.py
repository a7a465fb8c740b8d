"""The sampler in two launches, exact, with no sort. `reference/sampling.py` defines the result.

The first launch spreads over the vocabulary, applies penalties, and sums up each group of 64 tokens. The second
has one program for each row, and reads again only the groups whose largest logit says that they matter:

- The k-th largest of the groups' maxima is at most the k-th largest logit, so top-k lies in about k groups.
- Top-p needs no threshold. If the winner among more tokens is itself in the nucleus, it is the nucleus's
  winner. If not, neither is any token below it, and the search is repeated above it with the same noise.

Every option of a row is data, so the launches depend on shapes alone. Only a row with penalties or logprobs is
ever copied.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from thinkgate.engine.kernels.gpu.logit_rows import (
    CHUNK,
    GROUP,
    INFINITY,
    ids_of,
    is_allowed,
    list_groups,
    noise_keys,
    noisy_scores,
    open_row,
    read_listed,
)
from thinkgate.engine.kernels.gpu.mask_report import REPORT_PARTS, finish_report, report_chunk
from thinkgate.engine.kernels.gpu.penalties import PENALTY_ARGUMENTS, penalize, penalty_arguments
from thinkgate.engine.kernels.gpu.ranking import WIDTH, best_candidates, store_ranking
from thinkgate.engine.kernels.reference.sampling import SamplingMetadata, vocab_size_of

# These are slices of a step's upload, whose alignment changes with the batch's size.
_SETTINGS = ["masks", "mask_stride", "mask_words", "mask_indices", "key_low", "key_high", "positions"]
_SETTINGS += ["temperatures", "top_ks", "table_indices"]


def sample(logits: Tensor, rows: SamplingMetadata) -> Tensor:
    tokens = logits.new_empty(len(logits), dtype=torch.int32)
    _launch(logits, rows, tokens, None, 1)
    return tokens


def rank(logits: Tensor, rows: SamplingMetadata, width: int) -> tuple[Tensor, Tensor]:
    ids = logits.new_empty(len(logits), width, dtype=torch.int32)
    chances = logits.new_empty(len(logits), width, dtype=torch.float32)
    _launch(logits, rows, ids, chances, width)
    return ids, chances


def _launch(
    logits: Tensor, rows: SamplingMetadata, tokens: Tensor, chances: Tensor | None, width: int
) -> None:
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    count, vocab_size, penalties = len(logits), vocab_size_of(logits, rows), rows.penalties
    report = rows.report if chances is None else None
    chunks = triton.cdiv(penalties.raw.shape[1] if penalties else vocab_size, GROUP.value * CHUNK.value)
    groups = triton.next_power_of_2(chunks) * CHUNK.value
    summaries = logits.new_empty(count, 3, groups, dtype=torch.float32)
    penalized = summaries.new_empty(count, vocab_size if penalties else 1)
    parts = summaries.new_empty(count, REPORT_PARTS.value, groups // CHUNK.value) if report else None
    shared = (
        logits, logits.stride(0), vocab_size, penalized, penalties.table_indices if penalties else None,
        rows.masks, rows.masks.stride(0), rows.masks.shape[1], rows.mask_indices,
        rows.key_low, rows.key_high, rows.positions, rows.temperature, rows.top_k, summaries, parts,
    )  # fmt: skip
    _summarize[(count, chunks)](*shared, **penalty_arguments(penalties), GROUPS=groups, num_warps=8)
    _search[(count,)](
        *shared, rows.top_p, rows.min_p, tokens.new_empty(count, groups), tokens, chances, width,
        report.allowed_logprobs if report else None, report.unmasked_ids if report else None,
        groups, num_warps=8, num_stages=1, maxnreg=255,  # Left to choose, some compilers spill at 128.
    )  # fmt: skip


@triton.jit(do_not_specialize=[*_SETTINGS, *PENALTY_ARGUMENTS])
def _summarize(
    logits: tl.tensor, stride: tl.tensor, vocab_size: tl.tensor, penalized: tl.tensor, table_indices: tl.tensor,
    masks: tl.tensor, mask_stride: tl.tensor, mask_words: tl.tensor, mask_indices: tl.tensor,
    key_low: tl.tensor, key_high: tl.tensor, positions: tl.tensor, temperatures: tl.tensor, top_ks: tl.tensor,
    summaries: tl.tensor, report_parts: tl.tensor,
    counts: tl.tensor, biases: tl.tensor, raw: tl.tensor, table_width: tl.tensor, raw_indices: tl.tensor,
    repetitions: tl.tensor, presences: tl.tensor, frequencies: tl.tensor,
    drafts: tl.tensor, draft_stride: tl.tensor, max_drafts: tl.tensor, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """Stores each group's largest logit and, where top-k will not narrow the row, its mass and best noisy score."""
    index, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = open_row(
        logits,
        stride,
        vocab_size,
        penalized,
        table_indices,
        masks,
        mask_stride,
        mask_words,
        mask_indices,
        index,
    )
    groups = chunk * CHUNK + tl.arange(0, CHUNK)
    ids = ids_of(groups)
    inside = ids < vocab_size
    values = tl.load(logits + index * stride + ids, inside, -INFINITY).to(tl.float32)
    allowed = is_allowed(row, ids, inside)
    if report_parts is not None:  # noqa: SIM102 (the outer test is the compiler's)
        if tl.load(mask_indices + index) >= 0:
            report_chunk(report_parts, index, chunk, ids, values, allowed, GROUPS // CHUNK)
    if table_indices is not None:
        raw_index, table = (
            tl.load(raw_indices + index).to(tl.int64),
            tl.load(table_indices + index).to(tl.int64),
        )
        if raw_index >= 0:
            tl.store(raw + raw_index * table_width + ids, values, ids < table_width)
        if table >= 0:
            tables = counts + table * table_width, biases + table * table_width
            weights = tl.load(repetitions + index), tl.load(presences + index), tl.load(frequencies + index)
            values = penalize(
                values, ids, inside, tables, weights, (drafts + index, draft_stride, max_drafts)
            )
            tl.store(penalized + index * vocab_size + ids, values, inside)
    values = tl.where(allowed & (values == values), values, -INFINITY)

    summary, maxima = summaries + index * (3 * GROUPS) + groups, tl.max(values, 1)
    tl.store(summary, maxima)
    temperature, top_k = tl.load(temperatures + index), tl.load(top_ks + index)
    if (temperature > 0) & ((top_k <= 0) | (top_k >= vocab_size)):
        below = values - tl.where(maxima > -INFINITY, maxima, 0.0)[:, None]
        keys = noise_keys(key_low, key_high, positions, index)
        tl.store(summary + GROUPS, tl.sum(tl.exp(below / temperature), 1))
        tl.store(summary + 2 * GROUPS, tl.max(noisy_scores(values, ids, temperature, keys), 1))


@triton.jit(do_not_specialize=[*_SETTINGS, "top_ps", "min_ps", "width", "allowed_logprobs", "unmasked_ids"])
def _search(
    logits: tl.tensor, stride: tl.tensor, vocab_size: tl.tensor, penalized: tl.tensor, table_indices: tl.tensor,
    masks: tl.tensor, mask_stride: tl.tensor, mask_words: tl.tensor, mask_indices: tl.tensor,
    key_low: tl.tensor, key_high: tl.tensor, positions: tl.tensor, temperatures: tl.tensor, top_ks: tl.tensor,
    summaries: tl.tensor, report_parts: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor, lists: tl.tensor,
    tokens: tl.tensor, chances: tl.tensor, width: tl.tensor,
    allowed_logprobs: tl.tensor, unmasked_ids: tl.tensor, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """Stores a row's sample or, if there are `chances` to fill, its candidates."""
    RANKS: tl.constexpr = chances is not None
    index, groups = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)
    row = open_row(
        logits,
        stride,
        vocab_size,
        penalized,
        table_indices,
        masks,
        mask_stride,
        mask_words,
        mask_indices,
        index,
    )
    if report_parts is not None:
        is_masked = tl.load(mask_indices + index) >= 0
        finish_report(
            report_parts, index, is_masked, vocab_size, allowed_logprobs, unmasked_ids, GROUPS // CHUNK
        )
    keys = noise_keys(key_low, key_high, positions, index)
    temperature, top_k = tl.load(temperatures + index), tl.load(top_ks + index)
    top_p, min_p = tl.load(top_ps + index), tl.load(min_ps + index)
    summary, real = summaries + index * (3 * GROUPS) + groups, groups * GROUP < vocab_size
    listed, maxima = lists + index * GROUPS, tl.load(summary, real, -INFINITY)
    best, slots = tl.max(maxima), tl.arange(0, WIDTH)
    if tl.abs(best) == INFINITY:
        tl.store(tokens + index * width + slots, 0, slots < width)
        if RANKS:
            tl.store(chances + index * width + slots, 0.0, slots < width)
        return

    # The first search is among the listed groups' logits from `floor` up, and candidates are those from `lowest`
    # up. `mass` is what top-k leaves.
    lowest = tl.full([], -INFINITY, tl.float32)
    if temperature <= 0:
        floor, mass = best, 0.0
        if RANKS:
            length, _bound = _list_largest(listed, maxima, WIDTH)
        else:
            length = list_groups(listed, groups == tl.min(tl.where(maxima == best, groups, GROUPS)))
    elif (top_k > 0) & (top_k < vocab_size):
        wanted = tl.maximum(top_k, WIDTH) if RANKS else top_k
        length, bound = _list_largest(listed, maxima, wanted)
        lowest = _find_kth(row, (listed, length), bound, best, wanted)
        floor = lowest
        if top_k < wanted:
            floor = _find_kth(row, (listed, length), lowest, best, top_k)
        mass = _weigh(row, (listed, length), floor, best, temperature)
    else:
        floor = lowest
        mass = tl.sum(tl.load(summary + GROUPS, real, 0.0) * tl.exp((maxima - best) / temperature))
        noisy = tl.load(summary + 2 * GROUPS, real, -INFINITY)
        if RANKS:
            length, _bound = _list_largest(listed, noisy, WIDTH)
        else:
            length = list_groups(listed, noisy == tl.max(noisy))

    if RANKS:
        candidates = best_candidates(row, (listed, length), lowest, temperature, keys)
    token = _filtered_winner(row, (listed, length), maxima, floor, mass, (temperature, top_p, min_p), keys)
    if RANKS:
        results = tokens + index * width, chances + index * width, width
        store_ranking(results, row, token, candidates, temperature, keys)
    else:
        tl.store(tokens + index, token)


@triton.jit
def _filtered_winner(
    row: tl.tuple, listing: tl.tuple, maxima: tl.tensor, floor: tl.tensor, mass: tl.tensor,
    settings: tl.tuple, keys: tl.tuple,
) -> tl.tensor:  # fmt: skip
    """Returns the sample. While top-p or min-p rejects the winner, the floor rises and the listing is rewritten."""
    listed, length = listing
    temperature, top_p, min_p = settings
    best = tl.max(maxima)
    min_p_floor = best + temperature * tl.log(tl.minimum(tl.maximum(min_p, 1e-37), 1.0))
    token, searching = 0, True
    while searching:
        token, logit = _best_noisy(row, (listed, length), floor, temperature, keys)
        raised = floor
        if (min_p > 0) & (logit < min_p_floor):
            raised = tl.maximum(min_p_floor, floor)
            length = list_groups(listed, maxima >= raised)
        elif (top_p < 1) & (logit < best):
            length = list_groups(listed, maxima > logit)
            _count, _below, above = _split(row, (listed, length), logit)
            if _weigh(row, (listed, length), above, best, temperature) >= top_p * mass:
                raised = above
        # The floor only rises, so this ends whatever a padding row holds.
        searching, floor = raised > floor, raised
    return token


@triton.jit
def _list_largest(listed: tl.tensor, maxima: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Lists groups that hold the `count` largest values. Returns how many, and a bound that those values reach."""
    bound = _bound_kth(maxima, tl.max(maxima), count)
    return list_groups(listed, (maxima >= bound) & (maxima > -INFINITY)), bound


@triton.jit
def _bound_kth(maxima: tl.tensor, best: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """A logit that k groups reach, and few more than that; or -inf."""
    finite = maxima > -INFINITY
    low, high, count = tl.min(tl.where(finite, maxima, best)), best, tl.sum(finite.to(tl.int32))
    low, steps = tl.where(count < top_k, -INFINITY, low), 0
    while (count > tl.cdiv(top_k, CHUNK) * CHUNK) & (steps < 16):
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
    count = tl.zeros([CHUNK, GROUP], tl.int32)
    below = tl.full([CHUNK, GROUP], -INFINITY, tl.float32)
    above = tl.full([CHUNK, GROUP], INFINITY, tl.float32)
    for first in range(0, listing[1], CHUNK):
        _ids, values = read_listed(row, listing, first)
        count += (values > pivot).to(tl.int32)
        below = tl.maximum(below, tl.where(values > pivot, -INFINITY, values))
        above = tl.minimum(above, tl.where(values > pivot, values, INFINITY))
    return tl.sum(count), tl.max(below), tl.min(above)


@triton.jit
def _weigh(
    row: tl.tuple, listing: tl.tuple, floor: tl.tensor, best: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    """The mass of the listed logits from `floor` up, where the best weighs 1."""
    mass = tl.zeros([CHUNK, GROUP], tl.float32)
    for first in range(0, listing[1], CHUNK):
        _ids, values = read_listed(row, listing, first)
        mass += tl.where(values >= floor, tl.exp((values - best) / temperature), 0.0)
    return tl.sum(mass)


@triton.jit
def _best_noisy(
    row: tl.tuple, listing: tl.tuple, floor: tl.tensor, temperature: tl.tensor, keys: tl.tuple
) -> tl.tuple:
    """The first token with the best noisy score among the listed logits from `floor` up, and its logit."""
    token, logit, record = 0, tl.full([], -INFINITY, tl.float32), tl.full([], -INFINITY, tl.float32)
    for first in range(0, listing[1], CHUNK):
        ids, values = read_listed(row, listing, first)
        scores = tl.where(values >= floor, noisy_scores(values, ids, temperature, keys), -INFINITY)
        top = tl.max(scores)
        if top > record:
            token = tl.min(tl.where(scores == top, ids, row[1] - 1))
            logit, record = tl.max(tl.where(ids == token, values, -INFINITY)), top
    return token, logit
