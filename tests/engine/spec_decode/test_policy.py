import random
from collections import Counter

import numpy as np
import pytest

from tests.support.length_simulation import build_policy, record, share_of_best
from thinkgate.engine.spec_decode.policy import DraftPlan
from thinkgate.engine.spec_decode.step_cost import StepShape

CHEAP_DRAFTS = [0.006 + 0.0005 * length for length in range(7)]
DEAR_DRAFTS = [0.016 + 0.015 * length for length in range(7)]
DEAR_FIRST_DRAFT = [0.006, *(0.010 + 0.0003 * length for length in range(6))]


def settle(policy, costs, sequences, accepted, steps=600):
    """The length that is chosen most often in the second half."""
    chosen = []
    for _ in range(steps):
        chosen.append(length := policy.choose(sequences, 0).rounds)
        record(policy, DraftPlan(length), [min(length, accepted)] * sequences, costs[length])
    late = chosen[steps // 2 :]
    return max(set(late), key=late.count)


@pytest.mark.parametrize("costs", [CHEAP_DRAFTS, DEAR_DRAFTS, DEAR_FIRST_DRAFT])
@pytest.mark.parametrize("acceptance", [0.3, 0.6, 0.9])
def test_the_chosen_length_is_nearly_as_fast_as_the_best_fixed_one(costs, acceptance):
    assert share_of_best(costs, 8, acceptance, steps=1500) > 0.95


def test_drafting_stops_when_nothing_is_accepted_and_resumes_when_it_pays_again():
    policy = build_policy(6)
    assert settle(policy, CHEAP_DRAFTS, 16, accepted=0) == 0
    assert settle(policy, CHEAP_DRAFTS, 16, accepted=6, steps=3000) == 6


def test_each_batch_size_has_its_own_length():
    policy = build_policy(6)
    assert settle(policy, CHEAP_DRAFTS, 1, accepted=3, steps=3000) == 3
    assert settle(policy, [cost**2 for cost in DEAR_DRAFTS], 128, accepted=3, steps=3000) == 0
    assert settle(policy, CHEAP_DRAFTS, 1, accepted=3, steps=20) >= 3


def test_a_fixed_length_ignores_what_is_measured():
    assert settle(build_policy(4, adaptive=False), DEAR_DRAFTS, 8, accepted=0) == 4


def test_costs_are_what_a_draft_and_a_round_cost_in_tokens():
    policy, rng = build_policy(6), random.Random(0)
    for _ in range(600):
        policy.choose(2, 0)
        record(policy, DraftPlan(0), [2], 0.1, ordinary=False)
        rounds = rng.randrange(4)
        shape = StepShape(rounds > 0, rounds, rounds + rng.randrange(4))
        policy.record_step(shape, 0.1 + 0.03 * shape.rounds + 0.01 * shape.drafts, ordinary=True)
    tokens_a_second = 3 / (0.1 + 0.03 * 1.5 + 0.01 * 3)
    assert policy.draft_cost == pytest.approx(0.01 * tokens_a_second, rel=0.15)
    assert policy.round_cost == pytest.approx(2 * 0.03 * tokens_a_second, rel=0.15)


def test_late_drafts_cost_more_where_only_the_first_few_are_free():
    policy, rng = build_policy(0), random.Random(0)
    for _ in range(300):
        policy.choose(1, 0)
        record(policy, DraftPlan(0), [1], 0.1, ordinary=False)
        shape = StepShape.of(rng.randrange(16))._replace(drafting=0, rounds=0)
        policy.record_step(shape, 0.1 + 0.02 * shape.late_drafts, ordinary=True)
    assert policy.draft_cost < 0.05 and 0.15 < policy.late_draft_cost < 0.35


@pytest.mark.parametrize(
    ("node_seconds", "recovery", "free", "wants_trees"),
    [(0.00002, 0.3, 4, True), (0.003, 0.3, 4, False), (0.00005, 0, 4, False), (0.00002, 0.3, 0, False)],
    ids=["cheap nodes", "dear nodes", "useless siblings", "masks"],
)
def test_trees_are_chosen_where_their_nodes_pay(node_seconds, recovery, free, wants_trees):
    policy, generator, plan, chosen = build_policy(5, trees=True), np.random.default_rng(0), DraftPlan(0), []
    for _ in range(1500):
        verified, plan = plan, policy.choose(4, free)
        draws = generator.random((4, verified.rounds))
        spread = max(verified.nodes / max(verified.rounds, 1), 1)
        along_chain, accepted = ((draws > 0.3 * share).cumprod(1).sum(1) for share in (1, spread**-recovery))
        seconds = 0.006 + 0.0005 * verified.rounds + node_seconds * (verified.nodes or verified.rounds)
        record(policy, verified, accepted, seconds, along_chain=along_chain if verified.nodes else ())
        chosen.append(plan)
    ((usual, _),) = Counter(chosen[750:]).most_common(1)
    assert usual.nodes >= 15 if wants_trees else not usual.nodes
