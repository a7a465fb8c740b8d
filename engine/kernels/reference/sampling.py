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
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_FIRST_CANDIDATES = 64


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


def sample(logits: Tensor, rows: SamplingMetadata) -> Tensor:
    """[rows, vocabulary] of any float type to [rows] int32. `logits` is left as it is."""
    columns = (rows.key_low, rows.key_high, rows.positions, rows.top_k, rows.mask_indices)
    settings = zip(*(c.tolist() for c in (*columns, rows.temperature, rows.top_p, rows.min_p)), strict=True)
    masks, tokens = rows.masks.cpu().numpy(), []
    for scores, setting in zip(logits.float().cpu().numpy(), settings, strict=True):
        key_low, key_high, position, top_k, mask_row, temperature, top_p, min_p = setting
        allowed = None if mask_row < 0 else _allowed(masks[mask_row], len(scores))
        if allowed is not None:
            scores = scores[allowed]
        if not len(scores) or not np.isfinite(scores.max()):
            tokens.append(0)
        elif temperature == 0:
            tokens.append(scores.argmax() if allowed is None else allowed[scores.argmax()])
        else:
            scores = scores / np.float32(temperature)
            kept = np.flatnonzero(scores >= _threshold(scores, top_k, top_p, min_p))
            ids = kept if allowed is None else allowed[kept]
            tokens.append(ids[(scores[kept] + gumbel_noise(key_low, key_high, position, ids)).argmax()])
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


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
