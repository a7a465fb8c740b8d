import random

import pytest

from tests.support.length_simulation import share_of_best
from thinkgate.engine.spec_decode.policy import DraftPolicy
from thinkgate.engine.spec_decode.step_cost import StepShape

CHEAP_DRAFTS = [0.006 + 0.0005 * length for length in range(7)]
DEAR_DRAFTS = [0.016 + 0.015 * length for length in range(7)]
DEAR_FIRST_DRAFT = [0.006, *(0.010 + 0.0003 * length for length in range(6))]


def settle(policy, costs, sequences, accepted, steps=600):
    """The length that is chosen most often in the second half."""
    chosen = []
    for _ in range(steps):
        chosen.append(length := policy.choose(sequences))
        policy.record_windows([(length, min(length, accepted))] * sequences if length else [])
        policy.record_step(
            StepShape.of_length(length), 1 + min(length, accepted), costs[length], ordinary=True
        )
    late = chosen[steps // 2 :]
    return max(set(late), key=late.count)


@pytest.mark.parametrize("costs", [CHEAP_DRAFTS, DEAR_DRAFTS, DEAR_FIRST_DRAFT])
@pytest.mark.parametrize("acceptance", [0.3, 0.6, 0.9])
def test_the_chosen_length_is_nearly_as_fast_as_the_best_fixed_one(costs, acceptance):
    assert share_of_best(costs, 8, acceptance, steps=1500) > 0.95


def test_drafting_stops_when_nothing_is_accepted_and_resumes_when_it_pays_again():
    policy = DraftPolicy(6)
    assert settle(policy, CHEAP_DRAFTS, 16, accepted=0) == 0
    assert settle(policy, CHEAP_DRAFTS, 16, accepted=6, steps=3000) == 6


def test_each_batch_size_has_its_own_length():
    policy = DraftPolicy(6)
    assert settle(policy, CHEAP_DRAFTS, 1, accepted=3, steps=3000) == 3
    assert settle(policy, [cost**2 for cost in DEAR_DRAFTS], 128, accepted=3, steps=3000) == 0
    assert settle(policy, CHEAP_DRAFTS, 1, accepted=3, steps=20) >= 3


def test_a_fixed_length_ignores_what_is_measured():
    assert settle(DraftPolicy(4, adaptive=False), DEAR_DRAFTS, 8, accepted=0) == 4


def test_prices_are_what_a_draft_and_a_round_cost_in_tokens():
    policy, rng = DraftPolicy(6), random.Random(0)
    for _ in range(600):
        policy.choose(2)
        rounds = rng.randrange(4)
        shape = StepShape(rounds > 0, rounds, rounds + rng.randrange(4))
        policy.record_step(shape, 3, 0.1 + 0.03 * shape.rounds + 0.01 * shape.drafts, ordinary=True)
    tokens_a_second = 3 / (0.1 + 0.03 * 1.5 + 0.01 * 3)
    assert policy.draft_price == pytest.approx(0.01 * tokens_a_second, rel=0.15)
    assert policy.round_price == pytest.approx(2 * 0.03 * tokens_a_second, rel=0.15)


def test_late_drafts_cost_more_where_only_the_first_few_are_free():
    policy, rng = DraftPolicy(0), random.Random(0)
    for _ in range(300):
        policy.choose(1)
        shape = StepShape.of_length(rng.randrange(16))._replace(drafting=0, rounds=0)
        policy.record_step(shape, 2, 0.1 + 0.02 * shape.late_drafts, ordinary=True)
    assert policy.draft_price < 0.05 and 0.15 < policy.late_surcharge < 0.35
