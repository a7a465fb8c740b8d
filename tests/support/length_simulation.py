"""Drives the draft length policy through simulated steps, with noise, prompts and a rested draft's backlog."""

import random

import numpy as np

from thinkgate.engine.spec_decode.length_policy import LengthPolicy


def expected_tokens(acceptance, length):
    return sum(acceptance**place for place in range(length + 1))


def share_of_best(costs, sequences, acceptance, seed=0, steps=3000):
    """The policy's tokens a second over those of the best fixed length."""
    rng, generator = random.Random(seed), np.random.default_rng(seed)
    policy, tokens, seconds, rested = LengthPolicy(len(costs) - 1), 0.0, 0.0, 0
    for _ in range(steps):
        length = policy.choose(sequences)
        backlog = min(rested, 300) * 0.01 * costs[0] if length else 0.0
        rested = 0 if length else rested + 1
        prompt = costs[0] if rng.random() < 0.1 else 0.0
        accepted = np.minimum(generator.geometric(1 - acceptance, sequences) - 1, length).tolist()
        policy.record_windows([(length, count) for count in accepted] if length else [])
        policy.record_step(costs[length] * rng.gauss(1, 0.05) + backlog + prompt, not backlog and not prompt)
        tokens += expected_tokens(acceptance, length)
        seconds += costs[length] + backlog
    return tokens / seconds / max(expected_tokens(acceptance, n) / cost for n, cost in enumerate(costs))
