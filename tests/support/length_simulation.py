"""Drives the draft length policy through simulated steps, with noise, prompts and a rested draft's backlog."""

import random

import numpy as np

from thinkgate.engine.spec_decode.policy import DraftPolicy
from thinkgate.engine.spec_decode.step_cost import StepShape


def expected_tokens(acceptance, length):
    return sum(acceptance**place for place in range(length + 1))


def share_of_best(costs, sequences, acceptance, seed=0, steps=3000):
    """The policy's tokens a second over those of the best fixed length."""
    rng, generator = random.Random(seed), np.random.default_rng(seed)
    policy, tokens, seconds, rested = DraftPolicy(len(costs) - 1), 0.0, 0.0, 0
    length = 0
    for _ in range(steps):
        verified, length = length, policy.choose(sequences)
        backlog = min(rested, 300) * 0.01 * costs[0] if length else 0.0
        rested = 0 if length else rested + 1
        prompt = costs[0] if rng.random() < 0.1 else 0.0
        accepted = np.minimum(generator.geometric(1 - acceptance, sequences) - 1, verified).tolist()
        policy.record_windows([(verified, count) for count in accepted] if verified else [])
        took = costs[verified] * rng.gauss(1, 0.05) + backlog + prompt
        policy.record_step(StepShape.of_length(verified), 1 + np.mean(accepted), took, not backlog + prompt)
        tokens += expected_tokens(acceptance, verified)
        seconds += costs[verified] + backlog
    return tokens / seconds / max(expected_tokens(acceptance, n) / cost for n, cost in enumerate(costs))
