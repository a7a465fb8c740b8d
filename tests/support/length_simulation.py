"""Drives the draft policy through simulated steps, with noise, prompts and a rested draft's backlog."""

import random

import numpy as np

from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.execution.buffers import BufferLimits
from thinkgate.engine.spec_decode.policy import DraftPlan, DraftPolicy
from thinkgate.engine.spec_decode.step_cost import StepShape


def build_policy(length, adaptive=True, trees=False):
    limits = BufferLimits(256, 1024, 16, 2048, length, 256 * length, 32 * trees, length * trees)
    return DraftPolicy(SpeculativeConfig("draft_model", None, None, length, adaptive), limits)


def record(policy, plan, accepted, seconds, ordinary=True, along_chain=()):
    accepted = np.array(accepted)
    is_tree = np.full(len(accepted), plan.nodes > 0)
    policy.record_windows(plan, np.full_like(accepted, plan.rounds), accepted, is_tree, along_chain)
    policy.record_step(StepShape.of(*plan), seconds, ordinary)


def expected_tokens(acceptance, length):
    return sum(acceptance**place for place in range(length + 1))


def share_of_best(costs, sequences, acceptance, seed=0, steps=3000):
    """The policy's tokens a second over those of the best fixed length."""
    rng, generator = random.Random(seed), np.random.default_rng(seed)
    policy, tokens, seconds, rested = build_policy(len(costs) - 1), 0.0, 0.0, 0
    length = 0
    for _ in range(steps):
        verified, length = length, policy.choose(sequences, 0).rounds
        backlog = min(rested, 300) * 0.01 * costs[0] if length else 0.0
        rested = 0 if length else rested + 1
        prompt = costs[0] if rng.random() < 0.1 else 0.0
        accepted = np.minimum(generator.geometric(1 - acceptance, sequences) - 1, verified)
        took = costs[verified] * rng.gauss(1, 0.05) + backlog + prompt
        record(policy, DraftPlan(verified), accepted, took, not backlog + prompt)
        tokens += expected_tokens(acceptance, verified)
        seconds += costs[verified] + backlog
    return tokens / seconds / max(expected_tokens(acceptance, n) / cost for n, cost in enumerate(costs))
