"""The sampler in plain torch: the definition that the C and Triton kernels are held to.

A sample is the argmax of the kept scores plus Gumbel noise that depends only on the row's key, its position
and the token id. Target and draft therefore share their noise, whatever batch they run in.

A row's scores are its masked logits over its temperature. A token is kept if fewer than `top_k` scores are
strictly greater, if those greater scores hold less than `top_p` of the mass that `top_k` left, and if its
probability is at least `min_p` times the largest. Equal scores are so kept or dropped together.
Temperature 0 takes the first largest logit. A row with nothing allowed gives some id in range.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinkgate.engine.kernels.reference.penalties import PenaltyMetadata, apply_penalties

MAX_WIDTH = 8
"""The most candidates that `rank` gives for a row."""
# These two were fitted by likelihood on SmolLM2-1.7B with 135M as its draft, at temperatures from 0 to 1.
NOISE_SHARE = 0.65
"""How much of a candidate's noise counts. The target's filters often drop a token that only its noise lifted."""
UNLISTED_WEIGHT = 8.0
"""All other tokens together weigh this many times the weakest candidate, so an unsure drafter gets low chances."""
_FIRST_CANDIDATES = 64


@dataclass(frozen=True)
class MaskReport:
    """Where `sample` writes how far each row's mask overruled the model, judging by the logits as they came."""

    allowed_logprobs: Tensor
    """[rows] float32: the log-probability of all allowed tokens together at temperature 1, or 0 with no mask."""
    unmasked_ids: Tensor
    """[rows] int32: the first token with the largest logit, allowed or not, or 0 with no mask."""


@dataclass(frozen=True)
class SamplingMetadata:
    """Every tensor but `masks` is [rows] and contiguous."""

    key_low: Tensor
    """int32, as are the next four."""
    key_high: Tensor
    positions: Tensor
    top_k: Tensor
    """0 keeps every token."""
    mask_indices: Tensor
    """Each row's index in `masks`, or -1 for none."""
    temperature: Tensor
    """float32, as are the next two."""
    top_p: Tensor
    min_p: Tensor
    masks: Tensor
    """[masks, ceil(vocabulary / 32)] int32. The logits may be narrower or wider: ids past its end are masked."""
    penalties: PenaltyMetadata | None = None
    """They apply before the mask. With them, no id past the width of their tables is sampled."""
    report: MaskReport | None = None
    """Only `sample` fills it."""


class _Row(NamedTuple):
    """One row's allowed tokens, their logits after penalties, and its settings."""

    ids: NDArray[np.intp]
    logits: NDArray[np.float32]
    key_low: int
    key_high: int
    position: int
    top_k: int
    temperature: float
    top_p: float
    min_p: float

    @property
    def is_empty(self) -> bool:
        return not len(self.logits) or not np.isfinite(self.logits.max())

    def noise(self, indices: NDArray[np.intp]) -> NDArray[np.float32]:
        return gumbel_noise(self.key_low, self.key_high, self.position, self.ids[indices])


def sample(logits: Tensor, rows: SamplingMetadata) -> Tensor:
    """[rows, vocabulary] of any float type to [rows] int32. `logits` is left as it is."""
    if rows.report:
        _report_masks(logits[:, : vocab_size_of(logits, rows)], rows, rows.report)
    tokens = [0 if row.is_empty else row.ids[_winner(row)] for row in _split(logits, rows)]
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def rank(logits: Tensor, rows: SamplingMetadata, width: int) -> tuple[Tensor, Tensor]:
    """A drafter's best candidates, [rows, width] int32, and their chances, [rows, width] float32.

    The first candidate is what `sample` gives. The others are the allowed tokens with the next best noisy scores,
    whether or not top-p or min-p would drop them, from among the `max(top_k, MAX_WIDTH)` largest logits if there
    is a top-k. They are ordered by chance. Where there are too few, the first id is repeated with a chance of 0.

    A chance estimates the probability that the target samples that token under the same noise. Chances never rise
    along a row, add up to at most 1, and do not depend on `width`.
    """
    ids, chances = (
        np.zeros((len(logits), MAX_WIDTH), np.int32),
        np.zeros((len(logits), MAX_WIDTH), np.float32),
    )
    for index, row in enumerate(_split(logits, rows)):
        if not row.is_empty:
            found, estimates = _rank_row(row)
            ids[index] = found[0]
            ids[index, : len(found)], chances[index, : len(found)] = found, estimates
    return (
        torch.from_numpy(ids[:, :width].copy()).to(logits.device),
        torch.from_numpy(chances[:, :width].copy()).to(logits.device),
    )


def vocab_size_of(logits: Tensor, rows: SamplingMetadata) -> int:
    """How many of the logits' columns count. A draft's vocabulary may be padded differently from the target's."""
    return min(logits.shape[1], rows.penalties.counts.shape[1]) if rows.penalties else logits.shape[1]


def _split(logits: Tensor, rows: SamplingMetadata) -> Iterator[_Row]:
    logits = apply_penalties(logits, rows.penalties) if rows.penalties else logits.float()
    columns = (
        rows.key_low,
        rows.key_high,
        rows.positions,
        rows.top_k,
        rows.temperature,
        rows.top_p,
        rows.min_p,
    )
    settings = zip(*(column.tolist() for column in columns), strict=True)
    masks, every_id = rows.masks.cpu().numpy(), np.arange(logits.shape[1])
    for values, mask, setting in zip(logits.cpu().numpy(), rows.mask_indices.tolist(), settings, strict=True):
        ids = every_id if mask < 0 else _allowed(masks[mask], len(values))
        yield _Row(ids, values if mask < 0 else values[ids], *setting)


def _winner(row: _Row) -> int:
    """The sample's index in `row.ids`."""
    if row.temperature == 0:
        return int(row.logits.argmax())
    scores = row.logits / np.float32(row.temperature)
    kept = np.flatnonzero(scores >= _threshold(scores, row.top_k, row.top_p, row.min_p))
    return int(kept[(scores[kept] + row.noise(kept)).argmax()])


def _rank_row(row: _Row) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    winner, pool = _winner(row), _best_candidates(row)
    if winner not in pool:
        pool[-1] = winner
    scores = row.logits[pool] + np.float32(NOISE_SHARE * row.temperature) * row.noise(pool)
    weights = np.exp(scores - scores.max())
    unlisted = UNLISTED_WEIGHT * weights.min() if len(pool) == MAX_WIDTH else 0
    order = np.lexsort((pool, -scores, pool != winner))
    return row.ids[pool[order]], np.minimum.accumulate(weights[order] / (weights.sum() + unlisted))


def _best_candidates(row: _Row) -> NDArray[np.intp]:
    """The indices in `row.ids` of the best noisy scores, best first."""
    narrowed = row.temperature > 0 and row.top_k > 0
    lowest = _largest(row.logits, max(row.top_k, MAX_WIDTH))[-1] if narrowed else -np.inf
    pool = np.flatnonzero((row.logits >= lowest) & (row.logits > -np.inf))
    scores = row.logits[pool]
    if row.temperature > 0:
        scores = scores / np.float32(row.temperature) + row.noise(pool)
    best = np.flatnonzero(scores >= _largest(scores, MAX_WIDTH)[-1])
    return pool[best[np.argsort(-scores[best], kind="stable")[:MAX_WIDTH]]]


def _report_masks(logits: Tensor, rows: SamplingMetadata, report: MaskReport) -> None:
    report.allowed_logprobs.zero_()
    report.unmasked_ids.zero_()
    for row, mask in enumerate(rows.mask_indices.tolist()):
        if mask >= 0:
            values = logits[row].double().cpu()
            allowed = values[_allowed(rows.masks[mask].cpu().numpy(), len(values))]
            report.allowed_logprobs[row] = float(allowed.logsumexp(0) - values.logsumexp(0))
            report.unmasked_ids[row] = int(values.argmax())


def gumbel_noise(key_low: int, key_high: int, position: int, ids: NDArray[np.intp]) -> NDArray[np.float32]:
    first = _mix(np.array([(key_low + position * 0x9E3779B9) & 0xFFFFFFFF], np.uint32))
    second = _mix(first ^ np.uint32(key_high & 0xFFFFFFFF))
    bits = _mix(_mix(ids.astype(np.uint32) ^ first) + second)
    # The winning noise comes from uniforms near 0, where float32 keeps all 32 bits.
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -np.log(-np.log1p(-uniform))


def _mix(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finalizer: a bijection in which each input bit flips half of the output bits."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return (bits ^ (bits >> 16)).view(np.uint32)


def _allowed(mask: NDArray[np.int32], vocab_size: int) -> NDArray[np.intp]:
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), count=vocab_size, bitorder="little").view(bool))


def _threshold(scores: NDArray[np.float32], top_k: int, top_p: float, min_p: float) -> float:
    """The lowest score that is kept."""
    best = scores.max()
    floor = -math.inf
    if 0 < top_k < len(scores):
        floor = _largest(scores, top_k)[-1]
        scores = scores[scores >= floor]
    if top_p < 1:
        wanted = top_p * np.exp(scores - best).sum(dtype=np.float64)
        count = _FIRST_CANDIDATES
        while True:
            top = _largest(scores, count)
            mass = np.exp(top - best).cumsum(dtype=np.float64)
            if mass[-1] >= wanted or count >= len(scores):
                break
            count *= 16
        floor = top[min(int(np.searchsorted(mass, wanted)), len(top) - 1)]
    return max(floor, best + math.log(min_p)) if min_p > 0 else floor


def _largest(scores: NDArray[np.float32], count: int) -> NDArray[np.float32]:
    return torch.from_numpy(scores).topk(min(count, len(scores))).values.numpy()
