"""Tries a new grammar's masks in the worker, where time and memory are bounded."""

from __future__ import annotations

import random
import time
from collections.abc import Collection

import numpy as np

from thinkgate.grammar.matcher import Matcher

_MAX_TOKENS = 24
_MAX_SECONDS = 0.05


def slowest_mask(matcher: Matcher, vocab_size: int, stops: Collection[int]) -> float:
    """Seconds of processor time, on a short random walk. Raises MatcherError."""
    rng, seconds = random.Random(0), []
    mask = np.zeros((vocab_size + 31) // 32, np.int32)
    for _ in range(_MAX_TOKENS):
        start = time.thread_time()
        matcher.fill_mask(mask)
        seconds.append(time.thread_time() - start)
        word = int(rng.choice(np.flatnonzero(mask)))
        token = word * 32 + rng.choice([bit for bit in range(32) if int(mask[word]) >> bit & 1])
        if sum(seconds) > _MAX_SECONDS or token in stops or not matcher.accept(token):
            break
    return max(seconds)
